"""Reductions of floats over axes that lie next to each other, in any layout."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg import Context, Declined, Spec, ops
from opreg.backends.host.kernel import Run, kernel
from opreg.backends.host.lines import Extent, Lines, Walk, lines
from opreg.codegen import Code, Number, Pointer, generated
from opreg.dtypes import FLOATS, sum_dtype

Reduce = Callable[..., Number]

_LONGEST = 2**31 - 1  # positions are kept in int32


def _sum(line: Lines, x: Pointer) -> Number:
    return line.sum(lambda place: place.load(x), sum_dtype(x.dtype))


def _mean(line: Lines, x: Pointer) -> Number:
    return _sum(line, x) / line.length


def _max(line: Lines, x: Pointer) -> Number:
    return line.fold(np.maximum, x.code.full(-np.inf, x.dtype), lambda place: place.load(x))


def _min(line: Lines, x: Pointer) -> Number:
    return line.fold(np.minimum, x.code.full(np.inf, x.dtype), lambda place: place.load(x))


def _position(line: Lines, x: Pointer, extreme: Reduce, last: bool) -> Number:
    best, none = extreme(line, x), x.code.full(-1 if last else _LONGEST, np.int32)

    def term(place: Any) -> Number:
        value = place.load(x)
        return np.where((value == best) | (value != value), line.positions(place), none)

    return line.fold(np.maximum if last else np.minimum, none, term)


@generated
def _reduce(code: Code, dtypes: tuple[Any, Any], walk: Walk, reduce: Reduce, *more: Any) -> None:
    x, out = map(code.array, dtypes)
    for line in lines(code, walk):
        line.put(out, reduce(line, x, *more))


def _prepare(ctx: Context, x: Spec, axes: Sequence[int], *reduce: Any) -> Run:
    out, extent = ctx.outputs[0], Extent.along(x, axes)
    if out.ndim < x.ndim and not x.layout.is_plain:
        kept = [axis for axis in x.layout.order or () if axis not in axes and x.shape[axis] > 1]
        if kept != sorted(kept):
            raise Declined("cannot reorder the axes that remain")
    walk, tasks = extent.walk(x.dtype)
    return Run(ctx, _reduce((x.dtype, out.dtype), walk, *reduce), tasks, x.size, *extent[1:])


def _add_reduction(op: Any, reduce: Reduce) -> None:
    @kernel(op, "linewise", dtypes=FLOATS)
    def reduction(ctx: Context, x: Spec, *, axes: Sequence[int], keepdims: bool) -> Run:
        return _prepare(ctx, x, axes, reduce)


def _add_search(op: Any, extreme: Reduce) -> None:
    @kernel(op, "linewise", dtypes=FLOATS)
    def search(ctx: Context, x: Spec, *, axis: int, keepdims: bool, last: bool) -> Run:
        if x.shape[axis] > _LONGEST:
            raise Declined(f"is for up to {_LONGEST} elements along the axis")
        return _prepare(ctx, x, [axis], _position, extreme, last)


_add_reduction(ops.reduce_sum, _sum)
_add_reduction(ops.reduce_mean, _mean)
_add_reduction(ops.reduce_max, _max)
_add_reduction(ops.reduce_min, _min)
_add_search(ops.argmax, _max)
_add_search(ops.argmin, _min)
