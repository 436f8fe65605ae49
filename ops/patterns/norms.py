"""Norms, softmax and global pooling that exporters write in pieces."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opreg.dtypes import is_inexact
from opreg.graph import Builder, Value
from opreg.layouts import Shape
from opreg.ops.patterns.common import PART, SPELLING, WHOLE, Find, meant, replaces


def _standardised(prepare: Callable[..., Any]) -> Iterator[Find]:
    """`y / sqrt(mean(y * y) + epsilon)`, where `prepare` makes `y` of `x`."""
    for outer, root in (("divide", "sqrt"), ("multiply", "rsqrt")):
        yield _over_root_mean_square(prepare, outer, root)


def _over_root_mean_square(prepare: Callable[..., Any], outer: str, root: str) -> Find:
    def find(call: Any, x: Any, *, axes: Any, epsilon: Any) -> Any:
        y = prepare(call, x, axes)
        mean = call("reduce_mean", call("square", y), axes, True)
        return call(outer, y, call(root, call("add", mean, epsilon)))

    return find


def _over_last_axes(call: Builder, op: str, x: Value, axes: Shape, epsilon: Any) -> Value:
    """Other axes are made the last by views: the channels of an NHWC image lie last as it is."""
    meant(is_inexact(x.dtype) and axes)
    perm = (*(axis for axis in range(x.ndim) if axis not in axes), *sorted(axes))
    if list(perm) == sorted(perm):
        return call(op, x, epsilon=epsilon, axis=-len(axes))
    out = call(op, call("transpose", x, perm), epsilon=epsilon, axis=-len(axes))
    return call("transpose", out, np.argsort(perm).tolist())


def _centred(call: Any, x: Any, axes: Any) -> Any:
    return call("subtract", x, call("reduce_mean", x, axes, True))


@replaces(*_standardised(_centred), priority=WHOLE + 1)
def _layer_norm(call: Builder, x: Value, *, axes: Shape, epsilon: Any) -> Any:
    return _over_last_axes(call, "layer_norm", x, axes, epsilon)


@replaces(*_standardised(lambda call, x, axes: x))
def _rms_norm(call: Builder, x: Value, *, axes: Shape, epsilon: Any) -> Any:
    return _over_last_axes(call, "rms_norm", x, axes, epsilon)


def _register_affine(op: str) -> None:
    @replaces(lambda call, x, scale, **attrs: call("multiply", call(op, x, **attrs), scale))
    def _scale_into_norm(call: Builder, x: Value, scale: Value, **attrs: Any) -> Any:
        meant(_covers(scale, x, attrs["axis"]))
        return call(op, x, scale, **attrs)


def _covers(weight: Value, x: Value, axis: int) -> bool:
    return weight.dtype == x.dtype and weight.sizes == x.sizes[axis:]


@replaces(
    lambda call, x, bias, scale=None, **attrs: call(
        "add", call("layer_norm", x, scale, **attrs), bias
    )
)
def _bias_into_norm(call: Builder, x: Value, bias: Value, scale: Any, **attrs: Any) -> Any:
    meant(_covers(bias, x, attrs["axis"]))
    return call("layer_norm", x, scale, bias, **attrs)


def _register_widened(op: str) -> None:
    def widened(call: Any, x: Any, *, dtype: Any, **attrs: Any) -> Any:
        return call("cast", call(op, call("cast", x, np.float32), **attrs), dtype)

    @replaces(widened, priority=WHOLE + 2)
    def _without_casts(call: Builder, x: Value, *, dtype: Any, **attrs: Any) -> Any:
        """The op works in float32 anyway, and rounds once."""
        meant(dtype == x.dtype and is_inexact(dtype) and dtype.itemsize == 2)
        return call(op, x, **attrs)


for _op in ("layer_norm", "rms_norm"):
    _register_affine(_op)
for _op in ("layer_norm", "rms_norm", "softmax"):
    _register_widened(_op)


def _instance_norm_of_groups(
    call: Any, x: Any, scale: Any, bias: Any, *, groups: Any, shape: Any, epsilon: Any
) -> Any:
    out = call("instance_norm", call("reshape", x, groups), scale, bias, epsilon)
    return call("reshape", out, shape)


@replaces(_instance_norm_of_groups)
def _group_norm(
    call: Builder, x: Value, scale: Value, bias: Value, *, groups: Any, shape: Any, epsilon: Any
) -> Any:
    """Which leaves an image in the layout of its convolutions."""
    meant(x.ndim > 2 and scale.is_constant and bias.is_constant)
    meant(call.decide(_changes_nothing, scale, bias) and x.sizes[1] % scale.size == 0)
    meant(call("reshape", x, groups).sizes[0] == x.sizes[0])
    meant(call("reshape", x, shape).sizes == x.sizes)
    return call("group_norm", x, epsilon=epsilon, groups=scale.size)


def _changes_nothing(scale: np.ndarray, bias: np.ndarray) -> bool:
    return bool(np.all(scale == 1) and np.all(bias == 0))


def _softmax_in_pieces(call: Any, x: Any, *, axes: Any) -> Any:
    powers = call("exp", call("subtract", x, call("reduce_max", x, axes, True)))
    return call("divide", powers, call("reduce_sum", powers, axes, True))


@replaces(_softmax_in_pieces, priority=SPELLING)
def _softmax(call: Builder, x: Value, *, axes: Shape) -> Any:
    meant(len(axes) == 1)
    return call("softmax", x, axes[0])


def _log_softmax_in_pieces(call: Any, x: Any, *, axes: Any) -> Any:
    shifted = call("subtract", x, call("reduce_max", x, axes, True))
    total = call("reduce_sum", call("exp", shifted), axes, True)
    return call("subtract", shifted, call("log", total))


@replaces(_log_softmax_in_pieces, priority=SPELLING)
def _log_softmax(call: Builder, x: Value, *, axes: Shape) -> Any:
    meant(len(axes) == 1)
    return call("log_softmax", x, axes[0])


@replaces(lambda call, x, *, axes, keepdims: call("reduce_mean", x, axes, keepdims), priority=PART)
def _global_pooling(call: Builder, x: Value, *, axes: Shape, keepdims: bool) -> Any:
    """The squeeze of a squeeze-excite block, which then stays in its convolutions' layout."""
    meant(x.ndim == 4 and sorted(axes) == [2, 3] and is_inexact(x.dtype))
    meant(x.sizes[2] * x.sizes[3] > 0)
    pooled = call("pool2d", x, 1, pooling_type="avg", global_pooling=True)
    return pooled if keepdims else call("reshape", pooled, x.sizes[:2])
