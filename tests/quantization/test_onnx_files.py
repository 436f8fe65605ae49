"""What `save` writes is standard, and means the same to ONNX Runtime and to `opreg.load`."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import opreg


@pytest.fixture
def check(tmp_path, error):
    def check(quantized, model, *inputs):
        quantized.save(path := tmp_path / "int8.onnx")
        onnx.checker.check_model(proto := onnx.load(path), full_check=True)
        assert {each.key: each.value for each in proto.metadata_props} == {"labels": "cat dog"}
        (want,), loaded = quantized(*inputs), opreg.load(path)
        assert loaded.inputs == model.inputs
        lost = error(want, model(*inputs)[0])
        assert error(loaded(*inputs)[0], want) < lost / 10
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        feeds = {port.name: x for port, x in zip(model.inputs, inputs, strict=True)}
        (theirs,) = onnxruntime.InferenceSession(path, options).run(None, feeds)
        assert error(theirs, want) < lost / 4
        return [node.op_type for node in proto.graph.node], path.stat().st_size

    return check


@pytest.mark.parametrize("opset", [11, 17])
def test_a_convolutional_network(convnet, images, rng, check, opset):
    model = opreg.load(convnet(opset))
    x = rng.standard_normal((3, 3, 10, 14), np.float32)
    written, _ = check(opreg.quantize(model, images), model, x)
    assert "BatchNormalization" not in written
    # The inputs of five layers, where two share one, then the pooling's and the shortcut.
    assert written.count("QuantizeLinear") == 7


def test_an_old_reflection_may_name_a_value(file, check):
    padded = file("Pad", "x", mode="reflect", pads=[0, 0, 1, 1] * 2, value=0.0)
    y = file("Conv", padded, file.random(4, 3, 3, 3))
    model = opreg.load(file.save({"x": (np.float32, [2, 3, 6, 6])}, y, 4, opset=10))
    check(opreg.quantize(model, [x := file.random(2, 3, 6, 6)]), model, x)


@pytest.mark.parametrize("window", [(3,), (3, 3)])
def test_branches_are_joined_in_8_bits(file, rng, check, window):
    def convolved(x, inputs, outputs):
        filter = file.random(outputs, inputs, *window) / 2
        return file("Relu", file("Conv", x, filter, file.random(outputs)))

    joined = file("Concat", convolved("x", 4, 8), convolved("x", 4, 6), axis=1)
    x = rng.standard_normal((2, 4, *[9] * len(window)), np.float32)
    model = opreg.load(file.save({"x": (np.float32, x.shape)}, convolved(joined, 14, 5), x.ndim))
    check(quantized := opreg.quantize(model, [x]), model, x)
    rows = quantized.explain(x).rows
    assert [row.op for row in rows].count("conv2d_int8") == 3
    assert [row.result[:5] for row in rows if row.op == "concat"] == ["uint8"]


def test_a_symmetric_file_is_signed_and_has_no_offsets(convnet, images, tmp_path, error):
    quantized = opreg.quantize(opreg.load(convnet()), images, symmetric=True, keep_float=["stem"])
    quantized.save(path := tmp_path / "int8.onnx")
    graph = onnx.load(path).graph
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    zeros = [weights[x] for node in graph.node if "Linear" in node.op_type for x in node.input[2:]]
    assert zeros and all(each.dtype == np.int8 and not each.any() for each in zeros)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    (theirs,) = onnxruntime.InferenceSession(path, options).run(None, {"x": images[0]})
    assert error(theirs, quantized(images[0])[0]) < 2e-3


@pytest.mark.parametrize(
    "settings",
    [{}, {"mode": "dynamic"}, {"mode": "weights"}, {"mode": "weights", "bits": 4}],
    ids=str,
)
def test_an_encoder(encoder, rng, check, settings):
    model, ids = opreg.load(path := encoder()), rng.integers(1024, size=(2, 16))
    quantized = opreg.quantize(model, None if settings else [ids], **settings)
    _, size = check(quantized, model, ids)
    assert size < 0.27 * path.stat().st_size


def test_weights_in_float16(encoder, rng, check):
    model = opreg.load(encoder(np.float16))
    check(opreg.quantize(model, mode="weights", bits=4), model, rng.integers(1024, size=(2, 16)))


@pytest.mark.parametrize("mode", ["static", "dynamic", "weights"])
@pytest.mark.parametrize("addend", [None, (6,), (5, 6), "input"])
@pytest.mark.parametrize("attrs", [{}, {"alpha": 0.5, "beta": 2.0, "transA": 1}, {"beta": 3.0}])
def test_every_form_of_gemm(file, check, mode, addend, attrs):
    a, c = file.random(*(40, 5)[:: 1 if "transA" in attrs else -1]), file.random(5, 6)
    given = ["c"] if addend == "input" else [file.random(*addend)] if addend else []
    y = file("Gemm", "a", file.random(40, 6), *given, **attrs)
    model = opreg.load(file.save({"a": (np.float32, a.shape), "c": (np.float32, c.shape)}, y, 2))
    check(opreg.quantize(model, [(a, c)], mode=mode), model, a, c)


def test_a_layer_in_a_branch(file, check):
    def branch(y):
        result = helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, None)
        return helper.make_graph([file.nodes.pop()], y, [], [result])

    then = branch(file("MatMul", "x", file.random(16, 16), name="inner"))
    y = file("If", "flag", then_branch=then, else_branch=branch(file("Neg", "x", name="other")))
    model = opreg.load(file.save({"x": (np.float32, [8, 16]), "flag": (bool, [])}, y, 2))
    inputs = file.random(8, 16), np.array(True)
    check(opreg.quantize(model, [inputs]), model, *inputs)


def test_a_layer_in_a_function_is_refused_until_it_is_kept_in_float(file, check, tmp_path):
    leak = helper.make_node("LeakyRelu", ["product"], ["y"])
    leak.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    body = [helper.make_node("MatMul", ["x", "w"], ["product"], "product"), leak]
    imports = [helper.make_opsetid("", 17)]
    dense = helper.make_function("local", "Dense", ["x", "w"], ["y"], body, imports, ["slope"])
    hidden = file("Dense", "x", file.random(16, 16), domain="local", name="dense", slope=0.3)
    y = file("MatMul", hidden, file.random(16, 16))
    model = opreg.load(file.save({"x": (np.float32, [8, 16])}, y, 2, functions=[dense]))
    quantized = opreg.quantize(model, [x := file.random(8, 16)])
    with pytest.raises(opreg.InvalidArgumentError, match="dense/product cannot be written"):
        quantized.save(tmp_path / "int8.onnx")
    check(quantized.keeping_float(["dense/*"]), model, x)


def test_only_a_model_from_onnx_is_written_as_onnx(rng, tmp_path):
    weight = opreg.constant(np.eye(4, dtype=np.float32))
    quantized = opreg.quantize(opreg.capture(lambda x: x @ weight), mode="weights")
    with pytest.raises(opreg.InvalidArgumentError, match="only a model from an ONNX file"):
        quantized.save(tmp_path / "int8.onnx")
    with pytest.raises(opreg.InvalidArgumentError, match=r"\.onnx"):
        quantized.save(tmp_path / "int8.pickle")
    assert not list(tmp_path.iterdir())
