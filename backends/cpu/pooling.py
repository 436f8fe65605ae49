"""Pooling. A vector holds neighbouring windows in NCHW, and neighbouring channels in NHWC.

A maximum goes through its window backwards, from -inf, and takes whatever is greater or equal. So
the first of equals wins and NaN never does, with one comparison for each pixel.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg import Context, Spec, register_kernel
from opreg.backends.cpu.axes import around, physical_axis
from opreg.backends.cpu.jit import Input, Loop, Output, inline, subroutine
from opreg.backends.cpu.scatter import gradient_args, scatter_add
from opreg.backends.cpu.simd import (
    Vector,
    any_lane,
    at,
    full,
    lane_numbers,
    lanes,
    load_first,
    store_first,
    where,
)
from opreg.backends.cpu.windows import Axis, load_tap, pixel
from opreg.backends.host.kernel import in_sum_dtype
from opreg.ops.pooling import window_bounds

Run = Callable[[Context, np.ndarray], Any]

_NO_INDICES = np.empty((0, 0, 0, 0), np.int32)
_NOBODY = -1
_RUN = 128  # pixels of a row that are summed plainly


@Loop
def _max_planes(
    start: int, stop: int, x: Input, out: Output, saved_idx: Output, rows: Input, columns: Axis
) -> None:
    apart = lane_numbers(x) * columns.stride
    plane, y = divmod(start, len(rows))
    for _ in range(start, stop):
        top, bottom = rows[y, 0], rows[y, 1]
        for z in range(0, columns.windows, lanes(x)):
            best, winner = full(x, -np.inf), full(apart, _NOBODY)
            for h in range(bottom - 1, top - 1, -1):
                for j in range(columns.kernel - 1, -1, -1):
                    value = load_tap(at(x, 0, plane, h), columns, z, j, np.nan)
                    wins = value >= best
                    best = where(wins, value, best)
                    winner = where(wins, apart + (h * columns.size + pixel(columns, z, j)), winner)
            left = columns.windows - z
            store_first(at(out, 0, plane, y, z), best, left)
            if saved_idx.size:
                store_first(at(saved_idx, 0, plane, y, z), winner, left)
            if any_lane((winner == _NOBODY) & (lane_numbers(x) < min(left, lanes(x)))):
                _settle_all_nan(x, out, saved_idx, plane, y, z, top, bottom, columns)
        plane, y = (plane, y + 1) if y + 1 < len(rows) else (plane + 1, 0)


@subroutine
def _settle_all_nan(
    x: Input,
    out: Output,
    saved_idx: Output,
    plane: int,
    y: int,
    z: int,
    top: int,
    bottom: int,
    columns: Axis,
) -> None:
    """Give its first pixel to each of a vector of windows that holds nothing but NaN."""
    for window in range(z, min(z + lanes(x), columns.windows)):
        left = max(pixel(columns, window, 0), 0)
        right = min(pixel(columns, window, columns.kernel), columns.size)
        numbers = 0
        for h in range(top, bottom):
            for w in range(left, right):
                numbers += not np.isnan(at(x, 0, plane, h)[w])
        if not numbers:
            at(out, 0, plane, y)[window] = at(x, 0, plane, top)[left]
            if saved_idx.size:
                at(saved_idx, 0, plane, y)[window] = top * columns.size + left


@Loop
def _max_pixels(
    start: int, stop: int, x: Input, out: Output, saved_idx: Output, rows: Input, columns: Input
) -> None:
    _, _, width, channels = x.shape
    for task in range(start, stop):
        image, y = divmod(task, len(rows))
        top, bottom = rows[y, 0], rows[y, 1]
        for z in range(len(columns)):
            left, right = columns[z, 0], columns[z, 1]
            for c in range(0, channels, lanes(x)):
                best, winner = full(x, -np.inf), full(lane_numbers(x), _NOBODY)
                value = best
                for h in range(bottom - 1, top - 1, -1):
                    for w in range(right - 1, left - 1, -1):
                        value = load_first(at(x, image, h, w, c), channels - c)
                        wins = value >= best
                        best, winner = where(wins, value, best), where(wins, h * width + w, winner)
                all_nan = winner == _NOBODY
                store_first(at(out, image, y, z, c), where(all_nan, value, best), channels - c)
                if saved_idx.size:
                    winner = where(all_nan, top * width + left, winner)
                    store_first(at(saved_idx, image, y, z, c), winner, channels - c)


@inline
def _add_carefully(total: Vector, lost: Vector, term: Vector) -> tuple[Vector, Vector]:
    """Kahan's summation: `lost` gathers what rounding takes from `total`."""
    rounded = total + term
    return rounded, lost + ((total - rounded) + term)


@inline
def _restored(total: Vector, lost: Vector) -> Vector:
    return where(lost - lost == 0, total + lost, total)  # an infinite total lost nothing


