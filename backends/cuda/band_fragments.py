"""The products of `banded_convolution`: where pixels, weights and sums lie in their fragments.

A product gives a tile of 8 sums in each of 16 places along a row, and the filter is a banded matrix
from a place's pixels to its tile. The lower half of a fragment is 4 windows after its upper half.

    a tile    is                         a word is                a line is
    flat      4 windows of 2 channels    2 channels of a pixel    a row
    deep      2 windows in 4 rows        one channel of 2 rows    2 rows

A deep tile wastes fewer products on zeros, but mixes no channels and takes no strides.
"""

from typing import NamedTuple

import numpy as np

from opreg.backends.cuda.language import (
    BLOCK,
    ZEROS,
    Fixed,
    Pointer,
    Value,
    bits,
    fetch,
    held,
    inline,
    inside,
    like,
    put,
    registers,
    sync_block,
    unrolled,
)
from opreg.backends.cuda.language.matrices import (
    LANES,
    multiply_fragments,
    multiply_half_fragments,
    paired,
    pairs,
)
from opreg.backends.cuda.tiles import Axis

THREADS = max(BLOCK, 64)
WARPS = THREADS // 32
FLAT, DEEP = 1, 4  # the rows of a tile

# Shared memory holds two steps' sums, and then a ring of pixels.
CHANNELS, PAIRS = WARPS * LANES, LANES // 2
SUMS_PITCH = 4 * WARPS + 4  # from lane to lane, with a gap against bank conflicts
PLANE = 32 * SUMS_PITCH  # one fragment of each vector

MOST_WORDS = {FLAT: 196, DEEP: 176}  # of weights and sums, in a thread's registers


class Tile(NamedTuple):
    rows: Axis
    columns: Axis
    group: Fixed  # in channels
    depth: Fixed  # its rows
    span: Fixed  # its windows in each
    run: Fixed  # those of a warp's 16 tiles
    reach: Fixed  # and their pixels in a row
    fragments: Fixed  # for a vector of channels
    sources: Fixed  # the fragments of pixels that one of sums reads
    quads: Fixed  # the runs of 4 pixels that a tile reaches
    lines: Fixed  # and its lines
    phases: Fixed  # the lines of a step
    ages: Fixed  # the tiles that are begun and not ended
    team: Fixed  # the threads that copy a vector of one row
    turns: Fixed  # and the copies of each
    slot: Fixed  # the elements of `depth` rows
    ring: Fixed  # in slots
    pending: Fixed  # those that may be on their way, while one is read and one is free
    # An instruction puts each word in place once. A plain copy, ptxas repeats for every product.
    zero: np.uint32

    @property
    def shared_bytes(self) -> int:
        return 8 * self.fragments * PLANE + 2 * self.ring * self.slot

    def fits(self, shared_bytes: int) -> bool:
        words = self.fragments * (self.sources * self.lines * self.quads + 4 * self.ages)
        return words <= MOST_WORDS[self.depth] and self.shared_bytes < shared_bytes


