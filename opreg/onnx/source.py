"""A model that has been read, and how it is written into a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from opreg.errors import Declined, ModelFileError
from opreg.graph import Builder, Value
from opreg.onnx.functions import body_for, is_standard_function
from opreg.onnx.ir import Body, Functions, Node, Reference
from opreg.onnx.table import signature_of, table
from opreg.runtime.lowerings import Lowering, Weight, lowered
from opreg.runtime.model import Port


@dataclass(frozen=True, repr=False)
class OnnxSource:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    graph: Body
    functions: Functions
    metadata: tuple[tuple[str, str], ...] = ()

    def build(self, call: Builder, *inputs: Value) -> Sequence[Value]:
        outputs = _Scope(call, self.functions, {}, {}, "").run(self.graph, *inputs)
        if not all(type(each) is Value for each in outputs):
            raise ModelFileError("a model's outputs must be tensors")
        return outputs


@dataclass
class _Scope:
    """What the nodes of one body can see."""

    call: Builder
    functions: Functions
    values: dict[str, Any]
    caller_attrs: Mapping[str, Any]
    prefix: str

    def run(self, body: Body, *inputs: Any) -> tuple[Any, ...]:
        values = self.values
        values |= dict.fromkeys(body.inputs) | dict(zip(body.inputs, inputs, strict=False))
        values |= {name: self.call.constant(weight) for name, weight in body.weights.items()}
        for node in body.nodes:
            results = self._results(node, [values[x] if x else None for x in node.inputs])
            if len(results) < len(node.outputs):
                counts = f"{len(results)} outputs, not {len(node.outputs)}"
                raise ModelFileError(f"{node.op} gives {counts} (in {node.name})")
            values |= zip(node.outputs, results, strict=False)
        return tuple(values[name] for name in body.outputs)

    def _results(self, node: Node, inputs: list[Any]) -> tuple[Any, ...]:
        name, attrs = self.prefix + node.name, self._attributes(node)
        local = self.functions.get((node.op, node.overload))
        has_function = local or is_standard_function(node)
        if lowering := table.find(node.op, node.opset):
            try:
                return self._lowered(lowering, name, node, inputs, attrs)
            except Declined as reason:
                if not has_function:
                    raise ModelFileError(f"{node.op} is not supported: {reason}") from None
        elif not has_function:
            raise ModelFileError(f"{node.op} is not supported (in {name})")
        body = local or body_for(node, inputs, attrs)
        scope = _Scope(self.call, self.functions, {}, {**body.defaults, **attrs}, f"{name}/")
        return scope.run(body, *inputs)

    def _lowered(
        self, lowering: Lowering, name: str, node: Node, inputs: list[Any], attrs: dict[str, Any]
    ) -> tuple[Any, ...]:
        if signature_of(lowering).counts_outputs:
            attrs = attrs | {"outputs": len(node.outputs)}
        return lowered(self.call, node.op, name, lowering, *inputs, **attrs)

    def _attributes(self, node: Node) -> dict[str, Any]:
        """A tensor becomes a constant, and a subgraph a function of its inputs."""
        attrs = {}
        for name, given in node.attrs.items():
            value = self.caller_attrs.get(given.name) if isinstance(given, Reference) else given
            if isinstance(value, Body):
                attrs[name] = partial(self._branch, value)
            elif value is not None:
                attrs[name] = self.call.constant(value) if isinstance(value, Weight) else value
        return attrs

    def _branch(self, body: Body, *inputs: Any) -> tuple[Any, ...]:
        scope = _Scope(self.call, self.functions, dict(self.values), self.caller_attrs, self.prefix)
        return scope.run(body, *inputs)
