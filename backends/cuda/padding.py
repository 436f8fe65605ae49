"""Padding, with a value or with elements of the tensor itself."""

from typing import Any, NamedTuple

import numpy as np

from opreg import Context, Spec
from opreg.backends.cuda.language import (
    ZEROS,
    Divisor,
    Fixed,
    Formula,
    Pointer,
    Value,
    divisor,
    fetch,
    fill,
    inline,
    put,
    registers,
    split,
    vector_lanes,
)
from opreg.backends.cuda.launching import (
    PLAIN_OR_NHWC,
    Run,
    in_memory,
    kernel,
    prepare,
    raw,
    runner,
)
from opreg.layouts import Shape


class Edge(NamedTuple):
    """An axis of the result: `before` elements, then the `kept` ones of `x`, and then the rest."""

    size: Divisor
    before: int
    kept: int
    stride: int
    period: Divisor  # with which `x` repeats
    lead: int  # takes the first element to its place in a period


@inline
def _constant(at: int, edge: Edge) -> int:
    return at - edge.before


@inline
def _edge(at: int, edge: Edge) -> int:
    return min(max(at - edge.before, 0), edge.kept - 1)


@inline
def _periodic(at: int, edge: Edge) -> int:
    """Where the period is longer than `x`, the rest of it runs backwards."""
    phase = split(at + edge.lead, edge.period)[1]
    return phase if phase < edge.kept else edge.period.value - phase


_SOURCES = {"constant": _constant, "edge": _edge, "reflect": _periodic, "wrap": _periodic}


@inline
def _pad(
    item: int,
    x: Pointer,
    out: Pointer,
    start: int,
    edges: tuple[Edge, ...],
    source: Formula,
    lanes: int,
    value: Value,
) -> None:
    rest, at, is_real = item, start, True
    for edge in edges:
        rest, own = split(rest, edge.size)
        index = source(own, edge)
        at, is_real = at + index * edge.stride, is_real & (index >= 0) & (index < edge.kept)
    values = registers(x)
    fetch(values, x + at, lanes, is_real, ZEROS)
    if not is_real:
        fill(values, lanes, value)
    put(out + item * lanes, values, lanes)


@kernel("pad", layout=PLAIN_OR_NHWC)
def pad(ctx: Context, x: Spec, *, paddings: Shape, mode: str, value: Any, axes: Shape) -> Run:
    runs: list[list[int]] = []  # each axis's size and paddings; unpadded neighbours are joined
    for axis in in_memory(x):
        size, pads = x.shape[axis], paddings[2 * axis : 2 * axis + 2]
        if runs and not any((*pads, *runs[-1][1:])):
            size *= runs.pop()[0]
        runs.append([size, *pads])
    runs = runs or [[1, 0, 0]]
    lanes = vector_lanes(x.dtype.itemsize, *runs[-1])
    if mode != "constant" and any(runs[-1][1:]):
        lanes = Fixed(1)
    runs[-1] = [each // lanes for each in runs[-1]]
    edges, start, stride = [], 0, int(lanes)
    for size, before, after in reversed(runs):
        kept, added = size + min(before, 0) + min(after, 0), max(before, 0)
        period = max(2 * kept - 2 if mode == "reflect" else kept, 1)
        whole = divisor(size + before + after)
        edges.append(Edge(whole, added, kept, stride, divisor(period), -added % period))
        start, stride = start - min(before, 0) * stride, stride * size
    with np.errstate(all="ignore"):
        (blank,) = np.full(1, value, x.dtype).view(word := raw(x.dtype))
    arguments = word, word, start, tuple(edges), _SOURCES[mode], lanes, blank
    return runner(ctx, prepare(ctx, _pad, ctx.outputs[0].size // lanes, *arguments))
