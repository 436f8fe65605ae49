"""Depthwise convolution, and that in groups of up to 8, on tensor cores, channels last.

Along a row, a filter is a banded matrix from pixels to windows. A fragment's word is two channels
of a pixel, so one product takes four windows of two channels, in each of 16 places along the row.
A warp moves down, a row of pixels at a time, and holds the sums of all the windows that it has
begun. `bands` says which those are.
"""

from math import prod
from typing import Any, cast

import numpy as np

from opreg import Context, Spec
from opreg.backends.cuda import tiles, vendor
from opreg.backends.cuda.bands import (
    BIASES,
    CHANNELS,
    FLOATS,
    MOST_WORDS,
    PAIRS,
    PLACES,
    PLANE,
    RINGS,
    ROW,
    SUMS_PITCH,
    THREADS,
    UNPLACED,
    WARPS,
    Band,
    band_of,
    follow_pixels,
    follow_windows,
    share_of,
    steps_of,
    window_at,
)
from opreg.backends.cuda.epilogues import CONVOLUTIONS, Ending, Epilogue, prepare_epilogue
from opreg.backends.cuda.language import (
    ZEROS,
    Config,
    Formula,
    Pointer,
    Value,
    bits,
    fetch,
    fetch_optional,
    fill,
    held,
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
from opreg.ops import convolution

FEWEST_PRODUCTS = 96_000_000  # with fewer, a block's start takes longer than tensor cores save
FEWEST_PER_PIXEL = 4  # with fewer, `grouped` keeps up with memory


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
    """A thread multiplies for its warp's vector, but copies and ends for its neighbours' too.

    Half of the warps may `lag`: they meet the others half a step later, and so end a row while
    those multiply.
    """
    strip, block = split(item // THREADS, band.blocks)
    stride, thread, top = band.rows.stride, item & (THREADS - 1), strip * band.strip
    (own, vector), (warp, lane) = divmod(thread, WARPS), divmod(thread, 32)
    (run, channel), (first, end) = share_of(block * WARPS + vector, band), steps_of(top, band)
    lag = held(warp // (WARPS // 2) if stride == 1 else 0)
    share, last, slot = (run, channel, own), (end + band.ages - 1) * stride, band.pixels * CHANNELS
    starts, ends, ring = registers(np.int32(0)), registers(np.int32(0)), stages(x) + 2 * FLOATS
    fill(starts, 8, UNPLACED)
    fill(ends, 8, UNPLACED)
    targets = ring + held(_place(own, vector, band))
    for early in range(band.ring - 1 - lag):
        row = first * stride + early
        follow_pixels(starts, row, share, band)
        _start_row(targets + early * slot, x, starts, inside(row, last), own, band)
    weights, places, totals = registers(np.uint32(0)), registers(np.int32(0)), registers(x)
    biases, sums = stages(totals) + held(warp * 2 * LANES), stages(totals) + BIASES
    _, multiplied = share_of(block * WARPS + warp, band)
    _read_weights(weights, filter, multiplied, lane, band)
    _begin_with_bias(totals, biases, bias, multiplied, band)
    _locate_fragments(places, warp, lane, band)
    handed = sums + held(lane * SUMS_PITCH + warp * 4)
    taken = sums + held(own * SUMS_PITCH + vector * 4)
    # The row of windows to end, and the places in the ring to fill and to read.
    done, free, full = held(first - band.ages - lag), held((band.ring - 1 - lag) * slot), held(0)
    while True:
        row = (done + band.ages) * stride + band.ring - 1
        follow_windows(ends, done, top, share, band)
        follow_pixels(starts, row, share, band)
        _meet(not lag, band)
        is_spoilt = _end_row(_turn(taken, done), ends, ending, finish, band)
        _start_row(targets + free, x, starts, inside(row, last), own, band)
        if is_spoilt:
            _mend_row(_turn(taken, done), ends, x, filter, bias, ending, finish, band)
        if inside(done + 1 - end, 1):
            return
        _meet(lag, band)
        _add_row(totals, ring + full, places, weights, biases, 0, band)
        done, free, full = held(done + 1), _next(free, band), _next(full, band)
        if stride == 2:
            follow_pixels(starts, row + 1, share, band)
            _meet(True, band)
            _start_row(targets + free, x, starts, inside(row + 1, last), own, band)
            _add_row(totals, ring + full, places, weights, biases, 1, band)
            free, full = _next(free, band), _next(full, band)
        _hand_over(_turn(handed, done + lag), totals + (band.ages - 1) * 16)


@inline
def _meet(is_due: bool, band: Band) -> None:
    if is_due:
        await_copies(band.pending)
        sync_block()


@inline
def _next(slot: int, band: Band) -> int:
    """The start of the row after this one in the ring."""
    size = band.pixels * CHANNELS
    return held(slot + size if inside(slot, (band.ring - 1) * size) else 0)


@inline
def _turn(sums: Pointer, step: int) -> Pointer:
    """One row of sums is read while the other is written."""
    return sums + held(step & 1) * PAIRS * PLANE


@inline
def _place(pixel: int, vector: int, band: Band) -> int:
    """The vectors are shuffled, to spread those of a fragment over the banks."""
    shuffle = pixel % 4 + pixel // (8 * band.columns.stride) * 4
    return pixel * CHANNELS + (vector ^ shuffle) % WARPS * LANES


@inline
def _locate_fragments(places: Pointer, warp: int, lane: int, band: Band) -> None:
    """The shuffle holds for 8 windows, and a fragment reaches into two more such stretches."""
    for at in unrolled(3):
        places[at] = held(_place((lane // 4 + at) * 8 * band.columns.stride + lane % 4, warp, band))


@inline
def _begin_with_bias(totals: Pointer, room: Pointer, bias: Pointer, first: int, band: Band) -> None:
    """Later rows take it from `room`, since a load in the loop would queue behind the copies."""
    values = registers(totals)
    fetch_optional(values, bias, first, LANES, True, 0)
    for at in unrolled(band.ages * 16):
        totals[at] = values[at % 16 // 4 * 2 + at % 2]
    for pair in unrolled(PAIRS):
        put(room + 4 * pair, totals + 4 * pair, 4)


@inline
def _start_row(
    target: Pointer, x: Pointer, cursor: Pointer, wanted: bool, own: int, band: Band
) -> None:
    y = cursor[ROW] - band.rows.before
    is_real, down = wanted & inside(y, band.rows.size), y * band.columns.size * band.channels
    for turn in unrolled((band.pixels + 31) // 32):
        start = cursor[PLACES + turn]
        if turn < band.pixels // 32 or inside(own, band.pixels % 32):
            is_wanted = is_real & (start >= 0)
            start_copy(target + turn * 32 * CHANNELS, x + (start + down), LANES, is_wanted)
    commit_copies()


@inline
def _words(pair: int, source: int, i: int, band: Band) -> int:
    """Where a thread keeps its share of the matrix for row `i` of the filter."""
    return ((pair * band.sources + source) * band.rows.kernel + i) * band.quads


@inline
def _read_weights(weights: Pointer, filter: Pointer, first: int, lane: int, band: Band) -> None:
    (window, odd), height, width = divmod(lane // 4, 2), band.rows.kernel, band.columns.kernel
    left = lane % 4 - window * band.columns.stride
    corner = filter + ((first + odd) * height * width + left) * band.group
    for pair in unrolled(PAIRS):
        for i in unrolled(height):
            for at in unrolled(band.sources * band.quads):
                source, quad = divmod(at, band.quads)
                tap = corner + (((2 * pair * height + i) * width + 4 * quad) * band.group)
                word = weights + (_words(pair, source, i, band) + quad)
                if band.group == 1:
                    fetch(word, bits(tap), 1, inside(left + 4 * quad, width), ZEROS)
                    word[0] <<= 16 * odd
                else:
                    fetch(word, pairs(tap) + source, 1, inside(left + 4 * quad, width), ZEROS)


@inline
def _add_row(
    totals: Pointer,
    row: Pointer,
    places: Pointer,
    weights: Pointer,
    biases: Pointer,
    phase: int,
    band: Band,
) -> None:
    """Add a row of pixels to the rows of windows. A step's first begins one, and so ages the rest.

    The lower half of a fragment takes the four windows after those of its upper half.
    """
    words, left = registers(np.uint32(0)), registers(np.uint32(0))
    quads, stride = band.quads, band.columns.stride
    for quad in unrolled(quads + stride):
        at, further = divmod(quad, 2 * stride)
        pixel = row + places[at] + further * 4 * CHANNELS
        fetch(words + PAIRS * quad, pairs(pixel), PAIRS, True, ZEROS)
    for at in unrolled(PAIRS * quads):
        pair, quad = divmod(at, quads)
        left[2 * at] = words[PAIRS * quad + pair] + band.zero
        left[2 * at + 1] = words[PAIRS * (quad + stride) + pair] - band.zero
    for pair in unrolled(PAIRS):
        for younger in unrolled(band.ages):
            age = band.ages - 1 - younger
            own, i = totals + (age * 16 + pair * 4), age * band.rows.stride + phase
            for at in unrolled(4):
                if phase == 0 and age:
                    own[at] = own[at - 16]
            if phase == 0 and not age:
                fetch(own, biases + pair * 4, 4, True, ZEROS)
            for source in unrolled(band.sources):
                if i < band.rows.kernel:
                    pixels = left + ((pair & -band.sources) + source) * 2 * quads
                    _multiply(own, pixels, weights + _words(pair, source, i, band), row, quads)


@inline
def _multiply(totals: Pointer, left: Pointer, right: Pointer, example: Pointer, quads: int) -> None:
    for step in unrolled(quads // 2):
        multiply_fragments(totals, left + 4 * step, right + 2 * step, example)
    if quads % 2:
        multiply_half_fragments(totals, left + 2 * (quads - 1), right + (quads - 1), example)


@inline
def _hand_over(room: Pointer, totals: Pointer) -> None:
    """To the threads that end the same windows for adjacent vectors."""
    for pair in unrolled(PAIRS):
        put(room + pair * PLANE, totals + 4 * pair, 4)


@inline
def _take_over(values: Pointer, room: Pointer) -> None:
    """A vector for each of two windows."""
    fragment = registers(values)
    for pair in unrolled(PAIRS):
        fetch(fragment, room + pair * PLANE, 4, True, ZEROS)
        for at in unrolled(4):
            values[at // 2 * LANES + 2 * pair + at % 2] = fragment[at]


@inline
def _end_row(room: Pointer, cursor: Pointer, ending: Ending, finish: Formula, band: Band) -> bool:
    """Says whether an infinity outside a window may have met one of the matrix's zeros."""
    values, zero, wanted = registers(room), like(room, 0), inside(cursor[ROW], band.rows.windows)
    _take_over(values, room)
    for pair in unrolled(2 * PAIRS):  # which is spoilt as a whole
        zero += values[2 * pair] * like(room, 0)
    for half in unrolled(2):
        is_real = wanted & (cursor[PLACES + half] >= 0)
        finish(values + half * LANES, window_at(cursor, half, band), is_real, ending)
    return wanted & (zero != 0)


@inline
def _mend_row(
    room: Pointer,
    cursor: Pointer,
    x: Pointer,
    filter: Pointer,
    bias: Pointer,
    ending: Ending,
    finish: Formula,
    band: Band,
) -> None:
    """End both windows again. Their sums pass through `room`, so that no loop is unrolled."""
    values = registers(room)
    for half in range(2):
        if (cursor[PLACES + 1] if half else cursor[PLACES]) >= 0:
            at = window_at(cursor, 1, band) if half else window_at(cursor, 0, band)
            for lane in range(LANES):
                room[lane // 2 * PLANE + lane % 2] = _plain_sum(x, filter, bias, at, lane, band)
            _take_over(values, room)
            finish(values, at, True, ending)


@inline
def _plain_sum(
    x: Pointer, filter: Pointer, bias: Pointer, start: int, lane: int, band: Band
) -> Value:
    rows, columns, total = band.rows, band.columns, like(x, 0)
    window, vector = split(start // LANES, band.vectors)
    (rest, z), channel = split(window, band.width), vector * LANES + lane
    image, y = split(rest, band.height)
    if bias is not None:
        total += bias[channel]
    for term in range(band.terms):
        i, j = split(term // band.group, band.taps_across)
        row, column = y * rows.stride + i - rows.before, z * columns.stride + j - columns.before
        value = like(x, 0)
        if inside(row, rows.size) & inside(column, columns.size):
            pixel = ((image * rows.size + row) * columns.size + column) * band.channels
            value = x[pixel + (channel & -band.group) + term % band.group]
        total += value * filter[channel * band.terms + term]
    return total


def _suits(ctx: Context, x: Spec, filter: Spec, *others: Any, **attrs: Any) -> str | None:
    (channels, group, *_), device = filter.shape, cast(Any, ctx.device)
    if not has_tensor_cores(ctx):
        return "needs tensor cores"
    if LANES % max(group, 1) or x.shape[1] != channels or channels % LANES or not x.size:
        return f"takes groups of 1, 2, 4 or 8 channels in and out, and a multiple of {LANES} in all"
    if {*attrs["dilations"]} != {1} or not RINGS.keys() >= {*attrs["strides"]}:
        return "takes undilated windows at strides 1 and 2"
    if reason := tiles.too_large(convolution.window_axes(x.shape[2:], filter, attrs)):
        return reason
    band = band_of(x, filter, ctx.outputs[0], attrs)
    if band.words > MOST_WORDS or band.shared_bytes >= device.shared_bytes:
        return "has too few registers, or too little shared memory, for this window"
    if not narrowed(ctx, 2 * max(x.size, ctx.outputs[0].size)).is_narrow:
        return "counts elements in 32 bits"
    return None


def _leads(ctx: Context, x: Spec, filter: Spec, *others: Any, **attrs: Any) -> str | None:
    if ctx.outputs[0].size * prod(filter.shape[1:]) < FEWEST_PRODUCTS:
        return "is for layers so large that arithmetic would hold `grouped` back"
    if prod(filter.shape[1:]) < FEWEST_PER_PIXEL * prod(attrs["strides"]):
        return "is for windows that overlap more"
    return _suits(ctx, x, filter, *others, **attrs)


_OPTIONS = {"layout": "NHWC", "dtypes": ("float16", "bfloat16")}


@kernel(*CONVOLUTIONS, name="heavy", priority=vendor.PRIORITY + 1, supports=_leads, **_OPTIONS)
@kernel(*CONVOLUTIONS, supports=_suits, **_OPTIONS)
def banded(ctx: Context, input: Spec, filter: Spec, *others: Any, **attrs: Any) -> Run:
    band = band_of(input, filter, ctx.outputs[0], attrs)
    epilogue = Epilogue.of(ctx, attrs, pixel_axes=2)
    ending = prepare_epilogue(epilogue._replace(bias=None), LANES)
    arguments = *dtypes_of(input, filter, epilogue.bias), *ending, band
    config = narrowed(ctx, band.threads, Config(band.shared_bytes, 1))
    launch = prepare(ctx, _slide_down, band.threads, *arguments, together=THREADS, config=config)

    def run(ctx: Context, input: Any, filter: Any, bias: Any = None, *others: Any) -> Any:
        launch(input, filter, bias, *present(others), out := ctx.output())
        return out

    return run
