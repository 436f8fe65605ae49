"""oneDNN's kernels against Paddle's results, the references and torch."""

import numpy as np
import pytest
import torch
from golden_cases import arrays, check_golden, each_golden_case

import opreg
from opreg import ops
from opreg.ops.fused import ELEMENTWISE_OPS
from opreg.ops.sampling import pick, values
from opreg.testing import assert_close, check_kernel

OPS = [
    *(op.name for op in ELEMENTWISE_OPS),
    *("fused_elementwise", "matmul", "linear", "softmax", "batch_norm"),
    *("conv2d", "fused_conv2d", "conv2d_transpose", "pool2d", "conv3d", "conv_transpose"),
    *("conv2d_with_epilogue", "linear_with_epilogue"),
    *("concat", "reshape", "transpose", "cast", "nearest_interp", "bilinear_interp"),
]
# Adaptive pooling with cells of unequal size, which the library does not have.
REFUSED = {"pool2d_06", "pool2d_16", "pool2d_17"}


@each_golden_case
def test_golden(case, layout):
    is_ours = case["op"] in OPS and arrays(case, "inputs")[0].dtype == np.float32
    if case["case"] in REFUSED:
        with pytest.raises(opreg.KernelNotFoundError, match="adaptive"):
            check_golden(case, "onednn")
    with opreg.options(fallback="error" if is_ours and case["case"] not in REFUSED else "allow"):
        check_golden(case, "onednn")


def test_its_other_ops_are_those_that_the_host_backends_share():
    kernels = opreg.kernels(backend="onednn")
    own = {each.op for each in kernels if ".host." not in each.function.__module__}
    assert own == set(OPS)


@pytest.mark.parametrize("op", OPS)
def test_every_kernel_matches_the_reference(op):
    assert check_kernel(op, "onednn", effort="quick") > 0