def tile_of(rows: Axis, columns: Axis, group: int, depth: int) -> Tile:
    span, fragments, in_line = (2, LANES, 2) if depth == DEEP else (4, PAIRS, 1)
    quads = -(-((span - 1) * columns.stride + columns.kernel) // 4)
    lines, phases = -(-(depth - 1 + rows.kernel) // in_line), depth * rows.stride // in_line
    reach, team = 15 * span * columns.stride + 4 * quads, 32 // depth
    if depth == DEEP:  # so that every thread copies as many
        reach += -reach % team
    ring = 6 if depth * columns.stride == 1 else 4
    shape = group, depth, span, 16 * span, reach, fragments, max(group // 2, 1), quads
    steps = lines, phases, -(-lines // phases)
    copies = team, -(-reach // team), depth * reach * CHANNELS, ring, ring - 2
    return Tile._make([rows, columns, *map(Fixed, shape + steps + copies), np.uint32(0)])


@inline
def place_of(pixel: int, vector: int, tile: Tile) -> int:
    """Within a row of the ring. Vectors are shuffled, to spread a fragment's over the banks."""
    shuffle = pixel if tile.depth == DEEP else pixel % 4 + pixel // (8 * tile.columns.stride) * 4
    return pixel * CHANNELS + (vector ^ shuffle) % WARPS * LANES


@inline
def _quads_shuffled_alike(tile: Tile) -> int:
    return 1 if tile.depth == DEEP else 2 * tile.columns.stride


@inline
def _upper_window(count: int) -> int:
    """The one after so many of those in the upper half of a fragment."""
    return count // 4 * 8 + count % 4


@inline
def locate_fragments(places: Pointer, warp: int, lane: int, tile: Tile) -> None:
    first = _upper_window(lane // 4 * tile.span) * tile.columns.stride + lane % 4
    for at in unrolled(tile.quads + 1):
        places[at] = held(place_of(first + at * 4 * _quads_shuffled_alike(tile), warp, tile))


@inline
def _words(fragment: int, source: int, line: int, tile: Tile) -> int:
    """Where a thread keeps its share of the matrix for one line."""
    return ((fragment * tile.sources + source) * tile.lines + line) * tile.quads


@inline
def read_flat_weights(weights: Pointer, filter: Pointer, lane: int, tile: Tile) -> None:
    """Those of the vector of channels that begins at `filter`."""
    (window, odd), height, width = divmod(lane // 4, 2), tile.rows.kernel, tile.columns.kernel
    left = lane % 4 - window * tile.columns.stride
    corner = filter + (odd * height * width + left) * tile.group
    for pair in unrolled(PAIRS):
        for i in unrolled(height):
            for at in unrolled(tile.sources * tile.quads):
                source, quad = divmod(at, tile.quads)
                tap = corner + (((2 * pair * height + i) * width + 4 * quad) * tile.group)
                word = weights + (_words(pair, source, i, tile) + quad)
                if tile.group == 1:
                    fetch(word, bits(tap), 1, inside(left + 4 * quad, width), ZEROS)
                    word[0] <<= 16 * odd
                else:
                    fetch(word, pairs(tap) + source, 1, inside(left + 4 * quad, width), ZEROS)


@inline
def read_deep_weights(
    weights: Pointer, filter: Pointer, room: Pointer, lane: int, tile: Tile
) -> None:
    """The same through `room`, with channels last. That takes an eighth of the loads."""
    height, width, vector = tile.rows.kernel, tile.columns.kernel, registers(np.uint16(0))
    taps, (row, window) = height * width, divmod(lane // 4, 2)
    for turn in unrolled(taps // 32 + 1):  # zeros follow the last
        tap = lane + 32 * turn
        for at in unrolled(LANES):
            fetch(vector + at, bits(filter + tap) + at * taps, 1, inside(tap, taps), ZEROS)
        put(bits(room) + tap * LANES, vector, LANES)
    sync_block()
    words = registers(np.uint32(0))
    for at in unrolled(tile.lines * tile.quads):
        line, quad = divmod(at, tile.quads)
        for half in unrolled(2):
            i, j = 2 * line + half - row, 4 * quad + lane % 4 - window
            tap = held(i * width + j if inside(i, height) & inside(j, width) else taps)
            fetch(words + half * PAIRS, pairs(room + tap * LANES), PAIRS, True, ZEROS)
        for channel in unrolled(LANES):
            word = paired(words[channel // 2], words[PAIRS + channel // 2], channel % 2)
            weights[_words(channel, 0, line, tile) + quad] = word


@inline
def _read_row(words: Pointer, row: Pointer, places: Pointer, tile: Tile) -> None:
    for quad in unrolled(tile.quads + tile.columns.stride):
        at, further = divmod(quad, _quads_shuffled_alike(tile))
        pixel = row + places[at] + further * 4 * CHANNELS
        fetch(words + PAIRS * quad, pairs(pixel), PAIRS, True, ZEROS)


@inline
def read_line(left: Pointer, row: Pointer, places: Pointer, tile: Tile) -> None:
    """The fragments of the one that begins with this row of the ring."""
    words, below = registers(np.uint32(0)), registers(np.uint32(0))
    _read_row(words, row, places, tile)
    if tile.depth == DEEP:
        _read_row(below, row + tile.reach * CHANNELS, places, tile)
    for at in unrolled(tile.fragments * tile.quads):
        fragment, quad = divmod(at, tile.quads)
        upper = PAIRS * quad + fragment * PAIRS // tile.fragments
        lower = upper + PAIRS * tile.columns.stride
        if tile.depth == DEEP:
            left[2 * at] = paired(words[upper], below[upper], fragment % 2)
            left[2 * at + 1] = paired(words[lower], below[lower], fragment % 2 != tile.zero)
        else:
            left[2 * at], left[2 * at + 1] = words[upper] + tile.zero, words[lower] - tile.zero


@inline
def add_line(
    totals: Pointer, left: Pointer, weights: Pointer, phase: int, example: Pointer, tile: Tile
) -> None:
    """Add it to the tiles. A step's first begins one, and so ages the rest."""
    quads, size = tile.quads, 4 * tile.fragments
    for fragment in unrolled(tile.fragments):
        for younger in unrolled(tile.ages):
            age = tile.ages - 1 - younger
            own, line = totals + (age * size + fragment * 4), age * tile.phases + phase
            for at in unrolled(4):
                if phase == 0:
                    own[at] = own[at - size] if age else like(totals, 0)
            for source in unrolled(tile.sources):
                if line < tile.lines:
                    pixels = left + ((fragment & -tile.sources) + source) * 2 * quads
                    right = weights + _words(fragment, source, line, tile)
                    _multiply(own, pixels, right, example, quads)


@inline
def _multiply(totals: Pointer, left: Pointer, right: Pointer, example: Pointer, quads: int) -> None:
    for step in unrolled(quads // 2):
        multiply_fragments(totals, left + 4 * step, right + 2 * step, example)
    if quads % 2:
        multiply_half_fragments(totals, left + 2 * (quads - 1), right + (quads - 1), example)


@inline
def hand_over(room: Pointer, totals: Pointer, tile: Tile) -> None:
    """The oldest tiles, to the threads that end the same windows for adjacent vectors."""
    oldest = totals + (tile.ages - 1) * 4 * tile.fragments
    for fragment in unrolled(tile.fragments):
        put(room + fragment * PLANE, oldest + 4 * fragment, 4)


@inline
def take_over(values: Pointer, room: Pointer, tile: Tile) -> bool:
    """A vector for each of `fragments // 2` windows.

    Says whether an infinity outside a window may have met one of the matrix's zeros.
    """
    sums, zero, channels = registers(values), like(room, 0), LANES // tile.fragments
    for fragment in unrolled(tile.fragments):
        fetch(sums, room + fragment * PLANE, 4, True, ZEROS)
        for at in unrolled(4):
            values[at // channels * LANES + fragment * channels + at % channels] = sums[at]
        for half in unrolled(2):  # whose tile is spoilt as a whole
            zero += sums[2 * half] * like(room, 0)
    return zero != 0


@inline
def window_taken(rank: int, at: int, tile: Tile) -> int:
    """The place in its run of one that `take_over` gives to a row's thread of this `rank`."""
    adjacent = tile.fragments // 4
    return _upper_window(rank * adjacent) + at // adjacent * 4 + at % adjacent


@inline
def replace_sum(room: Pointer, lane: int, total: Value, tile: Tile) -> None:
    """In the first vector that `take_over` gives."""
    channels = LANES // tile.fragments
    room[lane // channels * PLANE + lane % channels] = total
