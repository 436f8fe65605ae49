"""Arithmetic, logic, activations and casts."""

from functools import partial, reduce
from math import log
from typing import Any

import numpy as np

from opreg.dtypes import is_inexact
from opreg.graph import Builder, Value
from opreg.graph.idioms import along, as_type, number
from opreg.paddle.lowerings.common import Number, is_channels_last, operand
from opreg.paddle.table import register_lowering as lowers

_UNARY = (
    "abs atan bitwise_not ceil cos erf exp expm1 floor isinf isnan log log1p logical_not mish "
    "reciprocal relu rsqrt sigmoid sign sin softsign sqrt square tan tanh trunc"
)
_BINARY = (
    "add bitwise_and bitwise_or bitwise_xor equal floor_divide greater_equal less_equal "
    "logical_and logical_or logical_xor maximum minimum multiply not_equal remainder subtract"
)
_RENAMED = {"elementwise_pow": "pow", "greater_than": "greater", "less_than": "less"}


def _unary(name: str, op: str) -> None:
    lowers(name)(lambda call, x: call(op, x))


def _binary(name: str, op: str) -> None:
    lowers(name)(lambda call, x, y, *, axis=-1: call(op, *_aligned(call, x, y, axis)))


def _aligned(call: Builder, x: Value, y: Value, axis: int) -> tuple[Value, Value]:
    """Paddle 2 may line up the operand of lower rank from an axis on, and not at the end."""

    def padded(each: Value) -> Value:
        missing = max(x.ndim, y.ndim) - each.ndim - axis
        is_short = axis >= 0 and missing > 0
        return call("reshape", each, (*each.sizes, *[1] * missing)) if is_short else each

    return padded(x), padded(y)


for _name, _op in ({name: name for name in _UNARY.split()} | {"silu": "swish"}).items():
    _unary(_name, _op)
for _name, _op in ({name: name for name in _BINARY.split()} | _RENAMED).items():
    _binary(_name, _op)


@lowers("divide")
def divide(call: Builder, x: Value, y: Value, *, axis: int = -1) -> Any:
    return call("divide" if is_inexact(x.dtype) else "trunc_divide", *_aligned(call, x, y, axis))


@lowers("add_n")
def add_n(call: Builder, terms: list[Value]) -> Any:
    return reduce(partial(call, "add"), terms)


@lowers("scale")
def scale(
    call: Builder, x: Value, scale: Number = 1, bias: Number = 0, *, bias_after_scale: bool = True
) -> Any:
    steps = [("multiply", scale, 1), ("add", bias, 0)]
    for op, given, neutral in steps if bias_after_scale else reversed(steps):
        if (other := operand(call, neutral if given is None else given, x)) != neutral:
            x = call(op, x, other)
    return x


@lowers("increment")
def increment(call: Builder, x: Value, *, value: float = 1) -> Any:
    return call("add", x, operand(call, value, x))


@lowers("pow")
def power(call: Builder, x: Value, y: Number) -> Any:
    return call("pow", x, operand(call, y, x))


@lowers("clip")
def clip(call: Builder, x: Value, low: Number, high: Number) -> Any:
    bounds = [operand(call, bound, x) for bound in (low, high)]
    if x.dtype.kind in "iu":  # an open end is given as a float, which may not fit
        limits = np.iinfo(x.dtype)
        bounds = [min(max(n, limits.min), limits.max) if type(n) is int else n for n in bounds]
    return call("clip", x, *bounds)


@lowers("round")
def round_(call: Builder, x: Value, *, decimals: int = 0) -> Any:
    if not decimals:
        return call("round", x)
    return call("divide", call("round", call("multiply", x, 10.0**decimals)), 10.0**decimals)


@lowers("log2")
def log2(call: Builder, x: Value) -> Any:
    return call("divide", call("log", x), log(2))


@lowers("log10")
def log10(call: Builder, x: Value) -> Any:
    return call("divide", call("log", x), log(10))


@lowers("isfinite")
def isfinite(call: Builder, x: Value) -> Any:
    return call("less", call("abs", x), np.inf)


@lowers("cast")
def cast(call: Builder, x: Value, *, dtype: Any) -> Any:
    return as_type(call, x, dtype)


@lowers("where")
def where(call: Builder, condition: Value, x: Value, y: Value) -> Any:
    return call("where", condition, x, y)


@lowers("masked_fill")
def masked_fill(call: Builder, x: Value, mask: Value, value: Value) -> Any:
    return call("where", as_type(call, mask, bool), as_type(call, value, x.dtype), x)


