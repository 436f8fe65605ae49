"""Resizing images. The host works out the source of each row and column once, as the op does."""

import numpy as np

from opreg import Context, Spec
from opreg.backends.cuda.cells import Cells, cells_over, locate_cell
from opreg.backends.cuda.language import (
    ZEROS,
    Pointer,
    Value,
    fetch,
    inline,
    like,
    put,
    registers,
    unrolled,
)
from opreg.backends.cuda.launching import IMAGE_LAYOUTS, Run, kernel, prepare, raw, runner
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
