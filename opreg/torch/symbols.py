"""The sizes of a dynamic graph, which dynamo gives as sympy expressions of its inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from opreg.graph.sizes import derive
from opreg.torch.graph import SYMBOLIC, Graph, example_of, is_arithmetic, is_dense
from opreg.torch.tensors import DTYPES

DEPENDS_ON_DATA = "a size or an attribute depends on the data"


class Example(NamedTuple):
    """What torch would make of a node, for the sizes at hand."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    device: torch.device
    requires_grad: bool

    @property
    def may_overlap(self) -> bool:
        """Whether two elements may lie in one place."""
        last = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= last:
                return 0 not in self.shape
            last += stride * (size - 1)
        return False


class Symbols:
    """The values of the symbols in one call.

    sympy rearranges sums and products of floats, so Python redoes the graph's own arithmetic.
    """

    def __init__(self, graph: Graph, arguments: Sequence[Any]) -> None:
        self._graph = graph
        self._values: dict[Any, Any] = {}
        self.inputs: dict[Any, Node] = {}  # by symbol, those that are integers
        for at in graph.numbers:
            node, given = graph.inputs[at], arguments[at]
            if not isinstance(given, torch.Tensor):
                self._values[example_of(node).node.expr] = given
                self.inputs[example_of(node).node.expr] = node
                continue
            for user in node.users:
                if isinstance(number := example_of(user), SYMBOLIC):
                    self._values[number.node.expr] = given.item()
        self._computed: dict[Node, Any] = {}
        self._ambiguous: set[Any] = set()  # one expression to sympy, and two values to Python
        for node in graph.nodes if graph.numbers else ():
            if node.op == "call_function" and is_arithmetic(node):
                with suppress(NotImplementedError, ArithmeticError, ValueError):
                    self._compute(node)

    def describe(self, node: Node, tensor: torch.Tensor) -> Example:
        """One of the node's tensors, unless it is of a kind that only torch can work on."""
        if not is_dense(tensor):
            raise NotImplementedError("opreg takes only ordinary dense tensors")
        if tensor.dtype not in DTYPES or tensor.device.type not in ("cpu", "cuda"):
            raise NotImplementedError(f"opreg takes no {tensor.dtype} on {tensor.device}")
        if node in self._graph.reshaped:
            raise NotImplementedError("the tensor is later reshaped or detached in place")
        shape, strides = self.evaluate(tuple(tensor.shape)), self.evaluate(tensor.stride())
        return Example(shape, strides, DTYPES[tensor.dtype], tensor.device, tensor.requires_grad)

    def number(self, node: Node) -> Any:
        return self._computed[node] if node in self._computed else self.evaluate(example_of(node))

    def evaluate(self, number: Any) -> Any:
        if isinstance(number, tuple):
            return tuple(map(self.evaluate, number))
        if not isinstance(number, SYMBOLIC):
            return number
        expression = number.node.expr
        if self._ambiguous and expression.has(*self._ambiguous):
            raise NotImplementedError("a size depends on how floats are rounded")
        if expression not in self._values:
            if not expression.free_symbols <= self._values.keys():
                raise NotImplementedError(DEPENDS_ON_DATA)
            if re.search(r"floor.*\d\.\d", str(expression), re.IGNORECASE):
                raise NotImplementedError("sympy rounds a float's // otherwise than Python does")
            self._values[expression] = expression.xreplace(self._values)
        return number.node.pytype(self._values[expression])

    def is_exact(self, number: Any) -> bool:
        """Whether integer arithmetic on the graph's inputs gives it."""
        if isinstance(number, tuple):
            return all(map(self.is_exact, number))
        if not isinstance(number, SYMBOLIC):
            return True
        expression = number.node.expr
        return expression.free_symbols <= self.inputs.keys() and _is_integral(expression)

    def _compute(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self.number)
        self._computed[node] = value = node.target(*args, **kwargs)
        if isinstance(example := example_of(node), torch.SymInt):
            expression = example.node.expr
            if self._values.setdefault(expression, value) != value:
                self._ambiguous.add(expression)


def in_terms_of(number: Any, value_of: Callable[[Any], Any]) -> Any:
    """A symbolic number or shape, given a number or a `Size` for each symbol."""
    if isinstance(number, tuple):
        return tuple([in_terms_of(each, value_of) for each in number])
    if not isinstance(number, SYMBOLIC):
        return number
    expression = number.node.expr
    if expression.is_Symbol:
        return value_of(expression)
    symbols = tuple(expression.free_symbols)
    return derive(_substituted, expression, number.node.pytype, symbols, *map(value_of, symbols))


@lru_cache(4096)
def _substituted(expression: Any, kind: type, symbols: tuple[Any, ...], *values: Any) -> Any:
    return kind(expression.xreplace(dict(zip(symbols, values, strict=True))))


@lru_cache(4096)
def _is_integral(expression: Any) -> bool:
    has_floats = expression.is_Float or re.search("Float|TrueDiv", type(expression).__name__)
    return not has_floats and all(map(_is_integral, expression.args))
