"""Convolutions of NCHW images: directly on the planes, or through NHWC."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import opreg
from opreg import ops


def expected(x, filter, bias, strides, pads, dilations, groups):
    x, filter, bias = (torch.from_numpy(each).double() for each in (x, filter, bias))
    padded = functional.pad(x, (*pads[2:], *pads[:2]))
    return functional.conv2d(padded, filter, bias, strides, 0, dilations, groups).numpy()


@pytest.mark.parametrize("seed", range(12))
def test_a_depthwise_3x3_filter_on_planes(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.choice([3, 9, 64, 65, 131]), rng.integers(5, 70)
    shapes = (2, 3, height, width), (3, 1, 3, 3), (3,)
    x, filter, bias = (rng.standard_normal(shape, np.float32) for shape in shapes)
    strides, pads = (1, int(rng.integers(1, 4))), rng.integers(0, 5, 4).tolist()
    dilations = 1, int(rng.integers(1, 3))
    attrs = {"strides": strides, "paddings": pads, "dilations": dilations, "groups": 3}
    got = ops.fused_conv2d(
        x, filter, bias, activation="relu", backend="cpu", kernel="depthwise", **attrs
    )
    want = expected(x, filter, bias, strides, pads, dilations, 3).clip(0)
    np.testing.assert_allclose(got.numpy(), want, atol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "size", "groups"), [("minimal_filtering", 3, 1), ("tiled", 1, 1), ("tiled", 5, 64)]
)
def test_a_kernel_for_nhwc_leaves_the_planes_as_planes(kernel, size, groups):
    rng = np.random.default_rng(0)
    shapes = (2, 64, 40, 40), (64, 64 // groups, size, size), (64,), (2, 64, 40, 40)
    x, filter, bias, residual = (rng.standard_normal(shape, np.float32) for shape in shapes)
    attrs = {"paddings": size // 2, "groups": groups, "backend": "cpu"}
    with opreg.trace() as trace:
        got = ops.fused_conv2d(x, opreg.constant(filter), bias, residual, **attrs)
    assert (trace.calls[0].kernel, got.layout) == (kernel, "NCHW")
    want = expected(x, filter, bias, 1, [size // 2] * 4, 1, groups) + residual
    np.testing.assert_allclose(got.numpy(), want, atol=1e-5 * abs(want).max())
