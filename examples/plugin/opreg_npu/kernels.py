"""Three kernels, which are enough for a residual block."""

from typing import Any

import numpy as np

from opreg import Arg, Context, register_kernel
from opreg.ops import convolution, windows
from opreg_npu import NpuArray

BLOCK = 32


@register_kernel("relu", "npu", layout="ELEMENTWISE", dtypes=["float32"])
def relu(ctx: Context, x: NpuArray) -> NpuArray:
    out = ctx.output()
    np.maximum(x.memory, 0, out=out.memory)
    return out


@register_kernel("add", "npu", layout="ELEMENTWISE", dtypes=["float32"])
def add(ctx: Context, x: NpuArray, y: NpuArray) -> NpuArray:
    out = ctx.output()
    np.add(x.memory, y.memory, out=out.memory)
    return out


def _in_blocks(array: NpuArray) -> np.ndarray:
    """Pad the channel axes of a filter or a bias to whole blocks."""
    spare = [(0, -size % BLOCK if axis < 2 else 0) for axis, size in enumerate(array.shape)]
    return np.pad(array.memory, spare)


def _dense_with_relu_only(ctx: Context, *specs: Any, **attrs: Any) -> str | None:
    if attrs["groups"] > 1:
        return "has no grouped convolution"
    return None if attrs.get("activation") in (None, "relu") else "fuses no activation but relu"


_KEY = {"layout": "nChw32c", "dtypes": ["float32"], "args": {"filter": Arg(layout="PLAIN")}}


@register_kernel("conv2d", "npu", supports=_dense_with_relu_only, **_KEY)
@register_kernel("fused_conv2d", "npu", supports=_dense_with_relu_only, **_KEY)
def convolve(
    ctx: Context,
    input: NpuArray,
    filter: NpuArray,
    bias: NpuArray | None = None,
    residual: NpuArray | None = None,
    **attrs: Any,
) -> NpuArray:
    out = ctx.output()
    total, image = (
        np.moveaxis(array.memory, -1, 2) for array in (out, input)
    )  # [N, C/32, 32, H, W]
    weights = ctx.derived("filter", _in_blocks)
    weights = weights.reshape(*total.shape[1:3], *image.shape[1:3], *filter.shape[2:])
    total[...] = 0 if bias is None else ctx.derived("bias", _in_blocks).reshape(-1, BLOCK, 1, 1)
    window_axes = convolution.window_axes(image.shape[3:], filter, attrs)
    for i, j, holding, pixels in windows.taps(window_axes, total.shape[3:]):
        total[holding] += np.einsum("nbchw,aobc->naohw", image[pixels], weights[..., i, j])
    if residual is not None:
        np.add(out.memory, residual.memory, out=out.memory)
    if attrs.get("activation"):
        np.maximum(out.memory, 0, out=out.memory)
    return out
