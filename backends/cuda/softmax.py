"""Softmax and its logarithm."""

import math

from opreg import Context, Spec
from opreg.backends.cuda.language import (
    MATHS,
    Fixed,
    Pointer,
    Value,
    add,
    inline,
    larger,
    like,
    over_team,
    put,
    registers,
    unrolled,
)
from opreg.backends.cuda.launching import (
    ANY_ORDER,
    Run,
    kernel,
    prepare,
    refuse_blocks,
    runner,
)
from opreg.backends.cuda.rows import Rows, is_in_row, locate_row, place, read_part, rows_of
from opreg.layouts import strides_of

exp, fmax, log = MATHS["quick_exp"], MATHS["fmax"], MATHS["log"]


@inline
def finite(top: Value) -> Value:
    """What to subtract from values whose maximum is `top`, so that -inf alone gives no NaN."""
    return top if top > like(top, -math.inf) else like(top, 0)


@inline
def _softmax_of_held(item: int, x: Pointer, out: Pointer, rows: Rows) -> None:
    """A row that stays in registers needs only one exponential for each element."""
    start, own, _ = locate_row(item, rows)
    values, lanes = registers(x), rows.lanes
    top, total = like(x, -math.inf), like(x, 0)
    read_part(values, x + start, own, rows)
    for vector in unrolled(rows.held):
        if is_in_row(own, vector, rows):
            for lane in unrolled(lanes):
                top = fmax(top, values[vector * lanes + lane])
    largest = over_team(larger, top, item, rows.team)
    for vector in unrolled(rows.held):
        if is_in_row(own, vector, rows):
            for lane in unrolled(lanes):
                values[vector * lanes + lane] = power = exp(values[vector * lanes + lane] - largest)
                total += power
    share = like(x, 1) / over_team(add, total, item, rows.team)
    for vector in unrolled(rows.held):
        results = values + vector * lanes
        if is_in_row(own, vector, rows):
            for lane in unrolled(lanes):
                results[lane] *= share
            put(out + (start + place(own, vector, rows) * rows.step.value), results, lanes)


@inline
def _softmax(item: int, x: Pointer, out: Pointer, rows: Rows, is_log: int) -> None:
    start, own, stride = locate_row(item, rows)
    row = rows.bring(x + start, own, rows)
    values, lanes = registers(x), rows.lanes
    top, total = like(x, -math.inf), like(x, 0)
    for first in range(own, rows.length, stride):
        read_part(values, row, first, rows)
        before, part = top, like(x, 0)
        for vector in unrolled(rows.held):
            if is_in_row(first, vector, rows):
                for lane in unrolled(lanes):
                    top = fmax(top, values[vector * lanes + lane])
        shift = finite(top)
        for vector in unrolled(rows.held):
            if is_in_row(first, vector, rows):
                for lane in unrolled(lanes):
                    part += exp(values[vector * lanes + lane] - shift)
        total = total * exp(before - shift) + part
        if rows.is_whole:
            break
    largest = over_team(larger, top, item, rows.team)
    total = over_team(add, total * exp(top - largest), item, rows.team)
    term = log(total) if is_log else like(x, 1) / total
    for first in range(own, rows.length, stride):
        if not rows.is_whole:
            read_part(values, row, first, rows)
        for vector in unrolled(rows.held):
            at, results = place(first, vector, rows), values + vector * lanes
            if is_in_row(first, vector, rows):
                for lane in unrolled(lanes):
                    shifted = results[lane] - largest
                    results[lane] = shifted - term if is_log else exp(shifted) * term
                put(out + (start + at * rows.step.value), results, lanes)
        if rows.is_whole:
            break


def _prepare(ctx: Context, x: Spec, axis: int, is_log: bool) -> Run:
    refuse_blocks(x)
    count, rows, options = rows_of(ctx, x, x.shape[axis], strides_of(x.shape, x.layout)[axis])
    body, *form = (_softmax_of_held,) if rows.is_whole and not is_log else (_softmax, Fixed(is_log))
    return runner(ctx, prepare(ctx, body, count, x.dtype, x.dtype, rows, *form, **options))


@kernel("softmax", layout=ANY_ORDER)
def softmax(ctx: Context, x: Spec, *, axis: int) -> Run:
    return _prepare(ctx, x, axis, is_log=False)


@kernel("log_softmax", layout=ANY_ORDER)
def log_softmax(ctx: Context, x: Spec, *, axis: int) -> Run:
    return _prepare(ctx, x, axis, is_log=True)
