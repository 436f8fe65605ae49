"""`topk`, by merging sorted runs in pairs and keeping the first `k` of each.

An element finds its place in the merged run by a binary search of the other one.
"""

from math import prod
from typing import Any, NamedTuple

from opreg import Context, Spec
from opreg.backends.cuda.language import Divisor, Pointer, Value, divisor, inline, split
from opreg.backends.cuda.launching import Run, kernel, prepare
from opreg.backends.cuda.reduction import POSITION


class Merge(NamedTuple):
    """Runs that begin `width` apart, of which the first `live` entries are in order."""

    length: int
    inner: Divisor
    width: int
    live: Divisor
    runs: Divisor
    k: int
    is_descending: int


@inline
def _precedes(x: Value, y: Value, is_descending: int) -> bool:
    low, high = (y, x) if is_descending else (x, y)
    return (low < high) | ((low == low) & (high != high))


@inline
def _merge(
    item: int,
    x: Pointer,
    positions: Pointer,
    out: Pointer,
    out_positions: Pointer,
    merge: Merge,
    out_length: int,
) -> None:
    rest, across = split(item, merge.inner)
    rest, rank = split(rest, merge.live)
    outer, run = split(rest, merge.runs)
    own, step = run * merge.width + rank, merge.inner.value
    if own >= merge.length:
        return
    start, other = outer * merge.length * step + across, (run ^ 1) * merge.width
    value, low, high = x[start + own * step], 0, min(merge.live.value, merge.length - other)
    while low < high:
        middle = (low + high) >> 1
        rival = x[start + (other + middle) * step]
        if run & 1:  # among equals, the earlier run goes first
            is_ahead = not _precedes(value, rival, merge.is_descending)
        else:
            is_ahead = _precedes(rival, value, merge.is_descending)
        low, high = (middle + 1, high) if is_ahead else (low, middle)
    if rank + low < merge.k:
        at = (outer * out_length + (run & -2) * merge.width + rank + low) * step + across
        out[at], out_positions[at] = value, own
        if positions is not None:
            out_positions[at] = positions[start + own * step]


@kernel("topk")
def merging(ctx: Context, x: Spec, *, k: int, axis: int, largest: bool) -> Run:
    length, inner = x.shape[axis], prod(x.shape[axis + 1 :])
    launches, levels = list[Run](), max((length - 1).bit_length(), 1)
    for level in range(levels):
        width = 1 << level
        live, runs = min(width, k), -(-length // width)
        merge = Merge(length, divisor(inner), width, divisor(live), divisor(runs), k, int(largest))
        pointers = x.dtype, POSITION if level else None, x.dtype, POSITION
        count, out_length = x.size // length * runs * live, k if level == levels - 1 else length
        launches.append(prepare(ctx, _merge, count, *pointers, merge, out_length))

    def run(ctx: Context, x: Any) -> Any:
        found = x, None
        for launch in launches[:-1]:
            launch(*found, *(found := (ctx.empty(x.shape, x.dtype), ctx.empty(x.shape, POSITION))))
        launches[-1](*found, *(outputs := (ctx.output(0), ctx.output(1))))
        return outputs

    return run
