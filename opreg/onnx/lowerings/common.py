"""What the built-in lowerings share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg.errors import InvalidArgumentError
from opreg.graph import Builder, Value, fixed

Ints = Sequence[int]
Listed = Value | Sequence[Any] | None  # an input in some opsets, an attribute in others


def listed(call: Builder, given: Listed) -> Any:
    """A tuple of numbers for an attribute, which may differ from call to call."""
    return None if given is None else call.on_host(_as_tuple, given)


def decided(call: Builder, given: Listed) -> Any:
    """As `listed`, for numbers that decide a rank or which ops to call."""
    return fixed(listed(call, given))


def number(call: Builder, given: Value | float | None) -> Any:
    return None if given is None else call.on_host(_as_number, given)


def _as_tuple(given: Any) -> tuple[Any, ...]:
    return tuple(np.ravel(given).tolist())


def _as_number(given: Any) -> Any:
    return np.asarray(given).item()


def from_front(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidArgumentError(f"expected an axis from {-rank} to {rank - 1}, got {axis}")
    return axis % rank


def as_type(call: Builder, x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else call("cast", x, dtype)


def as_scalar(call: Builder, x: Value) -> Value:
    return call("reshape", x, ()) if x.ndim else x


def filled(call: Builder, shape: Any, value: Any, dtype: Any) -> Value:
    return call("expand", call.constant(value, dtype), shape)


def counting(call: Builder, count: Any, dtype: Any = np.int64) -> Value:
    return call("arange", call.constant(0, dtype), call.constant(1, dtype), count)


def along(call: Builder, vector: Value, axis: int, rank: int) -> Value:
    """`vector` as it broadcasts along one axis of a tensor."""
    return call("reshape", vector, (-1, *[1] * (rank - 1 - from_front(axis, rank))))


def paired(pads: Ints) -> tuple[int, ...]:
    """ONNX lists all starts and then all ends, and our ops the two of each axis together."""
    half = len(pads) // 2
    return tuple(pad for pair in zip(pads[:half], pads[half:], strict=True) for pad in pair)
