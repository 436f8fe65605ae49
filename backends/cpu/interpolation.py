"""Resizing, one axis after the other."""

from collections.abc import Callable

import numpy as np

from opreg import Context, Spec, register_kernel
from opreg.backends.cpu.axes import around, physical_axis
from opreg.backends.cpu.jit import Input, Loop, Output
from opreg.backends.cpu.precision import as_bits
from opreg.backends.cpu.simd import at, lanes, load_first, store_first
from opreg.backends.host.kernel import in_sum_dtype
from opreg.ops.interpolation import linear_sources, nearest_sources

Run = Callable[[Context, np.ndarray], np.ndarray]


@Loop
def _pick(start: int, stop: int, x: Input, out: Output, sources: Input) -> None:
    inner = x.shape[2]
    for outer in range(start, stop):
        old, new = at(x, outer), at(out, outer)
        if inner == 1:
            for index in range(len(sources)):
                new[index] = old[sources[index]]
            continue
        for index in range(len(sources)):
            source, target = at(old, sources[index] * inner), at(new, index * inner)
            for offset in range(inner):
                target[offset] = source[offset]


@Loop
def _blend(
    start: int, stop: int, x: Input, out: Output, first: Input, second: Input, weights: Input
) -> None:
    inner, one = x.shape[2], np.float32(1)
    for outer in range(start, stop):
        old, new = at(x, outer), at(out, outer)
        if inner == 1:
            for index in range(len(weights)):
                weight = weights[index]
                new[index] = old[first[index]] * (one - weight) + old[second[index]] * weight
            continue
        for index in range(len(weights)):
            weight = weights[index]
            for offset in range(0, inner, lanes(x)):
                left = inner - offset
                near = load_first(at(old, first[index] * inner + offset), left)
                far = load_first(at(old, second[index] * inner + offset), left)
                blended = near * (one - weight) + far * weight
                store_first(at(new, index * inner + offset), blended, left)


def _resize(
    loop: Loop,
    x: Spec,
    tables: list[list[np.ndarray]],
    view: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> Run:
    """Run `loop` along the width and then the height. `tables` has its arguments for each."""
    height, width = physical_axis(x, 2), physical_axis(x, 3)
    widened = x._replace(shape=(*x.shape[:3], len(tables[1][0]))).physical_shape

    def run(ctx: Context, x: np.ndarray) -> np.ndarray:
        between, out = ctx.empty(widened, x.dtype), ctx.output()
        for old, new, axis, table in (
            (x, between, width, tables[1]),
            (between, out, height, tables[0]),
        ):
            lines = around(view(old), axis)
            loop(len(lines), new.size, lines, around(view(new), axis), *table)
        return out

    return run


@register_kernel("nearest_interp", "cpu", ["NCHW", "NHWC"], name="separable", prepares=True)
def nearest_interp(ctx: Context, x: Spec, *, size: tuple[int, int]) -> Run:
    tables = [[sources] for sources in map(nearest_sources, x.shape[2:], size)]
    return _resize(_pick, x, tables, as_bits)


@register_kernel(
    "bilinear_interp", "cpu", ["NCHW", "NHWC"], name="separable", args=in_sum_dtype, prepares=True
)
def bilinear_interp(ctx: Context, x: Spec, *, size: tuple[int, int], align_corners: bool) -> Run:
    sizes = zip(x.shape[2:], size, strict=True)
    return _resize(_blend, x, [linear_sources(*pair, align_corners, x.dtype) for pair in sizes])
