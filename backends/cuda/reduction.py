"""Sums, products, extremes and their positions. The order is fixed, so results repeat."""

from collections.abc import Sequence
from itertools import groupby
from math import prod
from typing import Any

import numpy as np

from opreg import Context, Declined, Spec
from opreg.backends.cuda.language import (
    MATHS,
    ZEROS,
    Fixed,
    Formula,
    Pointer,
    Value,
    add,
    fetch,
    fill,
    inline,
    like,
    registers,
    smaller,
    stepping,
    unrolled,
)
from opreg.backends.cuda.language.matrices import has_tensor_cores
from opreg.backends.cuda.launching import (
    IMAGE_LAYOUTS,
    PLAIN_OR_NHWC,
    Run,
    in_memory,
    kernel,
    options_for,
    prepare,
)
from opreg.backends.cuda.lines import LOADS, Lines, across_line, lines_of, locate_line, read_round
from opreg.dtypes import is_inexact, sum_dtype
from opreg.layouts import Shape
from opreg.ops.pooling import window_bounds
from opreg.ops.reduction import lowest_and_highest

NOWHERE = 2**62
POSITION = np.dtype(np.int64)

truncated_quotient = MATHS["quotient"]
quick_maximum, quick_minimum = MATHS["quick_maximum"], MATHS["quick_minimum"]


@inline
def multiply(x: Value, y: Value) -> Value:
    return x * y


@inline
def maximum(x: Value, y: Value) -> Value:
    return x if (x > y) | (x != x) else y


@inline
def minimum(x: Value, y: Value) -> Value:
    return x if (x < y) | (x != x) else y


@inline
def _single_maximum(x: Value, y: Value) -> Value:
    return quick_maximum(x, y)


@inline
def _single_minimum(x: Value, y: Value) -> Value:
    return quick_minimum(x, y)


@inline
def _divide_integer(total: Value, count: Value) -> Value:
    return truncated_quotient(total, count)


@inline
def _reduce(
    item: int,
    x: Pointer,
    out: Pointer,
    lines: Lines,
    combine: Formula,
    identity: Value,
    scale: Formula,
    by: Value,
) -> None:
    """The totals have the type of `identity`."""
    start, own, end, result, is_writer = locate_line(item, lines)
    values, parts, totals = registers(x), registers(identity), registers(identity)
    fill(totals, lines.kept, identity)
    for first in stepping(own, end, LOADS * lines.hop):
        read_round(values, x + start, first, end, lines)
        fill(parts, lines.kept, identity)
        for load in unrolled(LOADS):
            for lane in unrolled(lines.lanes):
                at, value = lane // lines.run, like(identity, values[load * lines.lanes + lane])
                parts[at] = (
                    combine(parts[at], value) if first + load * lines.hop < end else parts[at]
                )
        for at in unrolled(lines.kept):
            totals[at] = combine(totals[at], parts[at])
    across_line(combine, totals, item, lines)
    if is_writer:
        for at in unrolled(lines.kept):
            out[result + at] = scale(totals[at], by)


@inline
def _is_same(x: Value, y: Value) -> bool:
    return (x == y) | ((x != x) & (y != y))


@inline
def _find(
    item: int,
    x: Pointer,
    positions: Pointer,
    extremes: Pointer,
    out: Pointer,
    lines: Lines,
    combine: Formula,
    identity: Value,
    sign: Fixed,
) -> None:
    """Among equals, the least `sign * position` wins. `positions` are those of an earlier pass.

    A thread notes only which vector holds its extreme, and looks into that one at the end.
    """
    start, own, end, result, is_writer = locate_line(item, lines)
    values, best, places = registers(x), registers(identity), registers(own)
    fill(best, lines.kept, identity)
    fill(places, lines.kept, own)
    for first in stepping(own, end, LOADS * lines.hop):
        read_round(values, x + start, first, end, lines)
        for load in unrolled(LOADS):
            along = first + load * lines.hop
            for at in unrolled(lines.kept):
                top = like(identity, values[load * lines.lanes + at])
                for lane in unrolled(lines.run - 1):
                    top = combine(top, like(identity, values[load * lines.lanes + lane + 1]))
                new = combine(best[at], top) if along < end else best[at]
                wins = (
                    _is_same(top, new) & (along < end) if sign < 0 else not _is_same(best[at], new)
                )
                best[at], places[at] = new, along if wins else places[at]
    keys, tops = registers(np.int64(0)), registers(identity)
    fill(keys, lines.kept, NOWHERE)
    for at in unrolled(lines.kept):
        tops[at] = best[at]
    across_line(combine, tops, item, lines)
    for at in unrolled(lines.kept):
        offset = start + places[at] * lines.inner + at
        is_found = (own < end) & _is_same(best[at], tops[at])
        fetch(values, x + offset, lines.run, is_found, ZEROS)
        for lane in unrolled(lines.run):
            if is_found & _is_same(like(identity, values[lane]), tops[at]):
                position = np.int64(places[at] + lane)
                if positions is not None:
                    position = positions[offset + lane]
                keys[at] = smaller(keys[at], sign * position)
    across_line(smaller, keys, item, lines)
    if is_writer:
        for at in unrolled(lines.kept):
            out[result + at] = sign * keys[at]
            if extremes is not None:
                extremes[result + at] = tops[at]


