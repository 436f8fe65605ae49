"""Arithmetic, comparisons, activations and casts."""

import math
import operator
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from opreg.dtypes import is_inexact, sum_dtype
from opreg.graph import Builder, Size, Value
from opreg.graph.sizes import examples, fixed
from opreg.torch.lowerings.common import as_value, aten, cast, lowers, prims, require
from opreg.torch.symbols import Example
from opreg.torch.tensors import DTYPES

_ON_BOOLS = {
    **dict.fromkeys(("add", "bitwise_or"), "logical_or"),
    **dict.fromkeys(("multiply", "bitwise_and"), "logical_and"),
}


def _register_unary(op: str, *targets: Any) -> None:
    @lowers(*targets)
    def lower(call: Builder, input: Value, inplace: bool = False, *, result: Example) -> Any:
        return call(op, input if result.dtype == bool else cast(call, input, result.dtype))


for _op in (
    *("atan", "ceil", "cos", "erf", "exp", "expm1", "floor", "isinf", "isnan", "log", "log1p"),
    *("logical_not", "mish", "reciprocal", "relu6", "round", "rsqrt", "selu", "sigmoid"),
    *("sin", "softsign", "sqrt", "square", "tan", "tanh", "trunc"),
):
    _register_unary(_op, _op)
_register_unary("abs", "abs", operator.abs)
_register_unary("bitwise_not", "bitwise_not", operator.invert)
_register_unary("hard_sigmoid", "hardsigmoid")
_register_unary("hard_swish", "hardswish")
_register_unary("negative", "neg", operator.neg)
_register_unary("swish", "silu")


@lowers("relu")
def _relu(call: Builder, input: Value, inplace: bool = False) -> Any:
    return call("relu", input) if is_inexact(input.dtype) else call("maximum", input, 0)


@lowers("sign")
def _sign(call: Builder, input: Value) -> Any:
    """torch's is 0 for NaN."""
    signs = call("sign", input)
    return call("where", call("isnan", input), 0, signs) if is_inexact(input.dtype) else signs


@lowers("leaky_relu")
def _leaky_relu(call: Builder, input: Value, negative_slope: Any = 0.01, inplace: Any = 0) -> Any:
    return call("leaky_relu", input, fixed(negative_slope))


@lowers("gelu")
def _gelu(call: Builder, input: Value, approximate: str = "none") -> Any:
    return call("gelu" if approximate == "none" else "gelu_tanh", input)


@lowers(aten.elu, aten.elu_)
def _elu(
    call: Builder, input: Value, alpha: Any = 1.0, scale: Any = 1, input_scale: Any = 1
) -> Any:
    require(input_scale == 1, "opreg's elu has no input_scale")
    return call("elu", input, alpha) if scale == 1 else call("selu", input, scale, alpha)


