"""The ops that ONNX defines as functions of others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import FunctionProto, defs, helper

from opreg.errors import ModelFileError
from opreg.onnx.decoding import Decoder, schema_of
from opreg.onnx.ir import Body, Node
from opreg.onnx.weights import Weights


def is_standard_function(node: Node) -> bool:
    schema = schema_of(node.domain, node.op_type, node.opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def fixed_body(node: Node) -> Body | None:
    """The function's body, unless that depends on the node's attributes and types."""
    schema = schema_of(node.domain, node.op_type, node.opset)
    if not (schema and schema.has_function):
        return None
    opset = _nearest(schema.function_opset_versions, node.opset)
    return _decoded(schema.get_function_with_opset_version(opset), schema, node, opset)


def body_for(node: Node, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Body:
    if body := fixed_body(node):
        return body
    schema: Any = schema_of(node.domain, node.op_type, node.opset)
    proto = helper.make_node(node.op_type, node.inputs, node.outputs, domain=node.domain)
    opset = _nearest(schema.context_dependent_function_opset_versions, node.opset)
    try:
        for name, value in attrs.items():
            kind = int(schema.attributes[name].type)
            proto.attribute.append(helper.make_attribute(name, value, attr_type=kind))
        data = schema.get_context_dependent_function_with_opset_version(
            opset, proto.SerializeToString(), [_type(x) for x in inputs]
        )
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ModelFileError(f"{node.op} has no function for this node: {error}") from None
    return _decoded(data, schema, node, opset)


def _nearest(opsets: Sequence[int], wanted: int) -> int:
    return max((opset for opset in opsets if opset <= wanted), default=min(opsets))


def _type(x: Any) -> bytes:
    if x is None:
        return b""
    code = helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype))
    shape = [size if type(size) is int else None for size in x.sizes]
    return helper.make_tensor_type_proto(code, shape).SerializeToString()


def _decoded(data: bytes, schema: defs.OpSchema, node: Node, opset: int) -> Body:
    proto = FunctionProto.FromString(data)
    if not proto.node:
        raise ModelFileError(f"{node.op} has no function for this node")
    defaults = (each.default_value for each in schema.attributes.values())
    proto.attribute_proto.extend(default for default in defaults if default.type)
    return Decoder({"": defs.onnx_opset_version(), node.domain: opset}, Weights()).function(proto)
