"""How `banded_convolution` shares out a batch, and lays out shared memory.

The images lie side by side in one long row, with their padding between them. That row is cut into
bands, which are stacked. A warp takes one vector of channels for 64 windows of the band's width,
and a block moves down a strip of the stack. So neither odd sizes nor odd channels idle a warp.
"""

from math import gcd
from typing import Any, NamedTuple

import numpy as np

from opreg import Spec
from opreg.backends.cuda import tiles
from opreg.backends.cuda.language import (
    BLOCK,
    Divisor,
    Fixed,
    Pointer,
    divisor,
    held,
    inline,
    inside,
    quotient,
    split,
    unrolled,
)
from opreg.backends.cuda.language.matrices import LANES
from opreg.backends.cuda.product_form import PROCESSORS
from opreg.backends.cuda.tiles import Axis
from opreg.ops import convolution
from opreg.ops.windows import WindowAxis

THREADS = max(BLOCK, 64)
WARPS, WINDOWS = THREADS // 32, 64

# Shared memory holds the bias, two rows of sums, and a ring of rows of pixels.
CHANNELS, PAIRS = WARPS * LANES, LANES // 2
BIASES = 2 * CHANNELS  # as fragments
SUMS_PITCH = 4 * WARPS + 4  # from lane to lane, with a gap against bank conflicts
PLANE = 32 * SUMS_PITCH  # the fragments of one pair of each vector
FLOATS = BIASES + 2 * PAIRS * PLANE
RINGS = {1: 6, 2: 4}  # in rows, by the stride along them

MOST_WORDS = 196  # of weights and sums, in a thread's registers
STEPS_TO_START = 6

# A cursor has a row of a band, and then where a thread's places lie in the images' top row.
ROW, PLACES = 0, 1
UNPLACED = -2  # a row from which one step leads into no band
Share = tuple[int, int, int]  # a thread's run of windows, its first channel, and its first place


