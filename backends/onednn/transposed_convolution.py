"""Transposed convolution."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opreg import Arg, Context, Key, Layout, Spec, ops
from opreg.backends.host.tiled.convolutions import ByPhase, transposed_convolution
from opreg.backends.host.winograd import PROPERTIES, Problem, best_tiling
from opreg.backends.host.winograd.filtering import Filtering
from opreg.backends.onednn.convolving import convolution_kernel, describer, grouped
from opreg.backends.onednn.epilogue import WithEpilogue
from opreg.backends.onednn.kernel import (
    FAST_LAYOUTS,
    Operand,
    PreparedPrimitive,
    Role,
    Run,
    kernel,
    require_modest,
)
from opreg.backends.onednn.library import Refused, Slot, dnnl
from opreg.backends.onednn.memory import Memory
from opreg.backends.onednn.primitive import reorder
from opreg.backends.onednn.threads import library_threads
from opreg.layouts import NHWC, strides_of
from opreg.op import Attrs, Expr

_FEW_CHANNELS = 4
_BIASED = Expr.apply(ops.add, Expr.input(0), Expr.input(1))


def _arguments(name: str, spec: Spec, attrs: Attrs, key: Key) -> Arg:
    rounds = name != "out" and attrs["mkldnn_data_type"] == "bfloat16"
    return Arg("bfloat16" if rounds else None, "PLAIN" if name == "filter" else None)


@convolution_kernel(
    "conv2d_transpose", needs_openmp=True, **PROPERTIES
)  # first, to win where it accepts
def minimal_filtering(ctx: Context, x: Spec, filter: Spec, bias: Spec | None, **attrs: Any) -> Run:
    """The output pixels at one offset within the stride are a convolution with stride 1."""
    strides = down, across = attrs["strides"]
    top, left = attrs["paddings"][::2]
    taps = filter.shape[2] // down
    if taps not in (2, 3) or filter.shape[2:] != (taps * down, taps * across):
        raise Refused("is for filters of two or three times the stride")
    if attrs["mkldnn_data_type"] != "float32":
        raise Refused("has no bfloat16 mode")
    padding, crop = (taps - 1 - top // down, taps - 1 - left // across), (top % down, left % across)
    problem = Problem(
        x, ctx.outputs[0], dnnl.threads, taps, padding, strides, crop, ByPhase(strides)
    )
    tiling = best_tiling(ctx, problem, filter, attrs)
    require_modest([x, problem.out], strides, attrs["paddings"])
    return Filtering(
        library_threads(), tiling, partial(deconvolution, ctx, x, filter, bias, **attrs)
    )


@convolution_kernel("conv2d_transpose", ["NHWC"], needs_openmp=True, **PROPERTIES)
def tiled(ctx: Context, x: Spec, filter: Spec, bias: Spec | None, **attrs: Any) -> Run:
    if attrs["mkldnn_data_type"] != "float32":
        raise Refused("has no bfloat16 mode")
    return transposed_convolution(ctx, x, filter, bias, attrs)


@kernel("conv2d_transpose", ["NHWC"], follows_option=True, args=_arguments)
def subpixel(ctx: Context, x: Spec, filter: Spec, bias: Spec | None, **attrs: Any) -> Run:
    """For an image's few colours, which would leave most vector lanes idle.

    The output pixels at one offset within the stride are a plain convolution of `x`. So all offsets
    are computed at once, as channels, and then interleaved.
    """
    out, strides = ctx.outputs[0], attrs["strides"]
    (batch, colours, *_), (sh, sw), (kh, kw) = out.shape, strides, filter.shape[2:]
    if colours > _FEW_CHANNELS or attrs["groups"] > 1 or attrs["dilations"] != (1, 1):
        raise Refused(f"is for up to {_FEW_CHANNELS} output channels, ungrouped and undilated")
    if kh % sh or kw % sw or sh * sw == 1 or any(attrs["output_padding"]):
        raise Refused("needs strides above 1 that divide the kernel, and no output padding")
    require_modest([x, out], strides, attrs["paddings"])
    (th, tw), channels = (kh // sh, kw // sw), sh * sw * colours
    rows, columns = x.shape[2] + th - 1, x.shape[3] + tw - 1

    def repeated(values: np.ndarray) -> np.ndarray:
        return np.tile(values, sh * sw)

    weights = Spec((channels, x.shape[1], th, tw), filter.dtype)
    inputs = [
        Operand(Slot.SRC, "x", x),
        Operand(Slot.WEIGHTS, "filter", weights, Role.WEIGHTS, ByPhase(strides)),
        bias and Operand(Slot.BIAS, "bias", Spec((channels,), bias.dtype), Role.FLOAT32, repeated),
    ]
    window = {"strides": (1, 1), "dilations": (1, 1), "paddings": (th - 1, th - 1, tw - 1, tw - 1)}
    offsets = Spec((batch, channels, rows, columns), out.dtype, NHWC)
    convolve = PreparedPrimitive(describer("convolution", window), inputs, offsets, FAST_LAYOUTS)

    stacked = Spec((batch, rows, columns, sh, sw * colours), out.dtype).transposed((0, 1, 3, 2, 4))
    interleave = reorder(Memory.of(stacked), Memory.of(Spec(stacked.shape, out.dtype)))
    padded = Spec((batch, colours, rows * sh, columns * sw), out.dtype, NHWC)
    steps, (top, left) = strides_of(padded.shape, NHWC), attrs["paddings"][::2]
    crop = reorder(Memory.strided(out.shape, out.dtype, steps), Memory.of(out)).into
    corner = (top * steps[2] + left * steps[3]) * out.dtype.itemsize

    def run(ctx: Context, *arrays: Any) -> np.ndarray:
        planes = convolve.into(ctx.empty(offsets.physical_shape, out.dtype), ctx, arrays)
        crop(interleave(planes)[corner:], result := ctx.output())
        return result

    return run


@convolution_kernel("conv2d_transpose", args=_arguments)
def deconvolution(ctx: Context, x: Spec, filter: Spec, bias: Spec | None, **attrs: Any) -> Run:
    return deconvolving(ctx, x, filter, bias, attrs, FAST_LAYOUTS)


def deconvolving(
    ctx: Context, x: Spec, filter: Spec, bias: Spec | None, attrs: Attrs, layouts: Sequence[Layout]
) -> Run:
    """By the library's own primitive, in any rank. It may reorder through `layouts`."""
    out = ctx.outputs[0]
    require_modest([x, out], attrs["strides"], attrs["paddings"], attrs["dilations"])
    weights = grouped(filter, attrs["groups"])
    channels = (1, 0) if weights.ndim == x.ndim else (0, 2, 1)
    outputs_first = *channels, *range(len(channels), weights.ndim)
    inputs = [
        Operand(Slot.SRC, "x", x),
        Operand(Slot.WEIGHTS, "filter", weights.transposed(outputs_first), Role.WEIGHTS),
    ]
    describe = describer("deconvolution", attrs)
    if bias is None:
        return PreparedPrimitive(describe, inputs, out, layouts)
    # The bias is added afterwards. Left to oneDNN 3.2, it is added once per tap in some strided
    # cases with many channels, and in grouped ones takes up to 20 times as long as the convolution.
    run = WithEpilogue(
        lambda dtype: PreparedPrimitive(describe, inputs, out._replace(dtype=dtype), layouts),
        _BIASED,
        [Spec((out.shape[1], *[1] * (x.ndim - 2)), bias.dtype)],
        out,
    )
    return lambda ctx, x, filter, bias: run(ctx, x, filter, None, bias)
