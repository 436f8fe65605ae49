"""Layer, RMS, group and instance norm.

Means and sums of squared deviations are merged as Chan does, so a large mean costs no digits.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from opreg import Context, Spec, ops
from opreg.backends.cuda.elementwise import prepare_pass
from opreg.backends.cuda.epilogues import SUMS
from opreg.backends.cuda.language import (
    BLOCK,
    MATHS,
    ZEROS,
    Divisor,
    Fixed,
    Pointer,
    Value,
    across_block,
    add,
    divisor,
    fetch,
    fill,
    inline,
    larger,
    like,
    over_team,
    put,
    quotient,
    registers,
    split,
    stepping,
    team_for,
    unrolled,
)
from opreg.backends.cuda.launching import (
    PLAIN_OR_NHWC,
    Run,
    dtypes_of,
    kernel,
    options_for,
    prepare,
    present,
    runner,
)
from opreg.backends.cuda.lines import LOADS, Lines, across_line, lines_of, locate_line, read_round
from opreg.backends.cuda.rows import Rows, is_in_row, locate_row, place, read_part, rows_of
from opreg.dtypes import sum_dtype
from opreg.op import Expr, Program, lower

BUSY_ROWS = 256  # from this many on, a block for each keeps a GPU busy

sqrt = MATHS["sqrt"]


class Channels(NamedTuple):
    """For a scale and a bias that go by the channel, and not by the place in a row."""

    pixels: Divisor
    channels: Divisor


@inline
def _read_terms(
    terms: Pointer,
    source: Pointer,
    absent: int,
    start: int,
    at: int,
    lanes: int,
    by: Channels | None,
) -> None:
    fill(terms, lanes, absent)
    if source is not None:
        if by is None:
            fetch(terms, source + at, lanes, True, ZEROS)
        else:
            fill(terms, lanes, source[split(quotient(start + at, by.pixels), by.channels)[1]])


@inline
def _standardize(
    item: int,
    x: Pointer,
    scale: Pointer,
    bias: Pointer,
    out: Pointer,
    rows: Rows,
    channels: Channels | None,
    is_centered: int,
    epsilon: Value,
) -> None:
    start, own, stride = locate_row(item, rows)
    row = rows.bring(x + start, own, rows)
    values, scales, biases, lanes = registers(x), registers(x), registers(x), rows.lanes
    count = mean = squares = like(x, 0)
    for first in range(own, rows.length, stride):
        read_part(values, row, first, rows)
        more = center = part = like(x, 0)
        for vector in unrolled(rows.held):
            if is_in_row(first, vector, rows):
                more += like(x, lanes)
                for lane in unrolled(lanes):
                    center += values[vector * lanes + lane]
        center = center / more if is_centered else like(x, 0)
        for vector in unrolled(rows.held):
            if is_in_row(first, vector, rows):
                for lane in unrolled(lanes):
                    deviation = values[vector * lanes + lane] - center
                    part += deviation * deviation
        if rows.is_whole:
            count, mean, squares = more, center, part
            break
        gap, share = center - mean, more / (count + more)
        mean, squares = mean + gap * share, squares + part + gap * (count * share) * gap
        count += more
    length = like(x, rows.length)
    overall = over_team(add, mean * count, item, rows.team) / length if is_centered else mean
    squares += (mean - overall) * count * (mean - overall)
    gain = like(x, 1) / sqrt(over_team(add, squares, item, rows.team) / length + epsilon)
    for first in range(own, rows.length, stride):
        if not rows.is_whole:
            read_part(values, row, first, rows)
        for vector in unrolled(rows.held):
            at, results = place(first, vector, rows), values + vector * lanes
            if is_in_row(first, vector, rows):
                _read_terms(scales, scale, 1, start, at, lanes, channels)
                _read_terms(biases, bias, 0, start, at, lanes, channels)
                for lane in unrolled(lanes):
                    results[lane] = (results[lane] - overall) * gain * scales[lane] + biases[lane]
                put(out + (start + at), results, lanes)
        if rows.is_whole:
            break


@inline
def _moments(item: int, x: Pointer, means: Pointer, squares: Pointer, lines: Lines) -> None:
    """Those of each part of a line. A thread sums the distances from its own first value."""
    start, own, end, result, is_writer = locate_line(item, lines)
    values, shifts, sums, powers = registers(x), registers(x), registers(x), registers(x)
    fetch(shifts, x + (start + own * lines.inner), lines.lanes, own < end, ZEROS)
    fill(sums, lines.kept, 0)
    fill(powers, lines.kept, 0)
    counts = registers(x)
    count = like(x, 0)
    for first in stepping(own, end, LOADS * lines.hop):
        read_round(values, x + start, first, end, lines)
        for load in unrolled(LOADS):
            if first + load * lines.hop < end:
                count += like(x, lines.run)
                for lane in unrolled(lines.lanes):
                    at = lane // lines.run
                    distance = values[load * lines.lanes + lane] - shifts[at]
                    sums[at] += distance
                    powers[at] += distance * distance
    counts[0] = count
    across_block(add, counts, 1, item, lines.spacing.value, lines.team.value)
    for at in unrolled(lines.kept):
        offset = sums[at] / larger(count, like(x, 1))
        powers[at] -= offset * sums[at]
        shifts[at] += offset
        sums[at] = shifts[at] * (count / counts[0])
    across_line(add, sums, item, lines)
    for at in unrolled(lines.kept):
        powers[at] += (shifts[at] - sums[at]) * count * (shifts[at] - sums[at])
    across_line(add, powers, item, lines)
    if is_writer:
        for at in unrolled(lines.kept):
            means[result + at], squares[result + at] = sums[at], powers[at]


class Groups(NamedTuple):
    """How the moments of the parts make up groups."""

    lines: Lines
    width: Divisor  # the adjacent lines in a group
    side_by_side: Divisor  # the groups across `lines.inner`
    per_image: Divisor
    channels: int  # of a group
    team: Divisor


@inline
def _part(entry: int, first: int, groups: Groups) -> tuple[int, int]:
    """Where the moments of one of a group's parts lie, and how many values they are of."""
    (part, line), lines = split(entry, groups.width), groups.lines
    count = min(lines.part_length, lines.length - part * lines.part_length)
    return first + part * lines.inner + line, count


