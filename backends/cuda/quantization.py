"""To and from integers with a scale and a zero point."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from opreg import Context, Spec
from opreg.backends.cuda.language import (
    MATHS,
    Divisor,
    Pointer,
    Value,
    divisor,
    inline,
    like,
    quotient,
    split,
)
from opreg.backends.cuda.launching import Run, dtypes_of, kernel, narrowed, prepare, runner
from opreg.dtypes import sum_dtype

rint = MATHS["rint"]


class Terms(NamedTuple):
    """Where the scale and the zero point lie for an element of `[outer, length, inner]`."""

    inner: Divisor
    length: Divisor
    block: Divisor
    by_outer: int
    by_block: int
    by_inner: int


@inline
def _term(element: int, terms: Terms) -> int:
    rest, inner = split(element, terms.inner)
    outer, along = split(rest, terms.length)
    block = quotient(along, terms.block)
    return outer * terms.by_outer + block * terms.by_block + inner * terms.by_inner


@inline
def _quantize(
    item: int,
    x: Pointer,
    scale: Pointer,
    zero_point: Pointer,
    out: Pointer,
    terms: Terms,
    lowest: Value,
    highest: Value,
) -> None:
    at = _term(item, terms)
    rounded = like(lowest, rint(x[item] / like(x, scale[at])))
    steps = rounded if rounded == rounded else like(lowest, 0)
    if zero_point is not None:
        steps += like(lowest, zero_point[at])
    out[item] = min(max(steps, lowest), highest)


@inline
def _dequantize(
    item: int,
    x: Pointer,
    scale: Pointer,
    zero_point: Pointer,
    out: Pointer,
    terms: Terms,
    zero: Value,
) -> None:
    at, steps = _term(item, terms), like(zero, x[item])
    if zero_point is not None:
        steps -= like(zero, zero_point[at])
    out[item] = steps * like(zero, scale[at])


def _prepare(ctx: Context, body: Any, numbers: Any, axis: int, block_size: int) -> Run:
    (x, scale, _), (out,) = ctx.inputs, ctx.outputs
    inner, length = prod(x.shape[axis + 1 :]), (*x.shape, 1)[axis]
    strides = (scale.shape[axis] * inner, inner, 1) if block_size else (0, int(scale.size > 1), 0)
    terms = Terms(divisor(inner), divisor(length), divisor(min(block_size, length) or 1), *strides)
    arguments = *dtypes_of(*ctx.inputs, out), terms, *numbers
    return runner(ctx, prepare(ctx, body, x.size, *arguments, config=narrowed(ctx)))


@kernel("quantize_linear", name="linear")
def quantize(ctx: Context, x: Spec, *terms: Any, dtype: Any, axis: int, block_size: int) -> Run:
    exact, limits = np.promote_types(sum_dtype(x.dtype), dtype).type, np.iinfo(dtype)
    return _prepare(ctx, _quantize, (exact(limits.min), exact(limits.max)), axis, block_size)


@kernel("dequantize_linear", name="linear")
def dequantize(ctx: Context, x: Spec, scale: Spec, zero_point: Any, **attrs: Any) -> Run:
    exact = np.promote_types(sum_dtype(scale.dtype), x.dtype).type
    return _prepare(ctx, _dequantize, (exact(0),), **attrs)
