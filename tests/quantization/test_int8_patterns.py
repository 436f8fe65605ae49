"""Files that ONNX Runtime quantised, and graphs in their style, run on the integer ops."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import opreg
from opreg import ops
from opreg.ops.quantization import integers

IN_FLOATS = {"conv2d", "fused_conv2d", "conv1d", "linear", "matmul", "pool2d", "reduce_mean"}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, arrays):
        self._arrays = iter(arrays)

    def get_next(self):
        return next(({"x": x} for x in self._arrays), None)


@pytest.fixture
def check(error):
    """Gives the ops that ran. ONNX Runtime computes in floats, where it cannot saturate."""

    def check(path, x, tolerance, backend="onednn"):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(path, options)
        (want,), model = (
            session.run(None, {session.get_inputs()[0].name: x}),
            opreg.load(path, backend=backend),
        )
        results = [model(x)[0].numpy() for _ in range(3)]
        assert error(results[0], want) < tolerance
        np.testing.assert_array_equal(results[0], results[2])
        return [row.op for row in model.explain(x).rows]

    return check


@pytest.fixture
def network(file):
    def conv(x, inputs, outputs, size=3, **attrs):
        filter = file.random(outputs, inputs // attrs.get("group", 1), size, size)
        return file("Conv", x, filter, file.random(outputs), pads=[size // 2] * 4, **attrs)

    x = file("MaxPool", file("Relu", conv("x", 3, 16)), kernel_shape=[2, 2], strides=[2, 2])
    inner = file("Clip", conv(x, 16, 16, group=16), np.float32(0), np.float32(6))
    x = file("Relu", file("Add", conv(inner, 16, 16, 1), conv(x, 16, 16, 1)))
    gated = file("Mul", y := conv(x, 16, 16, 1), file("Sigmoid", y))
    x = file("AveragePool", file("Concat", gated, x, axis=1), kernel_shape=[2, 2])
    x = file("Flatten", file("GlobalAveragePool", x))
    y = file("Gemm", x, file.random(16, 32), file.random(16), transB=1)
    return file.save({"x": (np.float32, ["n", 3, "h", "w"])}, y, 2)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"activation_type": QuantType.QUInt8, "per_channel": True},
        {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
        {
            "activation_type": QuantType.QUInt8,
            "quant_format": QuantFormat.QOperator,
            "reduce_range": True,
        },
    ],
    ids=["signed", "per channel", "unsigned weights", "operators"],
)
def test_values_stay_bytes_from_the_first_layer_to_the_last(network, images, rng, check, settings):
    quantization.quantize_static(
        network, path := network.with_stem("int8"), Samples(images), **settings
    )
    ran = check(path, x := rng.standard_normal((2, 3, 10, 14), np.float32), 0.01)
    assert IN_FLOATS.isdisjoint(ran)
    assert (ran.count("conv2d_int8"), ran.count("linear_int8")) == (5, 1)
    model = opreg.load(path)
    graph = model.explain(x).graph
    assert all(node.outputs[0].dtype.itemsize == 1 for node in graph.nodes[:-2])
    assert model.explain(images[0]).graph is graph


@pytest.mark.parametrize("weight_type", [QuantType.QInt8, QuantType.QUInt8])
def test_a_dynamic_file(encoder, rng, check, weight_type):
    path = (source := encoder()).with_stem("dynamic")
    settings = {"weight_type": weight_type, "reduce_range": True, "per_channel": True}
    quantization.quantize_dynamic(source, path, **settings)
    ran = check(path, rng.integers(0, 1024, (2, 7)), 1e-3)
    assert ran.count("linear_int8") == 2 and "matmul_integer" not in ran and "tanh" not in ran


@pytest.mark.parametrize(("bits", "has_zero_points"), [(4, False), (4, True), (8, True)])
def test_matmul_n_bits(file, rng, check, bits, has_zero_points):
    inputs = integers(rng, np.uint8, 24, 3, 4 * bits), rng.random(24 * 3, np.float32)
    inputs += (integers(rng, np.uint8, 24 * -(-3 * bits // 8)),) * has_zero_points
    attrs = {"K": 75, "N": 24, "bits": bits, "block_size": 32}
    y = file("MatMulNBits", "x", *inputs, domain="com.microsoft", **attrs)
    proto = onnx.load(path := file.save({"x": (np.float32, ["n", 75])}, y, 2))
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(proto, path)
    assert check(path, rng.standard_normal((3, 75), np.float32), 1e-5) == ["linear_weight_only"]


def optimized(function, *inputs):
    """The ops that run, once the result is known to be that of the plain calls."""
    captured, want = opreg.capture(function, optimize=True), function(*inputs).numpy()
    np.testing.assert_allclose(captured(*inputs), want, 0, 1e-5 * np.abs(want).max())
    return [
        row.op for row in captured.explain(*inputs).rows if row.op not in ("reshape", "transpose")
    ]


@pytest.mark.parametrize(("least", "axis", "block_size"), [(-128, 0, 0), (-8, 1, 16)])
def test_tied_weights_are_never_expanded(rng, least, axis, block_size):
    codes = opreg.constant(rng.integers(least, -least, (50, 48), np.int8))
    scale = opreg.constant(rng.random((50, 3) if block_size else 50, np.float32))

    def decoder(ids):
        table = ops.dequantize_linear(codes, scale, None, axis, block_size)
        return ops.matmul(ops.embedding(ids, table), table, transpose_y=True)

    ids = rng.integers(0, 50, (2, 3))
    assert optimized(decoder, ids)[-1] == "linear_weight_only"
    graph = opreg.capture(decoder, optimize=True).explain(ids).graph
    assert max(value.spec.nbytes for value in graph.constants) == 50 * 48
    assert graph.nodes[-1].attrs["bits"] == (4 if block_size else 8)


def test_scales_along_the_depth_stay_in_floats(rng):
    codes, scale = opreg.constant(integers(rng, np.int8, 8, 8)), opreg.constant(rng.random(8, "f"))
    ran = optimized(
        lambda x: ops.linear(x, ops.dequantize_linear(codes, scale, None, 0)), np.ones((2, 8), "f")
    )
    assert ran == ["linear"]


def test_a_sequence_is_convolved_as_a_row(rng):
    filter = opreg.constant(integers(rng, np.int8, 6, 4, 3))

    def layer(x):
        reals = (
            ops.dequantize_linear(x, np.float32(0.1)),
            ops.dequantize_linear(filter, np.float32(2)),
        )
        return ops.conv1d(*reals, strides=2, paddings=(1, 2))

    assert optimized(layer, integers(rng, np.uint8, 2, 4, 11)) == ["conv2d_int8"]


def test_a_negative_scale_keeps_its_maxima(rng):
    scale = opreg.constant(np.float32(-0.5))
    x = integers(rng, np.int8, 1, 8, 4, 4)
    assert "pool2d" in optimized(lambda x: ops.pool2d(ops.dequantize_linear(x, scale), 2), x)


@pytest.mark.parametrize(("zero_point", "is_dropped"), [(0, True), (9, False)])
def test_an_activation_goes_only_if_saturating_does_its_work(rng, zero_point, is_dropped):
    terms = opreg.constant(np.float32(2**-6)), opreg.constant(np.uint8(zero_point))

    def layer(x):
        return ops.quantize_linear(ops.relu6(x + 1), *terms)

    x = 4 * rng.standard_normal(100, np.float32)
    assert optimized(layer, x) == ["fused_elementwise"]
    graph = opreg.capture(layer, optimize=True).explain(x).graph
    assert ("relu6" not in repr(graph)) == is_dropped
