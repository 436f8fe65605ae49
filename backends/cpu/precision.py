"""float16 and bfloat16, which numba lacks. Kernels take them as float32 and round once at the end.

Widening and narrowing again gives back every bit, those of a NaN included.
"""

from typing import Any

import numpy as np
from numpy import float32, int32

from opreg import Arg, Key, Spec, bfloat16
from opreg.backends.cpu.jit import Input, Loop, Output, inline
from opreg.backends.cpu.simd import at
from opreg.backends.cpu.threads import for_slices
from opreg.dtypes import is_inexact, sum_dtype

_HALVES = (np.dtype(np.float16), bfloat16)

_INFINITY = 0x7F800000  # as float32
_REBIAS = (127 - 15) << 23  # from the exponent of float16 to that of float32
_SMALLEST_NORMAL, _OVERFLOW = 113 << 23, 143 << 23  # 2**-14 and 2**16, as float32


def in_sum_dtype(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    """The `args` of a kernel that has all its floats in the dtype in which it sums."""
    return Arg(dtype=sum_dtype(key.dtype)) if is_inexact(spec.dtype) else None


def convert(x: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Fill `out` with `x.astype(out.dtype)`. Both are C-contiguous."""
    source, target = x.reshape(-1), out.reshape(-1)
    if x.dtype in _HALVES and out.dtype == float32:
        _widen(x.size, x.size, source.view(np.uint16), target.view(int32), x.dtype == bfloat16)
    elif x.dtype == float32 and out.dtype in _HALVES:
        _narrow(x.size, x.size, source.view(int32), target.view(np.uint16), out.dtype == bfloat16)
    else:
        for_slices(assign, target, source)
    return out


def assign(x: np.ndarray, out: np.ndarray) -> None:
    out[...] = x


@inline
def _from_float16(bits: Any) -> Any:
    magnitude = int32(bits & 0x7FFF)
    if magnitude >= 0x7C00:
        wide = int32(magnitude << 13 | _INFINITY)
    elif magnitude >= 0x0400:
        wide = int32((magnitude << 13) + _REBIAS)
    else:
        wide = float32(float32(magnitude) * float32(2.0**-24)).view(int32)
    return int32(wide | (bits & 0x8000) << 16)


@inline
def _to_float16(bits: Any) -> Any:
    magnitude = int32(bits & 0x7FFFFFFF)
    if magnitude > _INFINITY:
        narrow = int32(0x7C00 | (magnitude >> 13 & 0x3FF if magnitude & 0x7FE000 else 0x200))
    elif magnitude >= _OVERFLOW:
        narrow = int32(0x7C00)
    elif magnitude >= _SMALLEST_NORMAL:
        narrow = int32(int32(magnitude - _REBIAS + 0xFFF + (magnitude >> 13 & 1)) >> 13)
    else:  # adding a half rounds to a multiple of 2**-24, which the low bits then count
        narrow = int32(float32(int32(magnitude).view(float32) + float32(0.5)).view(int32) & 0x7FF)
    return int32(narrow | bits >> 16 & 0x8000)


@inline
def _to_bfloat16(bits: Any) -> Any:
    if int32(bits & 0x7FFFFFFF) > _INFINITY:
        return int32(bits >> 16 | (0 if bits & 0x7F0000 else 0x40))
    return int32(int32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


@Loop
def _widen(start: int, stop: int, x: Input, out: Output, is_bfloat16: bool) -> None:
    source, target = at(x, start), at(out, start)
    if is_bfloat16:
        for index in range(stop - start):
            target[index] = int32(source[index] << 16)
    else:
        for index in range(stop - start):
            target[index] = _from_float16(int32(source[index]))


@Loop
def _narrow(start: int, stop: int, x: Input, out: Output, is_bfloat16: bool) -> None:
    source, target = at(x, start), at(out, start)
    if is_bfloat16:
        for index in range(stop - start):
            target[index] = np.uint16(_to_bfloat16(source[index]))
    else:
        for index in range(stop - start):
            target[index] = np.uint16(_to_float16(source[index]))


def as_bits(array: np.ndarray) -> np.ndarray:
    """View as unsigned integers, so that a loop that only copies is compiled once per item size."""
    return array.view(f"u{min(array.itemsize, 8)}")
