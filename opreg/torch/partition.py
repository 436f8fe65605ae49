"""Deciding, node by node, what runs through the registry and what stays in torch."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from opreg.devices.core import Spec
from opreg.dispatching.selection import Fallback
from opreg.errors import InvalidArgumentError
from opreg.graph import Builder
from opreg.torch import compat
from opreg.torch.differentiation import NO_GRADIENT, Differentiated, require_gradients
from opreg.torch.graph import (
    example_of,
    is_aside,
    is_member,
    is_number,
    name_of,
    returned_input,
    tensors_of,
)
from opreg.torch.program import Answer, Part, Program, Rename, TorchCall
from opreg.torch.setting import Setting, declared
from opreg.torch.subgraph import Result, Subgraph
from opreg.torch.symbols import Symbols
from opreg.torch.tensors import device_of
from opreg.torch.translation import UNMAPPED, Translation

_REFUSALS = (NotImplementedError, InvalidArgumentError)


def partitioned(setting: Setting, nodes: Sequence[Node], arguments: Sequence[Any]) -> Program:
    return Partition(setting, nodes, arguments).program


class Partition:
    """Each node is tried out on specs. Unless `is_for_these_sizes`, `program` serves any."""

    def __init__(self, setting: Setting, nodes: Sequence[Node], arguments: Sequence[Any]) -> None:
        self._setting, self._graph = setting, setting.graph
        self._symbols = Symbols(setting.graph, arguments)
        self._parts: list[Part] = []
        self._fallbacks: list[Fallback] = []
        self._done: set[Node] = set()
        # Dynamo gives a batch norm its input's odd strides, which torch's kernels do not keep.
        self._misdescribed: set[Node] = set()
        self.is_for_these_sizes = False
        self._begin()
        setting.asked()
        for node in nodes:
            if node.op != "placeholder" and node not in self._done:
                self._add(node)
        self._end()
        setting.apply_policy(self._fallbacks)
        own = {node for node in nodes if node.op != "placeholder"}
        kept = {node for node in self._graph.nodes if node not in own or not own >= {*node.users}}
        self.program = Program(self._parts, self._fallbacks, kept)

    def _begin(self) -> None:
        self._call, self._translation = self._trial()
        self._pending: dict[Node, None] = {}
        self._given = self._written = 0  # how many, as of the last node that was taken

    def _trial(self) -> tuple[Builder, Translation]:
        call, symbols = self._setting.builder(), self._symbols

        def given(node: Node) -> Any:
            if is_number(node):
                return declared(call, node, symbols.number(node))
            shape, _, dtype, device, _ = symbols.describe(node, example_of(node))
            return declared(call, node, Spec(shape, dtype, device=device_of(device)))

        return call, self._setting.translation(call, symbols, given)

    def _add(self, node: Node) -> None:
        inputs = node.all_input_nodes
        if name_of(node) == "batch_norm" or not self._misdescribed.isdisjoint(inputs):
            self._misdescribed.add(node)
        if node.op == "output":
            return self._keep(node)
        is_float = name_of(node) == "item" and inputs[0] in self._graph.floats
        if (
            is_float
            or node.op == "get_attr"
            or (is_member(node) and inputs[0] not in self._pending)
        ):
            return self._parts.append(TorchCall(node, self._graph.module))  # it may overtake ours
        try:
            if self._graph.needs_grad(node):
                return self._differentiate(node)
            return self._take(node)
        except _REFUSALS as reason:
            self._keep(node)
            return self._report(node, str(reason))

    def _take(self, node: Node) -> None:
        translation, guards = self._translation, self._call.known.guards.expected
        if not self._graph.is_alias(node) and not is_number(node):
            _members(node)
        guarded = len(guards)
        try:
            translation.add(node)
            if not self._setting.may_write_inputs and len(translation.written) > self._written:
                raise NotImplementedError("it writes in place to memory that two inputs share")
        except _REFUSALS as reason:
            if translation.written and self._pending:
                self._end()  # the obstacle may have been an earlier write
                return self._take(node)
            self.is_for_these_sizes |= len(guards) > guarded or isinstance(reason, ValueError)
            raise
        self._pending[node] = None
        self._given, self._written = len(translation.given), len(translation.written)
        return None

    def _differentiate(self, node: Node) -> None:
        self._end()
        call, translation = self._trial()
        members = _members(node)
        try:
            for each in (node, *members):
                translation.add(each)
        except NotImplementedError as reason:
            raise NotImplementedError(NO_GRADIENT if str(reason) == UNMAPPED else reason) from None
        if not call.nodes:
            return self._keep(node)  # a copy
        require_gradients(node, call)
        results = list(map(self._result, members or [node]))
        self._parts.append(Differentiated(call, translation, results))
        self._done.update(members)
        self.is_for_these_sizes = True
        return None

    def _keep(self, node: Node) -> None:
        self._end()
        self._parts.append(TorchCall(node, self._graph.module))

    def _report(self, node: Node, reason: str) -> None:
        """What returns no tensor, such as `item`, is no work that we could do."""
        tensors = tensors_of(node.args[0] if node.target is operator.setitem else node)
        if tensors and not self._graph.is_view(node):
            dtype = str(tensors[0].dtype).removeprefix("torch.")
            self._fallbacks.append(self._setting.fallback(name_of(node), dtype, reason))

    def _end(self) -> None:
        """Only what owns its memory is a result. Torch makes the views, so that they alias it."""
        nodes, translation = list(self._pending), self._translation
        needed = {x for x in nodes if is_aside(x) or not self._pending.keys() >= x.users.keys()}
        results, replays = list[Result](), list[Part]()
        for node in reversed(nodes):
            if node not in needed or _asserts_on_tensor(node):
                continue
            if replay := self._replay(node):
                replays.insert(0, replay)
                needed.update(replay.reads)
            else:
                results.insert(0, self._result(node))
        written = list(translation.written)[: self._written]
        if results or written:
            inputs = [*list(translation.given)[: self._given], *self._symbols.inputs.values()]
            split = partial(partitioned, self._setting, nodes)
            parts = list(dict.fromkeys(inputs)), written, results, replays, split
            self._parts.append(Subgraph(self._setting, nodes, *parts))
        else:
            self._parts += replays
        self._begin()

    def _replay(self, node: Node) -> Part | None:
        if is_number(node) and self._symbols.is_exact(example_of(node)):
            return Answer(node, self._symbols.inputs)
        if given := returned_input(node):
            return Rename(node, given)
        is_free = not tensors_of(node) or self._graph.is_alias(node)
        return TorchCall(node, self._graph.module) if is_free else None

    def _result(self, node: Node) -> Result:
        example = self._symbols.describe(node, example_of(node))
        if node in self._misdescribed and example.device.type == "cpu":
            like = torch.empty_strided(example.shape, example.strides, device="meta")
            if not like.is_contiguous(memory_format=torch.channels_last):
                example = example._replace(strides=compat.contiguous_strides(example.shape))
        return Result.of(node, example)


def _members(node: Node) -> list[Node]:
    """The nodes that pick the results of a call which has several."""
    members = list(node.users) if isinstance(example_of(node), tuple | list) else []
    if not all(is_member(x) and type(x.args[1]) is int for x in members):
        raise NotImplementedError("its results are used as one tuple")
    return members


def _asserts_on_tensor(node: Node) -> bool:
    return name_of(node) == "_assert_tensor_metadata"  # which dynamo has checked already
