"""A network's first convolution, of up to four colours, on tensor cores, from any layout.

A block stages the pixels under a square of windows, each padded to four colours, so that no padded
copy of the image is made. Four taps are the depth of one product.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opreg import Context, Spec
from opreg.backends.cuda import tiles, vendor
from opreg.backends.cuda.epilogues import CONVOLUTIONS, Ending, Epilogue, prepare_epilogue
from opreg.backends.cuda.language import (
    ZEROS,
    Config,
    Divisor,
    Fixed,
    Formula,
    Pointer,
    bits,
    divisor,
    fetch,
    fill,
    inline,
    inside,
    put,
    registers,
    split,
    sync_block,
    unrolled,
)
from opreg.backends.cuda.language.matrices import (
    LANES,
    THREADS,
    WARPS,
    await_copies,
    commit_copies,
    has_tensor_cores,
    multiply_fragments,
    pairs,
    shuffled,
    stages,
    start_copy,
)
from opreg.backends.cuda.launching import Run, as_they_lie, kernel, narrowed, prepare, present
from opreg.backends.cuda.tiles import Axis, reach
from opreg.backends.cuda.transforms import Filling
from opreg.layouts import strides_of
from opreg.ops import convolution

COLOURS = 4
ACROSS, DOWN = 16, 2 * WARPS  # the windows of a block
PART = 32  # the outputs of which a thread ends one vector
MOST_TAPS, MOST_OUTPUTS = 64, 128  # past these it is a large product, and the libraries lead
MOST_STAGED = 96 << 10
LOADS = 8  # the pixels that a thread has in flight


class Square(NamedTuple):
    rows: Axis
    columns: Axis
    strides: tuple[int, ...]  # of the image
    outputs: int
    taps: int
    patch: int  # the elements of shared memory that the pixels take
    packed: int  # and the filter
    across: Divisor
    down: Divisor
    width: Divisor  # of what is staged
    colours: Fixed
    steps: Fixed
    parts: Fixed  # that a warp sums at once


class Taps(NamedTuple):
    strides: tuple[int, ...]
    outputs: int
    colours: int
    each: int  # of an output
    across: Divisor
    steps: Divisor


@inline
def _pack_filter(item: int, filter: Pointer, out: Pointer, taps: Taps) -> None:
    """As `[part, step, half of the part, lane]`, a lane's vector is its share of two fragments."""
    (rest, own), values = divmod(item, 64), registers(filter)
    (part, step), (half, lane) = split(rest, taps.steps), divmod(own, 32)
    (i, j), strides = split(step * 4 + lane % 4, taps.across), taps.strides
    for at in unrolled(LANES):
        fragment, colour = divmod(at, COLOURS)
        output = part * PART + shuffled(half * 16 + fragment * 8 + lane // 4)
        is_real = (output < taps.outputs) & (colour < taps.colours)
        offset = output * strides[0] + colour * strides[1] + i * strides[2] + j * strides[3]
        fetch(values + at, filter + offset, 1, is_real & (step * 4 + lane % 4 < taps.each), ZEROS)
    put(out + item * LANES, values, LANES)


@inline
def _convolve_square(
    item: int, x: Pointer, packed: Pointer, ending: Ending, finish: Formula, square: Square
) -> None:
    rows, columns, thread = square.rows, square.columns, item & (THREADS - 1)
    rest, across = split(item // THREADS, square.across)
    image, down = split(rest, square.down)
    top, left = down * DOWN * rows.stride - rows.before, across * ACROSS * columns.stride
    filters = stages(x) + square.patch
    for at in range(thread * LANES, square.packed, THREADS * LANES):
        start_copy(filters + at, packed + at, LANES, True)
    commit_copies()
    _stage(x + image * square.strides[0], top, left - columns.before, thread, square)
    await_copies(0)
    sync_block()
    (warp, lane), totals, values = divmod(thread, 32), registers(x), registers(x)
    corner = 2 * warp * rows.stride * reach(columns) + lane // 4 * columns.stride
    y, z = down * DOWN + 2 * warp, across * ACROSS + lane // 4
    for first in range(0, square.outputs, square.parts * PART):
        weights = filters + (first * square.steps * 16 + lane * LANES)
        _multiply(totals, stages(x) + corner * COLOURS, weights, lane % 4, square)
        for at in unrolled(4 * square.parts):
            (row, half), part = divmod(at // square.parts, 2), at % square.parts
            for own in unrolled(LANES):
                values[own] = totals[(part * 8 + own // 2 * 2 + row) * 4 + half * 2 + own % 2]
            column, output = z + 8 * half, first + part * PART + lane % 4 * LANES
            pixel = (image * rows.windows + y + row) * columns.windows + column
            is_real = (y + row < rows.windows) & (column < columns.windows)
            is_real &= output < square.outputs
            finish(values, pixel * square.outputs + output, is_real, ending)


@inline
def _stage(image: Pointer, top: int, left: int, thread: int, square: Square) -> None:
    rows, columns, strides = square.rows, square.columns, square.strides
    count, values = reach(rows) * reach(columns), registers(np.uint16(0))
    for first in range(thread, count, LOADS * THREADS):
        fill(values, LOADS * COLOURS, 0)
        for load in unrolled(LOADS):
            i, j = split(first + load * THREADS, square.width)
            pixel = image + ((top + i) * strides[2] + (left + j) * strides[3])
            is_real = inside(top + i, rows.size) & inside(left + j, columns.size)
            for colour in unrolled(square.colours):
                source = bits(pixel + colour * strides[1])
                fetch(values + (load * COLOURS + colour), source, 1, is_real, ZEROS)
        for load in unrolled(LOADS):
            if first + load * THREADS < count:
                target = stages(image) + (first + load * THREADS) * COLOURS
                put(bits(target), values + load * COLOURS, COLOURS)


@inline
def _multiply(totals: Pointer, corner: Pointer, weights: Pointer, own: int, square: Square) -> None:
    """Two rows of 16 windows. Of every four taps, a thread brings the one that is its `own`."""
    rows, columns, taps = square.rows, square.columns, square.rows.kernel * square.columns.kernel
    words, left, right = registers(np.uint32(0)), registers(np.uint32(0)), registers(np.uint32(0))
    fill(totals, square.parts * 32, 0)
    for step in unrolled(square.steps):
        i, j = divmod(min(step * 4 + own, taps - 1), columns.kernel)
        tap = corner + (i * rows.dilation * reach(columns) + j * columns.dilation) * COLOURS
        # Even where it is all ones: without it, ptxas copies each word again for every product.
        mask = np.uint32(0xFFFFFFFF if step * 4 + own < square.taps else 0)
        for at in unrolled(4):
            row, half = divmod(at, 2)
            pixel = row * rows.stride * reach(columns) + half * 8 * columns.stride
            fetch(words, pairs(tap + pixel * COLOURS), 2, True, ZEROS)
            for word in unrolled(2):
                left[row * 4 + word * 2 + half] = words[word] & mask
        for half in unrolled(2 * square.parts):
            vector = ((half // 2 * square.steps + step) * 2 + half % 2) * 32
            fetch(right, pairs(weights + vector * LANES), 4, True, ZEROS)
            for at in unrolled(4):
                fragment, row = divmod(at, 2)
                sums = totals + (half * 4 + at) * 4
                multiply_fragments(sums, left + row * 4, right + fragment * 2, corner)


@lru_cache(256)  # one function for a filter, so that a constant keeps one form for all images
def _prepare_packing(device: Any, filter: Spec) -> Run:
    outputs, colours, height, width = filter.shape
    steps, strides = -(-height * width // 4), strides_of(filter.shape, filter.layout)
    taps = Taps(strides, outputs, colours, height * width, divisor(width), divisor(steps))
    count, raw = -(-outputs // PART) * steps * 64, np.dtype(np.uint16)
    launch = device.prepare_launch(_pack_filter, count, raw, raw, taps)
    return Filling(device, (count * LANES,), filter.dtype, launch)


def _staged(x: Spec, filter: Spec, attrs: Any) -> tuple[int, int]:
    """The elements of the pixels, and of the packed filter."""
    down, across = convolution.window_axes(x.shape[2:], filter, attrs)
    pixels = ((DOWN - 1) * down.stride + down.span) * ((ACROSS - 1) * across.stride + across.span)
    parts, steps = -(-filter.shape[0] // PART), -(-down.kernel * across.kernel // 4)
    return -(-pixels // 2) * LANES, parts * steps * 16 * PART


def _suits(ctx: Context, x: Spec, filter: Spec, *others: Any, **attrs: Any) -> str | None:
    outputs, _, height, width = filter.shape
    if not has_tensor_cores(ctx) or attrs["groups"] > 1 or not 0 < x.shape[1] <= COLOURS:
        return f"takes one group of up to {COLOURS} channels, on tensor cores"
    if height <= attrs["strides"][0] and width <= attrs["strides"][1]:
        return "is for windows that share pixels"
    if outputs % LANES or outputs > MOST_OUTPUTS or height * width > MOST_TAPS:
        return f"takes up to {MOST_TAPS} taps, and {MOST_OUTPUTS} outputs in multiples of {LANES}"
    if 2 * sum(_staged(x, filter, attrs)) > MOST_STAGED:
        return "has too little shared memory for this filter and its windows"
    return tiles.too_large(convolution.window_axes(x.shape[2:], filter, attrs))


@kernel(
    *CONVOLUTIONS,
    layout="NHWC",
    dtypes=["float16", "bfloat16"],
    priority=vendor.PRIORITY,
    supports=_suits,
    args=as_they_lie("input", "filter"),
)
def first_layer(ctx: Context, input: Spec, filter: Spec, *others: Any, **attrs: Any) -> Run:
    batch, outputs, height, width = ctx.outputs[0].shape
    rows, columns = convolution.window_axes(input.shape[2:], filter, attrs)
    down, across, parts = -(-height // DOWN), -(-width // ACROSS), 2 - -(-outputs // PART) % 2
    patch, packed = _staged(input, filter, attrs)
    square = Square(
        tiles.fixed_axis(rows, height, DOWN),
        tiles.fixed_axis(columns, width, ACROSS),
        strides_of(input.shape, input.layout),
        outputs,
        rows.kernel * columns.kernel,
        patch,
        packed,
        divisor(across),
        divisor(down),
        divisor((ACROSS - 1) * columns.stride + columns.span),
        *map(Fixed, (input.shape[1], -(-rows.kernel * columns.kernel // 4), parts)),
    )
    ending = prepare_epilogue(Epilogue.of(ctx, attrs, pixel_axes=2), LANES)
    count, arguments = batch * down * across * THREADS, (input.dtype, filter.dtype, *ending, square)
    config = narrowed(ctx, count, Config(2 * (patch + packed), 4 // parts))
    launch = prepare(ctx, _convolve_square, count, *arguments, together=THREADS, config=config)
    pack = _prepare_packing(ctx.device, filter)

    def run(ctx: Context, input: Any, filter: Any, *others: Any) -> Any:
        launch(input, ctx.derived("filter", pack), *present(others), out := ctx.output())
        return out

    return run
