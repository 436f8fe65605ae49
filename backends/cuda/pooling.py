"""Pooling over windows: in register tiles where they are small, else one window at a time."""

import math
from typing import Any

import numpy as np

from opreg import Context, Spec
from opreg.backends.cuda import tiles
from opreg.backends.cuda.cells import Cells, cells_over, locate_cell
from opreg.backends.cuda.language import (
    ONES,
    WARP,
    ZEROS,
    Pointer,
    Value,
    across_team,
    add,
    bits,
    fetch,
    fill,
    inline,
    inside,
    larger,
    like,
    put,
    registers,
    unrolled,
)
from opreg.backends.cuda.launching import IMAGE_LAYOUTS, Run, kernel, prepare, runner
from opreg.backends.cuda.tiles import (
    Axis,
    Tiling,
    covering,
    locate,
    reach,
    read_run,
    windows_on,
    write_pixels,
)
from opreg.dtypes import sum_dtype
from opreg.ops import windows
from opreg.ops.pooling import window_bounds

INDEX = np.dtype(np.int32)
INDEX_LANES = 4  # the indices in one access
NOWHERE = 2**62  # the winner of a window that holds only NaN
TEAM_AREA = 256  # from this many pixels on, a warp shares a window, and sums it in float64
SHORT_SUM = 32  # the terms that are summed in float32 first


