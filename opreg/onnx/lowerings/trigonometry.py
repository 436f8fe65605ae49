"""The circular and hyperbolic functions that we have no op for. Their pieces fuse."""

from collections.abc import Callable
from typing import Any

from opreg.graph import Builder, Value
from opreg.graph.idioms import as_type
from opreg.onnx.table import register_lowering as lowers
from opreg.ops.composing import widened


def _register(op_type: str, function: Callable[[Builder, Value], Any]) -> None:
    lowers(op_type)(lambda call, x: as_type(call, function(call, widened(call, x)), x.dtype))


def _asin(call: Builder, x: Value) -> Any:
    cos = call("sqrt", call("multiply", call("subtract", 1, x), call("add", 1, x)))
    return call("atan", call("divide", x, cos))


def _acos(call: Builder, x: Value) -> Any:
    ratio = call("divide", call("subtract", 1, x), call("add", 1, x))
    return call("multiply", call("atan", call("sqrt", ratio)), 2)


def _asinh(call: Builder, x: Value) -> Any:
    size = call("abs", x)
    inverse = call("reciprocal", size)  # whose square does not overflow where that of x would
    divisor = call("add", call("sqrt", call("add", call("square", inverse), 1)), inverse)
    magnitude = call("log1p", call("add", size, call("divide", size, divisor)))
    return call("multiply", call("sign", x), magnitude)


def _acosh(call: Builder, x: Value) -> Any:
    excess = call("subtract", x, 1)
    root = call("multiply", call("sqrt", excess), call("sqrt", call("add", x, 1)))
    return call("log1p", call("add", excess, root))


def _half_of(call: Builder, outer: str, inner: str, x: Value) -> Any:
    return call("multiply", call(outer, call(inner, x), call(inner, call("negative", x))), 0.5)


_register("Asin", _asin)
_register("Acos", _acos)
_register("Asinh", _asinh)
_register("Acosh", _acosh)
_register("Atanh", lambda call, x: _half_of(call, "subtract", "log1p", x))
_register("Sinh", lambda call, x: _half_of(call, "subtract", "expm1", x))
_register("Cosh", lambda call, x: _half_of(call, "add", "exp", x))
