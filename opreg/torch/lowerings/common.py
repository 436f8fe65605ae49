"""What the built-in lowerings share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from opreg.graph import Builder, Value
from opreg.op.definition import F
from opreg.torch.table import register_lowering

aten, prims = torch.ops.aten, torch.ops.prims


def lowers(*targets: Any) -> Callable[[F], F]:
    """A name stands for the function, functional, method and ATen op, and their in-place forms."""
    places = (torch, functional, torch.Tensor, aten)
    names = [each + end for each in targets if isinstance(each, str) for end in ("", "_")]
    found: list[Any] = [getattr(place, name, None) for name in names for place in places]
    return register_lowering(*filter(_is_function, (*found, *targets)))


def _is_function(target: Any) -> bool:
    return callable(target) and not isinstance(target, type)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NotImplementedError(reason)


def each_axis(value: Any, count: int = 2) -> tuple[Any, ...]:
    values = value if isinstance(value, tuple) else (value,)
    return values * count if len(values) == 1 else values


def unpacked(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """torch takes both `x.view(2, 3)` and `x.view((2, 3))`."""
    return values[0] if len(values) == 1 and isinstance(values[0], tuple) else values


def cast(call: Builder, x: Any, dtype: np.dtype[Any]) -> Any:
    """Numbers and None pass as they are."""
    if type(x) is not Value or x.dtype == dtype:
        return x
    require(x.dtype.kind != "c" or dtype.kind == "c", "opreg casts no complex number to a real one")
    return call("cast", x, dtype)


def as_value(call: Builder, x: Any, dtype: np.dtype[Any]) -> Value:
    if type(x) is Value:
        return cast(call, x, dtype)
    try:
        with np.errstate(over="ignore"):
            return call.tensor(x, dtype)
    except OverflowError:
        raise NotImplementedError(f"{x} overflows {dtype}") from None


def filled(call: Builder, sizes: Any, value: Any, dtype: np.dtype[Any]) -> Value:
    return call("expand", as_value(call, value, dtype), sizes)


def with_size(x: Value, axis: int, *sizes: Any) -> tuple[Any, ...]:
    """The sizes of `x`, with `sizes` in the place of one."""
    axis %= x.ndim or 1
    return (*x.sizes[:axis], *sizes, *x.sizes[axis + 1 :])


def cut(call: Builder, x: Value, axis: int, start: Any, stop: Any) -> Value:
    return call("slice", x, (start,), (stop,), axes=(axis,))
