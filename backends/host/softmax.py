"""Softmax and its logarithm, along any axis."""

from typing import Any

import numpy as np

from opreg import Context, Spec, ops
from opreg.backends.host.kernel import Run, kernel
from opreg.backends.host.lines import Extent, Lines, Place, Walk, lines
from opreg.backends.host.vectors import decay, larger
from opreg.codegen import Code, Number, Pointer, generated
from opreg.dtypes import sum_dtype


@kernel(ops.softmax, "blockwise")
def softmax(ctx: Context, x: Spec, *, axis: int) -> Run:
    return _prepare(ctx, x, axis, is_logarithmic=False)


@kernel(ops.log_softmax, "blockwise")
def log_softmax(ctx: Context, x: Spec, *, axis: int) -> Run:
    return _prepare(ctx, x, axis, is_logarithmic=True)


def _prepare(ctx: Context, x: Spec, axis: int, is_logarithmic: bool) -> Run:
    extent = Extent.along(x, [axis])
    walk, tasks = extent.walk(x.dtype)
    return Run(ctx, _softmax(x.dtype, walk, is_logarithmic), tasks, 3 * x.size, *extent[1:])


@generated
def _softmax(code: Code, dtype: np.dtype[Any], walk: Walk, is_logarithmic: bool) -> None:
    x, out = code.array(dtype), code.array(dtype)
    for line in lines(code, walk):
        (_logarithms if is_logarithmic else _shares)(line, x, out, _top(line, x))


def _top(line: Lines, x: Pointer) -> Number:
    return line.fold(larger, x.code.full(-np.inf, x.dtype), lambda place: place.load(x))


def _power(x: Pointer, top: Number, place: Place) -> Number:
    return decay(place.load(x) - top)


def _shares(line: Lines, x: Pointer, out: Pointer, top: Number) -> None:
    keeps_powers = x.dtype == sum_dtype(x.dtype)  # 16-bit floats would be rounded twice

    def term(place: Place) -> Number:
        power = _power(x, top, place)
        if keeps_powers:
            place.store(out, power)
        return power

    share = 1 / line.sum(term, top.dtype).astype(top.dtype)
    for place in line.places():
        place.store(out, (place.load(out) if keeps_powers else _power(x, top, place)) * share)


def _logarithms(line: Lines, x: Pointer, out: Pointer, top: Number) -> None:
    """The largest powers are 1. They are counted apart, since they would swallow tiny ones."""

    def ones(place: Place) -> Number:
        return (place.load(x) == top).astype(top.dtype)

    rest = line.sum(lambda place: _power(x, top, place) - ones(place), top.dtype)
    logarithm = np.log1p((rest + (line.sum(ones, top.dtype) - 1)).astype(top.dtype))
    for place in line.places():
        place.store(out, place.load(x) - top - logarithm)
