"""exp, tanh and the normal distribution on vectors, to within a few units in the last place."""

import math

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from opreg.backends.cpu.jit import Input, inline
from opreg.backends.cpu.simd import (
    Vector,
    clip,
    full,
    lanes,
    lanes_of,
    multiply_add,
    power_of_two,
    where,
)

_SINGLE_LANES = lanes_of(np.dtype(np.float32))

# log(2) in two parts, the first so short that its multiples are exact.
_LOG2_HEAD, _LOG2_TAIL = 0.693359375, -2.1219444005469057e-4
_REDUCED = math.log(2) / 2

_TAIL_KNEE, _TAIL_END = 4.0, 36.0


def _fit_tail(degree: int) -> np.ndarray:
    """A polynomial in `2t - 1` for `P(Z > z) / t / exp(-z*z/2)`, where `t = knee/(knee + z)`."""

    def smooth_part(u: float) -> float:
        t = (u + 1) / 2
        z = (_TAIL_KNEE / t - _TAIL_KNEE) / math.sqrt(2)
        return math.erfc(z) / 2 * math.exp(z * z) / t

    domain = [2 * _TAIL_KNEE / (_TAIL_KNEE + _TAIL_END) - 1, 1]
    fit = Chebyshev.interpolate(np.vectorize(smooth_part), degree, domain)
    return fit.convert(kind=Polynomial).coef


# Coefficients in rising order: for float32, and for float64.
_EXPM1_SINGLE, _EXPM1_DOUBLE = (
    np.array([1 / math.factorial(power + 1) for power in range(terms)]) for terms in (7, 13)
)
_TAIL_SINGLE, _TAIL_DOUBLE = _fit_tail(9), _fit_tail(21)


@inline
def _polynomial(x: Vector, single: Input, double: Input) -> Vector:
    coefficients = single if lanes(x) == _SINGLE_LANES else double
    total = full(x, coefficients[-1])
    for power in range(len(coefficients) - 2, -1, -1):
        total = multiply_add(total, x, coefficients[power])
    return total


@inline
def _small_expm1(x: Vector) -> Vector:
    return x * _polynomial(x, _EXPM1_SINGLE, _EXPM1_DOUBLE)


@inline
def exp(x: Vector) -> Vector:
    limit = 150.0 if lanes(x) == _SINGLE_LANES else 1000.0  # past overflow and underflow
    x = clip(x, -limit, limit)
    doublings = round(x * (1 / math.log(2)))
    rest = multiply_add(doublings, -_LOG2_TAIL, multiply_add(doublings, -_LOG2_HEAD, x))
    half = round(doublings * 0.5)  # two factors reach infinity and the subnormals; one would not
    return (_small_expm1(rest) + 1) * power_of_two(half) * power_of_two(doublings - half)


@inline
def tanh(x: Vector) -> Vector:
    twice = clip(x * 2, -40.0, 40.0)
    growth = where(abs(twice) < _REDUCED, _small_expm1(twice), exp(twice) - 1)
    return growth / (growth + 2)


@inline
def normal_cdf(x: Vector) -> Vector:
    t = _TAIL_KNEE / (abs(x) + _TAIL_KNEE)
    tail = t * _polynomial(t * 2 - 1, _TAIL_SINGLE, _TAIL_DOUBLE) * exp(x * x * -0.5)
    return where(x < 0, tail, 1 - tail)
