"""What surrounds a convolution and can go into its weights or its padding."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg import Declined
from opreg.dtypes import sum_dtype
from opreg.graph import Builder, Value, fixed
from opreg.layouts import Shape
from opreg.ops.patterns.common import LAST_RESORT, PART, Find, meant, replaces

Array = np.ndarray
_BIASED = {"conv2d": "fused_conv2d", "fused_conv2d": "fused_conv2d"}


def _gain(variance: Array, scale: Array | None, epsilon: float) -> Array:
    gain = 1 / np.sqrt(variance.astype(np.float64) + epsilon)
    return gain if scale is None else gain * scale.astype(np.float64)


def _offset(mean: Array, gain: Array, shift: Array | None) -> Array:
    return (0 if shift is None else shift.astype(np.float64)) - mean.astype(np.float64) * gain


@np.errstate(over="ignore")
def _scaled_filter(filter: Array, gain: Array, groups: int | None) -> Array:
    """`groups` is given for a transposed convolution, whose output channels are axis 1 of each."""
    gain = gain.astype(wide := sum_dtype(filter.dtype))
    if groups is None:
        scaled = filter.astype(wide, copy=False) * gain.reshape(-1, 1, 1, 1)
    else:
        grouped = filter.astype(wide, copy=False).reshape(groups, -1, *filter.shape[1:])
        scaled = (grouped * gain.reshape(groups, 1, -1, 1, 1)).reshape(filter.shape)
    scaled = scaled.astype(filter.dtype, copy=False)
    if filter.dtype == np.float16 and not np.isfinite(scaled).all():
        raise Declined("its weights would overflow float16")
    return scaled


def _shifted_bias(bias: Array | None, gain: Any, offset: Any, dtype: np.dtype[Any]) -> Array:
    shifted = offset if bias is None else bias.astype(np.float64) * gain + offset
    return np.asarray(shifted).astype(dtype)


def _per_channel(values: Array, channels: int) -> Array:
    return np.broadcast_to(values.astype(np.float64).ravel(), channels).copy()


def _register(op: str) -> None:
    is_transposed = op == "conv2d_transpose"

    def convolved(call: Any, x: Any, filter: Any, bias: Any, attrs: Any) -> Any:
        named = {"activation": None} if op == "fused_conv2d" else {}
        inputs = (x, filter) if op == "conv2d" else (x, filter, bias)
        return call(op, *inputs, data_format="NCHW", **named, **attrs)

    def channels(filter: Value, attrs: Any) -> int:
        return filter.shape[1] * fixed(attrs["groups"]) if is_transposed else filter.shape[0]

    def affine(
        call: Builder, x: Value, filter: Value, bias: Any, gain: Any, offset: Any, attrs: Any
    ) -> Any:
        """`convolved(...) * gain + offset`. Either may be None."""
        meant(all(each is None or each.is_constant for each in (filter, bias)))
        if gain:
            groups = fixed(attrs["groups"]) if is_transposed else None
            filter = call.folded(_scaled_filter, filter, gain, groups)
        if bias or offset:
            # A float32 bias keeps the precision that a batch norm in 16 bits works in.
            is_wide = gain and not is_transposed and not call.has_users_kernels
            dtype = sum_dtype(x.dtype) if is_wide else bias.dtype if bias else x.dtype
            bias = call.folded(_shifted_bias, bias, gain or 1, offset or 0, dtype)
        return call(_BIASED.get(op, op), x, filter, bias, **attrs)

    def normalised(
        call: Any, x: Any, filter: Any, mean: Any, variance: Any, bias: Any = None,
        scale: Any = None, shift: Any = None, *, epsilon: Any, **attrs: Any,
    ) -> Any:  # fmt: skip
        out = convolved(call, x, filter, bias, attrs)
        return call("batch_norm", out, mean, variance, scale, shift, epsilon)

    @replaces(normalised, priority=PART)
    def _batch_norm_into_weights(
        call: Builder, x: Value, filter: Value, mean: Value, variance: Value, bias: Any = None,
        scale: Any = None, shift: Any = None, *, epsilon: float, **attrs: Any,
    ) -> Any:  # fmt: skip
        meant(all(each is None or each.is_constant for each in (mean, variance, scale, shift)))
        gain = call.folded(_gain, variance, scale, epsilon)
        return affine(call, x, filter, bias, gain, call.folded(_offset, mean, gain, shift), attrs)

    def followed_by(name: str) -> Find:
        return lambda call, x, filter, other, bias=None, **attrs: call(
            name, convolved(call, x, filter, bias, attrs), other
        )

    def along_channels(call: Builder, other: Value, filter: Value, attrs: Any) -> Value:
        meant(other.is_constant and filter.is_constant and other.dtype == filter.dtype)
        count = channels(filter, attrs)
        meant(other.size == 1 or (other.size == count and other.shape[-3:] == (count, 1, 1)))
        return call.folded(_per_channel, other, count)

    @replaces(followed_by("add"), priority=PART)
    def _sum_into_bias(
        call: Builder, x: Value, filter: Value, other: Value, bias: Any = None, **attrs: Any
    ) -> Any:
        offset = along_channels(call, other, filter, attrs)
        return affine(call, x, filter, bias, None, offset, attrs)

    @replaces(followed_by("multiply"), priority=PART)
    def _factor_into_weights(
        call: Builder, x: Value, filter: Value, other: Value, bias: Any = None, **attrs: Any
    ) -> Any:
        gain = along_channels(call, other, filter, attrs)
        meant(np.isfinite(call.decide(np.sum, gain)))
        return affine(call, x, filter, bias, gain, None, attrs)

    if not is_transposed:
        _register_padding(op, convolved)


def _register_padding(op: str, convolved: Callable[..., Any]) -> None:
    def padded(
        call: Any, x: Any, filter: Any, bias: Any = None, *, added: Any, axes: Any, **attrs: Any
    ) -> Any:
        return convolved(call, call("pad", x, added, axes=axes), filter, bias, attrs)

    @replaces(padded, priority=PART)
    def _zeros_into_padding(
        call: Builder,
        x: Value,
        filter: Value,
        bias: Any = None,
        *,
        added: Shape,
        axes: Any,
        **attrs: Any,
    ) -> Any:
        meant(len(added) == 8 and not any(added[:4]) and all(each >= 0 for each in added[4:]))
        meant(attrs["padding_algorithm"] == "EXPLICIT" and not np.any(fixed(attrs["paddings"])))
        return call("fused_conv2d", x, filter, bias, **attrs | {"paddings": tuple(added[4:])})


for _op in ("conv2d", "fused_conv2d", "conv2d_transpose"):
    _register(_op)


def _spread(values: Array, rank: int, dtype: np.dtype[Any]) -> Array:
    return values.astype(dtype).reshape(-1, *[1] * (rank - 2))


@replaces(
    lambda call, x, mean, variance, scale=None, shift=None, *, epsilon: call(
        "batch_norm", x, mean, variance, scale, shift, epsilon
    ),
    priority=LAST_RESORT,
)
def _batch_norm_as_arithmetic(
    call: Builder, x: Value, mean: Value, variance: Value, scale: Any, shift: Any, *, epsilon: float
) -> Any:
    """Which fuses with its neighbours. The mean comes off first, so that nothing cancels."""
    meant(all(each is None or each.is_constant for each in (mean, variance, scale, shift)))
    meant(not call.has_users_kernels)
    gain, wide = call.folded(_gain, variance, scale, epsilon), sum_dtype(x.dtype)
    mean, gain, shift = (v and call.folded(_spread, v, x.ndim, wide) for v in (mean, gain, shift))
    scaled = call("multiply", call("subtract", x, mean), gain)
    shifted = call("add", scaled, shift) if shift else scaled
    return shifted if wide == x.dtype else call("cast", shifted, x.dtype)
