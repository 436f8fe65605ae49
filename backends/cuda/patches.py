"""Images to patches and back, one launch for a whole batch. The way back gathers, so it repeats."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from opreg import Arg, Context, Key, Spec
from opreg.backends.cuda import tiles
from opreg.backends.cuda.language import (
    BLOCK,
    ZEROS,
    Divisor,
    Fixed,
    Pointer,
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
    vector_lanes,
)
from opreg.backends.cuda.launching import Run, kernel, prepare, raw, runner
from opreg.backends.cuda.tiles import (
    Axis,
    Side,
    Tiling,
    covering,
    locate,
    reach,
    read_run,
    windows_on,
    write_pixels,
)
from opreg.layouts import strides_of
from opreg.ops import patches
from opreg.ops.windows import WindowAxis

MAX_TAPS = 49  # of a tile
STAGED_BYTES = 176  # a thread's share of a block's shared memory


class ColStrides(NamedTuple):
    plane: int
    channel: int
    i: int
    j: int
    y: int
    z: int


class Grid(NamedTuple):
    """The general kernels' divisors: the image or the windows, and the taps or the dilations."""

    channels: Divisor
    across: Divisor
    down: Divisor
    of_columns: Divisor
    of_rows: Divisor


@inline
def _unfold_tile(item: int, image: Pointer, col: Pointer, tiling: Tiling) -> None:
    """Channels first, to CFO: a tile's pixels are read once and written to each tap's plane."""
    rows, columns = tiling.rows, tiling.columns
    plane, y, z, _ = locate(item, tiling)
    top = y * rows.stride - rows.before
    start = z * columns.stride
    windows = rows.windows * columns.windows
    corner = col + (plane * rows.kernel * columns.kernel * windows + y * columns.windows + z)
    values, line = registers(image), registers(image)
    for down in unrolled(reach(rows)):
        row = image + (plane * rows.size + top + down) * columns.size
        is_real = inside(top + down, rows.size)
        run = read_run(
            values, row, tiling.pixels, start, -columns.before, reach(columns), is_real, ZEROS
        )
        for i in unrolled(rows.kernel):
            a, missed = divmod(down - i * rows.dilation, rows.stride)
            if missed == 0 and 0 <= a < rows.tile and inside(y + a, rows.windows):
                for j in unrolled(columns.kernel):
                    for b in unrolled(columns.tile):
                        line[b] = run[b * columns.stride + j * columns.dilation]
                    at = (i * columns.kernel + j) * windows + a * columns.windows
                    put(corner + at, line, tiling.windows.vector)


