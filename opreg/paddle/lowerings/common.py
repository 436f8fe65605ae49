"""What the built-in lowerings share."""

from collections.abc import Callable
from typing import Any

from opreg.graph import Builder, Value, fixed
from opreg.graph.idioms import as_scalar, as_type, number

Number = Value | float


def chosen(call: Builder, given: Number) -> Any:
    """A number that decides a rank or which ops to call."""
    return fixed(number(call, given))


def operand(call: Builder, given: Number, like: Value) -> Any:
    """One number, to compute with. A constant is a Python scalar, as patterns expect."""
    if isinstance(given, Value) and not given.is_constant:
        return as_type(call, as_scalar(call, given), like.dtype)
    value = number(call, given)
    return int(value) if like.dtype.kind in "iu" else value


def is_channels_last(data_format: str) -> bool:
    return data_format in ("NLC", "NWC", "NHWC", "NDHWC")


def channels_first(call: Builder, x: Value, data_format: str, op: Callable[[Value], Any]) -> Any:
    """`op(x)`, for an op that knows only one order of the axes."""
    if not is_channels_last(data_format):
        return op(x)
    last = x.ndim - 1
    out = op(call("transpose", x, (0, last, *range(1, last))))
    return call("transpose", out, (0, *range(2, x.ndim), 1))
