"""Depthwise convolution, and that in groups of 2 or 4, on tensor cores, channels last.

Along a row, a filter is a banded matrix from pixels to windows. A fragment's word is two channels
of a pixel, so one product takes four windows of two channels, in each of 16 places along the row.
The images of a batch lie side by side in that row, with their padding between them. A block moves
down it, a row of pixels in each step, and holds the sums of all the windows that it has begun.
"""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from opreg import Context, Spec
from opreg.backends.cuda import tiles, vendor
from opreg.backends.cuda.epilogues import CONVOLUTIONS, Ending, Epilogue, prepare_epilogue
from opreg.backends.cuda.language import (
    BLOCK,
    ZEROS,
    Config,
    Divisor,
    Fixed,
    Formula,
    Pointer,
    Value,
    bits,
    divisor,
    fetch,
    fill,
    inline,
    inside,
    like,
    put,
    registers,
    split,
    sync_block,
    unrolled,
)
from opreg.backends.cuda.language.matrices import (
    LANES,
    await_copies,
    commit_copies,
    has_tensor_cores,
    multiply_fragments,
    multiply_half_fragments,
    pairs,
    stages,
    start_copy,
)
from opreg.backends.cuda.launching import Run, dtypes_of, kernel, narrowed, prepare, present
from opreg.backends.cuda.product_form import PROCESSORS
from opreg.backends.cuda.tiles import Axis
from opreg.ops import convolution

THREADS = max(BLOCK, 64)
WINDOWS, CHANNELS = 64, THREADS // 8  # of a block. A warp has all the windows, and 4 channels
AT_ONCE = 2  # the steps from one barrier to the next

# Shared memory holds the bias, a ring of rows of sums, and a ring of rows of pixels.
SUMS_PITCH = CHANNELS + 4  # against bank conflicts
SUMS_RING, PIXELS_RING = 2 * AT_ONCE, 8
FLOATS = CHANNELS + SUMS_RING * WINDOWS * SUMS_PITCH
PENDING = PIXELS_RING - 2 * AT_ONCE

MOST_WEIGHT_WORDS = 42  # of a thread, which with its sums must fit 128 registers
FEWEST_PRODUCTS = 1 << 27  # with fewer, a block's start takes longer than tensor cores save
STEPS_TO_START = 4


class Band(NamedTuple):
    rows: Axis
    columns: Axis
    batch: int
    strip: int  # the rows of windows that one block takes
    terms: int  # in a sum
    channels: Divisor
    width: Divisor
    height: Divisor
    taps_across: Divisor
    apart: Divisor  # from one image to the next
    slabs: Divisor  # the blocks over the channels
    strips: Divisor
    group: Fixed  # in channels
    sources: Fixed  # the pairs of channels that one pair of sums reads
    quads: Fixed  # the runs of 4 pixels that 4 windows reach
    # An instruction puts each word in place once. A plain copy, ptxas repeats for every product.
    zero: np.uint32