@lowers("dropout")
def dropout(
    call: Builder,
    x: Value,
    seed_tensor: Any = None,
    p: Number = 0.5,
    *,
    mode: str = "downgrade_in_infer",
) -> Any:
    return scale(call, x, 1 - number(call, p)) if mode == "downgrade_in_infer" else x


@lowers("relu6")
def relu6(call: Builder, x: Value, *, threshold: float = 6) -> Any:
    return call("relu6", x) if threshold == 6 else call("clip", x, 0, threshold)


@lowers("leaky_relu")
def leaky_relu(call: Builder, x: Value, *, negative_slope: float = 0.02) -> Any:
    return call("leaky_relu", x, negative_slope)


@lowers("prelu")
def prelu(
    call: Builder, x: Value, alpha: Value, *, mode: str = "all", data_format: str = "NCHW"
) -> Any:
    if mode == "channel":
        alpha = along(call, alpha, -1 if is_channels_last(data_format) else 1, x.ndim)
    else:
        alpha = call("reshape", alpha, x.sizes[1:] if mode == "element" else ())
    return call("prelu", x, alpha)


@lowers("elu")
def elu(call: Builder, x: Value, *, alpha: float = 1.0) -> Any:
    return call("elu", x, alpha)


@lowers("celu")
def celu(call: Builder, x: Value, *, alpha: float = 1.0) -> Any:
    return call("multiply", call("elu", call("divide", x, alpha)), alpha)


@lowers("selu")
def selu(call: Builder, x: Value, *, scale: float, alpha: float) -> Any:
    return call("selu", x, scale, alpha)


@lowers("gelu")
def gelu(call: Builder, x: Value, *, approximate: bool = False) -> Any:
    return call("gelu_tanh" if approximate else "gelu", x)


@lowers("swish")
def swish(call: Builder, x: Value, *, beta: float = 1) -> Any:
    if beta == 1:
        return call("swish", x)
    return call("multiply", x, call("sigmoid", call("multiply", x, beta)))


@lowers("swiglu")
def swiglu(call: Builder, x: Value, y: Value | None = None) -> Any:
    gate, y = (x, y) if y else call("split", x, 2, -1)
    return call("multiply", call("swish", gate), y)


@lowers("hardsigmoid")
def hardsigmoid(call: Builder, x: Value, *, slope: float = 0.2, offset: float = 0.5) -> Any:
    return call("hard_sigmoid", x, slope, offset)


@lowers("hardswish")
def hardswish(
    call: Builder, x: Value, *, threshold: float = 6, scale: float = 6, offset: float = 3
) -> Any:
    if (threshold, scale, offset) == (6, 6, 3):
        return call("hard_swish", x)
    gate = call("clip", call("add", x, offset), 0, threshold)
    return call("multiply", x, call("divide", gate, scale))


@lowers("hardtanh")
def hardtanh(call: Builder, x: Value, *, t_min: float = 0, t_max: float = 24) -> Any:
    return call("clip", x, t_min, t_max)


@lowers("softplus")
def softplus(call: Builder, x: Value, *, beta: float = 1.0, threshold: float = 20) -> Any:
    out = call("softplus", x, beta)
    if threshold >= 20:  # from there on the two agree in float32
        return out
    return call("where", call("greater", call("multiply", x, beta), threshold), x, out)


@lowers("logsigmoid")
def logsigmoid(call: Builder, x: Value) -> Any:
    return call("negative", call("softplus", call("negative", x)))


@lowers("stanh")
def stanh(call: Builder, x: Value, *, scale_a: float, scale_b: float) -> Any:
    return call("multiply", call("tanh", call("multiply", x, scale_a)), scale_b)


@lowers("tanh_shrink")
def tanh_shrink(call: Builder, x: Value) -> Any:
    return call("subtract", x, call("tanh", x))


@lowers("hardshrink")
def hardshrink(call: Builder, x: Value, *, threshold: float = 0.5) -> Any:
    return call("where", call("greater", call("abs", x), threshold), x, 0)


@lowers("softshrink")
def softshrink(call: Builder, x: Value, *, threshold: float = 0.5) -> Any:
    return call("subtract", x, call("clip", x, -threshold, threshold))


@lowers("thresholded_relu")
def thresholded_relu(call: Builder, x: Value, *, threshold: float = 1, value: float = 0) -> Any:
    return call("where", call("greater", x, threshold), x, value)
