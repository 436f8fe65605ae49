"""conv2d_transpose as a product and a col2im, one band of output rows at a time.

A vector holds neighbouring pixels in either layout, so few output channels waste no lanes. Each row
of the filter multiplies just the input rows that it carries into the band, so no product is made
twice. The pixels of `x` are the windows of the axes here, and those of `out` their pixels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opreg import Arg, Context, Key, Spec, bfloat16, register_kernel
from opreg.backends.cpu.columns import BandRow, add_rows, place_tap, write_band
from opreg.backends.cpu.device import CPU, packer
from opreg.backends.cpu.gemm import ROWS, Matrix, multiply_padded, padded_pitch, work_of
from opreg.backends.cpu.jit import Input, Loop, Output, inline
from opreg.backends.cpu.precision import convert
from opreg.backends.cpu.reorder import Steps, copy_matrix
from opreg.backends.cpu.simd import Pointer, at, fill, lanes_of
from opreg.backends.cpu.threads import THREADS
from opreg.backends.cpu.windows import Axis, axes_of, pixel, windows_reaching
from opreg.dtypes import sum_dtype
from opreg.ops.convolution import window_axes

_BLOCK = 4 * ROWS  # output channels that are summed together
_BAND_BYTES = 1 << 18  # of scratch memory, to stay in the second-level cache
_LEAST_VECTORS = 4  # of input pixels in a band, to repay reading the filter


class _Tiling(NamedTuple):
    """A task makes `height` rows of `filters` channels."""

    height: int
    filters: int
    pitch: int  # between the channels of a task's input, and between the rows of their product
    row: BandRow


@inline
def _sum_block(
    weights: Input,
    group: int,
    block: int,
    size: int,
    inputs: Matrix,
    product: Pointer,
    bands: Matrix,
    rows: Axis,
    columns: Axis,
    row: BandRow,
) -> None:
    """Add to the bands of `size` channels. `rows` covers just the band and the task's input."""
    width, pitch = columns.windows, inputs.pitch
    for i in range(rows.kernel):
        first, stop = windows_reaching(rows, i, 0, rows.size)
        left = Matrix(at(weights, group, i, block), weights.shape[-1])
        right = Matrix(at(inputs.data, first * width), pitch)
        multiply_padded(left, right, product, size * columns.kernel, (stop - first) * width)
        for j in range(columns.kernel):
            z, count, place = place_tap(columns, j, row)
            place += pixel(rows, first, i) * row.pitch
            for m in range(size):
                source = at(product, (m * columns.kernel + j) * pitch + z)
                target = at(bands.data, m * bands.pitch + place)
                add_rows(source, width, target, rows.stride * row.pitch, stop - first, count, pitch)


