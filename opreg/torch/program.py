"""A graph as it runs: subgraphs of our ops, between the calls that stay in torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from opreg import observers
from opreg.dispatching.selection import Fallback
from opreg.torch.graph import example_of
from opreg.torch.symbols import in_terms_of


class Env(dict[Node, Any]):
    """The values of one call. Inputs are looked up when needed, as most weights never are."""

    def __init__(self, positions: Mapping[Node, int], arguments: Sequence[Any]) -> None:
        self._positions, self.arguments = positions, arguments

    def __missing__(self, node: Node) -> Any:
        return self.arguments[self._positions[node]]


class Part(Protocol):
    @property
    def reads(self) -> Sequence[Node]: ...

    def __call__(self, env: Env) -> None: ...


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


class Rename:
    """A call that returned the tensor which it was given."""

    def __init__(self, node: Node, given: Node) -> None:
        self._node, self.reads = node, (given,)

    def __call__(self, env: Env) -> None:
        env[self._node] = env[self.reads[0]]


class Answer:
    """A size, worked out from the graph's inputs so that its tensor need not exist."""

    reads = ()

    def __init__(self, node: Node, inputs: Mapping[Any, Node]) -> None:
        self._node, self._example, self._inputs = node, example_of(node), inputs

    def __call__(self, env: Env) -> None:
        number = in_terms_of(self._example, lambda symbol: env[self._inputs[symbol]])
        env[self._node] = torch.Size(number) if isinstance(self._example, torch.Size) else number


class Program:
    """Parts in order. What they read of `kept` stays in the environment."""

    def __init__(self, parts: Sequence[Part], fallbacks: list[Fallback], kept: set[Node]) -> None:
        self.fallbacks = fallbacks
        self._frees: dict[Part, list[Node]] = {part: [] for part in parts}
        last_reader = {node: part for part in parts for node in part.reads}
        for node, part in last_reader.items():
            if node not in kept:
                self._frees[part].append(node)

    def __call__(self, env: Env) -> None:
        for watcher in observers.active.get():
            for fallback in self.fallbacks:
                watcher.on_fallback(fallback)
        for part, frees in self._frees.items():
            part(env)
            for node in frees:
                del env[node]
