"""The corner pools and their gradients."""

from typing import Any

import numpy as np

from opreg import Context, register_kernel
from opreg.backends.cpu.axes import around, physical_axis
from opreg.backends.cpu.jit import Input, Loop, Output, inline
from opreg.backends.cpu.scatter import gradient_args, scatter_add
from opreg.backends.cpu.simd import (
    Vector,
    at,
    full,
    lane_numbers,
    lanes,
    load_first,
    load_first_like,
    permutation,
    store_first,
    where,
)
from opreg.ops.corner_pooling import SCANS, Scan

_reverse = permutation(lambda lane, count: count - 1 - lane)
_last_everywhere = permutation(lambda lane, count: count - 1)


def _run_before(length: int) -> Any:
    """Every second run of `length` lanes takes the last lane of the run before it."""
    return permutation(lambda lane, _: lane - lane % length - 1 if lane & length else lane)


_before_1, _before_2, _before_4, _before_8 = map(_run_before, (1, 2, 4, 8))


@inline
def _contest(leader: Vector, place: Vector, later: Vector, its_place: Any) -> tuple[Vector, Vector]:
    wins = later > leader
    return where(wins, later, leader), where(wins, its_place, place)


@inline
def _scan_lanes(values: Vector, places: Vector) -> tuple[Vector, Vector]:
    """The running maximum within a vector, by doubling. It skips NaN."""
    best = where(values > -np.inf, values, -np.inf)
    best, places = _contest(_before_1(best), _before_1(places), best, places)
    best, places = _contest(_before_2(best), _before_2(places), best, places)
    best, places = _contest(_before_4(best), _before_4(places), best, places)
    return _contest(_before_8(best), _before_8(places), best, places)


@inline
def _walk(start: int, stop: int, step: int, backwards: bool) -> range:
    """A backward scan does everything backwards, which keeps memory one stream to prefetch."""
    if backwards:
        return range(start + (stop - start - 1) // step * step, start - 1, -step)
    return range(start, stop, step)


@Loop
def _scan_across_rows(
    start: int, stop: int, x: Input, out: Output, max_map: Output, backwards: bool
) -> None:
    """Each row of the result comes from the one before it, so the columns run side by side."""
    _, length, width = x.shape
    first = length - 1 if backwards else 0
    for plane in _walk(start, stop, 1, backwards):
        before = first
        for row in _walk(0, length, 1, backwards):
            for column in _walk(0, width, lanes(x), backwards):
                left = width - column
                best = load_first(at(x, plane, row, column), left)
                places = full(lane_numbers(x), row)
                if row != first:
                    leader = load_first(at(out, plane, before, column), left)
                    place = load_first_like(best, at(max_map, plane, before, column), left)
                    best, places = _contest(leader, place, best, places)
                store_first(at(out, plane, row, column), best, left)
                store_first(at(max_map, plane, row, column), places, left)
            before = row


@Loop
def _scan_along_rows(
    start: int, stop: int, x: Input, out: Output, max_map: Output, backwards: bool
) -> None:
    length, lane = x.shape[1], lane_numbers(x)
    first = length - 1 if backwards else 0
    for row in _walk(start, stop, 1, backwards):
        leader, place = full(x, at(x, row)[first]), full(lane, first)
        for column in _walk(0, length, lanes(x), backwards):
            left = length - column
            values, places = load_first(at(x, row, column), left), lane + column
            if backwards:
                values = _reverse(where(places < length, values, -np.inf))
                places = _reverse(places)
            best, places = _scan_lanes(values, places)
            best, places = _contest(leader, place, best, places)
            leader, place = _last_everywhere(best), _last_everywhere(places)
            if backwards:
                best, places = _reverse(best), _reverse(places)
            store_first(at(out, row, column), best, left)
            store_first(at(max_map, row, column), places, left)


def _register(op: str, scan: Scan) -> None:
    @register_kernel(op, "cpu", ["NCHW", "NHWC"])
    def running_maximum(ctx: Context, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        out, max_map = ctx.output(0), ctx.output(1)
        axis = physical_axis(ctx.inputs[0], scan.axis)
        lines = [around(array, axis) for array in (x, out, max_map)]
        loop = _scan_along_rows if lines[0].shape[2] == 1 else _scan_across_rows
        loop(len(lines[0]), 2 * x.size, *lines, scan.backwards)
        return out, max_map

    @register_kernel(f"{op}_grad", "cpu", ["NCHW", "NHWC"], args=gradient_args)
    def scatter(
        ctx: Context, x: np.ndarray, max_map: np.ndarray, out_grad: np.ndarray
    ) -> np.ndarray:
        x_grad, axis = ctx.output(), physical_axis(ctx.outputs[0], scan.axis)
        lines = (around(out_grad, axis), around(max_map, axis), around(x_grad, axis))
        scatter_add(*lines, f"{op}_grad", "max_map")
        return x_grad


for _op, _scan in SCANS.items():
    _register(_op, _scan)
