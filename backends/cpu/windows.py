"""Sliding windows, as compiled loops see them."""

from collections.abc import Sequence
from typing import NamedTuple

from opreg.backends.cpu.jit import inline
from opreg.backends.cpu.simd import (
    Pointer,
    Vector,
    at,
    below,
    even_lanes,
    full,
    lane_buffer,
    lane_numbers,
    lanes,
    load,
    load_where,
    store,
)
from opreg.ops.windows import WindowAxis


class Axis(NamedTuple):
    """Tap `i` of window `o` is pixel `o*stride + i*dilation - before`, of `size` pixels."""

    size: int
    windows: int
    kernel: int
    stride: int
    dilation: int
    before: int


def axes_of(window_axes: Sequence[WindowAxis], counts: Sequence[int]) -> tuple[Axis, Axis]:
    rows, columns = (
        Axis(along.size, count, along.kernel, along.stride, along.dilation, along.before)
        for along, count in zip(window_axes, counts, strict=True)
    )
    return rows, columns


@inline
def pixel(axis: Axis, window: int, tap: int) -> int:
    return window * axis.stride + tap * axis.dilation - axis.before


@inline
def windows_reaching(axis: Axis, tap: int, start: int, stop: int) -> tuple[int, int]:
    """The range of windows whose `tap` is a pixel from `start` to `stop`."""
    origin = pixel(axis, 0, tap)
    first = max(-((origin - start) // axis.stride), 0)
    return first, min(-((origin - stop) // axis.stride), axis.windows)


@inline
def _load_padded(row: Pointer, first: int, size: int, padding: float) -> Vector:
    if first >= 0 and first + lanes(row) <= size:
        return load(at(row, first))
    lane, count = lane_numbers(row), lanes(row)
    low, high = min(max(-first, 0), count), min(max(size - first, 0), count)
    return load_where(below(lane - low, high - low), at(row, first), padding)


@inline
def load_tap(row: Pointer, axis: Axis, window: int, tap: int, padding: float) -> Vector:
    """One tap of successive windows along a row of pixels."""
    first = pixel(axis, window, tap)
    if axis.stride <= 2:
        low = _load_padded(row, first, axis.size, padding)
        if axis.stride == 1:
            return low
        return even_lanes(low, _load_padded(row, first + lanes(row), axis.size, padding))
    buffer = lane_buffer(row)
    store(buffer, full(row, padding))
    lane, column = 0, first
    while lane < lanes(row) and column < axis.size:
        if column >= 0:
            buffer[lane] = row[column]
        lane, column = lane + 1, column + axis.stride
    return load(buffer)
