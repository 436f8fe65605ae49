"""A graph as it runs: stretches of our ops, between the calls that stay in torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from opreg import observers
from opreg.capturing import Captured
from opreg.dispatching.dispatcher import Dispatcher
from opreg.dispatching.selection import Fallback
from opreg.errors import CaptureError
from opreg.tensors.core import Tensor
from opreg.torch import functions
from opreg.torch.graph import Example, Graph
from opreg.torch.steps import Source, Step, Value
from opreg.torch.tensors import from_torch, is_capturing, on_current_stream, to_torch


class Env(dict[Node, Any]):
    """The values of one call. Inputs are looked up when needed, as frozen weights never are."""

    def __init__(self, positions: Mapping[Node, int], arguments: Sequence[Any]) -> None:
        self._positions, self._arguments = positions, arguments

    def __missing__(self, node: Node) -> Any:
        return self._arguments[self._positions[node]]


Freeze = Callable[[Source, Env], Tensor]


class Result(NamedTuple):
    """A value that goes back to torch, as the tensor of `node`."""

    node: Node
    value: Value
    example: Example


class TorchCall:
    def __init__(self, node: Node, module: torch.fx.GraphModule) -> None:
        self.node, self.reads = node, node.all_input_nodes
        self._function = node.target
        if node.op == "call_method":
            self._function = lambda tensor, /, *a, **k: getattr(tensor, node.target)(*a, **k)
        elif node.op == "call_module":
            self._function = module.get_submodule(node.target)
        elif node.op == "get_attr":
            self._function = lambda: attrgetter(node.target)(module)
        elif node.op == "output":
            self._function = lambda results: results

    def __call__(self, env: Env) -> None:
        args, kwargs = map_arg((self.node.args, self.node.kwargs), env.__getitem__)
        env[self.node] = self._function(*args, **kwargs)


class Stretch:
    """Steps that run with no call of torch between them."""

    def __init__(self, dispatcher: Dispatcher, steps: list[Step], results: list[Result]) -> None:
        self._dispatcher, self._steps, self._results = dispatcher, steps, results
        given = [*(value for step in steps for value in step.inputs), *(r.value for r in results)]
        self._sources = {value: value.source for value in given if value.source}
        self.reads = [node for source in self._sources.values() for node in source.nodes if node]

    def _run(self, dispatch: Callable[..., Any], tensors: dict[Value, Any]) -> list[Any]:
        results = [result.value for result in self._results]
        last_reader = {value: step for step in self._steps for value in step.inputs}
        for step in self._steps:
            step.run(dispatch, tensors)
            for value in set(step.inputs).difference(results):
                if last_reader[value] is step:
                    del tensors[value]
        return [tensors[value] for value in results]


class Differentiated(Stretch):
    """Each step is a node of torch's autograd."""

    def __call__(self, env: Env) -> None:
        tensors = {value: source.fetch(env) for value, source in self._sources.items()}
        outputs = self._run(partial(functions.dispatch, self._dispatcher), tensors)
        for (node, _, example), tensor in zip(self._results, outputs, strict=True):
            if tensor.stride() != example.strides:
                tensor = tensor.new_empty_strided(example.shape, example.strides).copy_(tensor)
            env[node] = tensor


class Replayed(Stretch):
    """The steps are captured. What comes of `frozen` nodes alone is a constant."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        steps: list[Step],
        results: list[Result],
        frozen: set[Node],
        freeze: Freeze,
    ) -> None:
        super().__init__(dispatcher, steps, results)
        self._live = {
            value: source
            for value, source in self._sources.items()
            if not frozen.issuperset(filter(None, source.nodes))
        }
        self._freeze = freeze
        self._replay: Callable[..., Any] | None = None
        self._device = results[0].example.device
        # A lowering may return a tensor as it got it, where torch would have made a copy.
        values = [result.value for result in results]
        self._shared = [bool(v.source) or v in values[:at] for at, v in enumerate(values)]

    def __call__(self, env: Env) -> None:
        with on_current_stream(self._device):
            if is_capturing(self._device):
                replay = self._without_our_graph()
            else:
                replay = self._replay or self._capture(env)
            outputs = replay(*[from_torch(source.fetch(env)) for source in self._live.values()])
            for result, output, is_shared in zip(self._results, outputs, self._shared, strict=True):
                tensor = to_torch(output, result.example.device, result.example.strides)
                env[result.node] = tensor.clone() if is_shared else tensor

    def _without_our_graph(self) -> Callable[..., Any]:
        if self._replay is None:  # frozen weights would be copied only when torch's graph runs
            raise CaptureError(
                "[torch.compile] call the model once, with these sizes and options, "
                "before torch.cuda.graph records it"
            )
        return self._replay.__wrapped__  # type: ignore[attr-defined]

    def _capture(self, env: Env) -> Callable[..., Any]:
        constants = [
            (value, self._freeze(source, env))
            for value, source in self._sources.items()
            if value not in self._live
        ]

        def compiled_model(*inputs: Tensor) -> list[Tensor]:
            return self._run(
                self._dispatcher.dispatch, dict([*constants, *zip(self._live, inputs, strict=True)])
            )

        self._replay = Captured(self._dispatcher, compiled_model, is_sealed=True)
        return self._replay


Part = TorchCall | Differentiated | Replayed


class Program:
    """A graph, for one set of sizes and weights and one state of the registry."""

    def __init__(
        self, graph: Graph, parts: list[Part], numbers: dict[Node, Any], fallbacks: list[Fallback]
    ) -> None:
        self._positions = {node: at for at, node in enumerate(graph.inputs)}
        self._numbers, self._output, self.fallbacks = numbers, graph.nodes[-1], fallbacks
        # Each part in order, with the values that can be let go of after it.
        self._frees: dict[Part, list[Node]] = {part: [] for part in parts}
        last_reader = {node: part for part in parts for node in part.reads}
        for node, part in last_reader.items():
            if node not in self._positions:
                self._frees[part].append(node)

    def __call__(self, arguments: Sequence[Any]) -> Any:
        for watcher in observers.active.get():
            for fallback in self.fallbacks:
                watcher.on_fallback(fallback)
        env = Env(self._positions, arguments)
        env.update(self._numbers)
        for part, frees in self._frees.items():
            part(env)
            for node in frees:
                del env[node]
        return env[self._output]