@inline
def _max_pool_tile(item: int, x: Pointer, out: Pointer, saved_idx: Pointer, tiling: Tiling) -> None:
    rows, columns, lanes, vector = tiling.rows, tiling.columns, tiling.lanes, tiling.windows.vector
    plane, y, z, channel = locate(item, tiling)
    top, start, step = y * rows.stride - rows.before, z * columns.stride, tiling.pixels.step
    image = x + (plane * rows.size * columns.size * step + channel)
    values, best, winners = registers(x), registers(x), registers(np.int32(0))
    fill(best, rows.tile * vector, -math.inf)
    for at in unrolled(rows.tile * vector):
        first_row = max(like(winners, top + at // vector * rows.stride), like(winners, 0))
        left = like(winners, start + at % vector // lanes * columns.stride - columns.before)
        winners[at] = first_row * columns.size + max(left, like(winners, 0))
    # Backwards and with >=, the first of equals wins; NaN, which padding reads as, never does.
    for rising in unrolled(reach(rows)):
        down = reach(rows) - 1 - rising
        row, is_real = image + (top + down) * columns.size * step, inside(top + down, rows.size)
        run = read_run(
            values, row, tiling.pixels, start, -columns.before, reach(columns), is_real, ONES
        )
        position = (top + down) * columns.size + start - columns.before
        for a in unrolled(rows.tile):
            if 0 <= down - a * rows.stride < rows.kernel:
                _compete(best + a * vector, winners + a * vector, run, position, columns, lanes)
    for a in unrolled(rows.tile):
        if inside(y + a, rows.windows):
            at = ((plane * rows.windows + y + a) * columns.windows + z) * step + channel
            put(out + at, best + a * vector, vector)
            if saved_idx is not None:
                put(saved_idx + at, winners + a * vector, vector)
            _copy_nans(out + at, image, best + a * vector, winners + a * vector, tiling)


@inline
def _compete(
    best: Pointer, winners: Pointer, run: Pointer, position: int, columns: Axis, lanes: int
) -> None:
    for b in unrolled(columns.tile):
        for leftwards in unrolled(columns.kernel):
            column = b * columns.stride + columns.kernel - 1 - leftwards
            for lane in unrolled(lanes):
                value, at = run[column * lanes + lane], b * lanes + lane
                wins = value >= best[at]
                best[at] = value if wins else best[at]
                winners[at] = like(winners, position + column) if wins else winners[at]


@inline
def _copy_nans(
    out: Pointer, image: Pointer, best: Pointer, winners: Pointer, tiling: Tiling
) -> None:
    """Where the best is still -inf, the window may hold only NaN, and its first one is due."""
    is_suspect = False
    for at in unrolled(tiling.windows.vector):
        is_suspect |= best[at] == like(best, -math.inf)
    if is_suspect:
        for at in unrolled(tiling.windows.vector):
            bits(out)[at] = bits(image)[winners[at] * tiling.pixels.step + at % tiling.lanes]


@inline
def _average_tile(
    item: int, x: Pointer, row_bounds: Pointer, column_bounds: Pointer, out: Pointer, tiling: Tiling
) -> None:
    rows, columns, lanes, vector = tiling.rows, tiling.columns, tiling.lanes, tiling.windows.vector
    plane, y, z, channel = locate(item, tiling)
    top, start, step = y * rows.stride - rows.before, z * columns.stride, tiling.pixels.step
    image = x + (plane * rows.size * columns.size * step + channel)
    values, totals = registers(x), registers(x)
    fill(totals, rows.tile * vector, 0)
    for down in unrolled(reach(rows)):
        row, is_real = image + (top + down) * columns.size * step, inside(top + down, rows.size)
        run = read_run(
            values, row, tiling.pixels, start, -columns.before, reach(columns), is_real, ZEROS
        )
        for at in unrolled(rows.tile * vector):
            if 0 <= down - at // vector * rows.stride < rows.kernel:
                for j in unrolled(columns.kernel):
                    totals[at] += run[
                        (at % vector // lanes * columns.stride + j) * lanes + at % lanes
                    ]
    for a in unrolled(rows.tile):
        if inside(y + a, rows.windows):
            for at in unrolled(vector):
                area = row_bounds[3 * (y + a) + 2] * column_bounds[3 * (z + at // lanes) + 2]
                values[at] = totals[a * vector + at] * (like(x, 1) / like(x, area))
            at = ((plane * rows.windows + y + a) * columns.windows + z) * step + channel
            put(out + at, values, vector)


@inline
def _max_pool_grad_tile(
    item: int, saved_idx: Pointer, out_grad: Pointer, x_grad: Pointer, tiling: Tiling
) -> None:
    rows, columns, lanes, side = tiling.rows, tiling.columns, tiling.lanes, tiling.windows
    plane, y, z, channel = locate(item, tiling)
    height, width = rows.tile * rows.stride, columns.tile * columns.stride
    (above, window_rows), (shift, length) = covering(rows), covering(columns)
    indices, grads, totals = registers(saved_idx), registers(out_grad), registers(out_grad)
    fill(totals, height * width * lanes, 0)
    corner = y * rows.stride * columns.size + z * columns.stride
    for down in unrolled(window_rows):
        row = y + above + down
        at = (plane * rows.windows + row) * columns.windows * side.step + channel
        is_real = inside(row, rows.windows)
        index = read_run(indices, saved_idx + at, side, z, shift, length, is_real, ONES)
        grad = read_run(grads, out_grad + at, side, z, shift, length, is_real, ZEROS)
        for i in unrolled(rows.kernel):
            a = (above + down) * rows.stride + i - rows.before
            if 0 <= a < height:
                position = corner + a * columns.size
                _claim(totals + a * width * lanes, index, grad, position, columns, lanes)
    write_pixels(x_grad, totals, tiling, plane, y, z, channel)


@inline
def _claim(
    totals: Pointer, index: Pointer, grad: Pointer, position: int, columns: Axis, lanes: int
) -> None:
    """Add to a row of pixels the gradients of those windows in a row that name them."""
    shift, length = covering(columns)
    for window in unrolled(length):
        for j in unrolled(columns.kernel):
            b = (shift + window) * columns.stride + j - columns.before
            if 0 <= b < columns.tile * columns.stride:
                for lane in unrolled(lanes):
                    at, own = b * lanes + lane, window * lanes + lane
                    is_named, more = index[own] == like(index, position + b), totals[at] + grad[own]
                    totals[at] = more if is_named else totals[at]


@inline
def _max_pool(
    item: int,
    x: Pointer,
    row_bounds: Pointer,
    column_bounds: Pointer,
    out: Pointer,
    saved_idx: Pointer,
    cells: Cells,
) -> None:
    start, y, z, at = locate_cell(item, cells)
    image, rank = x + start, item % cells.team
    rows, columns = row_bounds + 3 * y, column_bounds + 3 * z
    top, bottom, left, right = rows[0], rows[1], columns[0], columns[1]
    values, best, winners = registers(x), registers(x), registers(0)
    fill(best, cells.lanes, -math.inf)
    fill(winners, cells.lanes, NOWHERE)
    for h in range(bottom - 1, top - 1, -1):  # backwards, as in a tile
        position, first = h * cells.width + right - 1 - rank, h * cells.width + left
        while position >= first:
            fetch(values, image + position * cells.channels, cells.lanes, True, ZEROS)
            for lane in unrolled(cells.lanes):
                wins = values[lane] >= best[lane]
                best[lane] = values[lane] if wins else best[lane]
                winners[lane] = position if wins else winners[lane]
            position -= cells.team
    for lane in unrolled(cells.lanes):
        largest = across_team(larger, best[lane], rank, cells.team)
        own = winners[lane] if best[lane] == largest else NOWHERE
        winner = -across_team(larger, -own, rank, cells.team)
        winner = top * cells.width + left if winner == NOWHERE else winner
        if rank == 0:
            bits(out)[at + lane] = bits(image)[winner * cells.channels + lane]
            if saved_idx is not None:
                saved_idx[at + lane] = winner


@inline
def _average_pool(
    item: int,
    x: Pointer,
    row_bounds: Pointer,
    column_bounds: Pointer,
    out: Pointer,
    cells: Cells,
    zero: Value,
) -> None:
    """The sums have the type of `zero`."""
    start, y, z, at = locate_cell(item, cells)
    image, rank = x + start, item % cells.team
    rows, columns = row_bounds + 3 * y, column_bounds + 3 * z
    values, parts, totals = registers(x), registers(x), registers(zero)
    fill(totals, cells.lanes, zero)
    stretch = SHORT_SUM * cells.team
    for h in range(rows[0], rows[1]):
        for first in range(columns[0] + rank, columns[1], stretch):
            fill(parts, cells.lanes, 0)
            for w in range(first, min(first + stretch, columns[1]), cells.team):
                pixel = image + (h * cells.width + w) * cells.channels
                fetch(values, pixel, cells.lanes, True, ZEROS)
                for lane in unrolled(cells.lanes):
                    parts[lane] += values[lane]
            for lane in unrolled(cells.lanes):
                totals[lane] += parts[lane]
    area = like(zero, rows[2] * columns[2])
    for lane in unrolled(cells.lanes):
        values[lane] = across_team(add, totals[lane], rank, cells.team) / area
    if rank == 0:
        put(out + at, values, cells.lanes)


@inline
def _max_pool_grad(
    item: int,
    saved_idx: Pointer,
    out_grad: Pointer,
    x_grad: Pointer,
    cells: Cells,
    rows: Axis,
    columns: Axis,
) -> None:
    start, h, w, at = locate_cell(item, cells)
    total = like(out_grad, 0)
    (top, bottom), (left, right) = windows_on(h, rows), windows_on(w, columns)
    position = like(saved_idx, h * columns.size + w)
    for y in range(top, bottom):
        for z in range(left, right):
            window = start + (y * columns.windows + z) * cells.channels
            if saved_idx[window] == position:
                total += out_grad[window]
    x_grad[at] = total


def _window_axes(x: Spec, attrs: Any) -> list[windows.WindowAxis]:
    size, kernel = x.shape[2:], attrs["kernel_size"]
    return windows.window_axes(size, kernel, attrs["strides"], (1, 1), attrs["paddings"])


def _small_windows(ctx: Context, x: Spec, *others: Spec, **attrs: Any) -> str | None:
    return (
        "takes windows of one size"
        if attrs["adaptive"]
        else tiles.too_large(_window_axes(x, attrs))
    )


@kernel("max_pool2d_v2", "pool2d", layout=IMAGE_LAYOUTS, priority=1, supports=_small_windows)
def tiled(ctx: Context, x: Spec, **attrs: Any) -> Run:
    out, *saved_idx = ctx.outputs
    widest = INDEX_LANES if saved_idx else 8
    count, tiling = tiles.tile(x, _window_axes(x, attrs), out.shape[2:], rows=2, widest=widest)
    if attrs.get("pooling_type") == "avg":
        bounds = [each.astype(INDEX) for each in window_bounds(x.shape[2:], attrs)]
        launch = prepare(ctx, _average_tile, count, x.dtype, INDEX, INDEX, x.dtype, tiling)
        return runner(ctx, launch, tables=bounds)
    pointers = (x.dtype, x.dtype, INDEX if saved_idx else None)
    return runner(ctx, prepare(ctx, _max_pool_tile, count, *pointers, tiling))


@kernel("max_pool2d_v2", "pool2d", layout=IMAGE_LAYOUTS)
def general(ctx: Context, x: Spec, **attrs: Any) -> Run:
    out, *saved_idx = ctx.outputs
    bounds = [each.astype(np.int64) for each in window_bounds(x.shape[2:], attrs)]
    area = math.prod(int((each[:, 1] - each[:, 0]).max()) for each in bounds)
    count, cells = cells_over(x, out, team=WARP if area >= TEAM_AREA else 1)
    arrays = x.dtype, *(each.dtype for each in bounds), x.dtype
    rest: tuple[Any, ...]
    body, rest = _max_pool, (INDEX if saved_idx else None, cells)
    if attrs.get("pooling_type") == "avg":
        zero = np.float64(0) if area >= TEAM_AREA else sum_dtype(x.dtype).type(0)
        body, rest = _average_pool, (cells, zero)
    launch = prepare(ctx, body, count, *arrays, *rest, together=cells.team)
    return runner(ctx, launch, tables=bounds)


@kernel(
    "max_pool2d_v2_grad", layout=IMAGE_LAYOUTS, name="tiled", priority=1, supports=_small_windows
)
def tiled_grad(ctx: Context, x: Spec, out: Spec, *gradient: Spec, **attrs: Any) -> Run:
    window_axes = _window_axes(x, attrs)
    count, tiling = tiles.tile(
        x,
        window_axes,
        out.shape[2:],
        rows=max(2 // window_axes[0].stride, 1),
        widest=min(tiles.one_vector_of_pixels(x, window_axes), INDEX_LANES),
        over_pixels=True,
    )
    launch = prepare(ctx, _max_pool_grad_tile, count, INDEX, x.dtype, x.dtype, tiling)
    return runner(ctx, launch, unread=2)


@kernel("max_pool2d_v2_grad", layout=IMAGE_LAYOUTS, name="general")
def general_grad(ctx: Context, x: Spec, out: Spec, *gradient: Spec, **attrs: Any) -> Run:
    count, cells = cells_over(out, x, widest=1)
    axes = map(tiles.axis_of, _window_axes(x, attrs), out.shape[2:])
    launch = prepare(ctx, _max_pool_grad, count, INDEX, x.dtype, x.dtype, cells, *axes)
    return runner(ctx, launch, unread=2)
