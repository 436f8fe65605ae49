"""Quantisation, and products of 8-bit integers."""

from typing import Any

import numpy as np

from opreg.dtypes import is_inexact
from opreg.graph import Builder, Value
from opreg.graph.idioms import Ints, along, as_type, dynamically_quantized
from opreg.onnx.lowerings.shapes import squeeze, unsqueeze
from opreg.onnx.lowerings.windows import Window
from opreg.onnx.table import register_lowering as lowers
from opreg.onnx.weights import dtype_of


@lowers("QuantizeLinear")
def quantize_linear(
    call: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    usual = scale.dtype if is_inexact(scale.dtype) else np.float64
    x, scale = (as_type(call, v, dtype_of(precision) if precision else usual) for v in (x, scale))
    dtype = dtype_of(output_dtype) if output_dtype else None
    return call("quantize_linear", x, scale, zero_point, axis, block_size, dtype)


@lowers("DequantizeLinear")
def dequantize_linear(
    call: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    scale = as_type(call, scale, dtype_of(output_dtype)) if output_dtype else scale
    return call("dequantize_linear", x, scale, zero_point, axis, block_size)


@lowers("DynamicQuantizeLinear")
def dynamic_quantize_linear(call: Builder, x: Value) -> Any:
    return dynamically_quantized(call, x)


def _per_row(call: Builder, given: Value | None) -> Any:
    is_vector = given and given.ndim == 1 and given.sizes[0] != 1
    return along(call, given, 0, 2) if given and is_vector else given


@lowers("MatMulInteger")
def matmul_integer(
    call: Builder, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None
) -> Any:
    return call("matmul_integer", x, y, _per_row(call, x_zero), y_zero)


def _centered(call: Builder, codes: Value, zero_point: Value | None) -> Value:
    reals = call("cast", codes, np.float64)
    if zero_point is None:
        return reals
    return call("subtract", reals, along(call, call("cast", zero_point, np.float64), 0, codes.ndim))


@lowers("ConvInteger")
def conv_integer(
    call: Builder,
    x: Value,
    filter: Value,
    x_zero: Value | None = None,
    filter_zero: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    if x.ndim > 4:  # which has no integer kernel, but float64 holds the sums exactly
        reals = _centered(call, x, x_zero), _centered(call, filter, filter_zero)
        steps = Window.of(filter.sizes[2:], strides, dilations, pads, auto_pad).steps(call, x)
        return call("cast", call("conv3d", *reals, groups=group, **steps), np.int32)
    if is_sequence := x.ndim == 3:
        x, filter = (unsqueeze(call, each, [2]) for each in (x, filter))
        strides, dilations = (each and (1, *each) for each in (strides, dilations))
        pads = pads and (0, pads[0], 0, pads[1])
    steps = Window.of(filter.sizes[2:], strides, dilations, pads, auto_pad).steps(call, x)
    sums = call("conv2d_integer", x, filter, x_zero, filter_zero, groups=group, **steps)
    return squeeze(call, sums, [2]) if is_sequence else sums


def _requantized(
    call: Builder, sums: Value, scales: tuple[Value, ...], zero_point: Value, bias: Any = None
) -> Any:
    left, right, result = (as_type(call, scale, np.float32) for scale in scales)
    factor = call("divide", call("multiply", left, right), result)
    real = call("cast", sums, np.float32)  # from here on, all becomes the product's epilogue
    scaled = call(
        "multiply", call("add", real, as_type(call, bias, np.float32)) if bias else real, factor
    )
    return call("quantize_linear", scaled, call.constant(1, np.float32), zero_point)


@lowers("QLinearMatMul")
def qlinear_matmul(
    call: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero_point: Value,
) -> Any:
    sums = matmul_integer(call, x, y, x_zero, y_zero)
    return _requantized(call, sums, (_per_row(call, x_scale), y_scale, scale), zero_point)


@lowers("QLinearConv")
def qlinear_conv(
    call: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    filter: Value,
    filter_scale: Value,
    filter_zero: Value,
    scale: Value,
    zero_point: Value,
    bias: Value | None = None,
    **attrs: Any,
) -> Any:
    sums = conv_integer(call, x, filter, x_zero, filter_zero, **attrs)
    scales = x_scale, along(call, filter_scale, 1, x.ndim), scale
    return _requantized(call, sums, scales, zero_point, bias and along(call, bias, 1, x.ndim))
