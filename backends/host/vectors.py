"""Operations on vectors that several kernels need."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg.codegen import Number, vector_bytes
from opreg.dtypes import sum_dtype

# Of 2**r for r within 1/2, from the highest power down. It is right to 2e-7.
_POWERS_OF_TWO = (1.32647272e-3, 9.67151265e-3, 5.55073374e-2, 0.240222421, 0.693146978, 1.0)
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a whole number's biased exponent in the low bits
_LEAST_EXPONENT = -87  # subnormal numbers are slow


def lanes_of(dtype: np.dtype[Any]) -> int:
    """In a register, once 16-bit floats are widened."""
    return vector_bytes() // sum_dtype(dtype).itemsize


def decay(x: Number) -> Number:
    """`exp(x)` for `x` of at most 0, in fewer steps."""
    if x.dtype != np.float32:
        return np.exp(x)
    rounded = x.fma(math.log2(math.e), _ROUNDER)
    rest, power = x.fma(math.log2(math.e), _ROUNDER - rounded), _POWERS_OF_TWO[0]
    for coefficient in _POWERS_OF_TWO[1:]:
        power = rest.fma(power, coefficient)
    return np.where(x < _LEAST_EXPONENT, 0, power * (rounded.view(np.uint32) << 23).view(x.dtype))


def larger(top: Number, x: Number) -> Number:
    """The maximum in one instruction, which passes over a NaN in `x`."""
    return np.where(x > top, x, top)


def joined(vectors: Sequence[Number]) -> Number:
    """One after another. Their number is a power of two."""
    if not (middle := len(vectors) // 2):
        return vectors[0]
    first, second = joined(vectors[:middle]), joined(vectors[middle:])
    return first.shuffle(range(2 * first.lanes), second)


def transposed(rows: Sequence[Number]) -> list[Number]:
    """Of as many vectors as each has lanes."""
    rows, size = list(rows), len(rows)
    while size := size // 2:
        for at in range(len(rows)):
            if not at & size:
                rows[at], rows[at + size] = _exchanged(rows[at], rows[at + size], size)
    return rows


def sums_of(rows: Sequence[Number]) -> Number:
    """A vector with the sum of each, of as many vectors as each has lanes."""
    while size := len(rows) // 2:
        rows = [np.add(*_exchanged(rows[at], rows[at + size], size)) for at in range(size)]
    return rows[0]


def _exchanged(first: Number, second: Number, size: int) -> tuple[Number, Number]:
    """The odd runs of `size` lanes in `first` change places with the even ones in `second`."""
    even = [lane + (first.lanes - size if lane & size else 0) for lane in range(first.lanes)]
    return first.shuffle(even, second), first.shuffle([lane + size for lane in even], second)
