"""From ONNX's messages to bodies and nodes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    OperatorSetIdProto,
    ValueInfoProto,
    defs,
    helper,
)

from opreg.errors import ModelFileError
from opreg.onnx.ir import Body, Node, Reference
from opreg.onnx.weights import WIDENED, Weights, dtype_of
from opreg.runtime.model import Port

_NUMBERS = (AttributeProto.INT, AttributeProto.FLOAT)
_LISTS = (AttributeProto.INTS, AttributeProto.FLOATS)

# These give the same whatever the width of their integers; other ops may not.
_DEQUANTIZING = ("DequantizeLinear", "GatherBlockQuantized")


class Decoder:
    """For the nodes that share one list of opsets: those of a model, or of a function."""

    def __init__(self, opsets: Mapping[str, int], weights: Weights) -> None:
        self._opsets, self._weights = opsets, weights
        self._widened: dict[str, Any] = {}  # branches see the weights around them too

    def graph(self, proto: GraphProto) -> Body:
        if proto.sparse_initializer:
            raise ModelFileError("sparse tensors are not supported")
        exact = {x for node in proto.node if node.op_type not in _DEQUANTIZING for x in node.input}
        exact |= {each.name for each in proto.output}
        read = self._weights.read
        weights = {x.name: read(x, may_widen=x.name not in exact) for x in proto.initializer}
        inputs = tuple(each.name for each in proto.input if each.name not in weights)
        outputs = tuple(each.name for each in proto.output)
        self._widened |= {x.name: WIDENED.get(x.data_type) for x in proto.initializer}
        nodes = tuple(self._for_widened(self._node(node)) for node in proto.node)
        return Body(inputs, weights, nodes, outputs, {})

    def _for_widened(self, node: Node) -> Node:
        """A table of uint8 is taken to be packed by `bits`, with its middle as the usual zero."""
        is_lookup = node.op_type == "GatherBlockQuantized" and node.inputs
        if not is_lookup or (dtype := self._widened.get(node.inputs[0])) is None:
            return node
        if dtype.kind == "u" and not any(node.inputs[3:]):
            raise ModelFileError(f"{node.name}: a table of UINT4 needs zero points")
        return node._replace(attrs={**node.attrs, "bits": 8})

    def function(self, proto: FunctionProto) -> Body:
        own = Decoder({**self._opsets, **opsets_of(proto.opset_import)}, self._weights)
        defaults = {each.name: own.attribute(each) for each in proto.attribute_proto}
        nodes = tuple(map(own._node, proto.node))
        return Body(tuple(proto.input), {}, nodes, tuple(proto.output), defaults)

    def _node(self, proto: NodeProto) -> Node:
        domain, op_type = _domain(proto.domain), text(proto.op_type)
        name = text(proto.name) or f"{op_type} of {text(next(iter(proto.output), ''))!r}"
        try:
            if domain not in self._opsets:
                raise ModelFileError(f"the model imports no opset of the domain {domain!r}")
            opset = self._opsets[domain]
            _check_types(proto.attribute, schema_of(domain, op_type, opset))
            attrs = {text(each.name): self.attribute(each) for each in proto.attribute}
        except ModelFileError as error:
            raise ModelFileError(f"{error} (in {name})") from None
        inputs, outputs = _trimmed(proto.input), _trimmed(proto.output)
        return Node(name, domain, op_type, proto.overload, opset, inputs, outputs, attrs)

    def attribute(self, proto: AttributeProto) -> Any:
        if proto.ref_attr_name:
            return Reference(proto.ref_attr_name)
        if proto.type in _NUMBERS:
            return helper.get_attribute_value(proto)
        if proto.type in _LISTS:
            return tuple(helper.get_attribute_value(proto))
        match proto.type:
            case AttributeProto.STRING:
                return text(proto.s)
            case AttributeProto.STRINGS:
                return tuple(map(text, proto.strings))
            case AttributeProto.TENSOR:
                return self._weights.read(proto.t)
            case AttributeProto.GRAPH:
                return self.graph(proto.g)
        kind = AttributeProto.AttributeType.Name(proto.type)
        raise ModelFileError(f"the attribute {proto.name!r}, of type {kind}, is not supported")


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    opsets = {_domain(each.domain): each.version for each in imports}
    if (opset := opsets.get("", 0)) > (latest := defs.onnx_opset_version()):
        raise ModelFileError(f"its opset is {opset}, and the onnx package knows up to {latest}")
    return opsets


@lru_cache(1024)
def schema_of(domain: str, op_type: str, opset: int) -> defs.OpSchema | None:
    is_known = 0 < opset < 2**31 and defs.has(op_type, opset, domain)
    return defs.get_schema(op_type, opset, domain) if is_known else None


def port_of(proto: ValueInfoProto) -> Port:
    name, kind, declared = text(proto.name), proto.type.WhichOneof("value"), proto.type.tensor_type
    if kind not in (None, "tensor_type"):
        raise ModelFileError(f"{name!r} has a {kind}, and inputs and outputs must be tensors")
    shape = tuple(map(_size, declared.shape.dim)) if declared.HasField("shape") else None
    return Port(name, dtype_of(declared.elem_type) if declared.elem_type else None, shape)


def text(given: str | bytes) -> str:
    """protobuf gives bytes for a string that is not UTF-8."""
    return given if isinstance(given, str) else given.decode(errors="replace")


def _size(dim: Any) -> int | str | None:
    is_number = dim.HasField("dim_value") and dim.dim_value >= 0
    return dim.dim_value if is_number else text(dim.dim_param) or None


def _domain(given: str) -> str:
    return "" if given == "ai.onnx" else text(given)


def _trimmed(names: Iterable[str]) -> tuple[str, ...]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return tuple(kept)


def _check_types(attrs: Iterable[AttributeProto], schema: defs.OpSchema | None) -> None:
    for each in attrs if schema else ():
        wanted = _types(schema).get(each.name)
        if wanted and each.type != int(wanted) and not each.ref_attr_name:
            raise ModelFileError(f"expected the attribute {each.name!r} of type {wanted.name}")


@lru_cache(1024)
def _types(schema: defs.OpSchema) -> dict[str, defs.OpSchema.AttrType]:
    return {name: attribute.type for name, attribute in schema.attributes.items()}
