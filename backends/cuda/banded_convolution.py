"""Depthwise convolution, and that in groups of 2 or 4, on tensor cores, channels last.

Along a row, a filter is a banded matrix from pixels to windows. A fragment's word is two channels
of a pixel, so one product takes four windows of two channels, in each of 16 places along the row.
The images of a batch lie side by side in that row, with their padding between them. A block moves
down it, and holds the sums of all the windows that it has begun.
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
    shared,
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
SUMS_PITCH = CHANNELS + 4  # against bank conflicts
ROW_OF_SUMS = WINDOWS * SUMS_PITCH
_SUMS_AND_BIAS = 2 * ROW_OF_SUMS + CHANNELS
MOST_WEIGHT_WORDS = 42  # of a thread, which with its sums must fit 128 registers
FEWEST_PRODUCTS = 1 << 25  # with fewer, a block's start takes longer than tensor cores save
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
    windows_apart: Divisor  # from one image to the next
    pixels_apart: Divisor
    slabs: Divisor  # the blocks over the channels
    strips: Divisor
    group: Fixed  # in channels
    sources: Fixed  # the pairs of channels that one pair of sums reads
    quads: Fixed  # the runs of 4 pixels that 4 windows reach
    begun: Fixed  # the rows of windows that a row of pixels can lie in
    staged: Fixed  # the pixels in a block's row
    stages: Fixed
    pending: Fixed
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
    skipped = min(max(rows.before // rows.stride - top, 0), band.begun - 1)
    count, delay = min(band.strip, rows.windows - top), band.begun - skipped
    steps, starts = count + delay - 1, registers(np.int32(0))
    first_row = (top + skipped) * rows.stride - rows.before
    _locate_copies(starts, window - own, own, channel, band)
    for early in unrolled(band.stages - 1):
        _start_rows(x, starts, first_row, early, steps, thread, band)
    weights, totals, sums = registers(np.uint32(0)), registers(x), shared(x, _SUMS_AND_BIAS)
    _read_weights(weights, filter, slab * CHANNELS + warp * 4, lane, band)
    _stage_bias(sums + 2 * ROW_OF_SUMS, bias, slab * CHANNELS, thread, band)
    fill(totals, band.begun * 8, 0)
    image, z = split(window, band.windows_apart)
    is_real = (image < band.batch) & (z < band.width.value) & (channel < band.channels.value)
    pitch, count = band.width.value * band.channels.value, count if is_real else 0
    start = (image * rows.windows + top - delay) * pitch + z * band.channels.value + channel
    first = _place(lane // 4 * 4 * band.columns.stride + lane % 4, band) + warp * 4
    step = 0
    while True:
        await_copies(band.pending)
        sync_block()
        if inside(step - delay, count):
            ready = sums + ((~step & 1) * ROW_OF_SUMS + own * SUMS_PITCH + vector * LANES)
            _end(ready, x, filter, bias, start + step * pitch, ending, finish, band)
        if not inside(step, steps):
            break
        _start_rows(x, starts, first_row, step + band.stages - 1, steps, thread, band)
        _add_rows(totals, _stage(x, step, band) + first, weights, band)
        room = sums + ((step & 1) * ROW_OF_SUMS + lane * SUMS_PITCH + warp * 4)
        _hand_over(room, totals + (band.begun - 1) * 8, sums + (2 * ROW_OF_SUMS + warp * 4))
        step += 1


@inline
def _stage(x: Pointer, step: int, band: Band) -> Pointer:
    return stages(x) + (step & (band.stages - 1)) * band.rows.stride * _place(band.staged, band)


@inline
def _stage_bias(room: Pointer, bias: Pointer, first: int, thread: int, band: Band) -> None:
    if thread < CHANNELS:
        room[thread] = 0
        if bias is not None:
            room[thread] = bias[min(first + thread, band.channels.value - 1)]


@inline
def _place(pixel: int, band: Band) -> int:
    """Where a pixel lies in a stage. The gaps spread a fragment's pixels over the banks."""
    return pixel * CHANNELS + (pixel // 2 + pixel // 8 * 2 * (band.columns.stride - 1)) * LANES


@inline
def _locate_copies(starts: Pointer, window: int, own: int, channel: int, band: Band) -> None:
    """The offsets in the top row of the pixels that a thread stages, or -1 for padding."""
    columns = band.columns
    for turn in unrolled(columns.stride + 1):
        along = window * columns.stride + turn * WINDOWS + own - columns.before
        image, column = split(max(along, 0), band.pixels_apart)
        is_real = (along >= 0) & (image < band.batch) & (column < columns.size)
        start = (image * band.rows.size * columns.size + column) * band.channels.value + channel
        starts[turn] = start if is_real & (channel < band.channels.value) else -1


@inline
def _start_rows(
    x: Pointer, starts: Pointer, first_row: int, step: int, steps: int, thread: int, band: Band
) -> None:
    rows, (own, vector) = band.rows, divmod(thread, CHANNELS // LANES)
    stage = _stage(x, step, band) + (_place(own, band) + vector * LANES)
    for r in unrolled(rows.stride):
        row = first_row + step * rows.stride + r
        is_real = inside(step, steps) & inside(row, rows.size)
        for turn in unrolled(band.columns.stride + 1):
            if turn < band.columns.stride or inside(turn * WINDOWS + own, band.staged):
                target = stage + (r * _place(band.staged, band) + turn * _place(WINDOWS, band))
                source = x + (starts[turn] + row * band.columns.size * band.channels.value)
                start_copy(target, source, LANES, is_real & (starts[turn] >= 0))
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
                j = 4 * quad + lane % 4 - window * band.columns.stride
                tap = (channel * height + i) * width + j
                word = weights + (_words(pair, source, i, band) + quad)
                is_real = inside(j, width) & (channel < band.channels.value)
                if band.group == 1:
                    fetch(word, bits(filter) + tap, 1, is_real, ZEROS)
                    word[0] <<= 16 * odd
                else:
                    fetch(word, pairs(filter) + (tap * band.sources + source), 1, is_real, ZEROS)


@inline
def _add_rows(totals: Pointer, first: Pointer, weights: Pointer, band: Band) -> None:
    """Add a stage to each row of windows that is begun, which so grows older by one."""
    rows, words, left = band.rows, registers(np.uint32(0)), registers(np.uint32(0))
    for r in unrolled(rows.stride):
        for block in unrolled(2 * band.quads):
            pixel = block // 2 * 4 + block % 2 * 32 * band.columns.stride
            at = r * _place(band.staged, band) + _place(pixel, band)
            fetch(words, pairs(first + at), 2, True, ZEROS)
            for pair in unrolled(2):
                left[pair * 2 * band.quads + block] = words[pair] | band.zero
        for younger in unrolled(band.begun):
            age = band.begun - 1 - younger
            own, i = totals + age * 8, age * rows.stride + r
            if r == 0:
                for at in unrolled(8):
                    own[at] = own[at - 8] if age else like(totals, 0)
            if i < rows.kernel:
                for both in unrolled(2 * band.sources):
                    source, pair = divmod(both, 2)
                    pixels = left + (pair if band.sources == 1 else source) * 2 * band.quads
                    right = weights + _words(pair, source, i, band)
                    _multiply(own + pair * 4, pixels, right, first, band.quads)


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
        row, column = y * rows.stride + i - rows.before, z * columns.stride + j - columns.before
        value = like(x, 0)
        if inside(row, rows.size) & inside(column, columns.size):
            pixel = (image * rows.size + row) * columns.size + column
            value = x[pixel * band.channels.value + (channel & -band.group) + term % band.group]
        total += value * filter[channel * band.terms + term]
    return total


def _band(x: Spec, filter: Spec, out: Spec, attrs: Any) -> tuple[int, Band, Config]:
    """With the number of blocks."""
    (batch, channels, height, width), group = out.shape, filter.shape[1]
    down, across = convolution.window_axes(x.shape[2:], filter, attrs)
    stride, begun = across.stride, -(-down.kernel // down.stride)
    reached = (width - 1) * stride + across.kernel - across.before
    apart = max(width, -(-max(reached, across.size + across.before) // stride))
    quads, sources = -(-(3 * stride + across.kernel) // 4), max(group // 2, 1)
    staged, stages = (WINDOWS + (quads - 1) // stride * 4) * stride, 8 // max(down.stride, stride)
    slabs, resident = -(-channels // CHANNELS), 2 if begun * sources > 3 or stride > 1 else 3
    blocks = slabs * -(-batch * apart // WINDOWS)

    def steps(strip: int) -> int:
        waves = -(-blocks * -(-height // strip) // (resident * PROCESSORS))
        return waves * (strip + begun + STEPS_TO_START)

    strip = min({-(-height // count) for count in range(1, min(height, 256) + 1)}, key=steps)
    strips = -(-height // strip)
    band = Band._make(
        [
            tiles.fixed_axis(down, height, 1),
            tiles.fixed_axis(across, width, 1),
            *(batch, strip, filter.size // channels),
            *map(divisor, (channels, width, height)),
            *map(divisor, (across.kernel, apart, apart * stride, slabs, strips)),
            *map(Fixed, (group, sources, quads, begun, staged, stages, stages - 2)),
            np.uint32(0),
        ]
    )
    row = staged * CHANNELS + (staged // 2 + staged // 8 * 2 * (stride - 1)) * LANES
    return blocks * strips, band, Config(2 * stages * down.stride * row, resident)


def _suits(ctx: Context, x: Spec, filter: Spec, *others: Any, **attrs: Any) -> str | None:
    channels, group, height, width = filter.shape
    if not has_tensor_cores(ctx):
        return "needs tensor cores"
    if group not in (1, 2, 4) or x.shape[1] != channels or channels % LANES:
        return f"takes groups of 1, 2 or 4 channels in and out, in a multiple of {LANES} channels"
    if set(attrs["dilations"]) != {1} or max(attrs["strides"]) > 2 or not x.size:
        return "takes undilated windows at strides up to 2"
    if reason := tiles.too_large(convolution.window_axes(x.shape[2:], filter, attrs)):
        return reason
    quads = -(-(3 * attrs["strides"][1] + width) // 4)
    if height > 7 or 2 * max(group // 2, 1) * height * quads > MOST_WEIGHT_WORDS:
        return "has too few registers for this window"
    return None if narrowed(ctx, 2 * x.size).is_narrow else "counts elements in 32 bits"


def _leads(ctx: Context, x: Spec, filter: Spec, *others: Any, **attrs: Any) -> str | None:
    if ctx.outputs[0].size * prod(filter.shape[1:]) < FEWEST_PRODUCTS:
        return "is for layers so large that arithmetic would hold `grouped` back"
    return _suits(ctx, x, filter, *others, **attrs)


_OPTIONS = {"layout": "NHWC", "dtypes": ("float16", "bfloat16")}


@kernel(*CONVOLUTIONS, name="heavy", priority=vendor.PRIORITY + 2, supports=_leads, **_OPTIONS)
@kernel(*CONVOLUTIONS, supports=_suits, **_OPTIONS)
def banded(ctx: Context, input: Spec, filter: Spec, *others: Any, **attrs: Any) -> Run:
    blocks, band, config = _band(input, filter, ctx.outputs[0], attrs)
    epilogue, count = Epilogue.of(ctx, attrs, pixel_axes=2), blocks * THREADS
    ending = prepare_epilogue(epilogue._replace(bias=None), LANES)
    arguments = *dtypes_of(input, filter, epilogue.bias), *ending, band
    config = narrowed(ctx, count, config)
    launch = prepare(ctx, _slide_down, count, *arguments, together=THREADS, config=config)

    def run(ctx: Context, input: Any, filter: Any, bias: Any = None, *others: Any) -> Any:
        launch(input, filter, bias, *present(others), out := ctx.output())
        return out

    return run
