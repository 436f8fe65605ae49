"""Arithmetic, logic, activations and casts."""

from functools import partial, reduce
from typing import Any

import numpy as np

from opreg.dtypes import is_inexact
from opreg.errors import Declined
from opreg.graph import Builder, Value
from opreg.graph.idioms import as_type, decided, filled
from opreg.onnx.table import register_lowering as lowers
from opreg.onnx.weights import dtype_of

_UNARY = {
    "Abs": "abs",
    "Atan": "atan",
    "BitwiseNot": "bitwise_not",
    "Ceil": "ceil",
    "Cos": "cos",
    "Erf": "erf",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "HardSwish": "hard_swish",
    "IsNaN": "isnan",
    "Log": "log",
    "Log1p": "log1p",
    "Mish": "mish",
    "Neg": "negative",
    "Not": "logical_not",
    "Reciprocal": "reciprocal",
    "Round": "round",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Sin": "sin",
    "Softplus": "softplus",
    "Softsign": "softsign",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}
_BINARY = {
    "Add": "add",
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Or": "logical_or",
    "Sub": "subtract",
    "Xor": "logical_xor",
}
_VARIADIC = {"Max": "maximum", "Min": "minimum", "Sum": "add"}


def _register(op_type: str, op: str) -> None:
    if op_type in _UNARY:
        lowers(op_type)(lambda call, x: call(op, x))
    elif op_type in _BINARY:
        lowers(op_type)(lambda call, x, y: call(op, x, y))
    else:
        lowers(op_type)(lambda call, x, *others: reduce(partial(call, op), others, x))


for _names in (_UNARY | _BINARY | _VARIADIC).items():
    _register(*_names)


@lowers("Mean")
def mean(call: Builder, *terms: Value) -> Any:
    return call("divide", reduce(partial(call, "add"), terms), len(terms))


@lowers("Div")
def div(call: Builder, x: Value, y: Value) -> Any:
    return call("divide" if is_inexact(x.dtype) else "trunc_divide", x, y)


@lowers("Mod")
def mod(call: Builder, x: Value, y: Value, *, fmod: int = 0) -> Any:
    return call("fmod" if fmod else "remainder", x, y)


@lowers("BitShift")
def bit_shift(call: Builder, x: Value, y: Value, *, direction: str) -> Any:
    bits = 8 * x.dtype.itemsize
    fits = call("logical_and", call("greater_equal", y, 0), call("less", y, bits))
    powers = call.constant((np.uint64(1) << np.arange(bits, dtype=np.uint64)).astype(x.dtype))
    factor = call("gather", powers, as_type(call, call("where", fits, y, 0), np.int64))
    if {"LEFT": True, "RIGHT": False}[direction]:
        return call("where", fits, call("multiply", x, factor), 0)
    # Ones enter a negative number where zeros enter its complement.
    signs = call("negative", as_type(call, call("less", x, 0), x.dtype))
    shifted = call("trunc_divide", call("bitwise_xor", x, signs), factor)
    return call("bitwise_xor", call("where", fits, shifted, 0), signs)


@lowers("Pow")
def power(call: Builder, x: Value, y: Value) -> Any:
    dtype = np.float64 if is_inexact(y.dtype) and not is_inexact(x.dtype) else x.dtype
    return as_type(call, call("pow", as_type(call, x, dtype), as_type(call, y, dtype)), x.dtype)


@lowers("Clip")
def clip(call: Builder, x: Value, min: Any = None, max: Any = None) -> Any:
    if min is None:
        return x if max is None else call("minimum", x, max)
    return call("maximum", x, min) if max is None else call("clip", x, min, max)


@lowers("Where")
def where(call: Builder, condition: Value, x: Value, y: Value) -> Any:
    return call("where", condition, x, y)


@lowers("IsInf")
def is_inf(call: Builder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    if detect_negative and detect_positive:
        return call("isinf", x)
    if detect_negative or detect_positive:
        return call("equal", x, np.inf if detect_positive else -np.inf)
    return filled(call, x.sizes, False, bool)


@lowers("Relu")
def relu(call: Builder, x: Value) -> Any:
    return call("relu", x) if is_inexact(x.dtype) else call("maximum", x, 0)


@lowers("LeakyRelu")
def leaky_relu(call: Builder, x: Value, *, alpha: float = 0.01) -> Any:
    return call("leaky_relu", x, alpha)


@lowers("PRelu")
def prelu(call: Builder, x: Value, slope: Value) -> Any:
    if is_inexact(x.dtype):
        return call("prelu", x, slope)
    return call("where", call("less", x, 0), call("multiply", x, slope), x)


@lowers("Elu")
def elu(call: Builder, x: Value, *, alpha: float = 1.0) -> Any:
    return call("elu", x, alpha)


@lowers("Selu")
def selu(call: Builder, x: Value, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Any:
    return call("selu", x, gamma, alpha)


@lowers("HardSigmoid")
def hard_sigmoid(call: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return call("hard_sigmoid", x, alpha, beta)


@lowers("Swish")
def swish(call: Builder, x: Value, *, alpha: float = 1.0) -> Any:
    if alpha == 1:
        return call("swish", x)
    return call("multiply", x, call("sigmoid", call("multiply", x, alpha)))


@lowers("Gelu")
def gelu(call: Builder, x: Value, *, approximate: str = "none") -> Any:
    return call({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x)


@lowers("Cast")
def cast(call: Builder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    """The other attributes are for floats of 8 bits, which `dtype_of` refuses."""
    return as_type(call, x, dtype_of(to))


@lowers("CastLike")
def cast_like(
    call: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Any:
    return as_type(call, x, like.dtype)


@lowers("Dropout")
def dropout(
    call: Builder,
    x: Value,
    ratio: Any = None,
    training_mode: Value | None = None,
    *,
    seed: int = 0,
    outputs: int,
) -> Any:
    if decided(call, training_mode) == (True,) and decided(call, ratio) != (0,):
        raise Declined("in training mode it draws random numbers")
    return (x, filled(call, x.sizes, True, bool)) if outputs > 1 else x
