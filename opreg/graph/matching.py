"""Laying a template over the nodes that lead to a value."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import isclose
from typing import Any, NamedTuple

import ml_dtypes

from opreg.cache import freeze
from opreg.dtypes import is_inexact
from opreg.errors import OpregError
from opreg.graph.core import Node, Stage, Value
from opreg.graph.rewriting import Sweep
from opreg.graph.sizes import examples, sizes_in
from opreg.graph.templates import Hole, Output, Template
from opreg.op.call import Call
from opreg.tensors.operands import SCALARS

_COMMUTING = frozenset(
    f"opreg::{name}"
    for name in ("add", "multiply", "maximum", "minimum", "equal", "logical_and", "logical_or")
)
_FLOAT32_ROUNDINGS = 2e-6


class Match(NamedTuple):
    """It is copied as it grows, so that a failed attempt leaves no trace."""

    nodes: dict[Template, Node]
    holes: dict[str, Any]
    rest: dict[str, Any]
    relied_on: tuple[tuple[Node, str], ...]  # the attributes that were read once normalised


class Matcher:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self.nearest_miss: tuple[int, str] = (0, "")  # after how many nodes, and why

    def matches(self, root: Output, node: Node) -> Iterator[Match]:
        if root.index < len(node.outputs):
            yield from self._node(root.template, node, Match({}, {}, {}, ()))

    def _node(self, template: Template, node: Node, match: Match) -> Iterator[Match]:
        if template in match.nodes:
            yield from [match] * (match.nodes[template] is node)
            return
        if len(template.inputs) != len(node.inputs):
            return
        if not (grown := _with_attributes(template, node, match)):
            self._miss(match, f"{node.label} has other attributes")
            return
        yield from self._inputs(template.inputs, node.inputs, node, grown)
        if node.op.key in _COMMUTING:
            yield from self._inputs(template.inputs, node.inputs[::-1], node, grown)

    def _inputs(
        self, wanted: Sequence[Any], found: Sequence[Any], reader: Node, match: Match
    ) -> Iterator[Match]:
        if not wanted:
            yield match
            return
        for grown in self._operand(wanted[0], found[0], reader, match):
            yield from self._inputs(wanted[1:], found[1:], reader, grown)

    def _operand(self, wanted: Any, found: Any, reader: Node, match: Match) -> Iterator[Match]:
        if type(wanted) is Output:
            node = self._sweep.producer(found)
            if node and node.op is wanted.template.op and node.outputs.index(found) == wanted.index:
                yield from self._node(wanted.template, node, match)
            else:
                got = node.op.name if node else repr(found)
                self._miss(match, f"{reader.label} reads {got}, not {wanted.template.op.name}")
        elif type(wanted) is Hole:
            fits = wanted.is_optional if found is None else wanted.is_tensor or _is_number(found)
            if fits and (grown := _filled(match, wanted.name, found)):
                yield grown
        elif found is wanted or self._equals(wanted, found, reader):
            yield match
        else:
            self._miss(match, f"{reader.label} reads {found!r}, not {wanted!r}")

    def _equals(self, number: Any, found: Any, reader: Node) -> bool:
        """A file holds a number such as the root of 2 rounded to its own dtype."""
        if type(found) is Value and found.is_constant and found.spec.size == 1:
            found = self._sweep.known.array(found).item()
        if type(number) not in (int, float) or type(found) not in (int, float):
            return False
        dtype = reader.call.dtype
        rounding = float(ml_dtypes.finfo(dtype).eps) if is_inexact(dtype) else 0
        return isclose(number, found, rel_tol=rounding and max(rounding, _FLOAT32_ROUNDINGS))

    def _miss(self, match: Match, reason: str) -> None:
        if len(match.nodes) >= self.nearest_miss[0]:
            self.nearest_miss = len(match.nodes), reason


def _is_number(operand: Any) -> bool:
    if type(operand) is not Value:
        return type(operand) in SCALARS
    return operand.stage is not Stage.DATA and operand.spec.size == 1


def _filled(match: Match, name: str, found: Any) -> Match | None:
    if name not in match.holes:
        return match._replace(holes=match.holes | {name: found})
    return match if freeze(match.holes[name]) == freeze(found) else None


def _with_attributes(template: Template, node: Node, match: Match) -> Match | None:
    """An attribute that the template does not name must have its default, or go to `**attrs`."""
    parameters, normal = node.op.signature.parameters, node.call.given_attrs
    wanted, relied_on = dict(node.attrs), list[tuple[Node, str]]()
    for name, given in node.attrs.items():
        expected = template.attrs.get(name, parameters[name].default)
        if template.takes_rest and name not in template.attrs:
            match = match._replace(rest=match.rest | {name: given})
        elif type(expected) is Hole:
            # The normal form of a reshape's -1 would tie the graph to one size.
            varies = bool(sizes_in(given) or (node.op.view and node.normalises_by_size))
            if not (grown := _filled(match, expected.name, given if varies else normal[name])):
                return None
            match, relied_on = grown, relied_on + [(node, name)] * (not varies)
        elif freeze(expected) != freeze(given):
            wanted[name] = expected
            relied_on.append((node, name))
    if freeze(wanted) != freeze(node.attrs):
        try:
            call = Call.validate(node.op, node.specs, examples([*wanted.values()]))
        except OpregError:
            return None
        if freeze(call.given_attrs) != freeze(normal):
            return None
    nodes = match.nodes | {template: node}
    return match._replace(nodes=nodes, relied_on=(*match.relied_on, *relied_on))
