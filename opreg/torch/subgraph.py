"""Nodes that run as one graph of ours, with no call of torch between them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from opreg import observers
from opreg.cache import BoundedCache
from opreg.errors import InvalidArgumentError
from opreg.graph import Builder, Graph, fixed
from opreg.runtime.explanation import ModelExplanation
from opreg.runtime.runner import Runner
from opreg.runtime.variants import PerVariant
from opreg.runtime.workspaces import MAX_PROGRAMS
from opreg.torch.compat import raw_stream
from opreg.torch.graph import SYMBOLIC, example_of, is_number
from opreg.torch.program import Env, Part
from opreg.torch.setting import FOLDED, Setting, declared
from opreg.torch.shortcuts import Shortcut, forms_of
from opreg.torch.symbols import Example, Symbols
from opreg.torch.tensors import (
    State,
    device_of,
    from_torch,
    is_capturing,
    is_misaligned,
    is_shared_whole,
    on_current_stream,
    to_torch,
)

MAX_SPLITS = 16

explained: ContextVar[list[ModelExplanation] | None] = ContextVar("explained", default=None)


def explain(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[ModelExplanation]:
    """Call a compiled model, and say for each subgraph what runs, is fused and was declined."""
    token = explained.set(reports := list[ModelExplanation]())
    try:
        compiled(*args, **kwargs)
    finally:
        explained.reset(token)
    return reports


class Result(NamedTuple):
    """A value that goes back to torch, as the tensor of `node`."""

    node: Node
    example: Example
    is_fixed: bool

    @classmethod
    def of(cls, node: Node, example: Example) -> Result:
        return cls(node, example, not any(isinstance(x, SYMBOLIC) for x in example_of(node).shape))

    def strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.example.strides if self.is_fixed else _alike(self.example.strides, shape)


@lru_cache(1024)
def _alike(strides: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """Dense strides for `shape`, with the axes in the same order."""
    alike, step = list(strides), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis] > 1, -axis)):
        alike[axis], step = step, step * max(shape[axis], 1)
    return tuple(alike)


class _Declined(Exception):
    """A lowering that took the first sizes does not take these."""


class _Inputs(list[Any]):
    arguments: Sequence[Any]  # of dynamo's graph, which give its symbols their values


class Subgraph:
    """`written` are the inputs that it overwrites, and `replays` the views that torch makes again.

    `split(arguments)` partitions its nodes anew, for sizes at which one of them stays in torch.
    """

    def __init__(
        self,
        setting: Setting,
        nodes: Sequence[Node],
        inputs: Sequence[Node],
        written: Sequence[Node],
        results: Sequence[Result],
        replays: Sequence[Part],
        split: Callable[[Sequence[Any]], Callable[[Env], None]],
    ) -> None:
        self._inputs = [node for node in inputs if node not in setting.constants]
        self._setting, self._results, self._replays, self._split = setting, results, replays, split
        self._result_nodes, self._device = [result.node for result in results], setting.graph.device
        self._state = [node for node in written if is_shared_whole(example_of(node))]
        self._copied = [node for node in written if node not in self._state]
        self._state_positions = [at for at, x in enumerate(self._inputs) if x in self._state]
        self._takers = list(map(self._taker, self._inputs))
        may_shorten = self._device.type == "cuda" and not self._copied
        self._gpu: Any = device_of(self._device) if may_shorten else None
        self._shortcuts = PerVariant(lambda: BoundedCache[Hashable, Shortcut | None](MAX_PROGRAMS))
        own = set(nodes)
        self.reads = [*{x: None for node in nodes for x in node.all_input_nodes if x not in own}]
        self._splits: BoundedCache[Hashable, Callable[[Env], None]] = BoundedCache(MAX_SPLITS)
        outputs = [*self._result_nodes, *self._copied]
        build = _Build(setting, nodes, self._inputs, outputs, self._state, {})
        self._runner = Runner(setting.dispatcher, build.graph, setting.backend, folded=FOLDED)

    def _taker(self, node: Node) -> Callable[[Any], Any]:
        return _plain if is_number(node) else State() if node in self._state else from_torch

    def __call__(self, env: Env) -> None:
        if self._splits and (split := self._splits.get(self._setting.sizes_key(env.arguments))):
            return split(env)
        try:
            self._run(env)
        except _Declined:
            key = self._setting.sizes_key(env.arguments)
            return self._splits.keep(key, self._split(env.arguments))(env)
        for replay in self._replays:
            replay(env)
        return None

    def _run(self, env: Env) -> None:
        given, key = list(map(env.__getitem__, self._inputs)), None
        with on_current_stream(self._device):
            if self._gpu and not observers.active.get() and explained.get() is None:
                key = self._shortcut_key(given)
            shortcut = key and self._shortcuts().get(key)
            if shortcut and (results := shortcut(given)) is not None:
                env.update(zip(self._result_nodes, results, strict=True))
            else:
                self._run_the_long_way(env, given, key)
        if self._state:
            torch.autograd.graph.increment_version([given[at] for at in self._state_positions])

    def _shortcut_key(self, given: Sequence[Any]) -> Hashable:
        """None while the work is recorded by torch, or queues apart from torch's."""
        stream = self._gpu.current.stream
        if stream.is_recording or stream.handle != raw_stream(self._device.index):
            return None
        return stream, forms_of(given), *[given[at].data_ptr() for at in self._state_positions]

    def _run_the_long_way(self, env: Env, given: Sequence[Any], key: Hashable) -> None:
        inputs = _Inputs(map(operator.call, self._takers, given))
        inputs.arguments = env.arguments
        if (reports := explained.get()) is not None:
            reports.append(ModelExplanation(self._runner.schedule(inputs)))
        outputs = self._runner(inputs, is_recorded=is_capturing(self._device))
        for result, output in zip(self._results, outputs, strict=False):
            strides = result.strides(output.shape)
            env[result.node] = to_torch(output, result.example.device, strides)
        moved = {
            self._inputs[at]: inputs[at] for at in self._state_positions if is_misaligned(given[at])
        }
        copied = zip(self._copied, outputs[len(self._results) :], strict=True)
        for node, output in (*copied, *moved.items()):
            strides = _alike((0,) * output.ndim, output.shape)
            env[node].copy_(to_torch(output, env[node].device, strides))
        may_shorten = key and not moved and self._shortcuts().get(key, True)
        if may_shorten and (replay := self._runner.replay(inputs)):
            returned = [env[node] for node in self._result_nodes]
            self._shortcuts().keep(key, Shortcut.of(self._gpu, replay, given, returned))


def _plain(number: Any) -> Any:
    return tuple(number) if isinstance(number, tuple) else number


class _Build(NamedTuple):
    """Apart from the subgraph, so that no cycle keeps stale weights alive."""

    setting: Setting
    nodes: Sequence[Node]
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    state: Sequence[Node]
    first_floats: dict[Node, float]

    def graph(self, call: Builder, inputs: Any) -> Graph:
        given = {x: declared(call, x, it) for x, it in zip(self.inputs, inputs, strict=True)}
        for node, number in zip(self.inputs, inputs, strict=True):
            # Most are a module's settings, which patterns and fusion need as plain numbers.
            if type(number) is float and self.first_floats.setdefault(node, number) == number:
                given[node] = fixed(given[node])
        symbols = Symbols(self.setting.graph, inputs.arguments)
        translation = self.setting.translation(call, symbols, given.__getitem__)
        try:
            for node in self.nodes:
                translation.add(node)
        except (NotImplementedError, InvalidArgumentError, KeyError) as reason:
            raise _Declined from reason
        updates = {given[node]: translation.read(node) for node in self.state}
        changed = {old: new for old, new in updates.items() if new is not old}
        return call.graph(translation.read(self.outputs), changed)
