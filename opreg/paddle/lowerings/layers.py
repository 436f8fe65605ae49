"""Products, norms, softmax and attention."""

from typing import Any

import numpy as np

from opreg.dtypes import is_inexact
from opreg.errors import Declined
from opreg.graph import Builder, Value
from opreg.graph.einsum import einsum
from opreg.graph.idioms import Ints, along, filled, moments, product
from opreg.paddle.lowerings.common import channels_first, is_channels_last
from opreg.paddle.lowerings.elementwise import scale
from opreg.paddle.lowerings.shapes import flatten, to_matrix
from opreg.paddle.table import register_lowering as lowers

_SWAP_HEADS = (0, 2, 1, 3)


@lowers("matmul", "bmm", "mv")
def matmul(
    call: Builder,
    x: Value,
    y: Value,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1,
) -> Any:
    def turned(each: Value, is_wanted: bool) -> Value:
        *batch, rows, columns = range(max(each.ndim, 2))
        is_turned = is_wanted and each.ndim > 1
        return call("transpose", each, (*batch, columns, rows)) if is_turned else each

    if is_inexact(x.dtype):
        return scale(call, call("matmul", x, y, transpose_x, transpose_y), alpha)
    return scale(call, product(call, turned(x, transpose_x), turned(y, transpose_y)), alpha)


@lowers("mul")
def mul(
    call: Builder, x: Value, y: Value, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1
) -> Any:
    left, right = to_matrix(call, x, axis=x_num_col_dims), to_matrix(call, y, axis=y_num_col_dims)
    shape = *x.sizes[:x_num_col_dims], *y.sizes[y_num_col_dims:]
    return call("reshape", product(call, left, right), shape)


@lowers("linear_v2")
def linear(
    call: Builder, x: Value, weight: Value, bias: Value, *, transpose_weight: bool = False
) -> Any:
    return call("add", matmul(call, x, weight, transpose_y=transpose_weight), bias)


@lowers("addmm")
def addmm(
    call: Builder, input: Value, x: Value, y: Value, *, beta: float = 1, alpha: float = 1
) -> Any:
    return call("add", matmul(call, x, y, alpha=alpha), scale(call, input, beta))


@lowers("dot")
def dot(call: Builder, x: Value, y: Value) -> Any:
    return call("reduce_sum", call("multiply", x, y), -1)


@lowers("inverse")
def inverse(call: Builder, x: Value) -> Any:
    if not x.is_constant:
        raise Declined("its matrix is not a constant")
    return call.folded(np.linalg.inv, x)


@lowers("einsum")
def einsum_(call: Builder, inputs: list[Value], *, equation: str) -> Any:
    return einsum(call, *inputs, equation=equation)


@lowers("softmax")
def softmax(call: Builder, x: Value, *, axis: int = -1) -> Any:
    return call("softmax", x, axis)


@lowers("log_softmax")
def log_softmax(call: Builder, x: Value, *, axis: int = -1) -> Any:
    return call("log_softmax", x, axis)


@lowers("fused_softmax_mask_upper_triangle")
def causal_softmax(call: Builder, x: Value) -> Any:
    mask = call("trilu", filled(call, x.sizes[-2:], -np.inf, x.dtype), 1)
    return call("softmax", call("add", x, mask), -1)


@lowers("flash_attn")
def flash_attn(
    call: Builder,
    query: Value,
    key: Value,
    value: Value,
    seed: Any = None,
    mask: Value | None = None,
    *,
    causal: bool = False,
) -> Any:
    heads = (call("transpose", each, _SWAP_HEADS) for each in (query, key, value))
    out = call("attention", *heads, mask, causal=causal, alignment="bottom_right")
    return call("transpose", out, _SWAP_HEADS)


@lowers("batch_norm", "sync_batch_norm")
def batch_norm(
    call: Builder,
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> Any:
    def normalize(x: Value) -> Any:
        rows = x if x.ndim <= 4 else flatten(call, x, start_axis=2)
        statistics = mean, variance
        if trainable_statistics and not use_global_stats:
            statistics = moments(call, rows, [0, *range(2, rows.ndim)], False)
        out = call("batch_norm", rows, *statistics, scale, bias, epsilon)
        return out if rows is x else call("reshape", out, x.sizes)

    return channels_first(call, x, data_format, normalize)


@lowers("affine_channel")
def affine_channel(
    call: Builder, x: Value, scale: Value, bias: Value, *, data_format: str = "NCHW"
) -> Any:
    axis = -1 if is_channels_last(data_format) else 1
    scaled = call("multiply", x, along(call, scale, axis, x.ndim))
    return call("add", scaled, along(call, bias, axis, x.ndim))


@lowers("layer_norm")
def layer_norm(
    call: Builder,
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> Any:
    shape = x.sizes[begin_norm_axis:]  # which the file has flattened
    weights = (call("reshape", w, shape) if w and len(shape) > 1 else w for w in (scale, bias))
    return call("layer_norm", x, *weights, epsilon, begin_norm_axis)


@lowers("rms_norm")
def rms_norm(
    call: Builder, x: Value, scale: Value | None, *, normalized_shape: Ints, epsilon: float
) -> Any:
    return call("rms_norm", x, scale, epsilon, -(len(normalized_shape) or 1))


@lowers("group_norm")
def group_norm(
    call: Builder,
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
) -> Any:
    def normalize(x: Value) -> Any:
        rows = x if x.ndim > 2 else call("reshape", x, (*x.sizes, 1))
        out = call("group_norm", rows, scale, bias, epsilon, groups)
        return out if rows is x else call("reshape", out, x.sizes)

    return channels_first(call, x, data_format, normalize)


@lowers("instance_norm")
def instance_norm(
    call: Builder,
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
) -> Any:
    return call("instance_norm", x, scale, bias, epsilon)
