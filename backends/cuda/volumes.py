"""Convolution and pooling over three axes, and the windows that their planar ops cannot express."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from opreg import Arg, Context, Declined, Key, Layout, Spec
from opreg.backends.cuda.epilogues import Epilogue
from opreg.backends.cuda.language import (
    Divisor,
    Fixed,
    Pointer,
    Value,
    divisor,
    inline,
    inside,
    like,
    split,
)
from opreg.backends.cuda.launching import Run, kernel, prepare, runner
from opreg.backends.cuda.products import Product, prepare_product
from opreg.backends.cuda.striding import Dimension
from opreg.backends.cuda.tiles import Axis, axis_of
from opreg.dtypes import is_inexact, sum_dtype
from opreg.layouts import PLAIN
from opreg.ops import nd_windows
from opreg.ops.nd_convolution import is_conv2d_transpose
from opreg.ops.nd_pooling import pool2d_attrs
from opreg.ops.reduction import lowest_and_highest

LONG_SUM = 256  # from this many terms on, it is taken in float64


class Extent(NamedTuple):
    axis: Axis
    windows: Divisor
    taps: Divisor
    after: int


Extents = tuple[Extent, ...]  # innermost first


class Patches(NamedTuple):
    """A row of the left factor is an output cell, and its columns are the taps and the channels."""

    extents: Extents
    channels: int
    group_channels: Divisor
    is_transposed: Fixed


def _extents(x: Spec, window: Sequence[int], out: Spec, attrs: Any) -> Extents:
    window_axes = zip(
        nd_windows.window_axes(x.shape[2:], tuple(window), attrs), out.shape[2:], strict=True
    )
    return tuple(
        Extent(axis_of(along, count), divisor(count), divisor(along.kernel), along.after)
        for along, count in window_axes
    )[::-1]


@inline
def _patch_element(patches: Patches, row: int, k: int) -> tuple[int, bool]:
    taps, at = split(k, patches.group_channels)
    step, is_real = like(0, patches.channels), True
    for extent in patches.extents:
        axis = extent.axis
        (row, window), (taps, tap) = split(row, extent.windows), split(taps, extent.taps)
        place = window * axis.stride + tap * axis.dilation - axis.before
        if patches.is_transposed:
            reached = window + axis.before - tap * axis.dilation
            place, missed = split(max(reached, 0), axis.by_stride)
            is_real &= (reached >= 0) & (missed == 0)
        at, step, is_real = at + place * step, step * axis.size, is_real & inside(place, axis.size)
    return at + row * step, is_real


def _channels_last(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    if name == "bias" or (name, "output_padding" in attrs) == ("filter", True):
        return None
    return Arg(layout=PLAIN.transposed((0, spec.ndim - 1, *range(1, spec.ndim - 1))))


def _prepare_convolution(ctx: Context, x: Spec, filter: Spec, attrs: Any) -> Run:
    (out,), groups = ctx.outputs, attrs["groups"]
    inputs, outputs = x.shape[1] // groups, out.shape[1] // groups
    extents, depth = _extents(x, filter.shape[2:], out, attrs), prod(filter.shape[2:]) * inputs
    patches = Patches(extents, x.shape[1], divisor(inputs), Fixed("output_padding" in attrs))
    rows = out.size // out.shape[1]
    product = Product(rows, outputs, depth, 1, depth, out.shape[1], outputs, inputs)
    batches, epilogue = [Dimension(groups, inputs, outputs * depth)], Epilogue.of(ctx, attrs)
    return prepare_product(ctx, x, (_patch_element, patches), product, batches, epilogue)


@kernel("conv3d", name="implicit_gemm", args=_channels_last)
def convolve(ctx: Context, input: Spec, filter: Spec, bias: Spec | None, **attrs: Any) -> Run:
    return _prepare_convolution(ctx, input, filter, attrs)


@kernel("conv_transpose", name="implicit_gemm", args=_channels_last)
def spread(ctx: Context, x: Spec, filter: Spec, bias: Spec | None, **attrs: Any) -> Run:
    if is_conv2d_transpose(x, filter, attrs):
        raise Declined("leaves this call to conv2d_transpose")
    run, groups = _prepare_convolution(ctx, x, filter, attrs), attrs["groups"]
    shape = groups, filter.shape[0] // groups, filter.shape[1], prod(filter.shape[2:])
    turn = ctx.device.prepare_reorder(Spec(shape, filter.dtype), Layout("acdb", (0, 2, 3, 1)))
    return lambda ctx, x, filter, bias: run(ctx, x, ctx.derived("filter", turn), bias)


@inline
def _pool(
    item: int,
    x: Pointer,
    out: Pointer,
    indices: Pointer,
    extents: Extents,
    sizes: tuple[int, int],
    start: Value,
    is_average: int,
    is_exclusive: int,
) -> None:
    """`sizes` are those of a window and of a channel."""
    total, winner, count = start, -1, 0
    for each in range(sizes[0]):
        channel, taps, at, step, is_real, is_counted = item, each, 0, 1, True, True
        for extent in extents:
            axis = extent.axis
            channel, window = split(channel, extent.windows)
            taps, tap = split(taps, extent.taps)
            place = window * axis.stride + tap * axis.dilation - axis.before
            is_real &= 0 <= place < axis.size
            is_counted &= place < axis.size + extent.after
            at, step = at + place * step, step * axis.size
        count += is_real if is_exclusive else is_counted
        if is_real:
            value = like(start, x[channel * sizes[1] + at])
            if is_average:
                total = like(start, total + value)
            elif (winner < 0) | (value > total) | ((total != total) & (value == value)):
                total, winner = value, at
    out[item] = like(start, total / like(start, count)) if is_average else total
    if indices is not None:
        indices[item] = winner


@kernel("pool", "max_pool_with_indices", name="general")
def pool(ctx: Context, x: Spec, **attrs: Any) -> Run:
    (out, *indices), window = ctx.outputs, attrs["kernel_size"]
    if not indices and pool2d_attrs(x, attrs) is not None:
        raise Declined("leaves this call to pool2d")
    is_average = attrs.get("pooling_type") == "avg"
    loser = np.nan if is_inexact(x.dtype) else lowest_and_highest(x.dtype)[0]
    start = sum_dtype(x.dtype).type(loser)
    if is_average:
        start = (np.float64 if prod(window) >= LONG_SUM else type(start))(0)
    pointers = x.dtype, x.dtype, indices[0].dtype if indices else None
    form = _extents(x, window, out, attrs), (prod(window), prod(x.shape[2:])), start
    flags = Fixed(is_average), int(attrs.get("exclusive", True))
    return runner(ctx, prepare(ctx, _pool, out.size, *pointers, *form, *flags))
