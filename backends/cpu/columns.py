"""im2col and col2im on planes, in pieces that the patch ops and the convolutions share."""

from opreg.backends.cpu.jit import inline, subroutine
from opreg.backends.cpu.simd import (
    Pointer,
    at,
    full,
    interleave,
    lanes,
    load,
    load_first,
    store,
    store_first,
)
from opreg.backends.cpu.windows import Axis, load_tap, pixel, windows_reaching


@subroutine
def gather_plane(
    plane: Pointer, col: Pointer, pitch: int, rows: Axis, columns: Axis, first: int, count: int
) -> None:
    """Copy `count` windows from the `first` on, with each tap in a row of `pitch` elements."""
    first_y, first_z = divmod(first, columns.windows)
    for i in range(rows.kernel):
        for j in range(columns.kernel):
            target = at(col, (i * columns.kernel + j) * pitch)
            y, z, done = first_y, first_z, 0
            while done < count:
                h, length = pixel(rows, y, i), min(columns.windows - z, count - done)
                row, is_real = at(plane, h * columns.size), 0 <= h < rows.size
                for offset in range(0, length, lanes(col)):
                    values = load_tap(row, columns, z + offset, j, 0) if is_real else full(col, 0)
                    # What spills past this row of windows, the next one overwrites.
                    store_first(at(target, done + offset), values, pitch - done - offset)
                y, z, done = y + 1, 0, done + length


# col2im sums into a band: some rows of a plane, in scratch memory. Each row is kept as one run for
# each remainder of the column by the stride, so that a tap adds to neighbouring elements. A run ends
# in a vector of slack.


@inline
def run_length(columns: Axis, vector: int) -> int:
    return -(-columns.size // columns.stride) + vector


@inline
def band_pitch(columns: Axis, vector: int) -> int:
    return min(columns.stride, columns.size) * run_length(columns, vector)


@subroutine
def add_tap(
    col: Pointer, count: int, band: Pointer, row_stride: int, columns: Axis, j: int
) -> None:
    """Add `count` rows of windows at their tap `j` to rows of `band` that are `row_stride` apart."""
    first, stop = windows_reaching(columns, j, 0, columns.size)
    place, remainder = divmod(pixel(columns, first, j), columns.stride)
    place += remainder * run_length(columns, lanes(col))
    pitch = row_stride * band_pitch(columns, lanes(col))
    for y in range(count):
        source, target = at(col, y * columns.windows + first), at(band, y * pitch + place)
        for z in range(0, stop - first, lanes(col)):
            total = load(at(target, z)) + load_first(at(source, z), stop - first - z)
            store(at(target, z), total)


@subroutine
def write_band(band: Pointer, count: int, out: Pointer, columns: Axis) -> None:
    """Turn `count` rows of `band` into rows of pixels."""
    run, width = run_length(columns, lanes(band)), columns.size
    for y in range(count):
        source, target = at(band, y * band_pitch(columns, lanes(band))), at(out, y * width)
        room = (count - y) * width  # what spills past this row, the next one overwrites
        if columns.stride == 1:
            for w in range(0, width, lanes(band)):
                store_first(at(target, w), load(at(source, w)), room - w)
        elif columns.stride == 2 and width > 1:
            for w in range(0, width, 2 * lanes(band)):
                low, high = interleave(load(at(source, w // 2)), load(at(source, run + w // 2)))
                store_first(at(target, w), low, room - w)
                store_first(at(target, w + lanes(band)), high, room - w - lanes(band))
        else:
            for remainder in range(min(columns.stride, width)):
                for place, w in enumerate(range(remainder, width, columns.stride)):
                    target[w] = source[remainder * run + place]
