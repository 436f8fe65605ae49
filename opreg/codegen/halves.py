"""float16 and bfloat16: from their bits to float32, and back.

With `keeps_nans`, going there and back changes no bit; else a NaN may become a quiet one.
"""

from typing import Any

import numpy as np

from opreg.codegen import machine
from opreg.codegen.instructions import DType
from opreg.dtypes import bfloat16

_FLOAT16, _FLOAT32 = np.dtype(np.float16), np.dtype(np.float32)
_INFINITY = 0x7F800000  # as float32
_REBIAS = (127 - 15) << 23  # from the exponent of float16 to that of float32


def widened(bits: Any, dtype: DType, keeps_nans: bool = False) -> Any:
    if dtype == bfloat16:
        return (bits.astype(np.uint32) << 16).view(_FLOAT32)
    if _converts_float16() and not keeps_nans:
        return bits.view(_FLOAT16).converted(_FLOAT32)
    bits = bits.astype(np.uint32)
    magnitude = (bits & 0x7FFF) << 13
    subnormal = ((bits & 0x3FF).view(np.int32).astype(_FLOAT32) * 2.0**-24).view(np.uint32)
    finite = np.where(bits & 0x7C00, magnitude + _REBIAS, subnormal)
    wide = np.where(magnitude >= 0x7C00 << 13, magnitude | _INFINITY, finite)
    return (wide | (bits & 0x8000) << 16).view(_FLOAT32)


def narrowed(x: Any, dtype: DType, keeps_nans: bool = False) -> Any:
    """Halves are rounded to even, and a NaN stays one."""
    x = _rounded_to_odd(x) if (x.dtype, dtype) == (np.float64, _FLOAT16) else x.astype(_FLOAT32)
    bits = x.view(np.uint32)
    if dtype == bfloat16:
        nan = np.where(bits & 0x7F0000, bits, bits | 1 << 22) if keeps_nans else bits | 1 << 22
        rounded = np.where(x != x, nan, bits + 0x7FFF + (bits >> 16 & 1))
        return (rounded >> 16).astype(np.uint16)
    if _converts_float16() and not keeps_nans:
        return x.converted(_FLOAT16).view(np.uint16)
    normal = ((bits & 0x7FFFFFFF) - _REBIAS + 0xFFF + (bits >> 13 & 1)) >> 13
    subnormal = (abs(x) + 0.5).view(np.uint32) & 0x7FF  # the sum is a multiple of 2**-24
    finite = np.minimum(np.where(abs(x) < 2.0**-14, subnormal, normal), 0x7C00)
    nan = np.where(bits & 0x7FE000, bits >> 13 & 0x7FFF, 0x7E00)
    return (np.where(x != x, nan, finite) | bits >> 16 & 0x8000).astype(np.uint16)


def _converts_float16() -> bool:
    return machine.has("f16c") or machine.has("neon")


def _rounded_to_odd(x: Any) -> Any:
    """As a float32 that can be rounded again with no harm."""
    bits, lost = x.view(np.uint64), (1 << 29) - 1
    odd: Any = np.where(bits & lost, (bits | lost + 1) - (bits & lost), bits)
    return odd.view(np.float64).astype(_FLOAT32)
