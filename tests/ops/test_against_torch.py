"""The references of the ops that have no recorded cases, against torch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import opreg
from opreg.ops.activation import ACTIVATIONS
from opreg.ops.sampling import pick, values
from opreg.testing import assert_close

TORCH_NAMES = {"swish": "silu", "hard_swish": "hardswish", "hard_sigmoid": "hardsigmoid"}


def reference(op, *inputs, **attrs):
    return opreg.dispatch(op, *inputs, **attrs, backend="reference")


@pytest.mark.parametrize("op", ACTIVATIONS)
def test_activations_alone_and_fused(op, rng):
    activate = getattr(functional, TORCH_NAMES.get(op, op))
    shapes = (2, 4, 5, 5), (6, 2, 3, 3), (6,), (2, 6, 3, 3)
    x, filter, bias, residual = (torch.tensor(values(rng, "d", *shape)) for shape in shapes)
    assert_close(reference(op, 5 * x), activate(5 * x))
    got = reference("fused_conv2d", x, filter, bias, residual, groups=2, activation=op)
    assert_close(got, activate(torch.conv2d(x, filter, bias, groups=2) + residual))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_interpolation(dtype, rng):
    for _ in range(40):
        x, size = torch.tensor(values(rng, dtype, 2, 2, *pick(rng, 1, 30))), pick(rng, 1, 60)
        assert_close(reference("nearest_interp", x, size), functional.interpolate(x, size))
        for align in (False, True):
            want = functional.interpolate(x, size, mode="bilinear", align_corners=align)
            assert_close(reference("bilinear_interp", x, size, align), want)


def test_linear(rng):
    x, weight, bias = (torch.tensor(values(rng, "d", *s)) for s in ((2, 3, 4), (4, 5), (5,)))
    assert_close(reference("linear", x, weight, bias), functional.linear(x, weight.T, bias))


@pytest.mark.parametrize("col_format", ["CFO", "OCF"])
def test_col2im_is_the_adjoint_of_im2col(col_format, rng):
    attrs = {
        "strides": (1, 2),
        "paddings": (0, 2, 1, 0),
        "dilations": (3, 1),
        "col_format": col_format,
    }
    image = values(rng, "d", 3, 9, 8)
    col = reference("im2col", image, (3, 2), **attrs).numpy()
    other = values(rng, "d", *col.shape)
    back = reference("col2im", other, (9, 8), **attrs).numpy()
    assert (col * other).sum() == pytest.approx((image * back).sum())


def test_nan_in_pools():
    line = np.float32([np.nan, 1, 2, 1, np.nan, 3, 3]).reshape(1, 1, 1, 7)
    assert reference("right_pool", line)[1].numpy().ravel().tolist() == [0] * 7
    assert reference("left_pool", line)[1].numpy().ravel().tolist() == [6] * 7
    assert reference("max_pool2d_v2", line, (1, 2))[1].numpy().ravel().tolist() == [
        1,
        2,
        2,
        3,
        5,
        5,
    ]
