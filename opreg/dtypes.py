"""Element types: NumPy's, plus bfloat16."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from opreg.errors import InvalidArgumentError, unknown

bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)

FLOATS = ("float16", "bfloat16", "float32", "float64")
COMPLEX = ("complex64", "complex128")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
NUMBERS = (*INTEGERS, *FLOATS)
REAL = ("bool", *NUMBERS)
ALL = (*REAL, *COMPLEX)
NAMES = {np.dtype(name): name for name in ALL}  # `dtype.name` takes microseconds
SUPPORTED = frozenset(NAMES)
_PADDLES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def as_dtype(value: Any) -> np.dtype[Any]:
    """Read a NumPy, torch or Paddle dtype, a scalar type, or a name in any letter case."""
    if isinstance(value, np.dtype) and value in NAMES:
        return value
    try:
        name = np.dtype(value).name if value is not None else "None"
    except (TypeError, ValueError, SyntaxError):
        name = str(value).lower().rpartition(".")[2]
        name = _PADDLES.get(name, name)
    if name not in ALL:
        raise InvalidArgumentError(unknown("dtype", value, ALL))
    return np.dtype(name)


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or dtype == bfloat16


@cache
def stand_in(dtype: np.dtype[Any], offered: tuple[Any, ...]) -> np.dtype[Any] | None:
    """The narrowest of `offered` that holds every value of `dtype`, or else the widest of its kind.

    Any integer or float holds a bool.
    """
    kind = next(kind for kind in (FLOATS, INTEGERS, COMPLEX, REAL) if dtype.name in kind)
    alike = [each for each in map(as_dtype, offered) if each.name in kind]
    alike.sort(key=lambda each: (each.itemsize, each.kind != "b", is_inexact(each)))
    exact = [each for each in alike if np.can_cast(dtype, each)]
    widest = max(alike, key=lambda each: (each.itemsize, each.kind == dtype.kind), default=None)
    return dtype if dtype in alike else exact[0] if exact else widest


def narrowed(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Cast for a device that lacks the array's dtype. Floats saturate; integers must fit."""
    if array.dtype.name in FLOATS and dtype.name in FLOATS:
        exact = array.astype(sum_dtype(array.dtype), copy=False)
        most = min(float(ml_dtypes.finfo(each).max) for each in (dtype, exact.dtype))
        array = np.where(np.isinf(exact), exact, np.clip(exact, -most, most))
    elif array.dtype.kind in "iu" and dtype.kind in "iu" and array.size:
        limits = np.iinfo(dtype)
        for value in (int(array.min()), int(array.max())):
            if not limits.min <= value <= limits.max:
                raise InvalidArgumentError(f"the device holds this as {dtype}, and got {value}")
    return np.asarray(array.astype(dtype))


def promoted(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """NumPy's promotion. `np.result_type` does not know bfloat16, but the ufuncs do."""
    if bfloat16 not in dtypes:
        return np.result_type(*dtypes)
    result = bfloat16
    for dtype in dtypes:
        result = np.add.resolve_dtypes((result, dtype, None))[-1]
    return result


def sum_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which values of `dtype` are summed: float32 for the 16-bit floats."""
    return np.dtype(np.float32) if dtype.itemsize == 2 and is_inexact(dtype) else dtype


def scalar_dtype(kind: type, beside: np.dtype[Any] | None) -> np.dtype[Any]:
    """The dtype that a Python scalar takes beside a tensor: the tensor's, if it is of that kind."""
    if beside is None:
        return np.dtype(kind)
    if beside == bfloat16:
        return np.dtype(np.complex64) if kind is complex else beside
    return np.result_type(beside, kind())
