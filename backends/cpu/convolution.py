"""conv2d and fused_conv2d. Each task does im2col on one tile of windows and multiplies it at once."""

from collections.abc import Callable
from functools import partial
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from opreg import Arg, Context, Key, Spec, register_kernel
from opreg.backends.cpu.activation import BOUNDS, activate
from opreg.backends.cpu.columns import gather_plane
from opreg.backends.cpu.device import packer
from opreg.backends.cpu.gemm import ROWS, Epilogue, Matrix, finish, multiply, padded_pitch
from opreg.backends.cpu.jit import Input, Loop, Output, inline, subroutine
from opreg.backends.cpu.simd import (
    Pointer,
    at,
    full,
    lanes,
    lanes_of,
    load,
    load_first,
    multiply_add,
    store,
)
from opreg.backends.cpu.threads import THREADS
from opreg.backends.cpu.windows import Axis, axes_of, load_tap, pixel
from opreg.dtypes import sum_dtype
from opreg.ops.convolution import sweeps

# Takes the context, then input, filter, out, bias, residual and the bounds of the activation.
Convolve = Callable[..., Any]

_TILE_BYTES = 1 << 17  # of im2col, to leave the filter room in the second-level cache
_MULTIPLIES_PER_ELEMENT = 8  # in the time that a simple loop takes for one element


class _Geometry(NamedTuple):
    rows: Axis
    columns: Axis
    groups: int
    channels: int  # of the input, per group
    filters: int  # per group

    @property
    def depth(self) -> int:
        return self.channels * self.rows.kernel * self.columns.kernel

    @property
    def windows(self) -> int:
        return self.rows.windows * self.columns.windows

    @property
    def is_pointwise(self) -> bool:
        return all(
            (axis.kernel, axis.stride, axis.windows) == (1, 1, axis.size)
            for axis in (self.rows, self.columns)
        )


@inline
def _epilogue(
    bias: Pointer, is_per_row: bool, residual: Input, offset: int, bounds: tuple[float, float]
) -> Epilogue:
    return Epilogue(bias, is_per_row, at(residual, offset), residual.size > 0, bounds[0], bounds[1])


