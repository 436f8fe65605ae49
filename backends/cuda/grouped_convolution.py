"""Depthwise convolution, and that in groups too narrow for a matrix product, channels last.

A thread sums a vector of output channels for a run of pixels in one row. Neighbouring threads take
the other channels and then the next rows, so a block finds most of its input in the cache.
"""

from typing import Any, NamedTuple

from opreg import Context, Layout, Spec
from opreg.backends.cuda import tiles, vendor
from opreg.backends.cuda.epilogues import CONVOLUTIONS, Ending, Epilogue, prepare_epilogue
from opreg.backends.cuda.language import (
    ZEROS,
    Divisor,
    Fixed,
    Formula,
    Pointer,
    divisor,
    fetch,
    fill,
    inline,
    inside,
    quotient,
    registers,
    split,
    unrolled,
    vector_lanes,
)
from opreg.backends.cuda.launching import Run, kernel, prepare, present
from opreg.backends.cuda.tiles import Axis, Side, reach, read_run
from opreg.dtypes import sum_dtype
from opreg.ops import convolution

WIDEST_GROUP = 16  # in channels; past it, a matrix product is quicker
LONGEST_RUN = 8  # of windows
BUSY_THREADS = 1 << 15  # with fewer, a GPU gains more from short runs than from sharing loads
_TAPS_FIRST = Layout("cdba", (2, 3, 1, 0))


class Grouping(NamedTuple):
    rows: Axis
    columns: Axis
    pixels: Side
    outputs: int
    group_inputs: int
    group_outputs: Divisor
    lanes: Fixed  # the output channels of a thread
    depth: Fixed  # the input channels that each of them takes from one load
    is_depthwise: Fixed  # so each lane has an input of its own
    vectors: Divisor
    down: Divisor
    across: Divisor


@inline
def _convolve_run(
    item: int, x: Pointer, weights: Pointer, ending: Ending, finish: Formula, form: Grouping
) -> None:
    rows, columns, pixels, lanes = form.rows, form.columns, form.pixels, form.lanes
    rest, vector = split(item, form.vectors)
    rest, y = split(rest, form.down)
    image, across = split(rest, form.across)
    z, channel = across * columns.tile, vector * lanes
    inputs = 1 if form.is_depthwise else form.group_inputs
    first_input = channel if form.is_depthwise else quotient(channel, form.group_outputs) * inputs
    values, taps, totals = registers(x), registers(x), registers(x)
    fill(totals, columns.tile * lanes, 0)
    left = z * columns.stride - columns.before
    for i in range(rows.kernel):
        h = y * rows.stride + i * rows.dilation - rows.before
        row = x + ((image * rows.size + h) * columns.size * pixels.step + first_input)
        for first in range(0, inputs, form.depth):
            is_real = inside(h, rows.size)
            run = read_run(values, row + first, pixels, left, 0, reach(columns), is_real, ZEROS)
            for j in unrolled(columns.kernel):
                for c in unrolled(form.depth):
                    at = ((i * columns.kernel + j) * inputs + first + c) * form.outputs + channel
                    fetch(taps, weights + at, lanes, True, ZEROS)
                    for b in unrolled(columns.tile):
                        pixel = run + (b * columns.stride + j * columns.dilation) * pixels.lanes
                        for lane in unrolled(lanes):
                            own = lane if form.is_depthwise else c
                            totals[b * lanes + lane] += pixel[own] * taps[lane]
    start = ((image * rows.windows + y) * columns.windows + z) * form.outputs + channel
    for b in unrolled(columns.tile):
        finish(totals + b * lanes, start + b * form.outputs, z + b < columns.windows, ending)


def _run_length(windows: int, stride: int, rows: int) -> int:
    """The windows for each thread, given how many rows of `windows` there are to share out."""
    longest = min(LONGEST_RUN, 2 * LONGEST_RUN // stride)
    if rows * windows < BUSY_THREADS * longest // 2:
        return 2
    # A run costs about as much as two more windows, for its weights and the pixels at its ends.
    return min(range(longest, 3, -1), key=lambda length: -(-windows // length) * (length + 2))


def _grouping(x: Spec, filter: Spec, out: Spec, attrs: Any) -> tuple[int, Grouping]:
    (batch, outputs, height, width), inputs = out.shape, filter.shape[1]
    group_outputs, itemsize = outputs // attrs["groups"], sum_dtype(x.dtype).itemsize
    is_depthwise = inputs == group_outputs == 1
    lanes = vector_lanes(itemsize, outputs if is_depthwise else group_outputs)
    depth, vectors = vector_lanes(itemsize, inputs), outputs // lanes
    down, across = convolution.sweeps(x.shape[2:], filter, attrs)
    length = _run_length(width, across.stride, batch * height * vectors)
    runs, loaded = -(-width // length), lanes if is_depthwise else depth
    return batch * runs * height * vectors, Grouping(
        tiles.fixed_axis(down, height, 1),
        tiles.fixed_axis(across, width, length),
        Side(across.size, x.shape[1], loaded, loaded),
        *(outputs, inputs, divisor(group_outputs)),
        *(lanes, depth, Fixed(is_depthwise)),
        *map(divisor, (vectors, height, runs)),
    )


def _narrow_groups(ctx: Context, x: Spec, filter: Spec, *others: Any, **attrs: Any) -> str | None:
    groups = attrs["groups"]
    if groups == 1 or max(filter.shape[0] // groups, filter.shape[1]) > WIDEST_GROUP:
        return f"takes several groups of up to {WIDEST_GROUP} channels"
    return tiles.too_large(convolution.sweeps(x.shape[2:], filter, attrs))


@kernel(*CONVOLUTIONS, layout="NHWC", priority=vendor.PRIORITY + 1, supports=_narrow_groups)
def grouped(ctx: Context, input: Spec, filter: Spec, *others: Any, **attrs: Any) -> Run:
    count, form = _grouping(input, filter, ctx.outputs[0], attrs)
    ending = prepare_epilogue(Epilogue.of(ctx, attrs, pixel_axes=2), form.lanes)
    wide = sum_dtype(filter.dtype)
    launch = prepare(ctx, _convolve_run, count, input.dtype, wide, *ending, form)
    turn = ctx.device.prepare_reorder(filter, _TAPS_FIRST)
    widen = ctx.device.prepare_cast(filter, wide)

    def taps_first(filter: Any) -> Any:
        return turn(filter) if filter.dtype == wide else widen(turn(filter))

    def run(ctx: Context, input: Any, filter: Any, *others: Any) -> Any:
        out = ctx.output()
        launch(input, ctx.derived("filter", taps_first), *present(others), out)
        return out

    return run
