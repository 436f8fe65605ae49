"""conv2d_transpose as a product and a col2im, one band of output rows at a time.

A vector holds neighbouring pixels in either layout, so few output channels waste no lanes. Each row
of the filter multiplies just the input rows that it carries into the band, so nothing is done twice.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opreg import Arg, Context, Key, Spec, bfloat16, register_kernel
from opreg.backends.cpu.columns import add_tap, band_pitch, write_band
from opreg.backends.cpu.device import CPU, packer
from opreg.backends.cpu.gemm import ROWS, Matrix, padded_pitch, six_rows
from opreg.backends.cpu.jit import Input, Loop, Output, subroutine
from opreg.backends.cpu.precision import convert
from opreg.backends.cpu.reorder import Steps, copy_matrix
from opreg.backends.cpu.simd import Pointer, at, fill, lanes, lanes_of, store
from opreg.backends.cpu.threads import THREADS
from opreg.backends.cpu.windows import Axis, axes_of, pixel, windows_reaching
from opreg.dtypes import sum_dtype
from opreg.ops.convolution import sweeps

_BLOCK = 4 * ROWS  # output channels that are summed together
_BAND_BYTES = 1 << 18  # of scratch memory, to stay in the second-level cache


class _Tiling(NamedTuple):
    """The rows and channels of a task, and where its buffers lie in the scratch memory."""

    height: int
    filters: int
    pitch: int  # of the input's channels, and of the product's rows
    product_at: int
    bands_at: int
    planes_at: int
    size: int


@subroutine
def _multiply(a: Matrix, b: Matrix, out: Pointer, rows: int, columns: int) -> None:
    """`out = a @ b`, with the pitch of `b`, rounded up to six rows and to whole vectors."""
    for column in range(0, columns, lanes(out)):
        for first in range(0, rows, ROWS):
            left = Matrix(at(a.data, first * a.pitch), a.pitch)
            sums = six_rows(left, rows - first, Matrix(at(b.data, column), b.pitch), a.pitch)
            for row in range(ROWS):
                store(at(out, (first + row) * b.pitch + column), sums[row])


@Loop
def _gemm_col2im(
    start: int,
    stop: int,
    x: Input,
    weights: Input,
    bias: Input,
    out: Output,
    rows: Axis,
    columns: Axis,
    channels_last: bool,
    tiling: _Tiling,
    scratch: Output,
) -> None:
    """`weights` is `[groups, kh, M, kw, C/groups]`. The windows of the axes are the pixels of x."""
    groups, _, filters, _, channels = weights.shape
    inputs, product = at(scratch, 0), at(scratch, tiling.product_at)
    bands, planes = at(scratch, tiling.bands_at), at(scratch, tiling.planes_at)
    row_pitch = band_pitch(columns, lanes(x))
    band_size = tiling.height * row_pitch
    slices, heights = -(-filters // tiling.filters), -(-rows.size // tiling.height)
    for task in range(start, stop):
        rest, first_filter = task // slices, task % slices * tiling.filters
        rest, top = rest // heights, rest % heights * tiling.height
        image, group = divmod(rest, groups)
        height = min(tiling.height, rows.size - top)

        first_y, _ = windows_reaching(rows, rows.kernel - 1, top, top + height)
        _, stop_y = windows_reaching(rows, 0, top, top + height)
        count = max(stop_y - first_y, 0) * columns.windows
        if channels_last:
            source = at(x, image, first_y, 0, group * channels)
            channel_step, pixel_step = 1, groups * channels
        else:
            source = at(x, image, group * channels, first_y)
            channel_step, pixel_step = rows.windows * columns.windows, 1
        by_channel = Steps(channels, channel_step, tiling.pitch)
        copy_matrix(source, inputs, by_channel, Steps(count, pixel_step, 1))

        stop_filter = min(first_filter + tiling.filters, filters)
        for block in range(first_filter, stop_filter, _BLOCK):
            size, channel = min(_BLOCK, stop_filter - block), group * filters + block
            for m in range(size):
                fill(at(bands, m * band_size), bias[channel + m], band_size)
            for i in range(rows.kernel):
                first, last = windows_reaching(rows, i, top, top + height)
                left = Matrix(at(weights, group, i, block), channels)
                right = Matrix(at(inputs, (first - first_y) * columns.windows), tiling.pitch)
                _multiply(
                    left, right, product, size * columns.kernel, (last - first) * columns.windows
                )
                targets = at(bands, (pixel(rows, first, i) - top) * row_pitch)
                for j in range(columns.kernel):
                    for m in range(size):
                        tap = at(product, (m * columns.kernel + j) * tiling.pitch)
                        add_tap(
                            tap, last - first, at(targets, m * band_size), rows.stride, columns, j
                        )

            pixels = height * columns.size
            for m in range(size):
                plane = (
                    at(planes, m * pixels) if channels_last else at(out, image, channel + m, top)
                )
                write_band(at(bands, m * band_size), height, plane, columns)
            if channels_last:
                by_pixel = Steps(pixels, 1, groups * filters)
                copy_matrix(
                    planes, at(out, image, top, 0, channel), by_pixel, Steps(size, pixels, 1)
                )


def _tiling(x: Spec, filter: Spec, groups: int, rows: Axis, columns: Axis) -> _Tiling:
    dtype = sum_dtype(x.dtype)
    channels, filters, vector = filter.shape[0] // groups, filter.shape[1], lanes_of(dtype)
    block = min(filters, _BLOCK)
    product_rows = -(-block * columns.kernel // ROWS) * ROWS
    row_pitch = band_pitch(columns, vector)

    per_input_row = (channels + product_rows) * columns.windows + block * rows.stride * row_pitch
    input_rows = max(
        _BAND_BYTES // dtype.itemsize // per_input_row, -(-4 * vector // columns.windows)
    )
    heights = -(-rows.size // (input_rows * rows.stride))
    wanted = -(-2 * THREADS // (x.shape[0] * groups))
    blocks = -(-filters // _BLOCK)
    slices = min(-(-wanted // heights), blocks)
    height = -(-rows.size // max(heights, -(-wanted // slices)))

    reach = height + (rows.kernel - 1) * rows.dilation
    pitch = padded_pitch(min(-(-reach // rows.stride), rows.windows) * columns.windows, vector)
    product_at = channels * pitch + vector
    bands_at = product_at + product_rows * pitch
    planes_at = bands_at + block * height * row_pitch
    size = planes_at + block * height * columns.size
    return _Tiling(
        height, -(-blocks // slices) * _BLOCK, pitch, product_at, bands_at, planes_at, size
    )


def _args(name: str, spec: Spec, attrs: Any, key: Key) -> Arg:
    rounds = attrs["mkldnn_data_type"] == "bfloat16" and name != "out"
    dtype = bfloat16 if rounds else sum_dtype(key.dtype)
    return Arg(dtype=dtype, layout="PLAIN" if name == "filter" else None)


def _widened(array: np.ndarray) -> np.ndarray:
    dtype = sum_dtype(array.dtype)
    return array if array.dtype == dtype else convert(array, CPU.empty(array.shape, dtype))


@register_kernel("conv2d_transpose", "cpu", ["NCHW", "NHWC"], args=_args, prepares=True)
def gemm_col2im(
    ctx: Context, x: Spec, filter: Spec, bias: Spec | None, **attrs: Any
) -> Callable[..., np.ndarray]:
    out, groups = ctx.outputs[0], attrs["groups"]
    rows, columns = axes_of(sweeps(out.shape[2:], filter, attrs), x.shape[2:])
    tiling = _tiling(x, filter, groups, rows, columns)
    slices, heights = -(-filter.shape[1] // tiling.filters), -(-rows.size // tiling.height)
    tasks = x.shape[0] * groups * heights * slices
    work = x.size * filter.size // filter.shape[0] // 8 + 2 * out.size
    geometry = (rows, columns, x.layout == "NHWC", tiling)
    shape = (groups, filter.shape[0] // groups, *filter.shape[1:])
    pack = packer(shape, out.dtype, order=(0, 3, 2, 4, 1))
    no_bias = np.zeros(out.shape[1], out.dtype)

    def run(ctx: Context, x: np.ndarray, filter: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        weights = ctx.derived("filter", lambda filter: pack(_widened(filter)))
        bias = no_bias if bias is None else _widened(bias)
        out = ctx.output()
        scratch = partial(ctx.empty, tiling.size, out.dtype)
        _gemm_col2im(tasks, work, _widened(x), weights, bias, out, *geometry, scratch=scratch)
        return out

    return run
