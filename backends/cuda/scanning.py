"""Running sums, and even sequences."""

from typing import Any, NamedTuple

import numpy as np

from opreg import Context, Spec
from opreg.backends.cuda.language import (
    BLOCK,
    Divisor,
    Pointer,
    Value,
    divisor,
    inline,
    like,
    shared,
    split,
    sync_block,
    team_for,
)
from opreg.backends.cuda.launching import (
    ANY_ORDER,
    BUSY_THREADS,
    Run,
    dtypes_of,
    kernel,
    prepare,
    refuse_blocks,
    runner,
)
from opreg.backends.cuda.reduction import total_dtype
from opreg.dtypes import is_inexact
from opreg.layouts import strides_of

SHORTEST_PIECE = 8


class Scan(NamedTuple):
    """Each thread of a team takes one piece of a line."""

    length: int
    inner: Divisor
    team: Divisor
    piece: int
    first: int  # from the start of the line, and then a `step` at a time
    step: int
    is_exclusive: int


@inline
def _cumsum(item: int, x: Pointer, out: Pointer, scan: Scan, zero: Value) -> None:
    line, rank = split(item, scan.team)
    outer, position = split(line, scan.inner)
    start = outer * scan.length * scan.inner.value + position + scan.first
    begin, total = rank * scan.piece, zero
    end = min(begin + scan.piece, scan.length)
    if scan.team.value > 1:
        for at in range(begin, end):
            total += like(zero, x[start + at * scan.step])
        pieces, own = shared(zero, BLOCK), item % BLOCK
        pieces[own], total = total, zero
        sync_block()
        for earlier in range(own - rank, own):
            total += pieces[earlier]
    for at in range(begin, end):
        before = total
        total += like(zero, x[start + at * scan.step])
        out[start + at * scan.step] = before if scan.is_exclusive else total


@inline
def _arange(item: int, start: Pointer, step: Pointer, out: Pointer, zero: Value) -> None:
    out[item] = like(zero, start[0]) + like(zero, step[0]) * like(zero, item)


def _zero(dtype: np.dtype[Any]) -> Any:
    """In the type that is computed in."""
    return np.float64(0) if is_inexact(dtype) else total_dtype(dtype).type(0)


@kernel("cumsum", layout=ANY_ORDER)
def cumsum(ctx: Context, x: Spec, *, axis: int, exclusive: bool, reverse: bool) -> Run:
    refuse_blocks(x)
    length, inner = x.shape[axis], strides_of(x.shape, x.layout)[axis]
    count = x.size // length
    team = team_for(min(length // SHORTEST_PIECE, BUSY_THREADS // count), BLOCK)
    way = ((length - 1) * inner, -inner) if reverse else (0, inner)
    scan = Scan(length, divisor(inner), divisor(team), -(-length // team), *way, int(exclusive))
    arguments = x.dtype, x.dtype, scan, _zero(x.dtype)
    return runner(ctx, prepare(ctx, _cumsum, count * team, *arguments, together=team))


@kernel("arange")
def arange(ctx: Context, start: Spec, step: Spec, *, count: int) -> Run:
    (out,) = ctx.outputs
    return runner(ctx, prepare(ctx, _arange, count, *dtypes_of(start, step, out), _zero(out.dtype)))
