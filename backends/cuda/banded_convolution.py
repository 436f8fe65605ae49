"""Depthwise convolution, and that in groups of up to 8, on tensor cores, channels last.

A warp moves down, a few rows of pixels at a time, and holds the sums of all the windows that it has
begun. `bands` says which those are, and `band_fragments` multiplies.
"""

from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

from opreg import Context, Spec
from opreg.backends.cuda import tiles, vendor
from opreg.backends.cuda.band_fragments import (
    CHANNELS,
    DEEP,
    FLAT,
    PLANE,
    SUMS_PITCH,
    THREADS,
    WARPS,
    Tile,
    add_line,
    hand_over,
    locate_fragments,
    place_of,
    read_deep_weights,
    read_flat_weights,
    read_line,
    replace_sum,
    take_over,
    tile_of,
    window_taken,
)
from opreg.backends.cuda.bands import Bands, bands_of, column_at, corner_of, row_at
from opreg.backends.cuda.epilogues import CONVOLUTIONS, Ending, Epilogue, prepare_epilogue
from opreg.backends.cuda.language import (
    Config,
    Formula,
    Pointer,
    Value,
    fetch_optional,
    fill,
    held,
    inline,
    inside,
    like,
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
    stages,
    start_copy,
)
from opreg.backends.cuda.launching import Run, dtypes_of, kernel, narrowed, prepare, present
from opreg.ops import convolution

FEWEST_PRODUCTS = 64_000_000  # with fewer, a block's start takes longer than tensor cores save
FEWEST_PER_PIXEL = 4  # with fewer, `grouped` keeps up with memory

Row = tuple[int, int]  # from `row_at`


class Share(NamedTuple):
    """What a thread copies and ends: one vector, in some columns of one row of each step."""

    first: int  # of its rows in the stack of windows
    rows: int  # from there to the end of the strip
    rank: int  # among the threads of its row and vector
    channel: int
    pixels: Pointer  # the offsets of its columns
    windows: Pointer
    slots: Pointer  # its place in the ring
    sums: Pointer  # and in what is handed over