@Loop
def _average_planes(
    start: int, stop: int, x: Input, out: Output, rows: Input, columns: Axis, widths: Input
) -> None:
    for task in range(start, stop):
        plane, y = divmod(task, len(rows))
        for z in range(0, columns.windows, lanes(x)):
            total = lost = full(x, 0)
            for h in range(rows[y, 0], rows[y, 1]):
                for first in range(0, columns.kernel, _RUN):
                    run = full(x, 0)
                    for j in range(first, min(first + _RUN, columns.kernel)):
                        run = run + load_tap(at(x, 0, plane, h), columns, z, j, 0.0)
                    total, lost = _add_carefully(total, lost, run)
            left = columns.windows - z
            area = load_first(at(widths, z), left) * rows[y, 2]
            store_first(at(out, 0, plane, y, z), _restored(total, lost) / area, left)


@Loop
def _average_pixels(
    start: int, stop: int, x: Input, out: Output, rows: Input, columns: Input
) -> None:
    channels = x.shape[3]
    for task in range(start, stop):
        image, y = divmod(task, len(rows))
        for z in range(len(columns)):
            for c in range(0, channels, lanes(x)):
                total = lost = full(x, 0)
                for h in range(rows[y, 0], rows[y, 1]):
                    for first in range(columns[z, 0], columns[z, 1], _RUN):
                        run = full(x, 0)
                        for w in range(first, min(first + _RUN, columns[z, 1])):
                            run = run + load_first(at(x, image, h, w, c), channels - c)
                        total, lost = _add_carefully(total, lost, run)
                area = rows[y, 2] * columns[z, 2]
                store_first(at(out, image, y, z, c), _restored(total, lost) / area, channels - c)


def _has_rows_of_windows(ctx: Context, x: Spec, *, adaptive: bool, **attrs: Any) -> str | None:
    if adaptive or ctx.outputs[0].shape[3] == 1:
        return "needs several evenly spaced windows in a row"
    if attrs["kernel_size"][1] > 2 * x.shape[3]:
        return "would spend its time on padding"
    return None


def _work(ctx: Context, rows: np.ndarray, columns: np.ndarray) -> int:
    """The pixels in all windows."""
    batch, channels, *_ = ctx.inputs[0].shape
    return batch * channels * int(np.diff(rows[:, :2]).sum()) * int(np.diff(columns[:, :2]).sum())


def _outputs(ctx: Context) -> tuple[np.ndarray, np.ndarray]:
    return ctx.output(0), ctx.output(1) if len(ctx.outputs) == 2 else _NO_INDICES


@register_kernel(
    "pool2d", "cpu", "NCHW", supports=_has_rows_of_windows, args=in_sum_dtype, prepares=True
)
@register_kernel(
    "max_pool2d_v2", "cpu", "NCHW", supports=_has_rows_of_windows, args=in_sum_dtype, prepares=True
)
def planes(ctx: Context, x: Spec, **attrs: Any) -> Run:
    rows, columns = window_bounds(x.shape[2:], attrs)
    kernel, stride, before = attrs["kernel_size"][1], attrs["strides"][1], attrs["paddings"][2]
    axis = Axis(x.shape[3], len(columns), kernel, stride, 1, before)
    widths = columns[:, 2].astype(x.dtype)
    tasks, work = x.shape[0] * x.shape[1] * len(rows), _work(ctx, rows, columns)

    def run(ctx: Context, x: np.ndarray) -> Any:
        out, saved_idx = _outputs(ctx)
        if attrs.get("pooling_type") == "avg":
            _average_planes(tasks, work, x, out, rows, axis, widths)
        else:
            _max_planes(tasks, work, x, out, saved_idx, rows, axis)
        return (out, saved_idx) if saved_idx.size else out

    return run


@register_kernel("pool2d", "cpu", ["NHWC", "nChw8c", "nChw16c"], args=in_sum_dtype, prepares=True)
@register_kernel("max_pool2d_v2", "cpu", "NHWC", args=in_sum_dtype, prepares=True)
def pixels(ctx: Context, x: Spec, **attrs: Any) -> Run:
    rows, columns = window_bounds(x.shape[2:], attrs)
    work = _work(ctx, rows, columns)

    def run(ctx: Context, x: np.ndarray) -> Any:
        out, saved_idx = _outputs(ctx)
        # Each block of channels is an image of its own.
        images, results = (array.reshape(-1, *array.shape[-3:]) for array in (x, out))
        tasks = len(images) * len(rows)
        if attrs.get("pooling_type") == "avg":
            _average_pixels(tasks, work, images, results, rows, columns)
        else:
            _max_pixels(tasks, work, images, results, saved_idx, rows, columns)
        return (out, saved_idx) if saved_idx.size else out

    return run


@register_kernel("max_pool2d_v2_grad", "cpu", ["NCHW", "NHWC"], args=gradient_args)
def scatter(
    ctx: Context,
    x: np.ndarray,
    out: np.ndarray,
    saved_idx: np.ndarray,
    out_grad: np.ndarray,
    **attrs: Any,
) -> np.ndarray:
    x_grad, height = ctx.output(), physical_axis(ctx.outputs[0], 2)
    grad, index, totals = (around(a, height, height + 1) for a in (out_grad, saved_idx, x_grad))
    scatter_add(grad, index, totals, "max_pool2d_v2_grad", "saved_idx")
    return x_grad