@inline
def _part(rows: Axis, top: int, height: int) -> tuple[int, Axis]:
    """The first input row that reaches a band, and the axis from there to the band."""
    first, _ = windows_reaching(rows, rows.kernel - 1, top, top + height)
    _, stop = windows_reaching(rows, 0, top, top + height)
    before = top - pixel(rows, first, 0)
    return first, Axis(
        height, max(stop - first, 0), rows.kernel, rows.stride, rows.dilation, before
    )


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
    scratch: tuple[Output, ...],
) -> None:
    """`weights` is `[groups, kh, M, kw, C/groups]`."""
    groups, _, filters, _, channels = weights.shape
    inputs, product = Matrix(at(scratch[0], 0), tiling.pitch), at(scratch[1], 0)
    bands, planes = Matrix(at(scratch[2], 0), tiling.height * tiling.row.pitch), at(scratch[3], 0)
    slices, heights = -(-filters // tiling.filters), -(-rows.size // tiling.height)
    for task in range(start, stop):
        rest, first_filter = task // slices, task % slices * tiling.filters
        rest, top = rest // heights, rest % heights * tiling.height
        image, group = divmod(rest, groups)
        y, part = _part(rows, top, min(tiling.height, rows.size - top))

        if channels_last:
            source = at(x, image, y, 0, group * channels)
            channel_step, pixel_step = 1, groups * channels
        else:
            source = at(x, image, group * channels, y)
            channel_step, pixel_step = rows.windows * columns.windows, 1
        by_pixel = Steps(part.windows * columns.windows, pixel_step, 1)
        copy_matrix(source, inputs.data, Steps(channels, channel_step, inputs.pitch), by_pixel)

        stop_filter, pixels = min(first_filter + tiling.filters, filters), part.size * columns.size
        for block in range(first_filter, stop_filter, _BLOCK):
            size, channel = min(_BLOCK, stop_filter - block), group * filters + block
            for m in range(size):
                fill(at(bands.data, m * bands.pitch), bias[channel + m], bands.pitch)
            _sum_block(
                weights, group, block, size, inputs, product, bands, part, columns, tiling.row
            )
            plane = planes if channels_last else at(out, image, channel, top)
            for m in range(size):
                write_band(at(bands.data, m * bands.pitch), tiling.row, part.size, plane, columns)
                plane = at(plane, pixels if channels_last else rows.size * columns.size)
            if channels_last:
                target = at(out, image, top, 0, channel)
                copy_matrix(
                    planes, target, Steps(pixels, 1, groups * filters), Steps(size, pixels, 1)
                )


def _plan(
    x: Spec, filter: Spec, groups: int, rows: Axis, columns: Axis
) -> tuple[int, _Tiling, list[int]]:
    """The number of tasks, their shape, and the sizes of their four scratch arrays."""
    dtype = sum_dtype(x.dtype)
    channels, filters, vector = filter.shape[0] // groups, filter.shape[1], lanes_of(dtype)
    block, row = min(filters, _BLOCK), BandRow.of(columns, vector)
    product_rows = -(-block * columns.kernel // ROWS) * ROWS

    per_input_row = (channels + product_rows) * columns.windows + block * rows.stride * row.pitch
    fitting = _BAND_BYTES // dtype.itemsize // per_input_row
    input_rows = max(fitting, -(-_LEAST_VECTORS * vector // columns.windows))
    heights = -(-rows.size // (input_rows * rows.stride))

    # Where that leaves threads idle, cut the channels first and the bands after.
    wanted, blocks = -(-2 * THREADS // (x.shape[0] * groups)), -(-filters // _BLOCK)
    slices = min(-(-wanted // heights), blocks)
    height = -(-rows.size // max(heights, -(-wanted // slices)))

    reach = height + (rows.kernel - 1) * rows.dilation
    pitch = padded_pitch(min(-(-reach // rows.stride), rows.windows) * columns.windows, vector)
    tiling = _Tiling(height, -(-blocks // slices) * _BLOCK, pitch, row)
    tasks = x.shape[0] * groups * -(-rows.size // height) * -(-filters // tiling.filters)
    inputs, product = channels * pitch + vector, product_rows * pitch
    return (
        tasks,
        tiling,
        [inputs, product, block * height * row.pitch, block * height * columns.size],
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
    rows, columns = axes_of(window_axes(out.shape[2:], filter, attrs), x.shape[2:])
    tasks, tiling, sizes = _plan(x, filter, groups, rows, columns)
    work = work_of(x.size, filter.size // filter.shape[0]) + 2 * out.size
    geometry = (rows, columns, x.layout == "NHWC", tiling)
    shape = (groups, filter.shape[0] // groups, *filter.shape[1:])
    pack = packer(shape, out.dtype, order=(0, 3, 2, 4, 1))
    no_bias = np.zeros(out.shape[1], out.dtype)

    def run(ctx: Context, x: np.ndarray, filter: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        weights = ctx.derived("filter", lambda filter: pack(_widened(filter)))
        bias = no_bias if bias is None else _widened(bias)
        out = ctx.output()

        def scratch() -> tuple[np.ndarray, ...]:
            return tuple(ctx.empty(size, out.dtype) for size in sizes)

        _gemm_col2im(tasks, work, _widened(x), weights, bias, out, *geometry, scratch=scratch)
        return out

    return run
