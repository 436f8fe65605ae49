"""Rotary position embedding."""

from typing import NamedTuple

from opreg import Arg, Context, Declined, Spec
from opreg.backends.cuda.language import (
    ZEROS,
    Divisor,
    Fixed,
    Pointer,
    divisor,
    fetch,
    inline,
    put,
    registers,
    split,
    unrolled,
    vector_lanes,
)
from opreg.backends.cuda.launching import (
    ANY_ORDER,
    Run,
    dtypes_of,
    in_memory,
    kernel,
    prepare,
    refuse_blocks,
    runner,
)
from opreg.backends.cuda.striding import Counters, Dimension, broadcast_strides, counters, offsets
from opreg.layouts import PLAIN


class Turns(NamedTuple):
    width: int
    pairs: int
    lanes: Fixed
    is_interleaved: Fixed
    threads: Divisor  # of a row: one for each vector of pairs, and of the elements that are left


@inline
def _rotate(
    item: int, x: Pointer, cos: Pointer, sin: Pointer, out: Pointer, rows: Counters, turns: Turns
) -> None:
    (row, vector), lanes = split(item, turns.threads), turns.lanes
    start, own, values = row * turns.width, vector * lanes, registers(x)
    if own >= turns.pairs:
        fetch(values, x + (start + turns.pairs + own), lanes, True, ZEROS)
        put(out + (start + turns.pairs + own), values, lanes)
        return
    first = start + (2 * own if turns.is_interleaved else own)
    second = first + (lanes if turns.is_interleaved else turns.pairs)
    cosines, sines, table = registers(x), registers(x), offsets(row, rows)[0] + own
    fetch(values, x + first, lanes, True, ZEROS)
    fetch(values + lanes, x + second, lanes, True, ZEROS)
    fetch(cosines, cos + table, lanes, True, ZEROS)
    fetch(sines, sin + table, lanes, True, ZEROS)
    for lane in unrolled(lanes):
        i, j = (2 * lane, 2 * lane + 1) if turns.is_interleaved else (lane, lanes + lane)
        a, b = values[i], values[j]
        values[i], values[j] = (
            a * cosines[lane] - b * sines[lane],
            a * sines[lane] + b * cosines[lane],
        )
    put(out + first, values, lanes)
    put(out + second, values + lanes, lanes)


_PLAIN_TABLES = {"cos": Arg(layout="PLAIN"), "sin": Arg(layout="PLAIN")}


@kernel("rotary_embedding", layout=ANY_ORDER, args=_PLAIN_TABLES)
def rotation(ctx: Context, x: Spec, cos: Spec, sin: Spec, *, interleaved: bool) -> Run:
    refuse_blocks(x)
    (*leading, last), width, pairs = in_memory(x), x.shape[-1], cos.shape[-1]
    if last != x.ndim - 1:
        raise Declined(f"takes the last axis innermost, not {x.layout}")
    lanes = vector_lanes(max(x.dtype.itemsize, cos.dtype.itemsize), width, pairs)
    strides, threads = broadcast_strides(cos.shape, PLAIN, x.ndim), (width - pairs) // lanes
    rows = counters([Dimension(x.shape[axis], strides[axis], 0) for axis in leading])
    turns = Turns(width, pairs, lanes, Fixed(interleaved), divisor(threads))
    pointers = dtypes_of(x, cos, sin, x)
    return runner(ctx, prepare(ctx, _rotate, x.size // width * threads, *pointers, rows, turns))
