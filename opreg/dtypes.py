"""Element types: NumPy's, plus bfloat16."""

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


def as_dtype(value: Any) -> np.dtype[Any]:
    """Read a NumPy or torch dtype, a scalar type, or a name in any letter case."""
    if isinstance(value, np.dtype) and value in NAMES:
        return value
    try:
        name = np.dtype(value).name if value is not None else "None"
    except (TypeError, ValueError, SyntaxError):
        name = str(value).lower().removeprefix("torch.")
    if name not in ALL:
        raise InvalidArgumentError(unknown("dtype", value, ALL))
    return np.dtype(name)


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or dtype == bfloat16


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
