"""im2col and col2im on planes, in pieces that the patch ops and the convolutions share.

Both go down a strip of rows that is one vector wide, so that which lanes are padding is worked out
once for the strip.

col2im sums into a band: some rows of a plane, in scratch memory. A row of it has one run for each
remainder of the column by the stride, so that a tap adds to neighbouring elements. Each run ends in
a vector of slack.
"""

from typing import NamedTuple

from opreg.backends.cpu.jit import inline, subroutine
from opreg.backends.cpu.simd import (
    Pointer,
    at,
    full,
    interleave,
    lanes,
    load,
    load_first,
    prefetch,
    store,
    store_first,
)
from opreg.backends.cpu.windows import Axis, load_tap, pixel, windows_reaching

BAND = 4096  # elements that stay in the first-level cache from one strip to the next
_LEAST_ROWS = 8


@subroutine
def gather_plane(
    plane: Pointer, col: Pointer, pitch: int, rows: Axis, columns: Axis, first: int, count: int
) -> None:
    """Copy `count` windows from the `first` on, with each tap in a row of `pitch` elements."""
    y, z = divmod(first, columns.windows)
    done, tallest = 0, max(BAND // columns.windows, _LEAST_ROWS)
    while done < count:  # by rectangles: whole rows of windows, or a part of one
        width = min(columns.windows - z, count - done)
        height = 1 if z else min((count - done) // width, tallest)
        for i in range(rows.kernel):
            for j in range(columns.kernel):
                target = at(col, (i * columns.kernel + j) * pitch)
                # The last strip spills into the next row, so it goes first.
                for offset in range((width - 1) // lanes(col) * lanes(col), -1, -lanes(col)):
                    h, place = pixel(rows, y, i), done + offset
                    for _ in range(height):
                        values = full(col, 0)
                        if 0 <= h < rows.size:
                            row = at(plane, h * columns.size)
                            values = load_tap(row, columns, z + offset, j, 0)
                        store_first(at(target, place), values, pitch - place)
                        prefetch(at(target, pitch + place))  # for the next tap
                        h, place = h + rows.stride, place + width
        y, z, done = y + height, 0, done + height * width


class BandRow(NamedTuple):
    """The length of a run, and of all runs of a row."""

    run: int
    pitch: int

    @classmethod
    def of(cls, columns: Axis, vector: int) -> "BandRow":
        run = -(-columns.size // columns.stride) + vector
        return cls(run, min(columns.stride, columns.size) * run)


@inline
def place_tap(columns: Axis, j: int, row: BandRow) -> tuple[int, int, int]:
    """The first window whose tap `j` is a pixel, how many there are, and its place in a band."""
    first, stop = windows_reaching(columns, j, 0, columns.size)
    place, remainder = divmod(pixel(columns, first, j), columns.stride)
    return first, stop - first, remainder * row.run + place


@inline
def add_rows(
    source: Pointer,
    source_pitch: int,
    band: Pointer,
    pitch: int,
    height: int,
    width: int,
    ahead: int,
) -> None:
    """The rows that will be added next lie `ahead` elements further on."""
    for z in range(0, width, lanes(band)):
        for y in range(height):
            values, sums = at(source, y * source_pitch + z), at(band, y * pitch + z)
            store(sums, load(sums) + load_first(values, width - z))
            prefetch(at(values, ahead))


@subroutine
def write_band(band: Pointer, row: BandRow, height: int, out: Pointer, columns: Axis) -> None:
    """Turn `height` rows of `band` into rows of pixels."""
    width = columns.size
    for y in range(height):
        source, target = at(band, y * row.pitch), at(out, y * width)
        room = (height - y) * width  # what spills past this row, the next one overwrites
        if columns.stride == 1:
            for w in range(0, width, lanes(band)):
                store_first(at(target, w), load(at(source, w)), room - w)
        elif columns.stride == 2 and width > 1:
            for w in range(0, width, 2 * lanes(band)):
                evens = at(source, w // 2)
                low, high = interleave(load(evens), load(at(evens, row.run)))
                store_first(at(target, w), low, room - w)
                store_first(at(target, w + lanes(band)), high, room - w - lanes(band))
        else:
            for remainder in range(min(columns.stride, width)):
                for place, w in enumerate(range(remainder, width, columns.stride)):
                    target[w] = source[remainder * row.run + place]
