"""Replacing what the registered patterns find: the users' first, and by priority."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg.errors import Declined
from opreg.graph.builder import Builder
from opreg.graph.core import Graph, Node, Stage, Value
from opreg.graph.examples import Examples
from opreg.graph.matching import Match, Matcher
from opreg.graph.rewriting import Sweep
from opreg.graph.sizes import derive, examples, fixed
from opreg.graph.templates import Hole, Output, traced
from opreg.op.definition import Op
from opreg.op.pattern import Pattern
from opreg.tensors.operands import SCALARS

if TYPE_CHECKING:
    from opreg.dispatching.scope import Scope

MAX_SWEEPS = 64  # two patterns may undo each other for ever

Tier = dict[Op, list[tuple[Pattern, Output]]]  # by the op that a pattern ends in


def patterns(graph: Graph, known: Examples, is_last: bool = True) -> Graph:
    """After any change the search starts again from the top, since it may have made a match.

    Those of negative priority wait for the last time that this pass runs.
    """
    tiers = graph.nodes[0].request.scope().memo(_tiers, is_last) if graph.nodes else []
    search = _Search()
    for _ in range(MAX_SWEEPS):
        for tier in tiers:
            if tier.keys().isdisjoint(node.op for node in graph.nodes):
                continue
            search.sweep(sweep := Sweep(graph, known), tier)
            if sweep.has_changed:
                graph = sweep.finished()
                break
        else:
            break
    users = [p for tier in tiers for each in tier.values() for p, _ in each if _is_users(p)]
    return graph.with_notes(search.notes(graph, users))


def _is_users(pattern: Pattern) -> bool:
    return not pattern.origin.is_built_in


def _tiers(scope: Scope, is_last: bool) -> list[Tier]:
    def rank(pattern: Pattern) -> tuple[bool, int]:
        return not _is_users(pattern), -pattern.priority

    for module in scope.config.settings.patterns:
        scope.config.place_of("patterns").check(scope.catalog.load, module)
    tiers: list[Tier] = []
    due = [pattern for pattern in scope.catalog.patterns if is_last or pattern.priority >= 0]
    for _, equals in groupby(sorted(due, key=rank), rank):
        tiers.append(defaultdict(list))
        for pattern in equals:
            root = traced(pattern, scope.catalog)
            tiers[-1][root.template.op].append((pattern, root))
    return tiers


class _Search:
    def __init__(self) -> None:
        self._written_by: dict[Value, Pattern] = {}  # a pattern leaves its own work alone
        self._declined: dict[tuple[Pattern, Value], str] = {}
        self._misses: dict[Pattern, tuple[int, str]] = {}

    def sweep(self, sweep: Sweep, tier: Tier) -> None:
        for node in sweep:
            if node.outputs[0].stage is Stage.DATA:
                any(self._applied(sweep, node, *each) for each in tier.get(node.op, ()))

    def notes(self, graph: Graph, users: Sequence[Pattern]) -> list[str]:
        left = {node.outputs[0]: node for node in graph.nodes}
        notes = [
            f"the pattern {pattern.name} declined {left[value].label}: {reason}"
            for (pattern, value), reason in self._declined.items()
            if value in left
        ]
        found = {*self._written_by.values(), *(pattern for pattern, _ in self._declined)}
        for pattern in users:
            _, nearest = self._misses.get(pattern, (0, ""))
            reason = nearest or "no node calls its last op on such inputs"
            notes += [f"the pattern {pattern.name} found nothing: {reason}"] * (
                pattern not in found
            )
        return notes

    def _applied(self, sweep: Sweep, node: Node, pattern: Pattern, root: Output) -> bool:
        matcher, result = Matcher(sweep), node.outputs[0]
        for match in matcher.matches(root, node):
            old = [*dict.fromkeys(each for each in match.nodes.values() if each is not node), node]
            if _is_users(pattern) and all(
                self._written_by.get(n.outputs[0]) is pattern for n in old
            ):
                continue

            def write(call: Builder, match: Match = match) -> Any:
                results = list(node.outputs)
                results[root.index] = _written(call, pattern, match)
                self._written_by |= {each.outputs[0]: pattern for each in call.nodes}
                return tuple(results)

            reason = _other_reader(sweep, old, root.index)
            if reason and len(old) < 3 and not _is_users(pattern):
                continue  # so common, as in every residual block, that a note would be noise
            reason = reason or sweep.replace(old, write, is_users=_is_users(pattern))
            if reason is None:
                self._written_by.setdefault(result, pattern)
                return True
            if reason != _NOT_MEANT:
                self._declined[pattern, result] = reason
        self._misses[pattern] = max(self._misses.get(pattern, (0, "")), matcher.nearest_miss)
        return False


_NOT_MEANT = ""  # the reason of a built-in pattern that only looked alike, which is worth no note


def _other_reader(sweep: Sweep, old: Sequence[Node], index: int) -> str | None:
    inside = Counter(value for node in old for value in node.values)
    for node in old:
        for value in node.outputs:
            if sweep.readers[value] > inside[value] and value is not old[-1].outputs[index]:
                return f"the result of {node.label} is also read elsewhere"
    return None


def _written(call: Builder, pattern: Pattern, match: Match) -> Any:
    for node, name in match.relied_on:
        if node.normalises_by_size:
            fixed(derive(_attribute, node.sized_call(call.known.guards), name))
    arguments = dict.fromkeys(pattern.optional) | match.holes | _converted(call, match) | match.rest
    if pattern.supports:
        specs = {k: v.sized_spec if type(v) is Value else v for k, v in arguments.items()}
        reason = derive(_objection, pattern.supports, specs)
        fixed(derive(_is_none, reason))
        if examples(reason) is not None:
            raise Declined(examples(reason))
    return pattern.replace(call, **arguments)


def _converted(call: Builder, match: Match) -> dict[str, Any]:
    """The function's signature says which inputs are wanted as tensors, and which as numbers."""
    converted = {}
    for template, node in match.nodes.items():
        for hole in (each for each in template.inputs if type(each) is Hole):
            found = match.holes[hole.name]
            if hole.is_tensor and type(found) in SCALARS:
                spec = node.specs[[x is found for x in node.inputs].index(True)]
                converted[hole.name] = call.constant(found, spec.dtype)
            elif not hole.is_tensor and type(found) is Value:
                converted[hole.name] = call.on_host(np.ndarray.item, found)
    return converted


def _attribute(validated: Any, name: str) -> Any:
    return validated.given_attrs[name]


def _is_none(reason: str | None) -> bool:
    return reason is None


def _objection(supports: Any, arguments: dict[str, Any]) -> str | None:
    reason = supports(**arguments)
    if reason is False:  # a predicate reads the other way round
        return "declined the match"
    return None if reason is None or reason is True else str(reason)
