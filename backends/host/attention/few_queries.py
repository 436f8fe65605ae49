"""Attention for one query at a time, as in decoding. It reads each key and value once, in place."""

import numpy as np

from opreg.backends.host.attention.heads import (
    Arguments,
    DType,
    Head,
    masked,
    rebased,
    share_of,
)
from opreg.backends.host.vectors import larger, sums_of
from opreg.codegen import Code, Number, Pointer, generated

_KEYS = 256  # in a block
_MOST_DEPTH = 512
_VECTORS = 4  # of a value, summed in registers


@generated
def few_queries(code: Code, dtype: DType, mask_dtype: DType | None, is_capped: bool) -> None:
    given = Arguments(code, dtype, mask_dtype)
    real, lanes = given.real, code.lanes
    query, sums, weights = (code.stack(real, size) for size in (_MOST_DEPTH, _MOST_DEPTH, _KEYS))
    for task in code.tasks():
        number, row = task.unravel(given.queries)
        head = given.head(number)
        for at, mask in code.vectors(given.depth):
            query.store(at, head.query.row(row).load(at, mask) * given.scale)
        for at in code.range(0, given.value_depth, lanes):
            sums.store(at, 0)
        top, total = code.variable(code.full(-np.inf, real)), code.variable(code.full(0, real))
        seen = head.seen_before(row + 1)
        for first in code.range(0, seen, _KEYS):
            count, old_top = np.minimum(seen - first, _KEYS), top.value
            for at in code.range(0, count, lanes):
                scores = _scores(code, head, query, given.depth, first + at, seen)
                scores, exists = (
                    given.capped(scores) if is_capped else scores,
                    code.first(count - at),
                )
                if mask_dtype is not None:
                    scores = masked(scores, head.mask.row(row).load(first + at, exists), mask_dtype)
                weights.store(at, scores := np.where(exists, scores, -np.inf))
                top.value = larger(top.value, scores)
            top.value = top.value.reduce(larger)
            weigh, factor = rebased(old_top, top.value)
            total.value *= factor
            for at in code.range(0, count, lanes):
                weights.store(at, weight := weigh(weights.load(at)))
                total.value += weight
            _add_values(code, head, given.value_depth, first, count, weights, sums, factor)
        share = share_of(total.value.sum())
        for at, mask in code.vectors(given.value_depth):
            head.out.row(row).store(at, np.where(share == 0, 0, sums.load(at) * share), mask)


def _scores(
    code: Code, head: Head, query: Pointer, depth: Number, first: Number, stop: Number
) -> Number:
    """Of a vector of keys. The last one stands in for any that are missing."""
    parts = code.stack(query.dtype, code.lanes**2)
    for lane in code.range(code.lanes):
        key = head.key.row(np.minimum(first + lane, stop - 1))
        products = code.variable(code.full(0, query.dtype))
        for at, mask in code.vectors(depth):
            products.value = key.load(at, mask).fma(query.load(at), products.value)
        parts.store(lane * code.lanes, products.value)
    return sums_of([parts.load(lane * code.lanes) for lane in range(code.lanes)])


def _add_values(
    code: Code,
    head: Head,
    depth: Number,
    first: Number,
    count: Number,
    weights: Pointer,
    sums: Pointer,
    factor: Number,
) -> None:
    def add(places: list[Number], mask: Number = None) -> None:
        totals = [code.variable(code.full(0, sums.dtype)) for _ in places]
        for key in code.range(count):
            value, weight = head.value.row(first + key), weights[key]
            for at, total in zip(places, totals, strict=True):
                total.value = value.load(at, mask).fma(weight, total.value)
        for at, total in zip(places, totals, strict=True):
            sums.store(at, sums.load(at).fma(factor, total.value))

    width = _VECTORS * code.lanes
    for start in code.range(0, whole := depth & -width, width):
        add([start + at for at in range(0, width, code.lanes)])
    for at, mask in code.vectors(depth - whole):
        add([whole + at], mask)
