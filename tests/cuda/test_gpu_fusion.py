"""Elementwise expressions on a real GPU, alone and as epilogues."""

import numpy as np
import pytest

import opreg
from opreg import ops
from opreg.dtypes import FLOATS
from opreg.op import Expr
from opreg.ops.sampling import pick, values
from tests.cuda.cases import ELEMENTWISE, Case, X, Y, Z, check_extremes

pytestmark = pytest.mark.usefixtures("device")

UNARY = ("relu", "relu6", "sigmoid", "tanh", "gelu", "swish", "hard_swish", "leaky_relu")
EPILOGUES = {
    **{name: Expr.apply(getattr(ops, name), X) for name in UNARY},
    "none": X,
    "residual": Expr.apply(ops.add, Y, X),
    "residual_relu": Expr.apply(ops.relu, Expr.apply(ops.add, X, Y)),
    "scaled": Expr.apply(ops.add, Expr.apply(ops.multiply, X, Z), Y),
}


@pytest.mark.parametrize("op", ELEMENTWISE, ids=lambda op: op.name)
def test_extreme_values_match_the_reference(op):
    for dtype in op.dtypes:
        check_extremes(op, dtype)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float64"])
@pytest.mark.parametrize("seed", range(4))
def test_large_broadcasts_of_any_size(seed, dtype):
    rng = np.random.default_rng(seed)
    shape = np.array([3, 33, 63, 65]) - rng.integers(2, size=4) * (seed > 0)
    shapes = [shape, *(np.where(rng.random(4) < 0.5, 1, shape)[at:] for at in range(2))]
    inputs = [values(rng, dtype, *each) for each in shapes]
    inputs[0] = opreg.tensor(inputs[0], layout="NHWC" if seed % 2 else "NCHW")
    Case("fused_elementwise", (inputs,), {"expression": EPILOGUES["scaled"]}).check()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues_keep_nan_and_infinity(name, dtype, either_library, rng):
    epilogue = EPILOGUES[name]
    x, filter = values(rng, dtype, 2, 9, 10, 32), values(rng, dtype, 64, 32, 1, 1)
    x[0, 0, :3, 0] = np.nan, np.inf, -np.inf
    operands = [values(rng, dtype, 2, 9, 10, 64), values(rng, dtype, 1, 1, 1, 64)]
    rest = values(rng, dtype, 64), operands[: len(epilogue.inputs) - 1]
    attrs = {"epilogue": epilogue}
    kernels = ("cublas", "cudnn") if either_library else (None, None)
    Case("linear_with_epilogue", (x, filter[..., 0, 0].T, *rest), attrs, kernels[0]).check()
    attrs["data_format"] = "NHWC"
    Case("conv2d_with_epilogue", (x, filter, *rest), attrs, kernels[1]).check()


def test_sums_past_float16_reach_the_epilogue(either_library):
    x, weight = np.full((1, 8, 8, 16), 200, np.float16), np.full((16, 16), 200, np.float16)
    attrs = {"epilogue": Expr.apply(ops.multiply, X, 2.0**-10)}
    kernels = ("cublas", "cudnn") if either_library else (None, None)
    assert (ops.linear_with_epilogue(x, weight, **attrs, kernel=kernels[0]).numpy() == 625).all()
    attrs |= {"data_format": "NHWC", "kernel": kernels[1]}
    got = ops.conv2d_with_epilogue(x, weight[..., None, None], **attrs)
    assert (got.numpy() == 625).all()


@pytest.mark.parametrize("seed", range(24))
def test_narrow_groups(seed):
    rng = np.random.default_rng(seed)
    dtype, (side,) = FLOATS[seed % 4], pick(rng, 2, 7, 1)
    inputs, outputs = [(1, 1), (1, 1), (1, 1), (4, 4), (1, 2), (6, 8), (16, 12)][seed % 7]
    groups = int(rng.choice([96, 35, 70])) // inputs
    x = values(rng, dtype, 1 + seed % 3 * 6, groups * inputs, *pick(rng, 20, 60))
    filter = opreg.constant(values(rng, dtype, groups * outputs, inputs, side, side))
    operands = x, filter, values(rng, dtype, len(filter))
    attrs = {"strides": pick(rng, 1, 3), "dilations": pick(rng, 1, 2), "groups": groups}
    attrs |= {"paddings": pick(rng, 0, 3, 4), "activation": "swish"}
    assert opreg.explain("fused_conv2d", *operands, **attrs).kernel.name == "grouped"
    Case("fused_conv2d", operands, attrs).check()


