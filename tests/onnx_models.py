"""Small ONNX models from text, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from opreg.onnx import Backend


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def parsed(text, opset=18, **weights):
    """`text` is a graph and its functions, in ONNX's own syntax."""
    imports = f'"": {opset}, "com.microsoft": 1, "my": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def one_node(op, inputs, outputs="y", opset=18, **attrs):
    """With its inputs by name. One that is None is left out."""
    domain, _, op_type = op.rpartition(".")
    names = [f"x{at}" if x is not None else "" for at, x in enumerate(inputs)]
    named = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    results = [name.strip("-") for name in outputs.split()]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attrs)],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in named.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
    )
    imports = [helper.make_opsetid(*pair) for pair in (("", opset), ("com.microsoft", 1))]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), named


def session(model):
    """Of a path or a message. It runs the nodes as they are written."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    is_message = isinstance(model, onnx.ModelProto)
    return onnxruntime.InferenceSession(model.SerializeToString() if is_message else model, options)


def assert_same(results, expected, tolerance=1e-5):
    """Floats may differ by `tolerance` of the largest."""
    for got, wanted in zip(map(np.asarray, results), expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest)
        else:
            np.testing.assert_array_equal(got, wanted)


def check(model, *calls, backend="cpu", tolerance=1e-5):
    ours, theirs = Backend.prepare(model, backend=backend), session(model)
    for inputs in calls:
        assert_same(ours.run(inputs), theirs.run(None, inputs), tolerance)
    return ours.model