@Loop
def _gemm_planes(
    start: int,
    stop: int,
    x: Input,
    filter: Input,
    out: Output,
    bias: Input,
    residual: Input,
    bounds: tuple[float, float],
    geometry: _Geometry,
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
        for c in range(channels):
            plane = at(x, 0, part * channels + c)
            gather_plane(plane, at(col, c * taps), pitch, rows, columns, first, count)
        offset = part * filters * windows + first
        multiply(
            Matrix(at(filter, first_filter), depth),
            Matrix(at(col, 0), pitch),
            lanes(x),
            Matrix(at(out, offset), windows),
            (filters, depth, count),
            _epilogue(at(bias, first_filter), True, residual, offset, bounds),
        )


@subroutine
def _gather_patches(
    x: Input, channel: int, col: Pointer, geometry: _Geometry, first: int, count: int
) -> None:
    """Copy windows as `[count, kh, kw, channels]`. Up to a vector spills past the end."""
    rows, columns, _, channels, _ = geometry
    for window in range(first, first + count):
        line, z = divmod(window, columns.windows)
        image, y = divmod(line, rows.windows)
        for i in range(rows.kernel):
            for j in range(columns.kernel):
                h, w = pixel(rows, y, i), pixel(columns, z, j)
                is_real = 0 <= h < rows.size and 0 <= w < columns.size
                source = at(x, image, h, w, channel)
                for c in range(0, channels, lanes(x)):
                    values = load_first(at(source, c), channels - c) if is_real else full(x, 0)
                    store(at(col, c), values)
                col = at(col, channels)


@Loop
def _gemm_pixels(
    start: int,
    stop: int,
    x: Input,
    panels: Input,
    out: Output,
    bias: Input,
    residual: Input,
    bounds: tuple[float, float],
    geometry: _Geometry,
    tile: int,
    col: Output,
) -> None:
    """A tile of patches times the packed filter. With no room in `col`, the pixels are patches."""
    rows, columns, groups, channels, filters = geometry
    windows, depth = len(x) * rows.windows * columns.windows, panels.shape[2] * channels
    for task in range(start, stop):
        first, group = task // groups * tile, task % groups
        count = min(tile, windows - first)
        if col.size:
            _gather_patches(x, group * channels, at(col, 0), geometry, first, count)
            patches = Matrix(at(col, 0), depth)
        else:
            patches = Matrix(at(x, 0, 0, first, group * channels), groups * channels)
        offset = (first * groups + group) * filters
        multiply(
            patches,
            Matrix(at(panels, group), lanes(x)),
            depth * lanes(x),
            Matrix(at(out, offset), groups * filters),
            (count, depth, filters),
            _epilogue(at(bias, group * filters), False, residual, offset, bounds),
        )


@Loop
def _depthwise_planes(
    start: int,
    stop: int,
    x: Input,
    filter: Input,
    out: Output,
    bias: Input,
    residual: Input,
    bounds: tuple[float, float],
    geometry: _Geometry,
) -> None:
    rows, columns, groups, _, filters = geometry
    epilogue = _epilogue(at(bias, 0), True, residual, 0, bounds)
    for plane in range(start, stop):
        channel, source = plane % (groups * filters), at(x, 0, plane // filters)
        for y in range(rows.windows):
            for z in range(0, columns.windows, lanes(x)):
                total = full(x, bias[channel])
                for i in range(rows.kernel):
                    h, weights = pixel(rows, y, i), at(filter, channel, 0, i)
                    for j in range(columns.kernel if 0 <= h < rows.size else 0):
                        values = load_tap(at(source, h * columns.size), columns, z, j, 0.0)
                        total = multiply_add(values, weights[j], total)
                offset = (plane * rows.windows + y) * columns.windows + z
                finish(total, at(out, 0), offset, columns.windows - z, epilogue)


@Loop
def _depthwise_pixels(
    start: int,
    stop: int,
    x: Input,
    panels: Input,
    out: Output,
    bias: Input,
    residual: Input,
    bounds: tuple[float, float],
    geometry: _Geometry,
) -> None:
    rows, columns, channels, _, _ = geometry
    epilogue = _epilogue(at(bias, 0), False, residual, 0, bounds)
    for line in range(start, stop):
        image, y = divmod(line, rows.windows)
        for z in range(columns.windows):
            for panel, c in enumerate(range(0, channels, lanes(x))):
                total = load_first(at(bias, c), channels - c)
                for i in range(rows.kernel):
                    h = pixel(rows, y, i)
                    for j in range(columns.kernel if 0 <= h < rows.size else 0):
                        w = pixel(columns, z, j)
                        if 0 <= w < columns.size:
                            values = load_first(at(x, image, h, w, c), channels - c)
                            total = multiply_add(values, load(at(panels, panel, i, j)), total)
                offset = (line * columns.windows + z) * channels + c
                finish(total, at(out, 0), offset, channels - c, epilogue)


def _work(ctx: Context, geometry: _Geometry) -> int:
    return ctx.outputs[0].size * (geometry.depth // _MULTIPLIES_PER_ELEMENT + 1)


def _tile(windows: int, repeats: int, patch_bytes: int, unit: int) -> int:
    """Windows per task: a multiple of `unit` that suits the cache and leaves no thread idle."""
    tiles = -(-windows // max(_TILE_BYTES // patch_bytes, 2 * unit))
    if tiles * repeats < 4 * THREADS:
        tiles += -tiles % (THREADS // gcd(THREADS, repeats))
    return -(-windows // (tiles * unit)) * unit


def im2col_planes(ctx: Context, x: Spec, geometry: _Geometry) -> Convolve:
    if geometry.is_pointwise:  # rows that run on into each other are copied as one
        line = Axis(geometry.windows, geometry.windows, 1, 1, 1, 0)
        geometry = geometry._replace(rows=Axis(1, 1, 1, 1, 1, 0), columns=line)
    parts, vector = x.shape[0] * geometry.groups, lanes_of(x.dtype)
    tile = _tile(geometry.windows, parts, geometry.depth * x.dtype.itemsize, vector)
    tasks, work = parts * -(-geometry.windows // tile), _work(ctx, geometry)
    shape = (geometry.depth, padded_pitch(tile, vector))

    def convolve(ctx: Context, x: np.ndarray, *args: Any) -> None:
        _gemm_planes(
            tasks, work, x, *args, geometry, tile, scratch=partial(ctx.empty, shape, x.dtype)
        )

    return convolve


def im2col_pixels(ctx: Context, x: Spec, geometry: _Geometry) -> Convolve:
    _, _, groups, channels, filters = geometry
    windows, vector = x.shape[0] * geometry.windows, lanes_of(x.dtype)
    tile = _tile(windows, groups, geometry.depth * x.dtype.itemsize, 2 * ROWS)
    tasks, work = groups * -(-windows // tile), _work(ctx, geometry)
    size = 0 if geometry.is_pointwise else tile * geometry.depth + vector
    shape = (groups, filters, channels, geometry.depth // channels)
    pack = packer(shape, x.dtype, order=(0, 1, 3, 2), blocks=((1, vector),))

    def convolve(ctx: Context, x: np.ndarray, filter: np.ndarray, *args: Any) -> None:
        panels, col = ctx.derived("filter", pack), partial(ctx.empty, size, x.dtype)
        _gemm_pixels(tasks, work, x, panels, *args, geometry, tile, scratch=col)

    return convolve


def depthwise_planes(ctx: Context, x: Spec, geometry: _Geometry) -> Convolve:
    tasks, work = x.shape[0] * geometry.groups * geometry.filters, 2 * _work(ctx, geometry)
    return lambda ctx, *args: _depthwise_planes(tasks, work, *args, geometry)


def depthwise_pixels(ctx: Context, x: Spec, geometry: _Geometry) -> Convolve:
    tasks, work = x.shape[0] * geometry.rows.windows, 2 * _work(ctx, geometry)
    shape = (geometry.groups, geometry.rows.kernel, geometry.columns.kernel)
    pack = packer(shape, x.dtype, order=(0, 1, 2), blocks=((0, lanes_of(x.dtype)),))

    def convolve(ctx: Context, x: np.ndarray, filter: np.ndarray, *args: Any) -> None:
        _depthwise_pixels(tasks, work, x, ctx.derived("filter", pack), *args, geometry)

    return convolve


def _is_depthwise(ctx: Context, input: Spec, filter: Spec, *_: Any, **attrs: Any) -> str | None:
    if filter.shape[:2] != (attrs["groups"], 1):
        return "needs one input and one output channel in each group"
    return None


def _args(name: str, spec: Spec, attrs: Any, key: Key) -> Arg:
    return Arg(dtype=sum_dtype(key.dtype), layout="PLAIN" if name == "filter" else None)


def _register(
    method: Callable[[Context, Spec, _Geometry], Convolve], name: str, layout: str, **options: Any
) -> None:
    register = partial(
        register_kernel,
        backend="cpu",
        layout=layout,
        name=name,
        args=_args,
        prepares=True,
        **options,
    )

    @register("conv2d")
    @register("fused_conv2d")
    def prepare(
        ctx: Context,
        input: Spec,
        filter: Spec,
        *_: Any,
        activation: str | None = None,
        **attrs: Any,
    ) -> Callable[..., np.ndarray]:
        axes = axes_of(sweeps(input.shape[2:], filter, attrs), ctx.outputs[0].shape[2:])
        groups = attrs["groups"]
        convolve = method(
            ctx, input, _Geometry(*axes, groups, filter.shape[1], filter.shape[0] // groups)
        )
        no_bias, no_residual = np.zeros(filter.shape[0], input.dtype), np.empty(0, input.dtype)
        bounds = BOUNDS.get(activation, BOUNDS[None])

        def run(
            ctx: Context,
            input: np.ndarray,
            filter: np.ndarray,
            bias: np.ndarray | None = None,
            residual: np.ndarray | None = None,
        ) -> np.ndarray:
            out = ctx.output()
            bias = no_bias if bias is None else bias
            residual = no_residual if residual is None else residual.reshape(-1)
            convolve(ctx, input, filter, out.reshape(-1), bias, residual, bounds)
            return (
                activate(activation, out, out) if activation and activation not in BOUNDS else out
            )

        return run


# Between kernels that need as many conversions, the first that accepts a call is chosen.
_register(depthwise_planes, "depthwise", "NCHW", supports=_is_depthwise)
_register(depthwise_pixels, "depthwise", "NHWC", supports=_is_depthwise)
_register(im2col_planes, "im2col_gemm", "NCHW")
_register(im2col_pixels, "im2col_gemm", "NHWC")
