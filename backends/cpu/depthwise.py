"""Convolutions with one channel in each group, which are too thin for a matrix product."""

from functools import partial
from typing import Any

import numpy as np

from opreg import Context, Spec
from opreg.backends.cpu.device import packer
from opreg.backends.cpu.fusion import Convolve, Epilogue, Geometry, finish, register_convolution
from opreg.backends.cpu.jit import Input, Loop, Output, inline
from opreg.backends.cpu.simd import (
    Vector,
    at,
    full,
    lanes,
    lanes_of,
    load,
    load_first,
    multiply_add,
    prefetch,
    store,
    store_first,
)
from opreg.backends.cpu.windows import load_tap, pixel, windows_reaching

_STRIP_ROWS = 64


@inline
def _plus_row(total: Vector, pixels: tuple[Vector, Vector, Vector], weights: Any) -> Vector:
    total = multiply_add(pixels[0], weights[0], total)
    return multiply_add(pixels[2], weights[2], multiply_add(pixels[1], weights[1], total))


@Loop
def _planes_3x3(
    start: int,
    stop: int,
    x: Input,
    filter: Input,
    out: Output,
    bias: Input,
    epilogue: Epilogue,
    geometry: Geometry,
) -> None:
    """Down a strip one vector wide, reading each row once for the three windows that it is in."""
    rows, columns, channels, _, _ = geometry
    width = columns.windows
    for plane in range(start, stop):
        w, initial = at(filter, plane % channels), full(x, bias[plane % channels])
        upper, middle, lower = (w[0], w[1], w[2]), (w[3], w[4], w[5]), (w[6], w[7], w[8])
        for top in range(0, rows.windows, _STRIP_ROWS):
            bottom = min(top + _STRIP_ROWS, rows.windows)
            for z in range(0, width, lanes(x)):
                older = newer = initial
                for y in range(top - 2, bottom):
                    h, total = pixel(rows, y, 2), older
                    older, newer = newer, initial
                    if 0 <= h < rows.size:
                        row = at(x, 0, plane, h)
                        prefetch(at(row, rows.size * columns.size + z))
                        left = load_tap(row, columns, z, 0, 0.0)
                        centre = load_tap(row, columns, z, 1, 0.0)
                        pixels = left, centre, load_tap(row, columns, z, 2, 0.0)
                        total = _plus_row(total, pixels, lower)
                        older = _plus_row(older, pixels, middle)
                        newer = _plus_row(newer, pixels, upper)
                    if y >= top:
                        place = at(out, (plane * rows.windows + y) * width + z)
                        prefetch(at(place, rows.windows * width))
                        store_first(place, total, width - z)
            finish(epilogue, (plane * rows.windows + top) * width, (bottom - top) * width)


@Loop
def _planes(
    start: int,
    stop: int,
    x: Input,
    filter: Input,
    out: Output,
    bias: Input,
    epilogue: Epilogue,
    geometry: Geometry,
    sums: Output,
) -> None:
    """Tap after tap down a strip of windows, one vector wide, whose sums stay in the cache."""
    rows, columns, channels, _, _ = geometry
    for plane in range(start, stop):
        channel = plane % channels
        for top in range(0, rows.windows, len(sums)):
            height = min(len(sums), rows.windows - top)
            for z in range(0, columns.windows, lanes(x)):
                for y in range(height):
                    store(at(sums, y), full(x, bias[channel]))
                    prefetch(at(x, 0, plane + 1, pixel(rows, top + y, 0), z * columns.stride))
                    prefetch(at(out, (plane * rows.windows + top + y) * columns.windows + z))
                for i in range(rows.kernel):
                    first, last = windows_reaching(rows, i, 0, rows.size)
                    for j in range(columns.kernel):
                        weight = at(filter, channel, 0, i)[j]
                        for y in range(max(first, top), min(last, top + height)):
                            row, total = at(x, 0, plane, pixel(rows, y, i)), at(sums, y - top)
                            values = load_tap(row, columns, z, j, 0.0)
                            store(total, multiply_add(values, weight, load(total)))
                for y in range(height):
                    offset = (plane * rows.windows + top + y) * columns.windows + z
                    store_first(at(out, offset), load(at(sums, y)), columns.windows - z)
            finish(
                epilogue, (plane * rows.windows + top) * columns.windows, height * columns.windows
            )


@Loop
def _pixels(
    start: int,
    stop: int,
    x: Input,
    panels: Input,
    out: Output,
    bias: Input,
    epilogue: Epilogue,
    geometry: Geometry,
    sums: Output,
) -> None:
    """Tap after tap along a row of windows, for one vector of channels."""
    rows, columns, channels, _, _ = geometry
    for line in range(start, stop):
        image, y = divmod(line, rows.windows)
        for panel, c in enumerate(range(0, channels, lanes(x))):
            initial = load_first(at(bias, c), channels - c)
            for z in range(columns.windows):
                store(at(sums, z), initial)
                prefetch(at(x, image, pixel(rows, y + 1, rows.kernel - 1), z * columns.stride, c))
                prefetch(at(out, (line * columns.windows + z) * channels + c))
            for j in range(columns.kernel):
                first, last = windows_reaching(columns, j, 0, columns.size)
                for i in range(rows.kernel):
                    h, weights = pixel(rows, y, i), load(at(panels, panel, i, j))
                    for z in range(first, last if 0 <= h < rows.size else first):
                        values = load_first(at(x, image, h, pixel(columns, z, j), c), channels - c)
                        store(at(sums, z), multiply_add(values, weights, load(at(sums, z))))
            for z in range(columns.windows):
                offset = (line * columns.windows + z) * channels + c
                store_first(at(out, offset), load(at(sums, z)), channels - c)
        finish(epilogue, line * columns.windows * channels, columns.windows * channels)


def _is_depthwise(ctx: Context, input: Spec, filter: Spec, *_: Any, **attrs: Any) -> str | None:
    if filter.shape[:2] != (attrs["groups"], 1):
        return "needs one input and one output channel in each group"
    return None


@register_convolution("depthwise", "NCHW", _is_depthwise)
def depthwise_planes(ctx: Context, x: Spec, geometry: Geometry) -> Convolve:
    tasks, work = x.shape[0] * geometry.groups, ctx.outputs[0].size * geometry.depth // 2
    rows, columns = geometry.rows, geometry.columns
    if (rows.kernel, columns.kernel, rows.stride, rows.dilation) == (3, 3, 1, 1):
        return lambda ctx, *args: _planes_3x3(tasks, work, *args, geometry)

    def convolve(ctx: Context, x: np.ndarray, *args: Any) -> None:
        sums = partial(ctx.empty, (_STRIP_ROWS, lanes_of(x.dtype)), x.dtype)
        _planes(tasks, work, x, *args, geometry, scratch=sums)

    return convolve


@register_convolution("depthwise", "NHWC", _is_depthwise)
def depthwise_pixels(ctx: Context, x: Spec, geometry: Geometry) -> Convolve:
    rows, columns, channels, _, _ = geometry
    tasks, work = x.shape[0] * rows.windows, ctx.outputs[0].size * geometry.depth // 2
    shape, vector = (channels, rows.kernel, columns.kernel), lanes_of(x.dtype)
    pack = packer(shape, x.dtype, order=(0, 1, 2), blocks=((0, vector),))

    def convolve(ctx: Context, x: np.ndarray, filter: np.ndarray, *args: Any) -> None:
        sums = partial(ctx.empty, (columns.windows, vector), x.dtype)
        _pixels(tasks, work, x, ctx.derived("filter", pack), *args, geometry, scratch=sums)

    return convolve
