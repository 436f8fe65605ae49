"""float16 and bfloat16, which numba lacks. Kernels take them as float32 and round once at the end.

Widening and narrowing again gives back every bit, those of a NaN included.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from opreg import Spec
from opreg.backends.cpu.threads import POOL, for_slices
from opreg.codegen import Elementwise
from opreg.ops.fused import cast_to


def convert(x: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Fill `out` with `x.astype(out.dtype)`. Both are C-contiguous."""
    if x.dtype != out.dtype and "c" not in (x.dtype.kind, out.dtype.kind):
        return _conversion(x.size, x.dtype, out.dtype).into(out, x)
    for_slices(assign, out.reshape(-1), x.reshape(-1))
    return out


@lru_cache(256)
def _conversion(size: int, source: np.dtype[Any], target: np.dtype[Any]) -> Elementwise:
    return Elementwise(cast_to(target), [Spec((size,), source)], Spec((size,), target), POOL)


def assign(x: np.ndarray, out: np.ndarray) -> None:
    out[...] = x


def as_bits(array: np.ndarray) -> np.ndarray:
    """View as unsigned integers, so that a loop that only copies is compiled once per item size."""
    return array.view(f"u{min(array.itemsize, 8)}")
