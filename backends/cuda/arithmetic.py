"""Arithmetic with broadcasting."""

from math import prod
from typing import Any

from opreg import Context, Spec
from opreg.backends.cuda.language import (
    ZEROS,
    Fixed,
    Formula,
    Pointer,
    Value,
    add,
    fetch,
    fill,
    inline,
    put,
    registers,
    unrolled,
    vector_lanes,
)
from opreg.backends.cuda.launching import Run, kernel, prepare, runner
from opreg.backends.cuda.striding import (
    Counters,
    Dimension,
    broadcast_strides,
    counters,
    merged,
    offsets,
)


@inline
def subtract(x: Value, y: Value) -> Value:
    return x - y


@inline
def multiply(x: Value, y: Value) -> Value:
    return x * y


@inline
def divide(x: Value, y: Value) -> Value:
    return x / y


@inline
def _operand(values: Pointer, source: Pointer, lanes: int, is_dense: int) -> None:
    if is_dense:
        fetch(values, source, lanes, True, ZEROS)
    else:
        fill(values, lanes, source[0])


@inline
def _combine(
    item: int,
    x: Pointer,
    y: Pointer,
    out: Pointer,
    walk: Counters,
    lanes: int,
    x_is_dense: int,
    y_is_dense: int,
    formula: Formula,
) -> None:
    left, right = registers(x), registers(y)
    at_x, at_y = offsets(item, walk)
    _operand(left, x + at_x, lanes, x_is_dense)
    _operand(right, y + at_y, lanes, y_is_dense)
    for lane in unrolled(lanes):
        left[lane] = formula(left[lane], right[lane])
    put(out + item * lanes, left, lanes)


def _prepare(ctx: Context, formula: Any, dimensions: list[Dimension]) -> Run:
    dtype, (*outer, inner) = ctx.outputs[0].dtype, merged(dimensions)
    # A vector runs along the innermost dimension, where each input is dense or constant.
    strides = [each[side] for each in outer for side in (1, 2) if inner[side]]
    lanes = vector_lanes(dtype.itemsize, inner.size if max(inner[1:]) <= 1 else 1, *strides)
    walk = [*outer, Dimension(inner.size // lanes, inner.first * lanes, inner.second * lanes)]
    form = counters(walk), lanes, Fixed(inner.first > 0), Fixed(inner.second > 0), formula
    count = prod(each.size for each in walk)
    return runner(ctx, prepare(ctx, _combine, count, dtype, dtype, dtype, *form))


def _register(formula: Any) -> None:
    @kernel(formula.__name__, layout="ELEMENTWISE", priority=1)
    def elementwise(ctx: Context, x: Spec, y: Spec) -> Run:
        return _prepare(ctx, formula, [Dimension(prod(x.physical_shape), 1, 1)])

    @kernel(formula.__name__, layout=("PLAIN", "NHWC"))
    def broadcasting(ctx: Context, x: Spec, y: Spec) -> Run:
        (out,) = ctx.outputs
        strides = (broadcast_strides(each.shape, each.layout, out.ndim) for each in (x, y))
        axes = list(map(Dimension, out.shape, *strides))
        return _prepare(ctx, formula, [axes[at] for at in out.layout.order or range(out.ndim)])


for _formula in (add, subtract, multiply, divide):
    _register(_formula)