@pytest.mark.parametrize("seed", range(36))
def test_bands(seed):
    rng, group = np.random.default_rng(seed), (1, 1, 1, 2, 4, 8)[seed % 6]
    dtype, channels = ("float16", "bfloat16")[seed // 6 % 2], 8 * int(rng.integers(1, 20))
    widest = {4: 5 if seed < 18 else 4, 8: 3}.get(group, 7)  # that the registers hold
    window = pick(rng, 1, widest) if seed % 6 else (7, 7)
    x = values(rng, dtype, int(rng.integers(1, 20)), channels, *pick(rng, 7, 80))
    x[0, 1, 3, 3], x[-1, 2, -1, 0], x[0, 5, 0, -1] = np.inf, np.nan, -np.inf
    operands = x, values(rng, dtype, channels, group, *window), values(rng, dtype, channels)
    attrs = {"paddings": pick(rng, 0, 4, 4), "groups": channels // group}
    attrs["strides"] = (1, 1) if seed < 18 else (2, 2) if seed % 6 == 0 else pick(rng, 1, 2)
    if seed % 4 == 1:
        (out,) = Case("fused_conv2d", operands, attrs).run("reference")
        operands += (values(rng, dtype, *out.shape),)
    Case("fused_conv2d", operands, attrs, "banded").check()


@pytest.mark.parametrize("kilobytes", [100, None])
@pytest.mark.parametrize("window", [(4, 4), (5, 11), (5, 13), (6, 1), (7, 7), (8, 3), (9, 1)])
def test_bands_of_tall_and_wide_windows(window, kilobytes, device, monkeypatch, rng):
    """Deep tiles take most of them, unless shared memory is short."""
    if kilobytes:
        monkeypatch.setattr(device, "shared_bytes", kilobytes << 10)
    x = values(rng, "float16", 5 if kilobytes else 6, 40, 21, 45)  # so no plan is shared
    x[0, 1, 3, 3], x[-1, 39, -1, -1] = np.inf, np.nan
    operands = x, values(rng, "float16", 40, 1, *window)
    Case("conv2d", operands, {"paddings": (5, 2, 0, 6), "groups": 40}, "banded").check()


@pytest.mark.parametrize(
    ("side", "stride", "padding"), [(7, 1, 3), (6, 1, 5), (5, 2, 4), (2, 1, 3)]
)
def test_bands_of_tiny_images_in_strips_of_any_length(side, stride, padding, monkeypatch, rng):
    from opreg.backends.cuda import bands

    for _ in range(60):
        monkeypatch.setattr(bands, "PROCESSORS", int(rng.choice([1, 5, 132])))
        batch, channels = int(rng.integers(1, 150)), 8 * int(rng.integers(1, 10))
        x = values(rng, "float16", batch, channels, *pick(rng, 1, 6))
        operands = x, values(rng, "float16", channels, 1, side, side), values(rng, "f", channels)
        attrs = {"strides": stride, "paddings": padding, "groups": channels}
        Case("fused_conv2d", operands, attrs, "banded").check()


@pytest.mark.parametrize("first", ["light", "cudnn"])
@pytest.mark.parametrize("batch", [1, 4])
def test_cudnn_waits_for_a_residual_that_the_launch_before_writes(first, batch, device, rng):
    """Some of its engines read it at once, if the kernel before lets them start early."""
    pytest.importorskip("cudnn")

    def image(*shape):
        return opreg.tensor(values(rng, "float16", *shape) / 8, device=device, layout="NHWC")

    x, y = image(batch, 256, 14, 14), image(batch, 512, 28, 28)
    filters = [opreg.constant(image(1024, channels, 1, 1)) for channels in (256, 512)]
    bias = opreg.constant(opreg.tensor(values(rng, "float32", 1024), device=device))
    residual, out = image(batch, 1024, 14, 14), image(batch, 1024, 14, 14)

    def block():
        ops.subtract(residual, residual, out=residual)
        ops.fused_conv2d(x, filters[0], bias, kernel=first, out=residual)
        attrs = {"strides": 2, "activation": "relu", "kernel": "cudnn"}
        ops.fused_conv2d(y, filters[1], bias, residual, out=out, **attrs)

    block()
    want, replay = out.numpy().copy(), device.record(block)
    for _ in range(50):
        replay()
        np.testing.assert_array_equal(out.numpy(), want)