@inline
def _unfold_staged(
    item: int,
    image: Pointer,
    col: Pointer,
    tiling: Tiling,
    size: int,
    room: int,
    own_vector: int,
    vector: int,
) -> None:
    """Channels last, to OCF: a block's patches are adjacent, and leave through shared memory."""
    rows, columns, lanes = tiling.rows, tiling.columns, tiling.lanes
    taps, thread = rows.kernel * columns.kernel, item % BLOCK
    _, y, z, channel = locate(item, tiling)
    values, patch, stage = registers(image), registers(image), shared(image, room)
    for tap in unrolled(taps):
        h = y * rows.stride - rows.before + tap // columns.kernel * rows.dilation
        w = z * columns.stride - columns.before + tap % columns.kernel * columns.dilation
        pixel = image + ((h * columns.size + w) * tiling.pixels.step + channel)
        fetch(values, pixel, lanes, inside(h, rows.size) & inside(w, columns.size), ZEROS)
        for lane in unrolled(lanes):
            patch[lane * taps + tap] = values[lane]
    for part in unrolled(lanes * taps // own_vector):
        at = part * own_vector
        put(stage + (thread * lanes * taps + at), patch + at, own_vector)
    sync_block()
    first = (item - thread) * lanes * taps
    for part in unrolled((lanes * taps + vector - 1) // vector):
        at = (part * BLOCK + thread) * vector
        if (at < room) & (first + at < size):
            fetch(values, stage + at, vector, True, ZEROS)
            put(col + (first + at), values, vector)


@inline
def _fold_tile(
    item: int, col: Pointer, image: Pointer, tiling: Tiling, strides: ColStrides, side: Side
) -> None:
    rows, columns = tiling.rows, tiling.columns
    plane, y, z, channel = locate(item, tiling)
    height, width = rows.tile * rows.stride, columns.tile * columns.stride
    above, window_rows = covering(rows)
    corner = col + (plane * strides.plane + channel * strides.channel + y * strides.y)
    values, totals = registers(col), registers(col)
    fill(totals, height * width, 0)
    for down in unrolled(window_rows):
        is_real = inside(y + above + down, rows.windows)
        for i in unrolled(rows.kernel):
            a = (above + down) * rows.stride + i * rows.dilation - rows.before
            if 0 <= a < height:
                for j in unrolled(columns.kernel):
                    shift, b = divmod(j * columns.dilation - columns.before, columns.stride)
                    row = corner + ((above + down) * strides.y + i * strides.i + j * strides.j)
                    run = read_run(values, row, side, z, -shift, columns.tile, is_real, ZEROS)
                    for window in unrolled(columns.tile):
                        totals[a * width + window * columns.stride + b] += run[window]
    write_pixels(image, totals, tiling, plane, y, z, channel)


@inline
def _position(item: int, grid: Grid) -> tuple[int, ...]:
    item, channel = split(item, grid.channels)
    item, column = split(item, grid.across)
    plane, row = split(item, grid.down)
    return plane, row, column, channel


@inline
def _unfold(
    item: int,
    image: Pointer,
    col: Pointer,
    rows: Axis,
    columns: Axis,
    grid: Grid,
    strides: ColStrides,
) -> None:
    """A thread for each window and row of taps."""
    rest, y, z, channel = _position(item, grid)
    plane, i = split(rest, grid.of_rows)
    h, channels = y * rows.stride - rows.before + i * rows.dilation, grid.channels.value
    row = image + ((plane * rows.size + h) * columns.size * channels + channel)
    start = plane * strides.plane + channel * strides.channel + y * strides.y + z * strides.z
    for j in range(columns.kernel):
        w = z * columns.stride - columns.before + j * columns.dilation
        is_real = 0 <= h < rows.size and 0 <= w < columns.size
        col[start + i * strides.i + j * strides.j] = row[w * channels] if is_real else like(col, 0)


@inline
def _fold(
    item: int,
    col: Pointer,
    image: Pointer,
    rows: Axis,
    columns: Axis,
    grid: Grid,
    strides: ColStrides,
) -> None:
    plane, h, w, channel = _position(item, grid)
    start, total = plane * strides.plane + channel * strides.channel, like(col, 0)
    (top, bottom), (left, right) = windows_on(h, rows), windows_on(w, columns)
    for y in range(top, bottom):
        i, missed_row = split(h + rows.before - y * rows.stride, grid.of_rows)
        for z in range(left, right):
            j, missed = split(w + columns.before - z * columns.stride, grid.of_columns)
            if missed_row == 0 and missed == 0:
                total += col[start + i * strides.i + j * strides.j + y * strides.y + z * strides.z]
    image[item] = total


class Problem(NamedTuple):
    """One call of any of the four ops."""

    image: Spec
    window_axes: Sequence[WindowAxis]
    counts: Sequence[int]
    is_ocf: bool

    @classmethod
    def of(cls, ctx: Context, attrs: Any) -> "Problem":
        (given,), (made,) = ctx.inputs, ctx.outputs
        image, col = (made, given) if "output_sizes" in attrs else (given, made)
        is_ocf = attrs.get("col_format") == "OCF"
        kernel = attrs.get("kernel_sizes") or (col.shape[3:] if is_ocf else col.shape[1:3])
        window_axes = patches.window_axes(image.shape[-2:], kernel, attrs)
        return cls(image, window_axes, [along.count() for along in window_axes], is_ocf)

    @property
    def taps(self) -> int:
        return prod(along.kernel for along in self.window_axes)

    @property
    def strides(self) -> ColStrides:
        """With its channels first, an image is planes of one channel, so `channel` is idle."""
        patch = self.image.shape[-3], *(along.kernel for along in self.window_axes)
        if self.is_ocf:
            y, z, channel, i, j = strides_of((*self.counts, *patch))
        else:
            channel, i, j, y, z = strides_of((*patch, *self.counts))
        return ColStrides(channel, channel, i, j, y, z)

    def general(self, grid: Sequence[int], by: Sequence[int]) -> tuple[Any, ...]:
        channels = tiles.planes_and_channels(self.image)[1]
        axes = map(tiles.axis_of, self.window_axes, self.counts)
        sizes = channels, grid[1], grid[0], by[1], by[0]
        return *axes, Grid(*map(divisor, sizes)), self.strides


def _image_layout(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    """OCF has the channels inside the pixels, and is quick only beside an image that does."""
    return Arg(layout="HWC") if name == "im" and attrs["col_format"] == "OCF" else None


def _small_windows(ctx: Context, x: Spec, **attrs: Any) -> str | None:
    problem = Problem.of(ctx, attrs)
    if problem.taps > MAX_TAPS:
        return f"takes windows of up to {MAX_TAPS} taps"
    is_staged = problem.is_ocf and "kernel_sizes" in attrs
    if is_staged and problem.taps * x.dtype.itemsize > STAGED_BYTES:
        return f"takes patches of up to {STAGED_BYTES} bytes a channel"
    return tiles.too_large(problem.window_axes)


_TILED = {"name": "tiled", "priority": 1, "supports": _small_windows, "args": _image_layout}
_GENERAL = {"name": "general", "args": _image_layout}


@kernel("im2col", "unfold", **_TILED)
def unfold_tiled(ctx: Context, image: Spec, **attrs: Any) -> Run:
    problem, pointer = Problem.of(ctx, attrs), raw(image.dtype)
    geometry = image, problem.window_axes, problem.counts
    if not problem.is_ocf:
        count, tiling = tiles.tile(*geometry, rows=1)
        return runner(ctx, prepare(ctx, _unfold_tile, count, pointer, pointer, tiling))
    itemsize, size = image.dtype.itemsize, ctx.outputs[0].size
    widest = 1 << (STAGED_BYTES // (problem.taps * itemsize)).bit_length() - 1
    count, tiling = tiles.tile(*geometry, rows=1, widest=widest)
    own = tiling.lanes * problem.taps
    vectors = vector_lanes(itemsize, own), vector_lanes(itemsize, own * BLOCK, size)
    arguments = pointer, pointer, tiling, size, Fixed(own * BLOCK), *vectors
    count += -count % BLOCK  # every thread of the last block helps to write
    return runner(ctx, prepare(ctx, _unfold_staged, count, *arguments, together=BLOCK))


@kernel("col2im", "fold", **_TILED)
def fold_tiled(ctx: Context, col: Spec, **attrs: Any) -> Run:
    problem = Problem.of(ctx, attrs)
    image, window_axes, strides = problem.image, problem.window_axes, problem.strides
    if problem.is_ocf:
        rows, columns = (max(4 // along.stride, 1) for along in window_axes)
        form = {"rows": rows, "columns": columns, "widest": 1}
    else:
        form = {"rows": 1, "widest": tiles.one_vector_of_pixels(image, window_axes)}
    count, tiling = tiles.tile(image, window_axes, problem.counts, over_pixels=True, **form)
    side = tiling.windows._replace(step=strides.z if problem.is_ocf else Fixed(1))
    return runner(ctx, prepare(ctx, _fold_tile, count, col.dtype, col.dtype, tiling, strides, side))


@kernel("im2col", "unfold", **_GENERAL)
def unfold_general(ctx: Context, image: Spec, **attrs: Any) -> Run:
    problem = Problem.of(ctx, attrs)
    pointer = raw(image.dtype)
    height, width = attrs["kernel_sizes"]
    arguments = problem.general(problem.counts, by=(height, width))
    count = ctx.outputs[0].size // width
    return runner(ctx, prepare(ctx, _unfold, count, pointer, pointer, *arguments))


@kernel("col2im", "fold", **_GENERAL)
def fold_general(ctx: Context, col: Spec, **attrs: Any) -> Run:
    problem = Problem.of(ctx, attrs)
    arguments = problem.general(attrs["output_sizes"], by=attrs["dilations"])
    return runner(ctx, prepare(ctx, _fold, problem.image.size, col.dtype, col.dtype, *arguments))
