"""Activations, in whatever layout they come."""

from enum import IntEnum

import numpy as np

from opreg import Context, register_kernel
from opreg.backends.cpu.jit import Input, Loop, Output
from opreg.backends.cpu.precision import in_sum_dtype
from opreg.backends.cpu.simd import at, clip, full, lanes, load_first, store_first, where
from opreg.backends.cpu.special import exp, normal_cdf, tanh

# The activations that only clip, which a convolution can do as it stores.
BOUNDS = {None: (-np.inf, np.inf), "relu": (0.0, np.inf), "relu6": (0.0, 6.0)}


class _Kind(IntEnum):
    RELU = 0
    RELU6 = 1
    LEAKY_RELU = 2
    HARD_SIGMOID = 3
    HARD_SWISH = 4
    SIGMOID = 5
    SWISH = 6
    TANH = 7
    GELU = 8


@Loop
def _piecewise(
    start: int, stop: int, x: Input, out: Output, kind: int, slope: float, offset: float
) -> None:
    for index in range(start, stop, lanes(x)):
        v = load_first(at(x, index), stop - index)
        if kind == _Kind.RELU:
            v = where(v < 0, 0, v)
        elif kind == _Kind.RELU6:
            v = clip(v, 0.0, 6.0)
        elif kind == _Kind.LEAKY_RELU:
            v = where(v < 0, v * slope, v)
        elif kind == _Kind.HARD_SIGMOID:
            v = clip(v * slope + offset, 0.0, 1.0)
        else:
            v = v * (clip(v + 3, 0.0, 6.0) / 6)
        store_first(at(out, index), v, stop - index)


@Loop
def _smooth(start: int, stop: int, x: Input, out: Output, kind: int) -> None:
    for index in range(start, stop, lanes(x)):
        v = load_first(at(x, index), stop - index)
        if kind == _Kind.TANH:
            v = tanh(v)
        elif kind == _Kind.GELU:
            v = v * normal_cdf(v)
        else:
            v = (v if kind == _Kind.SWISH else full(v, 1)) / (exp(0 - v) + 1)
        store_first(at(out, index), v, stop - index)


def activate(
    name: str,
    x: np.ndarray,
    out: np.ndarray,
    negative_slope: float = 0.01,
    slope: float = 1 / 6,
    offset: float = 0.5,
) -> np.ndarray:
    """`out` may be `x`. The defaults are those of the ops."""
    kind = _Kind[name.upper()]
    args = (x.reshape(-1), out.reshape(-1), kind.value)
    if kind >= _Kind.SIGMOID:
        _smooth(x.size, 4 * x.size, *args)
    else:
        slope = negative_slope if kind == _Kind.LEAKY_RELU else slope
        _piecewise(x.size, x.size, *args, slope, offset)
    return out


def _register(name: str) -> None:
    @register_kernel(name, "cpu", "ELEMENTWISE", args=in_sum_dtype)
    def vectorised(ctx: Context, x: np.ndarray, **attrs: float) -> np.ndarray:
        return activate(name, x, ctx.output(), **attrs)


for _kind in _Kind:
    _register(_kind.name.lower())