@inline
def _merge_moments(
    item: int,
    means: Pointer,
    squares: Pointer,
    scale: Pointer,
    centers: Pointer,
    gains: Pointer,
    groups: Groups,
    epsilon: Value,
) -> None:
    """Gives each channel of each image what to subtract, and then to multiply by."""
    lines, team, width = groups.lines, groups.team.value, groups.width.value
    group, rank = split(item, groups.team)
    outer, column = split(group, groups.side_by_side)
    first = outer * lines.parts.value * lines.inner + column * width
    size, mean, total = like(means, lines.length * width), like(means, 0), like(means, 0)
    for entry in stepping(rank, lines.parts.value * width, team):
        at, count = _part(entry, first, groups)
        mean += means[at] * (like(means, count) / size)
    mean = over_team(add, mean, item, team)
    for entry in stepping(rank, lines.parts.value * width, team):
        at, count = _part(entry, first, groups)
        total += squares[at] + (means[at] - mean) * like(means, count) * (means[at] - mean)
    gain = like(means, 1) / sqrt(over_team(add, total, item, team) / size + epsilon)
    for channel in stepping(rank, groups.channels, team):
        at = group * groups.channels + channel
        centers[at], gains[at] = mean, gain
        if scale is not None:
            gains[at] *= scale[split(group, groups.per_image)[1] * groups.channels + channel]


def _program(x: Spec, terms: Sequence[tuple[Any, Spec | None]]) -> tuple[Program, list[Spec]]:
    """Input 0 combined in turn with each term that is present, and those terms."""
    expression, operands = SUMS, list[Spec]()
    for op, term in terms:
        if term is not None:
            operands.append(term)
            expression = Expr.apply(op, expression, Expr.input(len(operands)))
    return lower(expression, (sum_dtype(x.dtype), *(each.dtype for each in operands))), operands


