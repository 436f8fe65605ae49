"""Shapes that are large enough to be cut into tiles and shared between threads."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn import functional

import opreg
from opreg import ops
from opreg.ops.corner_pooling import SCANS
from opreg.ops.sampling import channels_last, pick, values
from opreg.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

each_format = pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])


@pytest.fixture
def normal(rng):
    return lambda *shape: torch.from_numpy(values(rng, np.float32, *shape))


def given(image, data_format):
    array = image.detach().numpy()
    return channels_last(array) if data_format == "NHWC" else array


@each_format
@pytest.mark.parametrize(
    ("shape", "filter_shape", "stride", "padding", "dilation", "groups"),
    [
        ((2, 33, 41, 37), (35, 33, 3, 3), 1, 1, 1, 1),
        ((1, 3, 97, 150), (20, 3, 7, 7), 2, 3, 1, 1),
        ((3, 70, 29, 31), (50, 70, 1, 1), 1, 0, 1, 1),
        ((1, 300, 7, 7), (77, 300, 3, 3), 1, 1, 1, 1),
        ((2, 40, 30, 100), (24, 10, 2, 5), (1, 3), (0, 7), (3, 2), 4),
        ((2, 48, 30, 30), (36, 16, 1, 1), 1, 0, 1, 3),
        ((2, 35, 140, 45), (35, 1, 3, 5), (2, 1), 2, 1, 35),
        ((1, 4, 2, 9000), (8, 4, 2, 9), 1, (0, 4), 1, 1),
    ],
)
def test_fused_conv2d(normal, data_format, shape, filter_shape, stride, padding, dilation, groups):
    x, filter, bias = normal(*shape), normal(*filter_shape), normal(filter_shape[0])
    sums = functional.conv2d(x, filter, bias, stride, padding, dilation, groups)
    residual = normal(*sums.shape)
    inputs = (given(x, data_format), opreg.constant(filter), bias, given(residual, data_format))
    attrs = (stride, padding, "EXPLICIT", dilation, groups, data_format)
    for name, activation in (("relu", functional.relu), ("gelu", functional.gelu)):
        got = ops.fused_conv2d(*inputs, *attrs, name)
        assert_close(got, given(activation(sums + residual), data_format))


@each_format
@pytest.mark.parametrize(
    ("shape", "filter_shape", "stride", "padding", "extra", "groups", "dilation"),
    [
        ((3, 64, 32, 32), (64, 3, 4, 4), 2, 1, 0, 1, 1),
        ((1, 70, 5, 4), (70, 101, 4, 4), 2, 1, 1, 1, 1),
        ((1, 18, 90, 150), (18, 13, 3, 2), (3, 1), (4, 0), (2, 0), 2, (5, 2)),
        ((2, 20, 40, 37), (20, 1, 3, 3), 2, 1, 1, 20, 1),
        ((1, 9, 60, 50), (9, 30, 2, 1), (5, 4), 0, (4, 3), 1, 1),
    ],
)
def test_conv2d_transpose(
    normal, data_format, shape, filter_shape, stride, padding, extra, groups, dilation
):
    x, filter, bias = normal(*shape), normal(*filter_shape), normal(filter_shape[1] * groups)
    want = functional.conv_transpose2d(x, filter, bias, stride, padding, extra, groups, dilation)
    attrs = {"groups": groups, "dilations": dilation, "data_format": data_format}
    got = ops.conv2d_transpose(given(x, data_format), filter, bias, stride, padding, extra, **attrs)
    assert_close(got, given(want, data_format))


@each_format
def test_a_convolution_with_over_2_to_the_31_entries_in_im2col(data_format):
    size, kernel = 1500, 32
    assert (size - kernel + 1) ** 2 * kernel**2 > 2**31
    rng = np.random.default_rng(0)
    x = rng.integers(-4, 5, (1, 1, size, size)).astype(np.float32)
    filter = np.ones((2, 1, kernel, kernel), np.float32)
    filter[1] = -1
    sums = np.pad(x[0, 0].astype(np.int64), (1, 0)).cumsum(0).cumsum(1)
    rows = sums[kernel:] - sums[:-kernel]
    boxes = rows[:, kernel:] - rows[:, :-kernel]
    want = torch.from_numpy(np.stack([boxes, -boxes])[None].astype(np.float32))
    image = opreg.tensor(x, layout=data_format)
    kernel_of_layout = next(
        k
        for k in opreg.kernels("conv2d", "cpu")
        if (k.name, k.layout) == ("im2col_gemm", data_format)
    )

    ops.conv2d(x[..., :40, :40], filter, kernel=kernel_of_layout)  # compiling is not measured
    tracemalloc.start()
    got = ops.conv2d(image, filter, kernel=kernel_of_layout)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * want.numpy().nbytes
    np.testing.assert_array_equal(got.numpy(), want.numpy())


@each_format
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1), (3, 1, 1), (5, 3, 2)])
def test_pools(normal, data_format, window):
    x = normal(3, 19, 75, 101).requires_grad_()
    want, indices = functional.max_pool2d(x, *window, return_indices=True)
    out, saved_idx = ops.max_pool2d_v2(given(x, data_format), *window, data_format)
    np.testing.assert_array_equal(out.numpy(), given(want, data_format))
    np.testing.assert_array_equal(saved_idx.numpy(), given(indices, data_format))

    want.backward(grad := normal(*want.shape))
    inputs = (given(x, data_format), out, saved_idx, given(grad, data_format))
    assert_close(ops.max_pool2d_v2_grad(*inputs, *window, data_format), given(x.grad, data_format))

    mean = ops.pool2d(inputs[0], *window, False, False, data_format, "avg")
    assert_close(mean, given(functional.avg_pool2d(x, *window), data_format))


@pytest.mark.parametrize("name", SCANS)
@each_format
def test_corner_pools(normal, name, data_format):
    axis, backwards = SCANS[name]
    x, flip = normal(2, 19, 83, 101).requires_grad_(), [axis] if backwards else []
    want = x.flip(flip).cummax(axis).values.flip(flip)
    want.backward(grad := normal(*x.shape))
    image = opreg.tensor(x.detach(), layout=data_format)
    out, max_map = opreg.dispatch(name, image)
    np.testing.assert_array_equal(out.numpy(), want.detach().numpy())
    x_grad = opreg.dispatch(f"{name}_grad", image, max_map, opreg.tensor(grad, layout=data_format))
    assert_close(x_grad, x.grad.numpy())


@pytest.mark.parametrize("seed", range(8))
def test_patches(normal, seed):
    rng = np.random.default_rng(seed)
    x = normal(2, 5, *pick(rng, 90, 200))
    kernel, strides, paddings, dilations = (pick(rng, low, 3) for low in (2, 1, 0, 1))
    col = functional.unfold(x, kernel, dilations, paddings, strides)
    image = functional.fold(col, x.shape[2:], kernel, dilations, paddings, strides).numpy()
    window = (strides, paddings, dilations)
    np.testing.assert_array_equal(ops.unfold(x, kernel, *window).numpy(), col.numpy())
    assert_close(ops.fold(col, x.shape[2:], kernel, *window), image)

    ocf = ops.im2col(given(x[0], "NHWC"), kernel, *window, "OCF", "NHWC")
    np.testing.assert_array_equal(ocf.numpy().reshape(-1, col.shape[1]).T, col[0].numpy())
    assert_close(ops.col2im(ocf, x.shape[2:], *window, "OCF"), image[0])


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_supporting_ops(normal, layout):
    x, (mean, scale, bias), variance = normal(3, 21, 70, 67), normal(3, 21), normal(21).exp()
    image = opreg.tensor(x, layout=layout)
    normalized = functional.batch_norm(x, mean, variance, scale, bias)
    pairs = [
        (ops.batch_norm(image, mean, variance, scale, bias), normalized),
        (ops.softmax(image, 1), x.softmax(1)),
        (ops.softmax(image, 3), x.softmax(3)),
        (ops.swish(image), functional.silu(x)),
        (ops.multiply(image, image), x * x),
        (ops.subtract(image, scale[:, None, None]), x - scale[:, None, None]),
        (ops.divide(3, image), 3 / x),
        (ops.concat([image, image], 1), torch.cat([x, x], 1)),
        (ops.nearest_interp(image, (99, 50)), functional.interpolate(x, (99, 50))),
        (
            ops.bilinear_interp(image, (140, 134)),
            functional.interpolate(x, (140, 134), mode="bilinear"),
        ),
    ]
    for got, want in pairs:
        assert got.layout == layout
        assert_close(got, want.numpy())
    assert_close(ops.transpose(image, (3, 0, 2, 1)), x.permute(3, 0, 2, 1).numpy())
