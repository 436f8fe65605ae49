"""Products, norms and attention."""

import operator
from math import prod
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from opreg.dtypes import sum_dtype
from opreg.graph import Builder, Value
from opreg.torch.lowerings.common import aten, cast, each_axis, lowers, require
from opreg.torch.symbols import Example


@lowers("linear")
def _linear(
    call: Builder, input: Value, weight: Value, bias: Value | None = None, *, result: Example
) -> Any:
    x, weight, bias = (cast(call, each, result.dtype) for each in (input, weight, bias))
    is_row = bias is None or (bias.ndim == 1 and bias.sizes[0] == weight.sizes[0])
    if weight.ndim == 2 and is_row and (weight.is_constant or call.has_users_kernels):
        return call("linear", x, call("transpose", weight, (1, 0)), bias)
    out = call("matmul", x, weight, transpose_y=True)  # which reads the weight as it lies
    return call("add", out, bias) if bias else out


@lowers("matmul", "mm", "bmm", "mv", "dot", operator.matmul)
def _matmul(call: Builder, input: Value, other: Value, *, result: Example) -> Any:
    return call("matmul", cast(call, input, result.dtype), cast(call, other, result.dtype))


@lowers("addmm", "baddbmm")
def _addmm(
    call: Builder, input: Value, mat1: Value, mat2: Value,
    *, beta: Any = 1, alpha: Any = 1, result: Example,
) -> Any:  # fmt: skip
    out = call("multiply", _matmul(call, mat1, mat2, result=result), alpha)
    return (
        call("add", out, call("multiply", cast(call, input, result.dtype), beta)) if beta else out
    )


def _register_softmax(op: str) -> None:
    @lowers(op, getattr(aten, f"_{op}"))
    def lower(
        call: Builder, input: Value, dim: Any = None, _stacklevel: Any = 0, dtype: Any = None,
        *, result: Example,
    ) -> Any:  # fmt: skip
        require(dim is not None, "it leaves torch to guess the axis")
        return call(op, cast(call, input, result.dtype), dim)


_register_softmax("softmax")
_register_softmax("log_softmax")


def _for_norm(call: Builder, dtype: np.dtype[Any], x: Value, *weights: Value | None) -> list[Any]:
    """A norm's weights may stay in float32."""
    kept = [w if w and w.dtype == np.float32 else cast(call, w, dtype) for w in weights]
    return [cast(call, x, dtype), *kept]


@lowers("layer_norm")
def _layer_norm(
    call: Builder, input: Value, normalized_shape: Any, weight: Value | None = None,
    bias: Value | None = None, eps: Any = 1e-5, cudnn_enable: bool = True, *, result: Example,
) -> Any:  # fmt: skip
    inputs = _for_norm(call, result.dtype, input, weight, bias)
    return call("layer_norm", *inputs, eps, -len(each_axis(normalized_shape, 1)))


@lowers("rms_norm")
def _rms_norm(
    call: Builder, input: Value, normalized_shape: Any, weight: Value | None = None,
    eps: Any = None, *, result: Example,
) -> Any:  # fmt: skip
    epsilon = float(np.finfo(sum_dtype(result.dtype)).eps) if eps is None else eps
    inputs = _for_norm(call, result.dtype, input, weight)
    return call("rms_norm", *inputs, epsilon, -len(each_axis(normalized_shape, 1)))


@lowers("group_norm")
def _group_norm(
    call: Builder, input: Value, num_groups: int, weight: Value | None = None,
    bias: Value | None = None, eps: Any = 1e-5, cudnn_enabled: bool = True, *, result: Example,
) -> Any:  # fmt: skip
    x, *weights = _for_norm(call, result.dtype, input, weight, bias)
    if x.ndim > 2:
        return call("group_norm", x, *weights, eps, num_groups)
    out = call("group_norm", call("reshape", x, (*x.sizes, 1)), *weights, eps, num_groups)
    return call("reshape", out, x.sizes)