def _by_rows(
    ctx: Context,
    layout: tuple[int, Rows, dict[str, Any]],
    channels: Channels | None,
    is_centered: bool,
    epsilon: float,
) -> Run:
    (count, rows, options), (x, scale, bias, *_) = layout, (*ctx.inputs, None)
    form = rows, channels, Fixed(is_centered), sum_dtype(x.dtype).type(epsilon)
    arguments = *dtypes_of(x, scale, bias, *ctx.outputs), *form
    launch = prepare(ctx, _standardize, count, *arguments, **options)
    return runner(ctx, launch if is_centered else lambda x, scale, out: launch(x, scale, None, out))


def _by_moments(
    ctx: Context, x: Spec, scale: Spec | None, bias: Spec | None, groups: int, epsilon: float
) -> Run:
    (batch, channels), wide = x.shape[:2], sum_dtype(x.dtype)
    outer, inner, width = batch * groups, 1, 1
    if not x.layout.is_plain:
        outer, inner, width = batch, channels, channels // groups
    count, lines = lines_of(x.dtype, outer, x.size // (outer * inner), inner)
    measure = prepare(
        ctx,
        _moments,
        count,
        x.dtype,
        wide,
        wide,
        lines,
        **options_for(ctx, count, lines.team.value),
    )
    team = team_for(max(lines.parts.value * width, channels // groups), BLOCK)
    sizes = divisor(width), divisor(inner // width), divisor(groups)
    form = Groups(lines, *sizes, channels // groups, divisor(team))
    arguments = wide, wide, *dtypes_of(scale), wide, wide, form, wide.type(epsilon)
    merge = prepare(ctx, _merge_moments, batch * groups * team, *arguments, together=team)
    each = Spec((batch, channels, *[1] * (x.ndim - 2)), wide)
    program, operands = _program(x, [(ops.subtract, each), (ops.multiply, each), (ops.add, bias)])
    apply, parts = prepare_pass(ctx, program, [x, *operands]), outer * lines.parts.value * inner

    def run(ctx: Context, x: Any, scale: Any, bias: Any) -> Any:
        moments = [ctx.empty(parts, wide) for _ in range(2)]
        terms = [ctx.empty(batch * channels, wide) for _ in range(2)]
        measure(x, *moments)
        merge(*moments, scale, *terms)
        apply(x, *terms, *present([bias]), out := ctx.output())
        return out

    return run


@kernel("layer_norm", name="rows")
def layer_norm(ctx: Context, x: Spec, *affine: Spec | None, epsilon: float, axis: int) -> Run:
    return _by_rows(ctx, rows_of(ctx, x, prod(x.shape[axis:])), None, True, epsilon)


@kernel("rms_norm", name="rows")
def rms_norm(ctx: Context, x: Spec, scale: Spec | None, *, epsilon: float, axis: int) -> Run:
    return _by_rows(ctx, rows_of(ctx, x, prod(x.shape[axis:])), None, False, epsilon)


@kernel("group_norm", "instance_norm", layout=PLAIN_OR_NHWC)
def by_groups(ctx: Context, x: Spec, *affine: Spec | None, epsilon: float, **attrs: Any) -> Run:
    groups, pixels = attrs.get("groups", x.shape[1]), [1] * (x.ndim - 2)
    scale, bias = (each and Spec((*each.shape, *pixels), each.dtype) for each in affine)
    if x.layout.is_plain:
        layout = rows_of(ctx, x, prod(x.shape[1:]) // groups, run=prod(x.shape[2:]))
        if layout[1].is_whole or x.shape[0] * groups >= BUSY_ROWS:
            channels = Channels(divisor(prod(x.shape[2:])), divisor(x.shape[1]))
            return _by_rows(ctx, layout, channels, True, epsilon)
    return _by_moments(ctx, x, scale, bias, groups, epsilon)