@inline
def _slide_down(
    item: int,
    x: Pointer,
    filter: Pointer,
    bias: Pointer,
    ending: Ending,
    finish: Formula,
    band: Band,
) -> None:
    """A load in the loop would queue behind the copies, so the bias too is in shared memory."""
    rest, slab = split(item // THREADS, band.slabs)
    across, strip = split(rest, band.strips)
    rows, thread, top = band.rows, item & (THREADS - 1), strip * band.strip
    (own, vector), (warp, lane) = divmod(thread, CHANNELS // LANES), divmod(thread, 32)
    window, channel = across * WINDOWS + own, slab * CHANNELS + vector * LANES
    # Step 0 takes the first row that is no padding, and `delay` steps later a row of windows ends.
    skipped = min(max(rows.before - top, 0), rows.kernel - 1)
    count, delay = min(band.strip, rows.windows - top), rows.kernel - 1 - skipped
    first_row, steps, starts = top + skipped - rows.before, count + delay, registers(np.int32(0))
    _locate_copies(starts, window, channel, band)
    for early in unrolled(PIXELS_RING - AT_ONCE):
        _start_row(x, starts, first_row, early, steps, thread, band)
    weights, totals = registers(np.uint32(0)), registers(x)
    _read_weights(weights, filter, slab * CHANNELS + warp * 4, lane, band)
    _stage_bias(stages(totals), bias, slab * CHANNELS, thread, band)
    fill(totals, rows.kernel * 8, 0)
    image, z = split(window, band.apart)
    is_real = (image < band.batch) & (z < band.width.value) & (channel < band.channels.value)
    pitch, count = band.width.value * band.channels.value, count if is_real else 0
    start = (image * rows.windows + top - delay) * pitch + z * band.channels.value + channel
    first = _place(lane // 4 * 8 + lane % 4) + warp * 4
    handed = (own // 4 % 2 * 32 + own // 8 * 4 + own % 4) * SUMS_PITCH + vector * LANES
    for step in range(0, steps + 2 * AT_ONCE, AT_ONCE):
        await_copies(PENDING)
        sync_block()
        for turn in unrolled(AT_ONCE):
            done = step - AT_ONCE + turn
            if inside(done - delay, count):
                sums = _sums(totals, done) + handed
                _end(sums, x, filter, bias, start + done * pitch, ending, finish, band)
        if not inside(step, steps):
            break
        for turn in unrolled(AT_ONCE):
            later = step + turn + PIXELS_RING - AT_ONCE
            _start_row(x, starts, first_row, later, steps, thread, band)
        for turn in unrolled(AT_ONCE):
            _add_row(totals, _pixels(x, step + turn, band) + first, weights, band)
            room = _sums(totals, step + turn) + (lane * SUMS_PITCH + warp * 4)
            _hand_over(room, totals + (rows.kernel - 1) * 8, stages(totals) + warp * 4)


@inline
def _sums(totals: Pointer, step: int) -> Pointer:
    return stages(totals) + (CHANNELS + (step & (SUMS_RING - 1)) * WINDOWS * SUMS_PITCH)


@inline
def _pixels(x: Pointer, step: int, band: Band) -> Pointer:
    size = _place(WINDOWS + 4 * (band.quads - 1))
    return stages(x) + (2 * FLOATS + (step & (PIXELS_RING - 1)) * size)


def _place_of(pixel: int) -> int:
    """Where a pixel lies in its row. The gaps spread a fragment's pixels over the banks."""
    return pixel * CHANNELS + (pixel // 2 + pixel // 8 * 2) * LANES


_place = inline(_place_of)


@inline
def _stage_bias(room: Pointer, bias: Pointer, first: int, thread: int, band: Band) -> None:
    if thread < CHANNELS:
        room[thread] = 0
        if bias is not None:
            room[thread] = bias[min(first + thread, band.channels.value - 1)]


@inline
def _locate_copies(starts: Pointer, window: int, channel: int, band: Band) -> None:
    """The offsets in the top row of the two pixels that a thread may stage, or -1 for padding."""
    columns, channels = band.columns, band.channels.value
    for turn in unrolled(2):
        along = window + turn * WINDOWS - columns.before
        image, column = split(max(along, 0), band.apart)
        is_real = (along >= 0) & (image < band.batch) & (column < columns.size)
        start = (image * band.rows.size * columns.size + column) * channels + channel
        starts[turn] = start if is_real & (channel < channels) else -1


@inline
def _start_row(
    x: Pointer, starts: Pointer, first_row: int, step: int, steps: int, thread: int, band: Band
) -> None:
    row, (own, vector) = first_row + step, divmod(thread, CHANNELS // LANES)
    is_real = inside(step, steps) & inside(row, band.rows.size)
    target = _pixels(x, step, band) + (_place(own) + vector * LANES)
    for turn in unrolled(2):
        if turn == 0 or inside(own, 4 * (band.quads - 1)):
            source = x + (starts[turn] + row * band.columns.size * band.channels.value)
            is_wanted = is_real & (starts[turn] >= 0)
            start_copy(target + turn * _place(WINDOWS), source, LANES, is_wanted)
    commit_copies()


@inline
def _words(pair: int, source: int, i: int, band: Band) -> int:
    """Where a thread keeps its share of the matrix for row `i` of the filter."""
    return ((pair * band.sources + source) * band.rows.kernel + i) * band.quads


@inline
def _read_weights(weights: Pointer, filter: Pointer, first: int, lane: int, band: Band) -> None:
    (window, odd), height, width = divmod(lane // 4, 2), band.rows.kernel, band.columns.kernel
    for pair in unrolled(2):
        for i in unrolled(height):
            for at in unrolled(band.sources * band.quads):
                (source, quad), channel = divmod(at, band.quads), first + 2 * pair + odd
                j = 4 * quad + lane % 4 - window
                tap = (channel * height + i) * width + j
                word = weights + (_words(pair, source, i, band) + quad)
                is_real = inside(j, width) & (channel < band.channels.value)
                if band.group == 1:
                    fetch(word, bits(filter) + tap, 1, is_real, ZEROS)
                    word[0] <<= 16 * odd
                else:
                    fetch(word, pairs(filter) + (tap * band.sources + source), 1, is_real, ZEROS)


@inline
def _add_row(totals: Pointer, first: Pointer, weights: Pointer, band: Band) -> None:
    """Begin a row of windows, and add a row of pixels to all. Each so moves up by one place.

    The lower half of a fragment takes the four windows after those of its upper half.
    """
    words, left, quads = registers(np.uint32(0)), registers(np.uint32(0)), band.quads
    for quad in unrolled(quads + 1):
        fetch(words + 2 * quad, pairs(first + _place(4 * quad)), 2, True, ZEROS)
    for at in unrolled(2 * quads):
        pair, quad = divmod(at, quads)
        left[2 * at] = words[2 * quad + pair] | band.zero
        left[2 * at + 1] = words[2 * (quad + 1) + pair] ^ band.zero
    for younger in unrolled(band.rows.kernel):
        i = band.rows.kernel - 1 - younger
        for at in unrolled(8):
            totals[i * 8 + at] = totals[i * 8 + at - 8] if i else like(totals, 0)
        for both in unrolled(2 * band.sources):
            source, pair = divmod(both, 2)
            pixels = left + (pair if band.sources == 1 else source) * 2 * quads
            right = weights + _words(pair, source, i, band)
            _multiply(totals + (i * 8 + pair * 4), pixels, right, first, quads)


@inline
def _multiply(totals: Pointer, left: Pointer, right: Pointer, example: Pointer, quads: int) -> None:
    for step in unrolled(quads // 2):
        multiply_fragments(totals, left + 4 * step, right + 2 * step, example)
    if quads % 2:
        multiply_half_fragments(totals, left + 2 * (quads - 1), right + (quads - 1), example)


@inline
def _hand_over(room: Pointer, totals: Pointer, bias: Pointer) -> None:
    """To the threads that each end a vector of channels."""
    values, biases = registers(totals), registers(totals)
    fetch(biases, bias, 4, True, ZEROS)
    for half in unrolled(2):
        for channel in unrolled(4):
            values[channel] = totals[channel // 2 * 4 + half * 2 + channel % 2] + biases[channel]
        put(room + half * 32 * SUMS_PITCH, values, 4)


@inline
def _end(
    sums: Pointer,
    x: Pointer,
    filter: Pointer,
    bias: Pointer,
    at: int,
    ending: Ending,
    finish: Formula,
    band: Band,
) -> None:
    values, has_nan = registers(x), False
    fetch(values, sums, LANES, True, ZEROS)
    for lane in unrolled(LANES):
        has_nan |= values[lane] != values[lane]
    if has_nan:  # an infinity outside the window may have met one of the matrix's zeros
        for lane in range(LANES):
            sums[lane] = _plain_sum(x, filter, bias, at + lane, band)
        fetch(values, sums, LANES, True, ZEROS)
    finish(values, at, True, ending)


@inline
def _plain_sum(x: Pointer, filter: Pointer, bias: Pointer, at: int, band: Band) -> Value:
    rows, columns, total = band.rows, band.columns, like(x, 0)
    window, channel = split(at, band.channels)
    rest, z = split(window, band.width)
    image, y = split(rest, band.height)
    if bias is not None:
        total += bias[channel]
    for term in range(band.terms):
        i, j = split(term // band.group, band.taps_across)
        row, column = y + i - rows.before, z + j - columns.before
        value = like(x, 0)
        if inside(row, rows.size) & inside(column, columns.size):
            pixel = (image * rows.size + row) * columns.size + column
            value = x[pixel * band.channels.value + (channel & -band.group) + term % band.group]
        total += value * filter[channel * band.terms + term]
    return total


def _quads(width: int) -> int:
    return -(-(width + 3) // 4)


def _strip(height: int, blocks: int, window: int) -> int:
    """The rows that leave the busiest multiprocessor the fewest steps. One block cannot fill it."""

    def steps(strip: int) -> float:
        each = max(-(-blocks * -(-height // strip) // PROCESSORS), 1.5)
        return each * (strip + window + STEPS_TO_START)

    return min({-(-height // count) for count in range(1, min(height, 256) + 1)}, key=steps)


def _band(x: Spec, filter: Spec, out: Spec, attrs: Any) -> tuple[int, Band]:
    """With the number of blocks."""
    (batch, channels, height, width), group = out.shape, filter.shape[1]
    down, across = convolution.window_axes(x.shape[2:], filter, attrs)
    apart = max(width, width - 1 + across.kernel - across.before, across.size + across.before)
    slabs = -(-channels // CHANNELS)
    blocks = slabs * -(-batch * apart // WINDOWS)
    strips = -(-height // (strip := _strip(height, blocks, down.kernel)))
    return blocks * strips, Band._make(
        [
            tiles.fixed_axis(down, height, 1),
            tiles.fixed_axis(across, width, 1),
            *(batch, strip, filter.size // channels),
            *map(divisor, (channels, width, height, across.kernel, apart, slabs, strips)),
            *map(Fixed, (group, max(group // 2, 1), _quads(across.kernel))),
            np.uint32(0),
        ]
    )


def _suits(ctx: Context, x: Spec, filter: Spec, *others: Any, **attrs: Any) -> str | None:
    channels, group, height, width = filter.shape
    if not has_tensor_cores(ctx):
        return "needs tensor cores"
    if group not in (1, 2, 4) or x.shape[1] != channels or channels % LANES or not x.size:
        return f"takes groups of 1, 2 or 4 channels in and out, in a multiple of {LANES} channels"
    if {*attrs["dilations"], *attrs["strides"]} != {1}:
        return "takes undilated windows at stride 1"
    if height > 7 or 2 * max(group // 2, 1) * height * _quads(width) > MOST_WEIGHT_WORDS:
        return "has too few registers for this window"
    if not narrowed(ctx, 2 * max(x.size, ctx.outputs[0].size)).is_narrow:
        return "counts elements in 32 bits"
    return tiles.too_large(convolution.window_axes(x.shape[2:], filter, attrs))


def _leads(ctx: Context, x: Spec, filter: Spec, *others: Any, **attrs: Any) -> str | None:
    if ctx.outputs[0].size * prod(filter.shape[1:]) < FEWEST_PRODUCTS:
        return "is for layers so large that arithmetic would hold `grouped` back"
    if -x.shape[1] % CHANNELS > x.shape[1] // 6:
        return f"would leave much of its last {CHANNELS} channels empty"
    return _suits(ctx, x, filter, *others, **attrs)


_OPTIONS = {"layout": "NHWC", "dtypes": ("float16", "bfloat16")}


@kernel(*CONVOLUTIONS, name="heavy", priority=vendor.PRIORITY + 1, supports=_leads, **_OPTIONS)
@kernel(*CONVOLUTIONS, supports=_suits, **_OPTIONS)
def banded(ctx: Context, input: Spec, filter: Spec, *others: Any, **attrs: Any) -> Run:
    blocks, band = _band(input, filter, ctx.outputs[0], attrs)
    epilogue, count = Epilogue.of(ctx, attrs, pixel_axes=2), blocks * THREADS
    ending = prepare_epilogue(epilogue._replace(bias=None), LANES)
    arguments = *dtypes_of(input, filter, epilogue.bias), *ending, band
    shared_bytes = 4 * FLOATS + 2 * PIXELS_RING * _place_of(WINDOWS + 4 * (band.quads - 1))
    config = narrowed(ctx, count, Config(shared_bytes, blocks=2))
    launch = prepare(ctx, _slide_down, count, *arguments, together=THREADS, config=config)

    def run(ctx: Context, input: Any, filter: Any, bias: Any = None, *others: Any) -> Any:
        launch(input, filter, bias, *present(others), out := ctx.output())
        return out

    return run
