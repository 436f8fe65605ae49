"""A model that has been read, and how it is written into a graph."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from opreg.errors import Declined, ModelFileError
from opreg.graph import Builder, Value
from opreg.onnx.functions import body_for, is_standard_function
from opreg.onnx.ir import Body, Functions, Node, Reference
from opreg.onnx.table import signature_of, table
from opreg.runtime.lowerings import MAX_NODES, Lowering, Weight, lowered
from opreg.runtime.model import Port


@dataclass(frozen=True, repr=False)
class OnnxSource:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    graph: Body
    functions: Functions
    metadata: tuple[tuple[str, str], ...] = ()
    is_random: bool = False

    def build(self, call: Builder, *inputs: Value) -> Sequence[Value]:
        build = _Build(call, self.functions, inputs[-1] if self.is_random else None)
        outputs = _Scope(build, ChainMap(), {}, "").run(self.graph, *inputs)
        if not all(type(each) is Value for each in outputs):
            raise ModelFileError("a model's outputs must be tensors")
        return outputs


@dataclass
class _Build:
    """What all bodies share while one graph is written."""

    call: Builder
    functions: Functions
    seed: Value | None
    count: int = 0

    def count_nodes(self, body: Body) -> None:
        self.count += len(body.nodes)
        if self.count > MAX_NODES:
            raise ModelFileError(f"with its loops unrolled it has more than {MAX_NODES:,} nodes")


@dataclass
class _Scope:
    """What the nodes of one body can see."""

    build: _Build
    values: ChainMap[str, Any]
    caller_attrs: Mapping[str, Any]
    prefix: str

    def run(self, body: Body, *inputs: Any) -> tuple[Any, ...]:
        """A standard function leaves undefined the outputs that its node does not ask for."""
        self.build.count_nodes(body)
        values, call = self.values, self.build.call
        values |= dict.fromkeys(body.inputs) | dict(zip(body.inputs, inputs, strict=False))
        values |= {name: call.constant(weight) for name, weight in body.weights.items()}
        for node in body.nodes:
            results = self._results(node, [values[x] if x else None for x in node.inputs])
            if len(results) < len(node.outputs):
                counts = f"{len(results)} outputs, not {len(node.outputs)}"
                raise ModelFileError(f"{node.op} gives {counts} (in {node.name})")
            values |= zip(node.outputs, results, strict=False)
        return tuple(map(values.get, body.outputs))

    def _results(self, node: Node, inputs: list[Any]) -> tuple[Any, ...]:
        name, attrs = self.prefix + node.name, self._attributes(node)
        local = self.build.functions.get((node.op, node.overload))
        if lowering := table.find(node.op, node.opset):
            try:
                return self._lowered(lowering, name, node, inputs, attrs)
            except Declined as reason:
                if not (local or is_standard_function(node)):
                    raise ModelFileError(f"{node.op} is not supported: {reason}") from None
        elif not (local or is_standard_function(node)):
            raise ModelFileError(f"{node.op} is not supported (in {name})")
        body = local or body_for(node, inputs, attrs)
        scope = _Scope(self.build, ChainMap(), {**body.defaults, **attrs}, f"{name}/")
        return scope.run(body, *inputs)

    def _lowered(
        self, lowering: Lowering, name: str, node: Node, inputs: list[Any], attrs: dict[str, Any]
    ) -> tuple[Any, ...]:
        extras = signature_of(lowering).extras
        if "outputs" in extras:
            attrs = attrs | {"outputs": len(node.outputs)}
        if "random_key" in extras:
            attrs = attrs | {"random_key": self._random_key(node)}
        return lowered(self.build.call, node.op, name, lowering, *inputs, **attrs)

    def _random_key(self, node: Node) -> Value:
        call, seed = self.build.call, self.build.seed
        if seed is None:
            raise ModelFileError(f"{node.op} is not supported in a function of ONNX's own")
        return call("add", seed, len(call.nodes))

    def _attributes(self, node: Node) -> dict[str, Any]:
        """A tensor becomes a constant, and a subgraph a function of its inputs."""
        attrs: dict[str, Any] = {}
        for name, given in node.attrs.items():
            value = self.caller_attrs.get(given.name) if isinstance(given, Reference) else given
            if isinstance(value, Body):
                attrs[name] = partial(self._branch, value)
            elif isinstance(value, Weight):
                attrs[name] = self.build.call.constant(value)
            elif value is not None:
                attrs[name] = value
        return attrs

    def _branch(self, body: Body, *inputs: Any) -> tuple[Any, ...]:
        if len(inputs) != len(body.inputs):
            raise ModelFileError(f"a subgraph takes {len(body.inputs)} inputs, not {len(inputs)}")
        return replace(self, values=self.values.new_child()).run(body, *inputs)