def random_window_call(op, rng):
    groups = int(rng.choice([1, 1, 1, 2, 3, 17]))
    inputs, outputs = rng.choice([1, 1, 3, 4, 8, 17], 2).tolist()
    kernel, strides, pads = pick(rng, 1, 5), pick(rng, 1, 4), pick(rng, 0, 4, 4)
    x = values(rng, "f", *pick(rng, 1, 2, 1), groups * inputs, *pick(rng, 1, 14))
    if op == "pool2d":
        pads = [min(pad, kernel[at // 2] - 1) for at, pad in enumerate(pads)]
        kind = {"pooling_type": str(rng.choice(["max", "avg"])), "ceil_mode": rng.random() < 0.6}
        return (x, kernel, strides, pads), {**kind, "exclusive": rng.random() < 0.3}
    attrs = {"strides": strides, "paddings": pads, "dilations": pick(rng, 1, 2), "groups": groups}
    shape = (groups * outputs, inputs) if op == "fused_conv2d" else (groups * inputs, outputs)
    return (x, values(rng, "f", *shape, *kernel), values(rng, "f", groups * outputs)), attrs


def random_broadcast_call(op, rng):
    shape = np.array([2, rng.choice([1, 8, 17]), *pick(rng, 1, 5)])
    x, y = (np.where(rng.random(4) < share, 1, shape) for share in rng.permutation([0.1, 0.5]))
    layouts = rng.choice(["PLAIN", "NHWC", "nChw8c", "nChw16c"], 2)
    pairs = zip((x, y), layouts, strict=True)
    return [opreg.tensor(values(rng, "f", *size), layout=each) for size, each in pairs], {}


@pytest.mark.parametrize("op", ["fused_conv2d", "conv2d_transpose", "pool2d", "add", "divide"])
def test_random_geometry(op, layout):
    rng, checked = np.random.default_rng(len(layout)), 0
    while checked < 40:
        make = random_broadcast_call if op in ("add", "divide") else random_window_call
        inputs, attrs = make(op, rng)
        try:
            want = opreg.dispatch(op, *inputs, **attrs, backend="reference")
        except ValueError:
            continue
        assert_close(opreg.dispatch(op, *inputs, **attrs, backend="onednn"), want)
        checked += 1


@pytest.mark.parametrize("arriving", ["PLAIN", "NHWC", "nChw8c", "nChw16c"])
def test_resizing_by_whole_factors(arriving, rng):
    for _ in range(10):
        x = values(rng, "f", 2, rng.choice([16, 19]), *pick(rng, 1, 40))
        x.flat[rng.integers(x.size, size=30)] = rng.choice([np.nan, np.inf, -np.inf, 1e-40], 30)
        for mode, factors in (("nearest", [1, 2, 4, 5]), ("bilinear", [1, 2, 4, 8])):
            size = (x.shape[2:] * rng.choice(factors, 2)).tolist()
            want = torch.nn.functional.interpolate(torch.tensor(x), size, mode=mode).numpy()
            with opreg.use("onednn"), opreg.options(fallback="error"):
                got = opreg.dispatch(f"{mode}_interp", opreg.tensor(x, layout=arriving), size=size)
            np.testing.assert_allclose(got.numpy(), want, 0, 1e-5 * (mode == "bilinear"))


def test_one_channel_mean_clipped_by_ceil_mode(layout):
    x = values(np.random.default_rng(0), "f", 1, 1, 15, 9)
    got = ops.pool2d(x, 5, (1, 3), 0, True, False, pooling_type="avg", backend="onednn")
    assert_close(got, torch.nn.functional.avg_pool2d(torch.tensor(x), 5, (1, 3), ceil_mode=True))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("size", "strides", "pads"), [(4, 2, 1), (2, 2, 0), (6, (2, 3), (0, 3, 2, 1))]
)
def test_subpixel_deconvolution(dtype, size, strides, pads):
    rng = np.random.default_rng(1)
    inputs = [values(rng, dtype, *shape) for shape in ((2, 19, 5, 7), (19, 3, size, size), (3,))]
    got = ops.conv2d_transpose(*inputs, strides, pads, backend="onednn", kernel="subpixel")
    assert_close(got, ops.conv2d_transpose(*inputs, strides, pads, backend="reference"))


@pytest.mark.parametrize(
    ("inputs", "outputs", "size"), [(512, 16, 4), (1024, 64, 8), (256, 128, 8)]
)
def test_wide_layers_whose_channels_the_library_takes_in_chunks(layout, inputs, outputs, size, rng):
    shapes = (1, inputs, size, size), (inputs, outputs, 4, 4), (outputs,)
    x, filter, bias = (torch.tensor(values(rng, "f", *shape)) for shape in shapes)
    got = ops.conv2d_transpose(x, filter, bias, 2, 1, backend="onednn")
    assert_close(
        got, torch.conv_transpose2d(x.double(), filter.double(), bias.double(), 2, 1).float()
    )
    want = torch.conv2d(x, filter.transpose(0, 1), bias, 2, 1)
    got = ops.fused_conv2d(x, filter.transpose(0, 1), bias, want, 2, 1, backend="onednn")
    assert_close(got, 2 * want)


@pytest.mark.parametrize("arriving", ["NCHW", "NHWC", "nChw16c"])
def test_moves_keep_every_bit_of_bfloat16(arriving):
    bits = np.arange(2**16, dtype="u2").reshape(1, 32, 32, 64)
    x = opreg.tensor(bits.view(opreg.bfloat16), layout=arriving)
    with opreg.use("onednn"):
        moved = ops.transpose(ops.reshape(ops.concat([x, x], 1), (2, 32, 32, 64)), (0, 2, 3, 1))
    np.testing.assert_array_equal(moved.numpy().view("u2")[1:], bits.transpose(0, 2, 3, 1))


def test_relu_keeps_nan():
    got = ops.relu(np.float32([np.nan, -1, 2]), backend="onednn")
    np.testing.assert_array_equal(got, [np.nan, 0, 2])


@pytest.mark.parametrize("activation", ["relu", "relu6"])
@pytest.mark.parametrize("has_residual", [False, True])
def test_a_fused_clamp_keeps_nan_in_bfloat16(activation, has_residual):
    x = np.array([np.nan, -1, 2, 9], opreg.bfloat16).reshape(1, 1, 1, 4)
    filter, residual = np.ones((1, 1, 1, 1), x.dtype), np.zeros_like(x) if has_residual else None
    layer = opreg.capture(
        lambda x: ops.fused_conv2d(x, filter, None, residual, activation=activation)
    )
    for _ in range(4):
        got = layer(x).numpy().astype("f").ravel()
        np.testing.assert_array_equal(got, [np.nan, 0, 2, 6 if activation == "relu6" else 9])


def test_nan_loses_a_max_pool(layout):
    x = np.float32([np.nan, 1, 2, np.nan, -np.inf, -5]).reshape(1, 1, 1, 6)
    assert ops.pool2d(x, (1, 2), 2, backend="onednn").numpy().ravel().tolist() == [1, 2, -5]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("inputs", [3, 20])
def test_a_batch_too_large_for_the_cache(layout, dtype, inputs, rng):
    shapes = (23, inputs, 50, 50), (40, inputs, 1, 1), (40,), (23, 40, 50, 50)
    arrays = [values(rng, dtype, *shape) for shape in shapes]
    x, filter, bias, residual = (torch.tensor(array.astype("d")) for array in arrays)
    got = ops.fused_conv2d(*arrays, activation="relu", backend="onednn")
    assert_close(got, (torch.conv2d(x, filter, bias) + residual).relu().numpy().astype(dtype))
    pooled = ops.pool2d(arrays[3], 2, 2, backend="onednn")
    assert_close(pooled, torch.max_pool2d(residual, 2).numpy().astype(dtype))
