"""Resizing images. The host works out the source of each row and column once, as the op does."""

from typing import Any, NamedTuple

import numpy as np

from opreg import Context, Declined, Spec
from opreg.backends.cuda.cells import Cells, cells_over, locate_cell
from opreg.backends.cuda.copying import Walk, prepare_walk
from opreg.backends.cuda.language import (
    ZEROS,
    Divisor,
    Fixed,
    Pointer,
    Value,
    divisor,
    fetch,
    fill,
    inline,
    like,
    put,
    registers,
    split,
    unrolled,
    vector_lanes,
)
from opreg.backends.cuda.launching import (
    IMAGE_LAYOUTS,
    PLAIN_OR_NHWC,
    Run,
    kernel,
    prepare,
    raw,
    runner,
)
from opreg.dtypes import is_inexact, sum_dtype
from opreg.layouts import strides_of
from opreg.ops import resizing
from opreg.ops.interpolation import linear_sources, nearest_sources

_INDEX = np.dtype(np.int64)


@inline
def _nearest(
    item: int, x: Pointer, rows: Pointer, columns: Pointer, out: Pointer, cells: Cells
) -> None:
    start, y, z, at = locate_cell(item, cells)
    values, pixel = registers(x), rows[y] * cells.width + columns[z]
    fetch(values, x + (start + pixel * cells.channels), cells.lanes, True, ZEROS)
    put(out + at, values, cells.lanes)


@inline
def _bilinear(
    item: int,
    x: Pointer,
    rows: Pointer,
    row_weights: Pointer,
    columns: Pointer,
    column_weights: Pointer,
    out: Pointer,
    cells: Cells,
) -> None:
    start, y, z, at = locate_cell(item, cells)
    values, lanes = registers(x), cells.lanes
    for corner in unrolled(4):
        pixel = rows[2 * y + corner // 2] * cells.width + columns[2 * z + corner % 2]
        fetch(values + corner * lanes, x + (start + pixel * cells.channels), lanes, True, ZEROS)
    for lane in unrolled(lanes):
        upper = _blend(values[lane], values[lanes + lane], column_weights[z])
        lower = _blend(values[2 * lanes + lane], values[3 * lanes + lane], column_weights[z])
        values[lane] = _blend(upper, lower, row_weights[y])
    put(out + at, values, lanes)


@inline
def _blend(first: Value, second: Value, weight: Value) -> Value:
    return first * (like(weight, 1) - weight) + second * weight


@kernel("nearest_interp", layout=IMAGE_LAYOUTS)
def nearest(ctx: Context, x: Spec, *, size: tuple[int, int]) -> Run:
    tables = [table.astype(_INDEX) for table in map(nearest_sources, x.shape[2:], size)]
    count, cells = cells_over(x, ctx.outputs[0])
    launch = prepare(ctx, _nearest, count, raw(x.dtype), _INDEX, _INDEX, raw(x.dtype), cells)
    return runner(ctx, launch, tables=tables)


@kernel("bilinear_interp", layout=IMAGE_LAYOUTS)
def bilinear(ctx: Context, x: Spec, *, size: tuple[int, int], align_corners: bool) -> Run:
    tables = []
    for old, new in zip(x.shape[2:], size, strict=True):
        *pixels, weights = linear_sources(old, new, align_corners, x.dtype)
        tables += [np.stack(pixels, axis=1).astype(_INDEX), weights]
    count, cells = cells_over(x, ctx.outputs[0])
    pointers = x.dtype, *(table.dtype for table in tables), x.dtype
    return runner(ctx, prepare(ctx, _bilinear, count, *pointers, cells), tables=tables)


class Stretch(NamedTuple):
    """One axis of `[outer, old, inner]`, with `taps` sources for each new pixel."""

    old: int
    new: Divisor
    inner: Divisor  # in vectors
    taps: int
    lanes: Fixed


@inline
def _resample(
    item: int,
    x: Pointer,
    sources: Pointer,
    weights: Pointer,
    out: Pointer,
    axis: Stretch,
    blank: Value,
) -> None:
    """A pixel whose source is negative lies outside, and is `blank`."""
    rest, vector = split(item, axis.inner)
    outer, pixel = split(rest, axis.new)
    values, totals = registers(x), registers(x)
    fill(totals, axis.lanes, 0)
    for tap in range(pixel * axis.taps, (pixel + 1) * axis.taps):
        at = ((outer * axis.old + sources[tap]) * axis.inner.value + vector) * axis.lanes
        fetch(values, x + at, axis.lanes, sources[tap] >= 0, ZEROS)
        for lane in unrolled(axis.lanes):
            if weights is not None:
                values[lane] = totals[lane] + values[lane] * weights[tap]
            totals[lane] = values[lane] if sources[tap] >= 0 else blank
    put(out + item * axis.lanes, totals, axis.lanes)


@kernel("resize", layout=PLAIN_OR_NHWC)
def by_axis(ctx: Context, x: Spec, **attrs: Any) -> Run:
    blends, wide = attrs["mode"] != "nearest", sum_dtype(x.dtype)
    if found := resizing.interpolation_op(x, attrs):
        raise Declined(f"leaves it to {found[0]}, which takes one pass")
    if blends and not is_inexact(x.dtype):
        raise Declined("blends no integers")
    # The axes that shrink most go first, so that no step is larger than both ends.
    axes = sorted(resizing.stretches(x, attrs).items(), key=lambda each: each[1].new / each[1].old)
    with np.errstate(all="ignore"):
        blank = np.array(attrs["extrapolation"]).astype(wide)[()]
    passes, source = [], x
    for turn, (at, axis) in enumerate(axes, 1):
        shape = (*source.shape[:at], axis.new, *source.shape[at + 1 :])
        target = x._replace(shape=shape, dtype=wide if blends and turn < len(axes) else x.dtype)
        sources, weights, outside = resizing.taps(axis)
        sources = sources.astype(_INDEX)
        sources[outside] = -1
        tables = (
            ctx.device.copy_in(sources),
            ctx.device.copy_in(weights.astype(wide)) if blends else None,
        )
        inner = strides_of(shape, x.layout)[at]
        lanes = vector_lanes(wide.itemsize, inner)
        form = Stretch(
            axis.old, divisor(axis.new), divisor(inner // lanes), sources.shape[1], lanes
        )
        pointers = source.dtype, _INDEX, wide if blends else None, target.dtype
        launch = prepare(ctx, _resample, target.size // lanes, *pointers, form, blank)
        passes.append((launch, tables, source := target))
    if not passes:
        return runner(ctx, prepare_walk(ctx.device, (x.size,), x.dtype, Walk((1,)), Walk((1,))))

    def run(ctx: Context, x: Any) -> Any:
        for launch, tables, target in passes:
            launch(x, *tables, x := ctx.empty(target.physical_shape, target.dtype))
        return x

    return run
