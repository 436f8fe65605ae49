"""Convolutions. A task does im2col on one tile of windows and multiplies it at once."""

from functools import partial
from math import gcd, lcm
from typing import Any

import numpy as np

from opreg import Context, Spec
from opreg.backends.cpu.columns import gather_plane
from opreg.backends.cpu.device import packer
from opreg.backends.cpu.fusion import Convolve, Epilogue, Geometry, finish, register_convolution
from opreg.backends.cpu.gemm import ROWS, Matrix, multiply, padded_pitch, work_of
from opreg.backends.cpu.jit import Input, Loop, Output, subroutine
from opreg.backends.cpu.simd import (
    Pointer,
    at,
    full,
    lanes,
    lanes_of,
    load_first,
    prefetch,
    store,
)
from opreg.backends.cpu.threads import THREADS
from opreg.backends.cpu.windows import Axis, pixel

_TILE_BYTES = 1 << 18  # of im2col, to leave the filter room in the second-level cache
_PLANES_AHEAD = 4


@Loop
def _gemm_planes(
    start: int,
    stop: int,
    x: Input,
    filter: Input,
    out: Output,
    bias: Input,
    epilogue: Epilogue,
    geometry: Geometry,
    tile: int,
    col: Output,
) -> None:
    """The filter, as it comes, times a tile of CFO columns."""
    rows, columns, groups, channels, filters = geometry
    (depth, pitch), windows = col.shape, rows.windows * columns.windows
    tiles, taps = -(-windows // tile), rows.kernel * columns.kernel
    for task in range(start, stop):
        part, first = task // tiles, task % tiles * tile  # a part is one group of one image
        count, first_filter = min(tile, windows - first), part % groups * filters
        # Short runs of many planes are no stream that the CPU would follow.
        y, z = divmod(first, columns.windows)
        origin = pixel(rows, y, 0) * columns.size + pixel(columns, z, 0)
        ahead = origin + _PLANES_AHEAD * rows.size * columns.size
        reach = count * min(rows.stride * columns.stride, 4)
        for c in range(channels):
            plane = at(x, 0, part * channels + c)
            for index in range(0, reach, lanes(x)):
                prefetch(at(plane, ahead + index))
            gather_plane(plane, at(col, c * taps), pitch, rows, columns, first, count)
        offset = part * filters * windows + first
        multiply(
            Matrix(at(filter, first_filter), depth),
            Matrix(at(col, 0), pitch),
            lanes(x),
            Matrix(at(out, offset), windows),
            (filters, depth, count),
            at(bias, first_filter),
            True,
        )
        for row in range(filters):
            finish(epilogue, offset + row * windows, count)


@subroutine
def _gather_patches(
    x: Input, channel: int, col: Pointer, geometry: Geometry, first: int, count: int
) -> None:
    """Copy windows as `[count, kh, kw, channels]`. Up to a vector spills past the end."""
    rows, columns, groups, channels, _ = geometry
    is_dense = groups == 1 and columns.dilation == 1
    for window in range(first, first + count):
        line, z = divmod(window, columns.windows)
        image, y = divmod(line, rows.windows)
        # Away from the edges, a row of a dense window is one run of elements.
        is_run = is_dense and 0 <= pixel(columns, z, 0) <= columns.size - columns.kernel
        runs, length = (1, columns.kernel * channels) if is_run else (columns.kernel, channels)
        for i in range(rows.kernel):
            for j in range(runs):
                h, w = pixel(rows, y, i), pixel(columns, z, j)
                is_real = 0 <= h < rows.size and 0 <= w < columns.size
                source = at(x, image, h, w, channel)
                for c in range(0, length, lanes(x)):
                    values = load_first(at(source, c), length - c) if is_real else full(x, 0)
                    store(at(col, c), values)
                col = at(col, length)


@Loop
def _gemm_pixels(
    start: int,
    stop: int,
    x: Input,
    panels: Input,
    out: Output,
    bias: Input,
    epilogue: Epilogue,
    geometry: Geometry,
    tile: int,
    col: Output,
) -> None:
    """A tile of patches times the packed filter. With no room in `col`, the pixels are patches."""
    rows, columns, groups, channels, filters = geometry
    windows, depth = len(x) * rows.windows * columns.windows, panels.shape[2] * channels
    for task in range(start, stop):
        first, count = task * tile, min(tile, windows - task * tile)
        for group in range(groups):
            if col.size:
                _gather_patches(x, group * channels, at(col, 0), geometry, first, count)
                patches = Matrix(at(col, 0), depth)
            else:
                patches = Matrix(at(x, 0, 0, first, group * channels), groups * channels)
            multiply(
                patches,
                Matrix(at(panels, group), lanes(x)),
                depth * lanes(x),
                Matrix(at(out, (first * groups + group) * filters), groups * filters),
                (count, depth, filters),
                at(bias, group * filters),
                False,
            )
        finish(epilogue, first * groups * filters, count * groups * filters)


def _tile(windows: int, repeats: int, patch_bytes: int, unit: int) -> int:
    """Windows per task: a multiple of `unit` that suits the cache and leaves no thread idle."""
    tiles = -(-windows // max(_TILE_BYTES // patch_bytes, 2 * unit))
    if tiles * repeats < 4 * THREADS:
        tiles += -tiles % (THREADS // gcd(THREADS, repeats))
    return -(-windows // (tiles * unit)) * unit


@register_convolution("im2col_gemm", "NCHW")
def im2col_planes(ctx: Context, x: Spec, geometry: Geometry) -> Convolve:
    if geometry.is_pointwise:  # rows that run on into each other are copied as one
        line = Axis(geometry.windows, geometry.windows, 1, 1, 1, 0)
        geometry = geometry._replace(rows=Axis(1, 1, 1, 1, 1, 0), columns=line)
    parts, vector = x.shape[0] * geometry.groups, lanes_of(x.dtype)
    tile = _tile(geometry.windows, parts, geometry.depth * x.dtype.itemsize, vector)
    whole_rows = lcm(geometry.columns.windows, vector)  # are copied the fastest
    if whole_rows <= 2 * tile and parts * geometry.windows >= 2 * THREADS * whole_rows:
        tile = -(-tile // whole_rows) * whole_rows
    tasks, work = parts * -(-geometry.windows // tile), work_of(ctx.outputs[0].size, geometry.depth)
    shape = (geometry.depth, padded_pitch(tile, vector))

    def convolve(ctx: Context, x: np.ndarray, *args: Any) -> None:
        _gemm_planes(
            tasks, work, x, *args, geometry, tile, scratch=partial(ctx.empty, shape, x.dtype)
        )

    return convolve


@register_convolution("im2col_gemm", "NHWC")
def im2col_pixels(ctx: Context, x: Spec, geometry: Geometry) -> Convolve:
    _, _, groups, channels, filters = geometry
    windows, vector = x.shape[0] * geometry.windows, lanes_of(x.dtype)
    tile = _tile(windows, 1, geometry.depth * x.dtype.itemsize, 2 * ROWS)
    tasks, work = -(-windows // tile), work_of(ctx.outputs[0].size, geometry.depth)
    size = 0 if geometry.is_pointwise else tile * geometry.depth + vector
    shape = (groups, filters, channels, geometry.depth // channels)
    pack = packer(shape, x.dtype, order=(0, 1, 3, 2), blocks=((1, vector),))

    def convolve(ctx: Context, x: np.ndarray, filter: np.ndarray, *args: Any) -> None:
        panels, col = ctx.derived("filter", pack), partial(ctx.empty, size, x.dtype)
        _gemm_pixels(tasks, work, x, panels, *args, geometry, tile, scratch=col)

    return convolve
