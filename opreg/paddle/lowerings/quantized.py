"""PaddleSlim's ops. A scale is the magnitude that the largest integer stands for."""

from typing import Any

import numpy as np

from opreg.errors import Declined
from opreg.graph import Builder, Value
from opreg.graph.idioms import along, as_scalar, as_type
from opreg.paddle.table import register_lowering as lowers

_TIES_TO_EVEN, _TIES_AWAY = 0, 1
_SMALLEST_SCALE = 1e-30


def _largest(bit_length: int, qmax: int | None = None) -> int:
    if not 1 < bit_length <= 16 or qmax not in (None, 2 ** (bit_length - 1) - 1):
        raise Declined("it is not for signed integers of 2 to 16 bits")
    return 2 ** (bit_length - 1) - 1


def _step(call: Builder, scale: Value, largest: int, axis: int) -> Value:
    step = call("divide", call("maximum", scale, _SMALLEST_SCALE), largest)
    return as_scalar(call, step) if axis < 0 else step


def _spread(call: Builder, step: Value, axis: int, x: Value) -> Value:
    return step if axis < 0 else along(call, step, axis, x.ndim)


def _rounded(call: Builder, x: Value, largest: int, round_type: int) -> Value:
    if round_type == _TIES_TO_EVEN:
        return call("clip", call("round", x), -largest - 1, largest)
    away = call("add", x, call("multiply", call("sign", x), 0.5))
    return call("clip", call("trunc", away), -largest, largest)


@lowers("quantize_linear")
def quantize_linear(
    call: Builder,
    x: Value,
    scale: Value,
    *unused: Any,
    quant_axis: int = 0,
    bit_length: int = 8,
    round_type: int = _TIES_TO_EVEN,
    qmax: int | None = None,
    only_observer: bool = False,
) -> Any:
    """Paddle keeps the integers in floats. Ours are int8 if they can be, for int8 kernels."""
    if only_observer:
        return x
    step = _step(call, scale, largest := _largest(bit_length, qmax), quant_axis)
    if (bit_length, round_type) == (8, _TIES_TO_EVEN):
        return call("quantize_linear", x, step, axis=max(quant_axis, 0), dtype=np.int8)
    return _rounded(
        call, call("divide", x, _spread(call, step, quant_axis, x)), largest, round_type
    )


@lowers("dequantize_linear")
def dequantize_linear(
    call: Builder,
    x: Value,
    scale: Value,
    *unused: Any,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmax: int | None = None,
    only_observer: bool = False,
) -> Any:
    if only_observer:
        return x
    step = _step(call, scale, _largest(bit_length, qmax), quant_axis)
    if x.dtype == np.int8 or (x.is_constant and call.decide(_fits_int8, x)):
        return call("dequantize_linear", as_type(call, x, np.int8), step, axis=max(quant_axis, 0))
    return call("multiply", as_type(call, x, step.dtype), _spread(call, step, quant_axis, x))


def _fits_int8(values: np.ndarray) -> bool:
    return np.array_equal(values, values.round().clip(-128, 127))


@lowers("fake_quantize_dequantize_abs_max", "fake_quantize_dequantize_moving_average_abs_max")
def fake_quantize(
    call: Builder,
    x: Value,
    scale: Value | None = None,
    *unused: Any,
    bit_length: int = 8,
    round_type: int = _TIES_AWAY,
) -> Any:
    magnitude = as_scalar(call, scale) if scale else call("reduce_max", call("abs", x))
    return _on_grid(call, x, magnitude, bit_length, round_type)


@lowers("fake_channel_wise_quantize_dequantize_abs_max")
def fake_quantize_by_channel(
    call: Builder, x: Value, *, quant_axis: int = 0, bit_length: int = 8, round_type: int = 1
) -> Any:
    others = [axis for axis in range(x.ndim) if axis != quant_axis]
    return _on_grid(
        call, x, call("reduce_max", call("abs", x), others, True), bit_length, round_type
    )


def _on_grid(call: Builder, x: Value, scale: Value, bit_length: int, round_type: int) -> Value:
    step = _step(call, scale, largest := _largest(bit_length), 0)
    return call("multiply", _rounded(call, call("divide", x, step), largest, round_type), step)


@lowers("moving_average_abs_max_scale")
def observe(call: Builder, x: Value, *unused: Any) -> Any:
    return x
