"""What all parts of a compiled graph go by, and the policy for work that stays in torch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from torch.fx import Node

from opreg.dispatching.backend_table import AUTO
from opreg.dispatching.dispatcher import Dispatcher
from opreg.dispatching.selection import Fallback
from opreg.errors import KernelNotFoundError
from opreg.graph import Builder, Value
from opreg.graph.examples import Examples, Folded
from opreg.graph.requests import Request
from opreg.tensors.core import Tensor
from opreg.torch.expansion import Expansion
from opreg.torch.graph import SYMBOLIC, Graph, example_of, is_number
from opreg.torch.symbols import Symbols
from opreg.torch.translation import Translation

# Shared by all graphs, as those of a prompt and of a token are: a key holds the weight's identity.
FOLDED: Folded = WeakValueDictionary()


@dataclass(frozen=True)
class Setting:
    dispatcher: Dispatcher
    backend: str | None
    graph: Graph
    expansions: Mapping[Node, Expansion]
    constants: Mapping[Node, Tensor] = field(default_factory=dict)
    may_write_inputs: bool = True

    def builder(self) -> Builder:
        return Builder(Request.now(self.dispatcher, self.backend), Examples(FOLDED))

    def translation(
        self, call: Builder, symbols: Symbols, given: Callable[..., Any]
    ) -> Translation:
        """`given(node)` is the value or size for a node from outside that is no constant."""

        def outside(node: Node) -> Any:
            if node in self.constants:
                return call.constant(self.constants[node])
            return given(node)

        return Translation(call, self.graph, self.expansions, symbols, outside)

    def sizes_key(self, arguments: Sequence[Any]) -> Hashable:
        return tuple([float(arguments[at]).hex() for at in self.graph.numbers])

    def fallback(self, name: str, dtype: str, reason: str) -> Fallback:
        return Fallback(name, self.asked(), dtype, "torch", reason)

    def asked(self) -> str:
        """The backend that a fallback is from. It must exist even if all stays in torch."""
        scope = self.dispatcher.scope()
        named = self.backend or scope.used_backend or scope.config.settings.default_backend
        scope.require(named)
        return scope.resolve(named)[0]

    def apply_policy(self, fallbacks: Sequence[Fallback]) -> None:
        policy = self.dispatcher.scope().config.settings.fallback
        if fallbacks and policy == "error":
            reasons = dict.fromkeys(f"  {f.op} ({f.dtype}): {f.reason}" for f in fallbacks)
            heading = "[torch.compile] `fallback: error` forbids leaving these calls in torch:"
            raise KernelNotFoundError("\n".join((heading, *reasons)))
        for fallback in fallbacks:
            if policy == "warn" and fallback.backend != AUTO:
                self.dispatcher.warn_once(fallback)


def declared(call: Builder, node: Node, given: Any) -> Any:
    """The next input of our graph, for a node of dynamo's."""
    if is_number(node):
        return call.number(given)
    is_fixed = not any(isinstance(size, SYMBOLIC) for size in example_of(node).shape)
    value: Value = call.input(given, is_fixed=is_fixed)
    return value