@lowers(functional.batch_norm)
def _batch_norm(
    call: Builder, input: Value, running_mean: Value | None, running_var: Value | None,
    weight: Value | None = None, bias: Value | None = None, training: bool = False,
    momentum: Any = 0.1, eps: Any = 1e-5,
) -> Any:  # fmt: skip
    if training:
        require(running_mean is None and running_var is None, "it updates running statistics")
        return _by_batch_statistics(call, input, weight, bias, eps)
    if input.ndim <= 4:
        return call("batch_norm", input, running_mean, running_var, weight, bias, eps)
    flat = call("reshape", input, (*input.sizes[:3], prod(input.sizes[3:])))
    out = call("batch_norm", flat, running_mean, running_var, weight, bias, eps)
    return call("reshape", out, input.sizes)


def _by_batch_statistics(call: Builder, x: Value, weight: Any, bias: Any, eps: Any) -> Value:
    """Which is also how networks without norms standardise their filters."""
    perm = (1, 0, *range(2, x.ndim))
    channels = call("transpose", x, perm)
    out = call("instance_norm", call("reshape", channels, (1, x.sizes[1], -1)), weight, bias, eps)
    return call("transpose", call("reshape", out, channels.sizes), perm)


@lowers(aten.batch_norm)
def _aten_batch_norm(
    call: Builder, input: Value, weight: Any, bias: Any, mean: Any, variance: Any, training: bool,
    momentum: Any, eps: Any, cudnn_enabled: bool,
) -> Any:  # fmt: skip
    return _batch_norm(call, input, mean, variance, weight, bias, training, eps=eps)


@lowers(aten._native_batch_norm_legit_no_training)
def _core_batch_norm(
    call: Builder, input: Value, weight: Any, bias: Any, mean: Any, variance: Any, momentum: Any,
    eps: Any,
) -> Any:  # fmt: skip
    nothing = call.constant((), input.dtype)
    return _batch_norm(call, input, mean, variance, weight, bias, eps=eps), nothing, nothing


@lowers(aten.instance_norm)
def _instance_norm(
    call: Builder, input: Value, weight: Any, bias: Any, mean: Any, variance: Any,
    use_input_stats: bool, momentum: Any, eps: Any, cudnn_enabled: bool,
) -> Any:  # fmt: skip
    if not use_input_stats:
        return _batch_norm(call, input, mean, variance, weight, bias, eps=eps)
    require(mean is None and variance is None, "it updates running statistics")
    return call("instance_norm", input, weight, bias, eps)


def _with_heads(call: Builder, x: Value, leading: tuple[Any, ...]) -> Value:
    """As `[batch, heads, rows, columns]`, where the axes `leading` together are the batch."""
    inner = (1,) * (3 - x.ndim) + x.sizes[-3:]
    if leading and not (len(leading) == x.ndim - 3 == 1 and x.sizes[0] == leading[0]):
        x = call("expand", x, (*leading, *inner))
    return x if x.ndim == 4 else call("reshape", x, (prod(leading), *inner))


@lowers("scaled_dot_product_attention")
def _attention(
    call: Builder, query: Value, key: Value, value: Value, attn_mask: Value | None = None,
    dropout_p: Any = 0.0, is_causal: Any = False, *, scale: Any = None, enable_gqa: bool = False,
    result: Example,
) -> Any:  # fmt: skip
    require(not dropout_p, "opreg has no random numbers")
    given = [cast(call, each, result.dtype) for each in (query, key, value)]
    widest = max(given, key=lambda x: (x.ndim, prod(x.spec.shape[:-3])))
    leading, mask = widest.sizes[:-3], attn_mask
    is_autocast = torch.is_autocast_enabled(result.device.type) or query.dtype != result.dtype
    if mask and mask.dtype != bool and is_autocast:  # else torch adds a float32 mask unrounded
        mask = cast(call, mask, result.dtype)
    if mask and widest.ndim > 4:
        mask = _with_heads(call, mask, leading)
    heads = [_with_heads(call, each, leading) for each in given]
    out = call("attention", *heads, mask, scale=scale, causal=bool(is_causal))
    if widest.ndim == 4:
        return out
    return call("reshape", out, (*leading, *out.sizes[1:])[-widest.ndim :])
