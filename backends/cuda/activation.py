"""Activations. Convolutions apply the same formulas to their sums."""

import inspect
import math
from typing import Any

import numpy as np

from opreg import Context, Spec, ops
from opreg.backends.cuda.language import (
    ZEROS,
    Formula,
    Pointer,
    Value,
    fetch,
    inline,
    like,
    put,
    registers,
    unrolled,
    vector_lanes,
)
from opreg.backends.cuda.launching import Run, kernel, prepare, runner
from opreg.dtypes import sum_dtype


@inline
def _clip(x: Value, low: Value, high: Value) -> Value:
    """NaN stays NaN."""
    return like(x, low) if x < like(x, low) else like(x, high) if x > like(x, high) else x


@inline
def identity(x: Value, a: Value, b: Value) -> Value:
    return x


@inline
def relu(x: Value, a: Value, b: Value) -> Value:
    return like(x, 0) if x < like(x, 0) else x


@inline
def relu6(x: Value, a: Value, b: Value) -> Value:
    return _clip(x, 0, 6)


@inline
def sigmoid(x: Value, a: Value, b: Value) -> Value:
    power = like(x, math.exp(-abs(x)))
    return (power if x < like(x, 0) else like(x, 1)) / (like(x, 1) + power)


@inline
def tanh(x: Value, a: Value, b: Value) -> Value:
    return math.tanh(x)


@inline
def gelu(x: Value, a: Value, b: Value) -> Value:
    return x * like(x, 0.5) * math.erfc(x * like(x, -0.7071067811865476))


@inline
def swish(x: Value, a: Value, b: Value) -> Value:
    return x * sigmoid(x, a, b)


@inline
def hard_swish(x: Value, a: Value, b: Value) -> Value:
    return x * (_clip(x + like(x, 3), 0, 6) * like(x, 1 / 6))


@inline
def leaky_relu(x: Value, negative_slope: Value, b: Value) -> Value:
    return x if x >= like(x, 0) else negative_slope * x


@inline
def hard_sigmoid(x: Value, slope: Value, offset: Value) -> Value:
    return _clip(slope * x + offset, 0, 1)


FORMULAS = {
    formula.__name__: formula
    for formula in (relu, relu6, sigmoid, tanh, gelu, swish, hard_swish, leaky_relu, hard_sigmoid)
}


def formula_of(name: str | None, dtype: np.dtype[Any], **attrs: float) -> tuple[Any, ...]:
    """The kernel arguments `formula, a, b` of an activation, with its defaults unless `attrs`."""
    if name and not attrs:
        parameters = inspect.signature(getattr(ops, name)).parameters.values()
        attrs = {p.name: p.default for p in parameters if isinstance(p.default, float)}
    with np.errstate(over="ignore"):
        a, b, *_ = np.array([*attrs.values(), 0, 0], sum_dtype(dtype))
    return FORMULAS[name] if name else identity, a, b


@inline
def _activate(
    item: int, x: Pointer, out: Pointer, lanes: int, formula: Formula, a: Value, b: Value
) -> None:
    values = registers(x)
    fetch(values, x + item * lanes, lanes, True, ZEROS)
    for lane in unrolled(lanes):
        values[lane] = formula(values[lane], a, b)
    put(out + item * lanes, values, lanes)


def _register(name: str) -> None:
    @kernel(name, layout="ELEMENTWISE")
    def elementwise(ctx: Context, x: Spec, **attrs: float) -> Run:
        size = math.prod(x.physical_shape)
        lanes, formula = vector_lanes(x.dtype.itemsize, size), formula_of(name, x.dtype, **attrs)
        return runner(
            ctx, prepare(ctx, _activate, size // lanes, x.dtype, x.dtype, lanes, *formula)
        )


for _name in FORMULAS:
    _register(_name)
