"""How `banded_convolution` shares out a batch.

Some images lie side by side in a band, with their padding between them, and the bands are stacked.
A warp takes one vector of channels for a run of 16 tiles across, and moves down a strip of the
stack. So neither odd sizes nor odd channels idle a warp.
"""

from collections.abc import Iterator
from math import isqrt
from typing import NamedTuple

from opreg import Spec
from opreg.backends.cuda.band_fragments import WARPS, Tile
from opreg.backends.cuda.language import Divisor, Fixed, divisor, held, inline, inside, split
from opreg.backends.cuda.language.matrices import LANES
from opreg.backends.cuda.product_form import PROCESSORS
from opreg.backends.cuda.tiles import Axis

ROWS_TO_START = 6  # which take as long as a block's start
NOWHERE = 1 << 30  # the offset of a column of padding, past the end of any array here


class Stack(NamedTuple):
    """The pixels or the windows of a batch, as they lie in the bands."""

    size: int
    channels: int
    height: Divisor
    width: Divisor
    top: int  # the padding above an image
    left: int
    abreast: int  # the images in a band
    across: Divisor  # the columns from one image to the next
    down: Divisor  # and the rows from one band to the next
    row_pitch: int  # in elements
    band_pitch: int


class Cut(NamedTuple):
    """It counts rows of windows."""

    abreast: int
    warps: Divisor  # across a band
    stacked: int  # in all bands, with the gaps between them
    strip: int  # from one warp's first to that of the warp below
    walked: int  # those of a strip, less a gap at its end
    skipped: int  # and its first, whose step would read padding alone

    @property
    def blocks(self) -> int:
        return -(-self.warps.value * -(-self.stacked // self.strip) // WARPS)


class Bands(NamedTuple):
    pixels: Stack
    windows: Stack
    cut: Cut
    vectors: Divisor


def bands_of(x: Spec, out: Spec, tile: Tile) -> Bands:
    """Those that leave the busiest multiprocessor the fewest steps."""
    rows, columns, vectors = tile.rows, tile.columns, x.shape[1] // LANES

    def time(cut: Cut) -> int:
        steps = -(-(cut.walked - cut.skipped) // tile.depth) + tile.ages
        return -(-cut.blocks // PROCESSORS) * (steps * tile.depth + ROWS_TO_START)

    cut = min(_cuts(x.shape[0], vectors, tile), key=time)
    down, across = _apart(rows), _apart(columns)
    pixels = _stack(x, cut.abreast, down * rows.stride, across * columns.stride)
    pixels = pixels._replace(top=rows.before, left=columns.before)
    return Bands(pixels, _stack(out, cut.abreast, down, across), cut, divisor(vectors))


def _cuts(batch: int, vectors: int, tile: Tile) -> Iterator[Cut]:
    """Any number of bands, in strips that fill the multiprocessors up to three times."""
    rows, columns, few = tile.rows, tile.columns, range(1, isqrt(batch - 1) + 2)
    down, across = _apart(rows), _apart(columns)
    skipped = min(rows.before // rows.stride // tile.depth, tile.ages - 1) * tile.depth
    for abreast in sorted({*few, *(-(-batch // bands) for bands in few)}):
        warps = divisor(-(-((abreast - 1) * across + columns.windows) // tile.run) * vectors)
        stacked = (batch - 1) // abreast * down + rows.windows
        for rounds in (1, 2, 3):
            even = -(-stacked // max(rounds * PROCESSORS * WARPS // warps.value, 1))
            yield Cut(abreast, warps, stacked, even, even, 0)
            whole = -(-even // down) * down
            yield Cut(abreast, warps, stacked, whole, whole - down + rows.windows, skipped)


def _apart(axis: Axis) -> int:
    """In windows. The padding before an image is also that after the last."""
    reach = (axis.windows - 1) * axis.stride + axis.kernel - axis.before
    return max(axis.windows, -(-max(reach, axis.before + axis.size) // axis.stride))


def _stack(images: Spec, abreast: int, down: int, across: int) -> Stack:
    _, channels, height, width = images.shape
    sides, distances = (divisor(height), divisor(width)), (divisor(across), divisor(down))
    pitches = width * channels, abreast * height * width * channels
    return Stack(images.size, channels, *sides, Fixed(0), Fixed(0), abreast, *distances, *pitches)


@inline
def corner_of(warp: int, bands: Bands, tile: Tile) -> tuple[int, int, int]:
    """A warp's first row and column of windows, and its first channel."""
    strip, across = split(warp, bands.cut.warps)
    run, vector = split(across, bands.vectors)
    return min(strip * bands.cut.strip, bands.cut.stacked), run * tile.run, vector * LANES


@inline
def column_at(column: int, channel: int, stack: Stack) -> int:
    """Its offset in the top row of the first band's images."""
    image, along = split(column, stack.across)
    z = along - stack.left
    offset = (image * stack.height.value * stack.width.value + z) * stack.channels + channel
    return held(offset if inside(image, stack.abreast) & inside(z, stack.width.value) else NOWHERE)


@inline
def row_at(row: int, wanted: bool, stack: Stack) -> tuple[int, int]:
    """What it adds to `column_at`, and a bound that the sum is below if it lies in an image."""
    band, down = split(row, stack.down)
    y = down - stack.top
    bound = stack.size if wanted & inside(y, stack.height.value) else 0
    return held(band * stack.band_pitch + y * stack.row_pitch), held(bound)
