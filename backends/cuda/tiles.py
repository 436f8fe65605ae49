"""Cutting images into tiles that one thread holds in registers, for small windows.

An image is `[plane, H, W, channels]` here. With its channels first, every channel is a plane and a
vector runs along a row; with them last, a vector runs over channels.
"""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from opreg import Spec
from opreg.backends.cuda.language import (
    VECTOR_BYTES,
    Divisor,
    Fixed,
    Pointer,
    divisor,
    fetch,
    inline,
    inside,
    put,
    quotient,
    split,
    unrolled,
    vector_lanes,
)
from opreg.ops import checks
from opreg.ops.windows import WindowAxis

# Beyond these, a tile would not fit in registers.
MAX_SPAN, MAX_STRIDE = 13, 4


class Axis(NamedTuple):
    """The windows along `size` pixels. A tile has `tile` of them."""

    size: int
    windows: int
    by_stride: Divisor
    kernel: int
    stride: int
    dilation: int
    before: int
    tile: int = 1


class Side(NamedTuple):
    """The pixels or the windows in a row: their number, their distance, and one access's width."""

    size: int
    step: int
    lanes: Fixed
    vector: Fixed


class Tiling(NamedTuple):
    rows: Axis
    columns: Axis
    pixels: Side
    windows: Side
    lanes: Fixed  # channels per thread
    groups: Divisor  # threads over the channels
    across: Divisor
    down: Divisor


def planes_and_channels(image: Spec) -> tuple[int, int]:
    *batch, channels = image.shape[:-2]
    count = batch[0] if batch else 1
    return (count * channels, Fixed(1)) if image.layout.is_plain else (count, channels)


def axis_of(along: WindowAxis, count: int) -> Axis:
    checks.integer("an image's side on cuda", along.size)
    window = along.kernel, along.stride, along.dilation, along.before
    return Axis(along.size, count, divisor(along.stride), *window)


def fixed_axis(along: WindowAxis, count: int, tile: int) -> Axis:
    """An axis whose window and tile are compiled in."""
    axis = axis_of(along, count)._replace(tile=tile)
    return Axis(*axis[:3], *map(Fixed, axis[3:]))


def too_large(window_axes: Sequence[WindowAxis]) -> str | None:
    """The reason why these windows cannot be tiled, if there is one."""
    if any(
        max(each.span, each.before) > MAX_SPAN or each.stride > MAX_STRIDE for each in window_axes
    ):
        return f"takes windows within {MAX_SPAN} pixels, at strides up to {MAX_STRIDE}"
    return None


def tile(
    image: Spec,
    window_axes: Sequence[WindowAxis],
    counts: Sequence[int],
    *,
    rows: int,
    columns: int = 1,
    widest: int = VECTOR_BYTES,
    over_pixels: bool = False,
) -> tuple[int, Tiling]:
    """The number of tiles and their form, for tiles that cover every window or else every pixel.

    A tile has `rows` rows of windows, and one vector of at most `widest` windows or channels; in
    the second case, `columns` of those.
    """
    planes, channels = planes_and_channels(image)
    itemsize, (_, width) = image.dtype.itemsize, window_axes
    if image.layout.is_plain:
        lanes, columns = Fixed(1), vector_lanes(itemsize, counts[1], most=widest)
        while columns > 1 and width.size % vector_lanes(itemsize, columns * width.stride):
            columns //= 2
        # A single window goes with single pixels, so that odd sizes share one compiled kernel.
        vectors = vector_lanes(itemsize, columns * width.stride if columns > 1 else 1), columns
        rows *= 2 if columns == 1 else 1
    else:
        lanes = vector_lanes(itemsize, channels, most=widest)
        vectors = lanes, lanes
    axes, tiles = [], []
    for along, count, size in zip(window_axes, counts, (rows, columns), strict=True):
        axes.append(fixed_axis(along, count, size))
        tiles.append(-(-along.size // (size * along.stride) if over_pixels else -count // size))
    groups = channels if image.layout.is_plain else channels // lanes
    return planes * tiles[0] * tiles[1] * groups, Tiling(
        axes[0],
        axes[1],
        Side(width.size, channels, lanes, Fixed(vectors[0])),
        Side(counts[1], channels, lanes, Fixed(vectors[1])),
        lanes,
        *map(divisor, (groups, tiles[1], tiles[0])),
    )


def one_vector_of_pixels(image: Spec, window_axes: Sequence[WindowAxis]) -> int:
    """The `widest` at which a thread's pixels in a row are one store, as memory likes best."""
    full = VECTOR_BYTES // image.dtype.itemsize
    return full // gcd(full, window_axes[1].stride) if image.layout.is_plain else full


@inline
def locate(item: int, tiling: Tiling) -> tuple[int, ...]:
    """The plane, the row and column of the first window, and the first channel of a tile."""
    item, group = split(item, tiling.groups)
    item, across = split(item, tiling.across)
    plane, down = split(item, tiling.down)
    return plane, down * tiling.rows.tile, across * tiling.columns.tile, group * tiling.lanes


@inline
def reach(axis: Axis) -> int:
    """How many pixels a tile's windows lie on."""
    return (axis.tile - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1


@inline
def covering(axis: Axis) -> tuple[int, int]:
    """The first window on a tile of pixels, counted from the tile's own, and how many there are."""
    first = -(((axis.kernel - 1) * axis.dilation - axis.before) // axis.stride)
    return first, (axis.tile * axis.stride - 1 + axis.before) // axis.stride - first + 1


@inline
def windows_on(pixel: int, axis: Axis) -> tuple[int, int]:
    """The first window that spans a pixel, and the end of those that do."""
    place = pixel + axis.before
    past = max(place - (axis.kernel - 1) * axis.dilation - 1 + axis.stride, 0)
    return quotient(past, axis.by_stride), min(quotient(place, axis.by_stride) + 1, axis.windows)


@inline
def read_run(
    values: Pointer,
    row: Pointer,
    side: Side,
    start: int,
    shift: int,
    length: int,
    wanted: bool,
    blank: int,
) -> Pointer:
    """`length` entries of a row from `start + shift` on, read in aligned vectors.

    `start` is aligned and `shift` is a constant. Returns where in `values` the entries begin.
    """
    entries = side.vector // side.lanes
    lead = shift % entries
    for vector in unrolled((lead + length + entries - 1) // entries):
        at = start + shift - lead + vector * entries
        is_real = wanted & inside(at, side.size)
        fetch(values + vector * side.vector, row + at * side.step, side.vector, is_real, blank)
    return values + lead * side.lanes


@inline
def write_pixels(
    image: Pointer, totals: Pointer, tiling: Tiling, plane: int, y: int, z: int, channel: int
) -> None:
    """Write the tile of pixels that begins under the window `(y, z)`."""
    rows, columns, side = tiling.rows, tiling.columns, tiling.pixels
    width, entries = columns.tile * columns.stride, side.vector // side.lanes
    top, left = y * rows.stride, z * columns.stride
    corner = image + (((plane * rows.size + top) * columns.size + left) * side.step + channel)
    for a in unrolled(rows.tile * rows.stride):
        for vector in unrolled(width // entries):
            b = vector * entries
            if inside(top + a, rows.size) & inside(left + b, columns.size):
                values = totals + (a * width + b) * side.lanes
                put(corner + (a * columns.size + b) * side.step, values, side.vector)
