"""The corner pools and their gradients."""

import numpy as np

from opreg import Context, register_kernel
from opreg.backends.cpu.axes import around, physical_axis
from opreg.backends.cpu.jit import Input, Loop, Output
from opreg.backends.cpu.scatter import gradient_args, scatter_add
from opreg.backends.cpu.simd import at
from opreg.ops.corner_pooling import SCANS, Scan


@Loop
def _scan_across_rows(
    start: int, stop: int, x: Input, out: Output, max_map: Output, backwards: bool
) -> None:
    """Each row of the result comes from the one before it, so the columns run side by side."""
    _, length, width = x.shape
    first, step = (length - 1, -1) if backwards else (0, 1)
    for plane in range(start, stop):
        values, best, winners = (
            at(x, plane, first),
            at(out, plane, first),
            at(max_map, plane, first),
        )
        for column in range(width):
            best[column], winners[column] = values[column], first
        for row in range(first + step, first + step * length, step):
            values, best_before, winners_before = at(x, plane, row), best, winners
            best, winners = at(out, plane, row), at(max_map, plane, row)
            for column in range(width):
                value, leader, place = values[column], best_before[column], winners_before[column]
                best[column] = value if value > leader else leader
                winners[column] = np.int32(row) if value > leader else place


@Loop
def _scan_along_rows(
    start: int, stop: int, x: Input, out: Output, max_map: Output, backwards: bool
) -> None:
    length = x.shape[1]
    first, step = (length - 1, -1) if backwards else (0, 1)
    for row in range(start, stop):
        values, best, winners = at(x, row), at(out, row), at(max_map, row)
        leader, place = values[first], first
        for column in range(first, first + step * length, step):
            value = values[column]
            place = column if value > leader else place
            leader = value if value > leader else leader
            best[column], winners[column] = leader, place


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
