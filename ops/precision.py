"""References from NumPy functions that compute in whatever floats they are given."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg.dtypes import is_inexact


def in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run `function` on float64, and round its float results once, to the first input's dtype."""

    @np.errstate(all="ignore")
    def reference(*inputs: Any, **attrs: Any) -> Any:
        result = function(*(_floats_as(x, np.float64) for x in inputs), **attrs)
        if isinstance(result, tuple):
            return tuple(_floats_as(out, inputs[0].dtype) for out in result)
        return _floats_as(result, inputs[0].dtype)

    return reference


def _floats_as(array: Any, dtype: Any) -> Any:
    return array.astype(dtype) if array is not None and is_inexact(array.dtype) else array