def total_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return sum_dtype(dtype) if is_inexact(dtype) else np.dtype("u8" if dtype.kind == "u" else "i8")


def _identity(combine: Formula, dtype: np.dtype[Any]) -> Any:
    lowest, highest = lowest_and_highest(dtype)
    neutral = {add: 0, multiply: 1, maximum: lowest, minimum: highest}[combine]
    return total_dtype(dtype).type(neutral)


def _runs(x: Spec, out: Spec, axes: Sequence[int]) -> list[tuple[int, int, int]]:
    """`(outer, length, inner)` for each run of adjacent axes to reduce, the last run first."""
    order = [axis for axis in in_memory(x) if x.shape[axis] != 1]
    kept = [axis for axis in order if axis not in axes]
    if out.layout.is_plain and kept != sorted(kept):
        raise Declined(f"would leave the axes of {x.layout} out of order")
    groups = [
        (is_reduced, prod(x.shape[axis] for axis in run))
        for is_reduced, run in groupby(order, axes.__contains__)
    ]
    runs, inner = [], 1
    for at, (is_reduced, size) in reversed(list(enumerate(groups))):
        outer = prod(size for _, size in groups[:at])
        runs += [(outer, size, inner)] if is_reduced else []
        inner *= 1 if is_reduced else size
    return runs if runs and x.size else [(out.size, int(x.size > 0), 1)]


def _prepare(ctx: Context, x: Spec, axes: Sequence[int], combine: Formula, is_mean: bool) -> Run:
    (out,), identity = ctx.outputs, _identity(combine, x.dtype)
    passes, dtype, wide = [], x.dtype, identity.dtype
    for outer, length, inner in _runs(x, out, axes):
        while True:
            count, lines = lines_of(dtype, outer, length, inner)
            length, source, dtype = lines.parts.value, dtype, wide
            passes.append((count, source, lines, outer * length * inner))
            if length == 1:
                break
    scale, terms = _divide_integer, x.size // out.size if is_mean else 1
    factor: float = max(terms, 1)
    if is_inexact(wide):
        scale, factor = multiply, 1 / terms if terms else np.nan
    launches = []
    for at, (count, source, lines, size) in enumerate(passes, 1):
        target, by = (out.dtype, factor) if at == len(passes) else (wide, 1)
        arguments = source, target, lines, combine, identity, scale, wide.type(by)
        launches.append(
            (
                prepare(
                    ctx, _reduce, count, *arguments, **options_for(ctx, count, lines.team.value)
                ),
                size,
            )
        )
    *earlier, (last, _) = launches

    def run(ctx: Context, x: Any) -> Any:
        for launch, size in earlier:
            launch(x, x := ctx.empty(size, wide))
        last(x, out := ctx.output())
        return out

    return run


def _register_reduction(op: str, combine: Formula) -> None:
    @kernel(op, name="reduction", layout=PLAIN_OR_NHWC)
    def reduction(ctx: Context, x: Spec, *, axes: Shape, keepdims: bool) -> Run:
        return _prepare(ctx, x, axes, combine, is_mean=op == "reduce_mean")


def _register_search(op: str, general: Formula, of_singles: Formula) -> None:
    @kernel(op, name="reduction", layout=PLAIN_OR_NHWC)
    def search(ctx: Context, x: Spec, *, axis: int, keepdims: bool, last: bool) -> Run:
        ((outer, length, inner),) = _runs(x, ctx.outputs[0], (axis,))
        identity, passes = _identity(general, x.dtype), list[tuple[Run, int]]()
        combine = of_singles if identity.dtype == np.float32 and has_tensor_cores(ctx) else general
        while not passes or length > 1:
            count, lines = lines_of(x.dtype, outer, length, inner)
            length = lines.parts.value
            pointers = x.dtype, POSITION if passes else None, x.dtype if length > 1 else None
            arguments = *pointers, POSITION, lines, combine, identity, Fixed(-1 if last else 1)
            launch = prepare(
                ctx, _find, count, *arguments, **options_for(ctx, count, lines.team.value)
            )
            passes.append((launch, outer * length * inner))

        def run(ctx: Context, x: Any) -> Any:
            found = x, None
            for launch, size in passes[:-1]:
                launch(*found, *(found := (ctx.empty(size, x.dtype), ctx.empty(size, POSITION))))
            passes[-1][0](*found, None, out := ctx.output())
            return out

        return run


_register_reduction("reduce_sum", add)
_register_reduction("reduce_mean", add)
_register_reduction("reduce_prod", multiply)
_register_reduction("reduce_max", maximum)
_register_reduction("reduce_min", minimum)
_register_search("argmax", maximum, _single_maximum)
_register_search("argmin", minimum, _single_minimum)


@kernel("pool2d", name="reduction", layout=IMAGE_LAYOUTS, priority=2)
def global_average(ctx: Context, x: Spec, **attrs: Any) -> Run:
    whole = [[[0, size, size]] for size in x.shape[2:]]
    windows = [each.tolist() for each in window_bounds(x.shape[2:], attrs)]
    if attrs["pooling_type"] != "avg" or windows != whole:
        raise Declined("takes the average of a whole image")
    return _prepare(ctx, x, (2, 3), add, is_mean=True)