@lowers("softplus")
def _softplus(call: Builder, input: Value, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    smooth = call("softplus", input, beta)
    if threshold >= 20 and input.dtype != np.float64:  # past that, the two are equal when rounded
        return smooth
    return call("where", call("greater", call("multiply", input, beta), threshold), input, smooth)


@lowers("prelu")
def _prelu(call: Builder, input: Value, weight: Value, *, result: Example) -> Any:
    slope = call("reshape", weight, (-1, *[1] * (input.ndim - 2)) if input.ndim else ())
    return call("prelu", cast(call, input, result.dtype), cast(call, slope, result.dtype))


@lowers("hardtanh")
def _hardtanh(
    call: Builder, input: Value, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False
) -> Any:
    return call("clip", input, min_val, max_val)


@lowers("clamp", "clip", "clamp_min")
def _clamp(
    call: Builder, input: Value, min: Any = None, max: Any = None, *, result: Example
) -> Any:
    promoted = {_promoted(input, each) for each in (min, max) if type(each) is Value}
    require(is_inexact(result.dtype) or promoted <= {result.dtype}, "its bounds have other types")
    x, low, high = (cast(call, each, result.dtype) for each in (input, min, max))
    if low is None or high is None:
        return call("maximum", x, low) if high is None else call("minimum", x, high)
    return call("clip", x, low, high)


@lowers("clamp_max")
def _clamp_max(call: Builder, input: Value, max: Any, *, result: Example) -> Any:
    return _clamp(call, input, None, max, result=result)


def _holds(dtype: np.dtype[Any], number: Any) -> bool:
    if dtype.kind in "iu":
        return ml_dtypes.iinfo(dtype).min <= number <= ml_dtypes.iinfo(dtype).max
    if sum_dtype(dtype) == dtype or not number or not math.isfinite(number):
        return True
    limits = ml_dtypes.finfo(dtype)
    return float(limits.smallest_normal) <= abs(number) <= float(limits.max)


def _stand_in(x: Any) -> Any:
    if type(x) is not Value:
        return examples(x)
    return torch.empty((1,) * x.ndim, dtype=getattr(torch, x.dtype.name), device="meta")


def _promoted(x: Any, y: Any) -> np.dtype[Any]:
    return DTYPES[torch.result_type(_stand_in(x), _stand_in(y))]


def binary(call: Builder, op: str, x: Any, y: Any, dtype: np.dtype[Any]) -> Value:
    """In `dtype`. As in torch, 16-bit floats meet a wider operand in float32."""
    # An in-place call narrows only its result.
    working = _promoted(x, y) if dtype.kind in "iu" and type(x) is type(y) is Value else dtype
    for each in (x, y):
        if type(each) is Value:
            is_kept = is_inexact(dtype) and (is_inexact(each.dtype) or not each.ndim)
            is_wider = is_kept and each.dtype.itemsize > dtype.itemsize
            working = sum_dtype(dtype) if is_wider else working
        elif not call.decide(_holds, dtype, each):
            require(is_inexact(dtype), f"{each} overflows {dtype}")
            working = sum_dtype(dtype)
    x = cast(call, x, working) if type(y) is Value else as_value(call, x, working)
    out = call(_ON_BOOLS.get(op, op) if dtype.kind == "b" else op, x, cast(call, y, working))
    return out if out.dtype == bool else cast(call, out, dtype)


def _register_binary(op: str, *targets: Any) -> None:
    @lowers(*targets)
    def lower(call: Builder, input: Any, other: Any, *, alpha: Any = 1, result: Example) -> Any:
        if type(alpha) is Size or alpha != 1:
            other = binary(call, "multiply", other, alpha, result.dtype)
        return binary(call, op, input, other, result.dtype)


_register_binary("add", "add", operator.add, operator.iadd)
_register_binary("subtract", "sub", operator.sub, operator.isub)
_register_binary("multiply", "mul", operator.mul, operator.imul)
_register_binary("floor_divide", "floor_divide", operator.floordiv)
_register_binary("remainder", "remainder", operator.mod)
_register_binary("pow", "pow", operator.pow)
_register_binary("bitwise_and", "bitwise_and", operator.and_, operator.iand)
_register_binary("bitwise_or", "bitwise_or", operator.or_, operator.ior)
_register_binary("bitwise_xor", "bitwise_xor", operator.xor)
for _op in ("fmod", "maximum", "minimum", "logical_and", "logical_or", "logical_xor"):
    _register_binary(_op, _op)


@lowers("div", operator.truediv, operator.itruediv)
def _divide(
    call: Builder, input: Any, other: Any, *, rounding_mode: Any = None, result: Example
) -> Any:
    op = f"{rounding_mode}_divide" if rounding_mode else "divide"
    return binary(call, op, input, other, result.dtype)


@lowers(aten.rsub)
def _subtract_from(call: Builder, input: Value, other: Any, *, result: Example) -> Any:
    return binary(call, "subtract", other, input, result.dtype)


def _register_comparison(op: str, name: str) -> None:
    @lowers(name, getattr(operator, name))
    def lower(call: Builder, input: Any, other: Any) -> Any:
        dtype = _promoted(input, other)
        if is_inexact(dtype):
            return call(op, as_value(call, input, dtype), cast(call, other, dtype))
        return binary(call, op, input, other, dtype)


_register_comparison("equal", "eq")
_register_comparison("not_equal", "ne")
_register_comparison("less", "lt")
_register_comparison("less_equal", "le")
_register_comparison("greater", "gt")
_register_comparison("greater_equal", "ge")


@lowers(torch.where, aten.where)
def _where(call: Builder, condition: Value, input: Any, other: Any, *, result: Example) -> Any:
    choices = (as_value(call, each, result.dtype) for each in (input, other))
    return call("where", cast(call, condition, np.dtype(bool)), *choices)


@lowers("masked_fill")
def _masked_fill(call: Builder, input: Value, mask: Value, value: Any, *, result: Example) -> Any:
    return _where(call, mask, value, input, result=result)


@lowers(
    *(Tensor.to, Tensor.type_as, Tensor.contiguous, Tensor.clone, Tensor.detach, torch.clone),
    *(Tensor.half, Tensor.bfloat16, Tensor.float, Tensor.double, Tensor.int, Tensor.long),
    *(Tensor.bool, aten.to, aten._to_copy, aten.contiguous, aten.clone, aten.detach, aten.alias),
    *(aten.lift_fresh, aten.lift_fresh_copy, prims.convert_element_type),
)
def _to(call: Builder, input: Value, *args: Any, result: Example, **kwargs: Any) -> Any:
    return cast(call, input, result.dtype)


@lowers(functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
@lowers(aten.dropout, aten.dropout_, aten.feature_dropout, aten.alpha_dropout)
def _dropout(
    call: Builder, input: Value, p: Any = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    require(not training or not p, "opreg has no random numbers")
    return input