class Band(NamedTuple):
    rows: Axis
    columns: Axis
    batch: int
    channels: int
    runs: int  # of 64 windows, across a band
    stacked: int  # the rows of windows in all bands, with the gaps between them
    strip: int  # those of one block
    terms: int  # in a sum
    vectors: Divisor
    width: Divisor
    height: Divisor
    taps_across: Divisor
    across: Divisor  # in windows, from one image to the next
    down: Divisor  # and from one band to the next
    blocks: Divisor  # across a band
    group: Fixed  # in channels
    sources: Fixed  # the pairs of channels that one pair of sums reads
    quads: Fixed  # the runs of 4 pixels that 4 windows reach
    pixels: Fixed  # that a warp's windows reach in a row
    ages: Fixed  # the rows of windows that are begun and not ended
    ring: Fixed
    pending: Fixed  # its rows that may be on their way, while one is read and one is free
    # An instruction puts each word in place once. A plain copy, ptxas repeats for every product.
    zero: np.uint32

    @property
    def words(self) -> int:
        return 4 * self.sources * self.rows.kernel * self.quads + 16 * self.ages

    @property
    def shared_bytes(self) -> int:
        return 4 * FLOATS + 2 * self.ring * self.pixels * CHANNELS

    @property
    def threads(self) -> int:
        return self.blocks.value * -(-self.stacked // self.strip) * THREADS


def band_of(x: Spec, filter: Spec, out: Spec, attrs: Any) -> Band:
    (batch, channels, height, width), group = out.shape, filter.shape[1]
    rows, columns = convolution.window_axes(x.shape[2:], filter, attrs)
    down, across, vectors = _apart(rows, height), _apart(columns, width), channels // LANES
    all_runs = -(-batch * across // WINDOWS)
    runs = min(WARPS // gcd(WARPS, vectors), all_runs)
    stacked, blocks = (-(-all_runs // runs) - 1) * down + height, -(-runs * vectors // WARPS)
    quads, ages = -(-(3 * columns.stride + columns.kernel) // 4), -(-rows.kernel // rows.stride)
    pixels, ring = (WINDOWS - 4) * columns.stride + 4 * quads, RINGS[columns.stride]
    band = Band._make(
        [
            tiles.fixed_axis(rows, height, 1),
            tiles.fixed_axis(columns, width, 1),
            *(batch, channels, runs, stacked, stacked, filter.size // channels),
            *map(divisor, (vectors, width, height, columns.kernel, across, down, blocks)),
            *map(Fixed, (group, max(group // 2, 1), quads, pixels, ages, ring, ring - 2)),
            np.uint32(0),
        ]
    )
    return band._replace(strip=_strip(band))


def _apart(axis: WindowAxis, windows: int) -> int:
    """The padding before an image is also that after the last."""
    reach = (windows - 1) * axis.stride + axis.kernel - axis.before
    return max(windows, -(-max(reach, axis.before + axis.size) // axis.stride))


def _strip(band: Band) -> int:
    """The rows that leave the busiest multiprocessor the fewest steps."""
    down = band.down.value

    def steps(strip: int) -> int:
        rounds = -(-band.blocks.value * -(-band.stacked // strip) // PROCESSORS)
        unwalked = band.rows.before // band.rows.stride + down - band.rows.windows
        return rounds * (strip + band.ages + STEPS_TO_START - (0 if strip % down else unwalked))

    counts = (max(rounds * PROCESSORS // band.blocks.value, 1) for rounds in (1, 2, 3))
    even = [-(-band.stacked // count) for count in counts]
    return min(*even, *(-(-strip // down) * down for strip in even), key=steps)


@inline
def share_of(warp: int, band: Band) -> tuple[int, int]:
    """The run of windows and the first channel of a warp, which is counted across the band."""
    run, vector = split(warp, band.vectors)
    return run, vector * LANES


@inline
def steps_of(top: int, band: Band) -> tuple[int, int]:
    """A strip's first step with a row that is no padding, and the end of its real windows."""
    rows, end = band.rows, min(top + band.strip, band.stacked)
    padded = rows.before // rows.stride - split(top, band.down)[1]
    gap = split(end - 1, band.down)[1] + 1 - rows.windows
    return top + min(max(padded, 0), band.ages - 1), end - max(gap, 0)


@inline
def follow_pixels(cursor: Pointer, row: int, share: Share, band: Band) -> None:
    """Move it down to this row of the stack. A pixel of the padding lies at -1."""
    (run, channel, own), rows, columns = share, band.rows, band.columns
    cursor[ROW] += 1
    if not inside(cursor[ROW], band.down.value * rows.stride):
        number = quotient(row // rows.stride, band.down)
        cursor[ROW] = row - number * band.down.value * rows.stride
        for turn in unrolled((band.pixels + 31) // 32):
            along = (number * band.runs + run) * WINDOWS * columns.stride + own + turn * 32
            image = quotient(along // columns.stride, band.across)
            column = along - image * band.across.value * columns.stride - columns.before
            start = (image * rows.size * columns.size + column) * band.channels + channel
            is_real = inside(image, band.batch) & inside(column, columns.size)
            cursor[PLACES + turn] = start if is_real else -1


@inline
def follow_windows(cursor: Pointer, row: int, top: int, share: Share, band: Band) -> None:
    """The same for a thread's two windows. Above `top` it has none."""
    cursor[ROW] += 1
    if not inside(cursor[ROW], band.down.value):
        if row < top:
            cursor[ROW] = UNPLACED
            return
        (run, channel, own), (number, cursor[ROW]) = share, split(row, band.down)
        for half in unrolled(2):
            window = (number * band.runs + run) * WINDOWS + own // 4 * 8 + half * 4 + own % 4
            image, z = split(window, band.across)
            end = (image * band.rows.windows * band.width.value + z) * band.channels + channel
            is_real = inside(image, band.batch) & inside(z, band.width.value)
            cursor[PLACES + half] = end if is_real else -1


@inline
def window_at(cursor: Pointer, half: int, band: Band) -> int:
    return held(cursor[PLACES + half] + cursor[ROW] * band.width.value * band.channels)
