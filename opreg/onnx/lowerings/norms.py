"""Norms and softmax."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from opreg.graph import Builder, Value
from opreg.graph.idioms import along, as_type, counting, from_front, moments
from opreg.onnx.lowerings.shapes import flatten
from opreg.onnx.table import register_lowering as lowers
from opreg.onnx.weights import dtype_of
from opreg.ops.composing import widened


def _register(op_type: str, along_axis: Callable[[Builder, Value, int], Any]) -> None:
    @lowers(op_type)
    def over_all_later_axes(call: Builder, x: Value, *, axis: int = 1) -> Any:
        if from_front(axis, x.ndim) == x.ndim - 1:
            return along_axis(call, x, -1)
        return call("reshape", along_axis(call, flatten(call, x, axis=axis), -1), x.sizes)

    @lowers(op_type, since=13)
    def over_one_axis(call: Builder, x: Value, *, axis: int = -1) -> Any:
        return along_axis(call, x, axis)


def _hardmax(call: Builder, x: Value, axis: int) -> Any:
    places = along(call, counting(call, x.sizes[axis]), axis, x.ndim)
    return call("cast", call("equal", call("argmax", x, axis, True), places), x.dtype)


_register("Softmax", lambda call, x, axis: call("softmax", x, axis))
_register("LogSoftmax", lambda call, x, axis: call("log_softmax", x, axis))
_register("Hardmax", _hardmax)


@lowers("BatchNormalization")
def batch_normalization(
    call: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    if x.ndim == 1 or not spatial:
        rows = call("reshape", x, (x.sizes[0], prod(x.sizes[1:])))
    else:
        rows = x if x.ndim <= 4 else call("reshape", x, (*x.sizes[:2], prod(x.sizes[2:])))
    used, running = (mean, variance), []
    if training_mode:
        used = moments(call, as_type(call, rows, mean.dtype), [0, *range(2, rows.ndim)], False)
        running = [
            call("add", call("multiply", old, momentum), call("multiply", new, 1 - momentum))
            for old, new in zip((mean, variance), used, strict=True)
        ]
    vectors = [
        each if each.ndim == 1 else call("reshape", each, -1) for each in (*used, scale, bias)
    ]
    vectors = [v if v.dtype == x.dtype else as_type(call, v, np.float32) for v in vectors]
    out = call("batch_norm", rows, *vectors, epsilon)
    return out if rows is x else call("reshape", out, x.sizes), *running


def _fits(weight: Value | None, x: Value, axis: int) -> bool:
    """Whether a norm takes it, and need not leave it to broadcasting."""
    if weight is None or weight.dtype not in (x.dtype, np.float32):
        return weight is None
    is_last = weight.ndim == 1 and from_front(axis, x.ndim) == x.ndim - 1
    return weight.sizes[0] != 1 if is_last else weight.sizes == x.sizes[axis:]


@lowers("LayerNormalization")
def layer_normalization(
    call: Builder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int = 1,
) -> Any:
    if _fits(scale, x, axis) and _fits(bias, x, axis):
        out = call("layer_norm", x, scale, bias, epsilon, axis)
    else:
        out = call("multiply", call("layer_norm", x, epsilon=epsilon, axis=axis), scale)
        out = call("add", out, bias) if bias else out
    if outputs == 1:
        return out
    axes = list(range(x.ndim))[axis:]
    mean, variance = moments(call, as_type(call, x, dtype_of(stash_type)), axes, True)
    return out, mean, call("rsqrt", call("add", variance, epsilon))


@lowers("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    call: Builder,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    if scale.dtype == x.dtype and _fits(scale, x, axis):
        return call("rms_norm", x, scale, epsilon, axis)
    unit = call("rms_norm", x, epsilon=epsilon, axis=axis)
    return call("multiply", as_type(call, unit, scale.dtype), scale)


@lowers("InstanceNormalization")
def instance_normalization(
    call: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Any:
    return call("instance_norm", x, scale, bias, epsilon)


@lowers("GroupNormalization")
def with_weights_per_group(
    call: Builder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Any:
    shape = num_groups, int(x.sizes[1]) // num_groups
    weights = (call("expand", along(call, each, 0, 2), shape) for each in (scale, bias))
    return call("group_norm", x, *(call("reshape", w, -1) for w in weights), epsilon, num_groups)


@lowers("GroupNormalization", since=21)
def group_normalization(
    call: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    return call("group_norm", x, scale, bias, epsilon, num_groups)


@lowers("LRN")
def lrn(
    call: Builder,
    x: Value,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Any:
    wide = widened(call, x)
    planes = call("reshape", call("square", wide), (x.sizes[0], 1, x.sizes[1], prod(x.sizes[2:])))
    paddings = (size - 1) // 2, size // 2, 0, 0
    means = call("pool2d", planes, (size, 1), 1, paddings, exclusive=False, pooling_type="avg")
    base = call("add", call("multiply", call("reshape", means, x.sizes), alpha), bias)
    return as_type(call, call("multiply", wide, call("pow", base, -beta)), x.dtype)
