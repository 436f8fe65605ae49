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
    fetch_optional,
    inline,
    inside,
    quotient,
    registers,
    split,
    unrolled,
    vector_lanes,
)
from opreg.backends.cuda.language.matrices import has_tensor_cores
from opreg.backends.cuda.launching import (
    Run,
    dtypes_of,
    kernel,
    narrowed,
    prefetching,
    prepare,
    present,
)
from opreg.backends.cuda.tiles import Axis, reach
from opreg.dtypes import sum_dtype
from opreg.ops import convolution

WIDEST_GROUP = 16  # in channels; past it, a matrix product is quicker
LONGEST_RUN = 8  # of windows
MOST_LANES, MOST_UNROLLED_ROWS = 4, 3
BUSY_OUTPUTS = 1 << 19  # with fewer, a GPU gains more from short runs than from sharing loads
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
    rest, y = split(rest, form.down)
    image, across = split(rest, form.across)
    z, channel = across * columns.tile, vector * lanes
    top, left = y * rows.stride - rows.before, z * columns.stride - columns.before
    group = quotient(channel, form.group_outputs)
    first = channel if form.is_depthwise else group * form.group_inputs
    corner = x + (((image * rows.size + top) * columns.size + left) * form.channels + first)
    totals = registers(x)
    fetch_optional(totals, bias, channel, lanes, True, 0)
    for at in unrolled(columns.tile * lanes):
        totals[at] = totals[at % lanes]
    for c in range(0, 1 if form.is_depthwise else form.group_inputs, form.depth):
        taps = weights + (c * rows.kernel * columns.kernel * form.outputs + channel)
        if rows.kernel <= MOST_UNROLLED_ROWS:
            for i in unrolled(rows.kernel):
                _add_row(totals, corner + c, taps, top, left, i, form)
        else:
            for i in range(rows.kernel):
                _add_row(totals, corner + c, taps, top, left, i, form)
    start = ((image * rows.windows + y) * columns.windows + z) * form.outputs + channel
    for b in unrolled(columns.tile):
        finish(totals + b * lanes, start + b * form.outputs, inside(z + b, columns.windows), ending)


@inline
def _add_row(
    totals: Pointer, corner: Pointer, weights: Pointer, top: int, left: int, i: int, form: Grouping
) -> None:
    """Add the row `i` of each window in a run."""
    rows, columns, lanes, loaded = form.rows, form.columns, form.lanes, form.loaded
    pixels, taps, down = registers(totals), registers(totals), i * rows.dilation
    row = corner + down * columns.size * form.channels
    width = columns.size if inside(top + down, rows.size) else 0
    for w in unrolled(reach(columns)):
        fetch(pixels + w * loaded, row + w * form.channels, loaded, inside(left + w, width), ZEROS)
    own = weights + i * columns.kernel * form.outputs
    for c in unrolled(form.depth):
        for j in unrolled(columns.kernel):
            at = (c * rows.kernel * columns.kernel + j) * form.outputs
            fetch(taps, own + at, lanes, True, ZEROS)
            for b in unrolled(columns.tile):
                pixel = pixels + (b * columns.stride + j * columns.dilation) * loaded
                for lane in unrolled(lanes):
                    totals[b * lanes + lane] += pixel[lane if form.is_depthwise else c] * taps[lane]


def _run_length(out: Spec, stride: int) -> int:
    if out.size < BUSY_OUTPUTS:
        return 2
    # A run costs about as much as two more windows, for its weights and the pixels at its ends.
    lengths = range(min(LONGEST_RUN, 2 * LONGEST_RUN // stride), 3, -1)
    return min(lengths, key=lambda length: -(-out.shape[3] // length) * (length + 2))


def _grouping(x: Spec, filter: Spec, out: Spec, attrs: Any) -> tuple[int, Grouping]:
    (batch, outputs, height, width), inputs = out.shape, filter.shape[1]
    group_outputs, itemsize = outputs // attrs["groups"], x.dtype.itemsize
    is_depthwise = inputs == group_outputs == 1
    down, across = convolution.window_axes(x.shape[2:], filter, attrs)
    run = _run_length(out, across.stride)
    lanes = vector_lanes(itemsize, outputs if is_depthwise else group_outputs, most=MOST_LANES)
    depth = vector_lanes(itemsize, inputs, most=MOST_LANES)
    counts = outputs // lanes, height, -(-width // run)
    return batch * prod(counts), Grouping(
        tiles.fixed_axis(down, height, 1),
        tiles.fixed_axis(across, width, run),
        x.shape[1],
        outputs,
        inputs,
        divisor(group_outputs),
        lanes,
        depth,
        lanes if is_depthwise else depth,
        Fixed(is_depthwise),
        *map(divisor, counts),
    )


def _narrow_groups(ctx: Context, x: Spec, filter: Spec, *others: Any, **attrs: Any) -> str | None:
    groups = attrs["groups"]
    if groups == 1 or max(filter.shape[0] // groups, filter.shape[1]) > WIDEST_GROUP:
        return f"takes several groups of up to {WIDEST_GROUP} channels"
    fills_fragments = min(filter.shape[0] // groups, filter.shape[1]) == WIDEST_GROUP
    if fills_fragments and x.dtype.itemsize == 2 and has_tensor_cores(ctx):
        return "leaves groups this wide to tensor cores"
    return tiles.too_large(convolution.window_axes(x.shape[2:], filter, attrs))


@kernel(*CONVOLUTIONS, layout="NHWC", priority=vendor.PRIORITY + 1, supports=_narrow_groups)
def grouped(ctx: Context, input: Spec, filter: Spec, *others: Any, **attrs: Any) -> Run:
    count, form = _grouping(input, filter, ctx.outputs[0], attrs)
    epilogue, wide = Epilogue.of(ctx, attrs, pixel_axes=2), sum_dtype(filter.dtype)
    ending = prepare_epilogue(epilogue._replace(bias=None), form.lanes)
    arguments = input.dtype, wide, *dtypes_of(epilogue.bias), *ending, form
    overhang = tiles.MAX_SPAN * input.shape[1] * input.shape[3]
    config = narrowed(ctx, max(count, overhang), Config(blocks=2))
    config = prefetching(config, filter.size * wide.itemsize)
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
