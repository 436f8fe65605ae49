"""Depthwise convolution, and that in groups too narrow for a matrix product, channels last.

A thread sums a vector of output channels for a run of pixels in one row. Neighbouring threads take
the other channels and then the next rows, so a block finds most of its input in the cache.
"""

from math import prod
from typing import Any, NamedTuple

from opreg import Context, Layout, Spec
from opreg.backends.cuda import tiles, vendor
from opreg.backends.cuda.epilogues import CONVOLUTIONS, Ending, Epilogue, prepare_epilogue
from opreg.backends.cuda.language import (
    ZEROS,
    Config,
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
from opreg.backends.cuda.launching import Run, dtypes_of, kernel, narrowed, prepare, present
from opreg.backends.cuda.tiles import Axis, reach
from opreg.dtypes import sum_dtype
from opreg.ops import convolution

WIDEST_GROUP = 16  # in channels; past it, a matrix product is quicker
LONGEST_RUN = 8  # of windows
BUSY_THREADS = 1 << 15  # with fewer, a GPU gains more from short runs than from sharing loads
_OUTPUTS_LAST = Layout("bcda", (1, 2, 3, 0))


class Grouping(NamedTuple):
    rows: Axis
    columns: Axis
    channels: int  # of the input
    outputs: int
    group_inputs: int
    group_outputs: Divisor
    lanes: Fixed  # the output channels of a thread
    depth: Fixed  # the input channels that each of them takes from one load
    loaded: Fixed  # the channels in that load
    is_depthwise: Fixed  # so each lane has an input of its own
    is_unrolled: Fixed  # over the rows
    vectors: Divisor
    down: Divisor
    across: Divisor


@inline
def _convolve_tile(
    item: int,
    x: Pointer,
    weights: Pointer,
    bias: Pointer,
    ending: Ending,
    finish: Formula,
    form: Grouping,
) -> None:
    rows, columns, lanes = form.rows, form.columns, form.lanes
    rest, vector = split(item, form.vectors)
    rest, down = split(rest, form.down)
    image, across = split(rest, form.across)
    y, z, channel = down * rows.tile, across * columns.tile, vector * lanes
    top, left = y * rows.stride - rows.before, z * columns.stride - columns.before
    first = (
        channel if form.is_depthwise else quotient(channel, form.group_outputs) * form.group_inputs
    )
    corner = x + (((image * rows.size + top) * columns.size + left) * form.channels + first)
    totals = registers(x)
    fill(totals, lanes, 0)
    if bias is not None:
        fetch(totals, bias + channel, lanes, True, ZEROS)
    for at in unrolled(rows.tile * columns.tile * lanes):
        totals[at] = totals[at % lanes]
    for c in range(0, 1 if form.is_depthwise else form.group_inputs, form.depth):
        taps = weights + (c * rows.kernel * columns.kernel * form.outputs + channel)
        if form.is_unrolled:
            for h in unrolled(reach(rows)):
                _add_row(totals, corner + c, taps, top, left, h, form)
        else:
            for h in range(0, reach(rows), rows.dilation if rows.tile == 1 else 1):
                _add_row(totals, corner + c, taps, top, left, h, form)
    start = ((image * rows.windows + y) * columns.windows + z) * form.outputs + channel
    for a in unrolled(rows.tile):
        for b in unrolled(columns.tile):
            at = start + a * columns.windows * form.outputs + b * form.outputs
            is_real = inside(y + a, rows.windows) & inside(z + b, columns.windows)
            finish(totals + (a * columns.tile + b) * lanes, at, is_real, ending)


@inline
def _add_row(
    totals: Pointer, corner: Pointer, weights: Pointer, top: int, left: int, h: int, form: Grouping
) -> None:
    """Add the row `h` of the pixels under a tile to the windows that lie on it."""
    rows, columns, lanes = form.rows, form.columns, form.lanes
    pixels, taps, row = (
        registers(totals),
        registers(totals),
        corner + h * columns.size * form.channels,
    )
    width = columns.size if inside(top + h, rows.size) else 0
    for w in unrolled(reach(columns)):
        fetch(
            pixels + w * form.loaded,
            row + w * form.channels,
            form.loaded,
            inside(left + w, width),
            ZEROS,
        )
    for a in unrolled(rows.tile):
        i, missed = divmod(h - a * rows.stride, rows.dilation)
        if (missed == 0) & inside(i, rows.kernel):
            own, sums = (
                weights + i * columns.kernel * form.outputs,
                totals + a * columns.tile * lanes,
            )
            for c in unrolled(form.depth):
                for j in unrolled(columns.kernel):
                    at = (c * rows.kernel * columns.kernel + j) * form.outputs
                    fetch(taps, own + at, lanes, True, ZEROS)
                    for b in unrolled(columns.tile):
                        pixel = pixels + (b * columns.stride + j * columns.dilation) * form.loaded
                        for lane in unrolled(lanes):
                            sums[b * lanes + lane] += (
                                pixel[lane if form.is_depthwise else c] * taps[lane]
                            )


def _shape(work: int, width: int, across: Any, is_depthwise: bool) -> tuple[int, ...]:
    """The most lanes, rows and columns of a tile, whether to unroll, and blocks per processor."""
    if work < BUSY_THREADS * 16:
        return 4, 1, 2, across.kernel <= 3, 2
    longest = min(LONGEST_RUN, 2 * LONGEST_RUN // across.stride)
    # A run costs about as much as two more windows, for its weights and the pixels at its ends.
    return (
        4,
        1,
        min(range(longest, 3, -1), key=lambda length: -(-width // length) * (length + 2)),
        0,
        2,
    )


def _grouping(x: Spec, filter: Spec, out: Spec, attrs: Any) -> tuple[int, Grouping, Config]:
    (batch, outputs, height, width), inputs = out.shape, filter.shape[1]
    group_outputs, itemsize = outputs // attrs["groups"], x.dtype.itemsize
    is_depthwise = inputs == group_outputs == 1
    down, across = convolution.sweeps(x.shape[2:], filter, attrs)
    most, rows, columns, is_unrolled, blocks = _shape(out.size, width, across, is_depthwise)
    lanes = vector_lanes(itemsize, outputs if is_depthwise else group_outputs, most=most)
    depth = vector_lanes(itemsize, inputs, most=4)
    counts = outputs // lanes, -(-height // rows), -(-width // columns)
    form = Grouping(
        *(tiles.fixed_axis(down, height, rows), tiles.fixed_axis(across, width, columns)),
        *(x.shape[1], outputs, inputs, divisor(group_outputs)),
        *(lanes, depth, lanes if is_depthwise else depth, Fixed(is_depthwise), Fixed(is_unrolled)),
        *map(divisor, counts),
    )
    return batch * prod(counts), form, Config(blocks=blocks)


def _narrow_groups(ctx: Context, x: Spec, filter: Spec, *others: Any, **attrs: Any) -> str | None:
    groups = attrs["groups"]
    if groups == 1 or max(filter.shape[0] // groups, filter.shape[1]) > WIDEST_GROUP:
        return f"takes several groups of up to {WIDEST_GROUP} channels"
    return tiles.too_large(convolution.sweeps(x.shape[2:], filter, attrs))


@kernel(*CONVOLUTIONS, layout="NHWC", priority=vendor.PRIORITY + 1, supports=_narrow_groups)
def grouped(ctx: Context, input: Spec, filter: Spec, *others: Any, **attrs: Any) -> Run:
    count, form, config = _grouping(input, filter, ctx.outputs[0], attrs)
    epilogue, wide = Epilogue.of(ctx, attrs, pixel_axes=2), sum_dtype(filter.dtype)
    ending = prepare_epilogue(epilogue._replace(bias=None), form.lanes)
    arguments = input.dtype, wide, *dtypes_of(epilogue.bias), *ending, form
    overhang = tiles.MAX_SPAN * input.shape[1] * input.shape[3]
    config = narrowed(ctx, max(count, overhang), config)
    launch = prepare(ctx, _convolve_tile, count, *arguments, config=config)
    turn = ctx.device.prepare_reorder(filter, _OUTPUTS_LAST)
    widen = ctx.device.prepare_cast(filter, wide)

    def outputs_last(filter: Any) -> Any:
        return turn(filter) if filter.dtype == wide else widen(turn(filter))

    def run(ctx: Context, input: Any, filter: Any, bias: Any = None, *others: Any) -> Any:
        out = ctx.output()
        launch(input, ctx.derived("filter", outputs_last), bias, *present(others), out)
        return out

    return run