@inline
def _slide_down(
    item: int,
    x: Pointer,
    filter: Pointer,
    bias: Pointer,
    ending: Ending,
    finish: Formula,
    bands: Bands,
    tile: Tile,
) -> None:
    """A thread multiplies for its warp's vector, but its `share` may be of a neighbour's.

    Half of the warps may `lag`: they meet the others half a step later, and so end a row while
    those multiply. Flat tiles take long to multiply, so their copies start in the other half.
    """
    stride, depth, slot = tile.rows.stride, tile.depth, tile.slot
    (warp, lane), totals, biases = divmod(item & (THREADS - 1), 32), registers(x), registers(x)
    weights, line, places = registers(np.uint32(0)), registers(np.uint32(0)), registers(np.int32(0))
    sums, ring = stages(totals), held(stages(x) + 4 * tile.fragments * PLANE)
    share = _share(registers(places), registers(places), ring, sums, item, bands, tile)
    # A load that followed the copies would queue behind them.
    fetch_optional(biases, bias, share.channel, LANES, True, -0.0)
    _read_weights(weights, filter, item, bands, tile)
    lag = held(warp // (WARPS // 2) if stride == 1 else 0)
    filled = tile.ring - 1 - (lag if depth == FLAT else 0)
    for early in unrolled(tile.ring - 1):
        if early < tile.pending or early < filled:  # the first is known as it compiles
            row = bands.cut.skipped * stride + early * depth
            _start_row(early * slot, x, row, share, bands, tile)
    fill(totals, tile.ages * tile.fragments * 4, 0)
    locate_fragments(places, warp, lane, tile)
    handed = held(sums + (lane * SUMS_PITCH + warp * 4))
    # The row of the strip to end, the slots of the ring to fill and to read, and how far the row
    # that is copied lies ahead.
    done, target = held(bands.cut.skipped - (tile.ages + lag) * depth), (held(0), held(0))
    free, full = held(filled * slot), held(0)
    ahead = held(((tile.ages + lag) * stride + filled) * depth)
    while True:
        _meet(not lag, tile)
        if depth == FLAT:
            _start_row(free, x, done * stride + ahead, share, bands, tile)
        room = _turn(share.sums, done, tile)
        if target[1] and _end_row(room, target, biases, ending, finish, share, tile):
            _mend_row(room, target, x, filter, biases, ending, finish, share, bands, tile)
        if inside(done + depth - bands.cut.walked, depth):
            return
        _meet(lag, tile)
        read_line(line, ring + full, places, tile)
        if depth == DEEP:
            _start_row(free, x, done + ahead, share, bands, tile)
        add_line(totals, line, weights, 0, x, tile)
        done = held(done + depth)
        if stride == 2:
            free, full = full, _next(full, tile)
            _meet(True, tile)
            _start_row(free, x, done * stride + ahead - 1, share, bands, tile)
        if tile.phases == 2:
            read_line(line, ring + full + depth // 2 * tile.reach * CHANNELS, places, tile)
            add_line(totals, line, weights, 1, x, tile)
        hand_over(_turn(handed, done + lag * depth, tile), totals, tile)
        free, full = full if depth == DEEP else _next(free, tile), _next(full, tile)
        target = row_at(share.first + done, inside(done, share.rows), bands.windows)


@inline
def _share(
    pixels: Pointer,
    windows: Pointer,
    ring: Pointer,
    sums: Pointer,
    item: int,
    bands: Bands,
    tile: Tile,
) -> Share:
    """Adjacent threads take adjacent vectors, so that they read and write whole sectors."""
    own, vector = divmod(item & (THREADS - 1), WARPS)
    layer, rank = divmod(own, tile.team)
    top, left, channel = corner_of(item // THREADS * WARPS + vector, bands, tile)
    for turn in unrolled(tile.turns):
        column = left * tile.columns.stride + rank + turn * tile.team
        pixels[turn] = column_at(column, channel, bands.pixels)
    for at in unrolled(tile.fragments // 2):
        windows[at] = column_at(left + window_taken(rank, at, tile), channel, bands.windows)
    rows = held(max(min(bands.cut.walked, bands.cut.stacked - top) - layer, 0))
    slots = held(ring + (layer * tile.reach * CHANNELS + place_of(rank, vector, tile)))
    taken = held(sums + ((rank * tile.depth + layer) * SUMS_PITCH + vector * 4))
    return Share(held(top + layer), rows, held(rank), channel, pixels, windows, slots, taken)


@inline
def _read_weights(weights: Pointer, filter: Pointer, item: int, bands: Bands, tile: Tile) -> None:
    warp, lane = divmod(item & (THREADS - 1), 32)
    _, _, channel = corner_of(item // 32, bands, tile)
    own = filter + channel * tile.rows.kernel * tile.columns.kernel * tile.group
    if tile.depth == DEEP:  # no sums are handed over until all warps have met
        read_deep_weights(weights, own, stages(filter) + warp * 2 * PLANE, lane, tile)
    else:
        read_flat_weights(weights, own, lane, tile)


@inline
def _meet(is_due: bool, tile: Tile) -> None:
    if is_due:
        await_copies(tile.pending)
        sync_block()


@inline
def _next(slot: int, tile: Tile) -> int:
    return held(slot + tile.slot if inside(slot, (tile.ring - 1) * tile.slot) else 0)


@inline
def _turn(sums: Pointer, row: int, tile: Tile) -> Pointer:
    """One step's sums are read while the next's are written."""
    return sums + held(row & tile.depth) * (tile.fragments * PLANE // tile.depth)


@inline
def _start_row(slot: int, x: Pointer, row: int, share: Share, bands: Bands, tile: Tile) -> None:
    """`row` counts from the share's first."""
    stride, team = tile.rows.stride, tile.team
    wanted = inside(row, (share.rows - 1) * stride + tile.rows.kernel)
    down, bound = row_at(share.first * stride + row, wanted, bands.pixels)
    for turn in unrolled(tile.turns):
        start = held(share.pixels[turn] + down)
        if turn < tile.reach // team or inside(share.rank, tile.reach % team):
            target = share.slots + slot + turn * team * CHANNELS
            start_copy(target, x + start, LANES, inside(start, bound))
    commit_copies()


@inline
def _end_row(
    room: Pointer,
    row: Row,
    biases: Pointer,
    ending: Ending,
    finish: Formula,
    share: Share,
    tile: Tile,
) -> bool:
    """Says whether its sums were spoilt."""
    (down, bound), values = row, registers(room)
    is_spoilt = take_over(values, room, tile)
    for at in unrolled(tile.fragments // 2):
        end = held(share.windows[at] + down)
        _finish(values + at * LANES, end, inside(end, bound), biases, ending, finish)
    return is_spoilt


@inline
def _finish(
    values: Pointer, at: int, wanted: bool, biases: Pointer, ending: Ending, finish: Formula
) -> None:
    for lane in unrolled(LANES):
        values[lane] += biases[lane]
    finish(values, at, wanted, ending)


@inline
def _mend_row(
    room: Pointer,
    row: Row,
    x: Pointer,
    filter: Pointer,
    biases: Pointer,
    ending: Ending,
    finish: Formula,
    share: Share,
    bands: Bands,
    tile: Tile,
) -> None:
    """End its windows again. Their sums pass through `room`, so that no loop is unrolled."""
    (down, bound), values = row, registers(room)
    for window in range(tile.fragments // 2):
        end = down
        for at in unrolled(tile.fragments // 2):
            end += share.windows[at] * (at == window)
        if inside(end, bound):
            for lane in range(LANES):
                replace_sum(room, lane, _plain_sum(x, filter, end + lane, bands, tile), tile)
            take_over(values, room, tile)
            _finish(values, end, True, biases, ending, finish)


@inline
def _plain_sum(x: Pointer, filter: Pointer, at: int, bands: Bands, tile: Tile) -> Value:
    rows, columns, total = tile.rows, tile.columns, like(x, 0)
    terms = rows.kernel * columns.kernel * tile.group
    window, vector = split(at // LANES, bands.vectors)
    (rest, z), channel = split(window, bands.windows.width), vector * LANES + at % LANES
    image, y = split(rest, bands.windows.height)
    for term in range(terms):
        i, j = divmod(term // tile.group, columns.kernel)
        row, column = y * rows.stride + i - rows.before, z * columns.stride + j - columns.before
        value = like(x, 0)
        if inside(row, rows.size) & inside(column, columns.size):
            pixel = ((image * rows.size + row) * columns.size + column) * bands.pixels.channels
            value = x[pixel + (channel & -tile.group) + term % tile.group]
        total += value * filter[channel * terms + term]
    return total


def _tile(ctx: Context, x: Spec, filter: Spec, attrs: Any) -> Tile | None:
    """The deepest that the device has room for."""
    axes, counts = convolution.window_axes(x.shape[2:], filter, attrs), ctx.outputs[0].shape[2:]
    rows, columns = (tiles.fixed_axis(*each, 1) for each in zip(axes, counts, strict=True))
    group, room = filter.shape[1], cast(Any, ctx.device).shared_bytes
    depths = (DEEP, FLAT) if group == rows.stride == columns.stride == 1 else (FLAT,)
    candidates = (tile_of(rows, columns, group, depth) for depth in depths)
    return next((tile for tile in candidates if tile.fits(room)), None)


def _suits(ctx: Context, x: Spec, filter: Spec, *others: Any, **attrs: Any) -> str | None:
    channels, group, *_ = filter.shape
    if not has_tensor_cores(ctx):
        return "needs tensor cores"
    if LANES % max(group, 1) or x.shape[1] != channels or channels % LANES or not x.size:
        return f"takes groups of 1, 2, 4 or 8 channels in and out, and a multiple of {LANES} in all"
    if {*attrs["dilations"]} != {1} or max(attrs["strides"]) > 2:
        return "takes undilated windows at strides 1 and 2"
    if reason := tiles.too_large(convolution.window_axes(x.shape[2:], filter, attrs)):
        return reason
    if not _tile(ctx, x, filter, attrs):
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
    tile = cast(Tile, _tile(ctx, input, filter, attrs))
    bands = bands_of(input, ctx.outputs[0], tile)
    epilogue, threads = Epilogue.of(ctx, attrs, pixel_axes=2), bands.cut.blocks * THREADS
    ending = prepare_epilogue(epilogue._replace(bias=None), LANES)
    arguments = *dtypes_of(input, filter, epilogue.bias), *ending, bands, tile
    config = narrowed(ctx, threads, Config(tile.shared_bytes, 1))
    launch = prepare(ctx, _slide_down, threads, *arguments, together=THREADS, config=config)

    def run(ctx: Context, input: Any, filter: Any, bias: Any = None, *others: Any) -> Any:
        launch(input, filter, bias, *present(others), out := ctx.output())
        return out

    return run
