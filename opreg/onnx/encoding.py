"""From bodies and nodes back to ONNX's messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opreg.errors import ModelFileError
from opreg.onnx.decoding import schema_of
from opreg.onnx.ir import Body, Node, Reference
from opreg.onnx.source import OnnxSource
from opreg.runtime.model import Port
from opreg.tensors.core import Tensor

_IR_WITH_FUNCTIONS, _IR_WITH_OVERLOADS = 8, 10


def model_proto(source: OnnxSource) -> onnx.ModelProto:
    graph = _graph(source.graph, map(_port, source.inputs), map(_port, source.outputs))
    functions = [_function(*key, body) for key, body in source.functions.items()]
    imports = _imports(source.graph, *source.functions.values())
    least = _IR_WITH_OVERLOADS if any(f.overload for f in functions) else _IR_WITH_FUNCTIONS
    model = helper.make_model(
        graph,
        functions=functions,
        opset_imports=imports,
        ir_version=max(helper.find_min_ir_version_for(imports, ignore_unknown=True), least),
        producer_name="opreg",
    )
    helper.set_model_props(model, dict(source.metadata))
    return model


def all_nodes(body: Body) -> Iterator[Node]:
    """With those of its branches."""
    for node in body.nodes:
        yield node
        for subgraph in node.subgraphs:
            yield from all_nodes(subgraph)


def _imports(*bodies: Body) -> list[onnx.OperatorSetIdProto]:
    """The first body to use a domain says which opset."""
    opsets = {node.domain: node.opset for body in bodies[::-1] for node in all_nodes(body)}
    return [helper.make_opsetid(*each) for each in opsets.items()]


def _port(port: Port) -> onnx.ValueInfoProto:
    if port.dtype is None:
        return helper.make_empty_tensor_value_info(port.name)
    code = helper.np_dtype_to_tensor_dtype(port.dtype)
    return helper.make_tensor_value_info(port.name, code, port.shape)


def _graph(body: Body, inputs: Iterable[Any], outputs: Iterable[Any]) -> onnx.GraphProto:
    weights = [_tensor(weight, name) for name, weight in body.weights.items()]
    return helper.make_graph([*map(_node, body.nodes)], "graph", [*inputs], [*outputs], weights)


def _function(op: str, overload: str, body: Body) -> onnx.FunctionProto:
    domain, _, name = op.rpartition("::")
    given = (value for node in all_nodes(body) for value in node.attrs.values())
    referred = {value.name for value in given if isinstance(value, Reference)}
    return helper.make_function(
        domain,
        name,
        body.inputs,
        body.outputs,
        [*map(_node, body.nodes)],
        _imports(body),
        sorted(referred - body.defaults.keys()),
        [_attribute(*each, None) for each in body.defaults.items()],
        overload=overload or None,
    )


def _node(node: Node) -> onnx.NodeProto:
    proto = helper.make_node(
        node.op_type, node.inputs, node.outputs, node.name, None, node.domain, node.overload or None
    )
    schema: Any = schema_of(node.domain, node.op_type, node.opset)
    kinds = {name: int(each.type) for name, each in schema.attributes.items()} if schema else {}
    proto.attribute.extend(_attribute(name, x, kinds.get(name)) for name, x in node.attrs.items())
    return proto


def _attribute(name: str, value: Any, kind: Any) -> onnx.AttributeProto:
    if isinstance(value, Reference):
        if kind is None:
            raise ModelFileError(f"the attribute {name!r} in a function has no known type to write")
        return onnx.AttributeProto(name=name, type=kind, ref_attr_name=value.name)
    if isinstance(value, Body):
        untyped = helper.make_empty_tensor_value_info
        value = _graph(value, map(untyped, value.inputs), map(untyped, value.outputs))
    elif isinstance(value, Tensor | np.ndarray):
        value = _tensor(value, "")
    elif value == ():
        kind = kind or onnx.AttributeProto.INTS
    return helper.make_attribute(name, value, attr_type=kind)


def _tensor(weight: Tensor | np.ndarray, name: str) -> onnx.TensorProto:
    return numpy_helper.from_array(weight.numpy() if isinstance(weight, Tensor) else weight, name)
