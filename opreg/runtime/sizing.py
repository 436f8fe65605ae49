"""Working out, for one call, whatever a graph's sizes and guards ask about."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from opreg.cache import BoundedCache, freeze
from opreg.graph.core import Graph, Node, Stage, Value
from opreg.graph.examples import by_reference
from opreg.graph.sizes import Size, substituted
from opreg.layouts import Shape
from opreg.op.call import Call
from opreg.op.definition import Attrs
from opreg.tensors.core import Tensor
from opreg.tensors.operands import specs_of


class Planned(Protocol):
    """The nodes that are still in the graph."""

    def operand(self, value: Value) -> Tensor | None: ...
    def read(self, value: Value) -> np.ndarray: ...


class Sizing:
    """Everything is worked out when first asked for. A node that a pass dropped still has its
    shape rule, and one that needs no data its reference.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Any],
        planned: Planned,
        calls: BoundedCache[Hashable, Any],
    ) -> None:
        self._renames, self._inputs, self._planned = graph.renames, inputs, planned
        self._sizes: dict[Size, Any] = {}
        self._shapes: dict[Value, Shape] = {}
        self._contents: dict[Value, np.ndarray] = {}
        self._calls = calls  # it outlasts this call, since layers repeat and sizes return

    def resolve(self, tree: Any) -> Any:
        return substituted(tree, self._size)

    def _size(self, size: Size) -> Any:
        if size not in self._sizes:
            self._sizes[size] = size.compute(self)
        return self._sizes[size]

    def number(self, position: int) -> Any:
        return self._inputs[position]

    def attrs(self, node: Node) -> tuple[Attrs, Hashable]:
        """With a key for them."""
        if not node.has_sizes:
            return node.attrs, node.attrs_key
        attrs = self.resolve(node.attrs)
        return attrs, freeze(tuple(attrs.values()))

    def shape(self, value: Value) -> Shape:
        if value.guards is None:
            return value.spec.shape
        if value not in self._shapes:
            self._shapes[value] = self._shape(self._renames.get(value, value))
        return self._shapes[value]

    def _shape(self, value: Value) -> Shape:
        if value.stage is Stage.SIZES:
            return self.contents(value).shape
        if (operand := self._planned.operand(value)) is not None:
            return operand.shape
        assert isinstance(value.origin, Node)
        call, index = self.validated(value.origin), value.origin.outputs.index(value)
        return call.as_returned(index, (call.outputs or call.present)[index]).shape

    def validated(self, node: Node) -> Call:
        if node.is_fixed:
            return node.call
        attrs, attrs_key = self.attrs(node)
        shapes = [self.shape(value) for value in node.values]
        key = node.op, attrs_key, node.inputs_key, *shapes
        if (call := self._calls.get(key)) is None:
            taken = iter(shapes)
            specs = [x.with_shape(next(taken)) if type(x) is Value else x for x in node.inputs]
            call = self._calls.keep(key, Call.validate(node.op, specs_of(specs), [*attrs.values()]))
        return call

    def contents(self, value: Value) -> np.ndarray:
        if value.is_constant:
            assert value.array is not None
            return value.array
        value = self._renames.get(value, value)
        if value not in self._contents:
            if value.stage is Stage.DATA:
                self._contents[value] = self._planned.read(value)
            elif isinstance(origin := value.origin, Node):
                arrays = [self.contents(x) if type(x) is Value else x for x in origin.inputs]
                results = by_reference(self.validated(origin), arrays)
                self._contents.update(zip(origin.outputs, results, strict=True))
            else:
                self._contents[value] = self.resolve(origin)
        return self._contents[value]
