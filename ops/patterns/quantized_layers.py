"""Layers in floats that read dequantised values become layers that read the integers."""

from typing import Any

import numpy as np

from opreg.graph import Builder, Value
from opreg.graph.idioms import as_type, squeezed, unsqueezed
from opreg.ops.fused import epilogue_of, operands_of
from opreg.ops.patterns.common import meant, replaces
from opreg.ops.patterns.quantized_values import FIRST, Codes, codes_of, per_tensor, without_zeros
from opreg.ops.weight_only import packed_nibbles


def _single(call: Builder, x: Value | None) -> Any:
    return x and as_type(call, x, np.float32)


def _is_middle(zero_point: np.ndarray) -> bool:
    return bool((zero_point == 128).all())


def _less_middle(codes: np.ndarray) -> np.ndarray:
    return (codes ^ 128).view(np.int8)


def _signed(call: Builder, codes: Value, zero_point: Value | None) -> tuple[Value, Value | None]:
    """Symmetric weights that are stored unsigned, as the int8 that kernels are fastest with."""
    is_constant = zero_point and zero_point.is_constant and codes.is_constant
    if is_constant and call.decide(_is_middle, zero_point):
        return call.folded(_less_middle, codes), None
    return codes, without_zeros(call, zero_point)


def _in_int8(
    call: Builder, op: str, x: Codes, weight: Codes, bias: Any, *operands: Value, **attrs: Any
) -> Value:
    scale = call("multiply", _single(call, x.scale), _single(call, weight.scale))
    codes, zero_point = _signed(call, weight.x, weight.zero_point)
    return call(
        op, x.x, codes, scale, x.zero_point, zero_point, _single(call, bias), operands, **attrs
    )


def _factors(call: Builder, x: Value, filter: Value) -> tuple[Codes, Codes]:
    input, weights = per_tensor(call, x), codes_of(call, filter)
    meant(filter.is_constant and not weights.axis and not weights.block_size)
    return input, weights


@replaces(
    lambda call, x, filter, **attrs: call("conv2d", x, filter, **attrs),
    lambda call, x, filter, bias=None, residual=None, **attrs: call(
        "fused_conv2d", x, filter, bias, residual, **attrs
    ),
    priority=FIRST,
)
def _int8_convolution(
    call: Builder, x: Value, filter: Value, bias: Any = None, residual: Any = None, **attrs: Any
) -> Any:
    epilogue = epilogue_of({"activation": attrs.pop("activation", None)}, bool(residual))
    inputs: Any = *_factors(call, x, filter), bias, *operands_of(residual)
    return as_type(
        call, _in_int8(call, "conv2d_int8", *inputs, epilogue=epilogue, **attrs), x.dtype
    )


@replaces(
    lambda call, x, filter, bias=None, *, strides, paddings, dilations, groups: call(
        "conv1d", x, filter, bias, strides, paddings, "EXPLICIT", dilations, groups
    ),
    priority=FIRST,
)
def _int8_convolution_of_a_row(
    call: Builder, x: Value, filter: Value, bias: Any, *, paddings: Any, groups: int, **steps: Any
) -> Any:
    input, weights = (f._replace(x=unsqueezed(call, f.x, [2])) for f in _factors(call, x, filter))
    attrs = {name: (1, *step) for name, step in steps.items()} | {"paddings": (0, 0, *paddings)}
    row = _in_int8(call, "conv2d_int8", input, weights, bias, groups=groups, **attrs)
    return as_type(call, squeezed(call, row, [2]), x.dtype)


def _fits_a_nibble(codes: np.ndarray) -> bool:
    least = -8 if codes.dtype == np.int8 else 0
    return bool(codes.size and least <= codes.min() and codes.max() < least + 16)


def _weight_only(call: Builder, x: Value, weight: Codes, bias: Value | None) -> Value:
    scale, zero_point, block_size = weight.scale, weight.zero_point, weight.block_size
    if weight.axis is None:
        columns, block_size = weight.x.shape[1:], 0
        scale = call("expand", call("reshape", scale, 1), columns)
        zero_point = zero_point and call("expand", call("reshape", zero_point, 1), columns)
    bits = 4 if block_size % 2 == 0 and call.decide(_fits_a_nibble, weight.x) else 8
    codes = call.folded(packed_nibbles, weight.x) if bits == 4 else weight.x
    terms = _single(call, scale), zero_point, bias
    return call("linear_weight_only", x, codes, *terms, bits=bits, block_size=block_size)


@replaces(
    lambda call, x, weight, *, flag: call("matmul", x, weight, transpose_y=flag),
    lambda call, x, weight, bias=None: call("linear", x, weight, bias),
    priority=FIRST,
)
def _quantized_linear(
    call: Builder, x: Value, weight: Value, bias: Any = None, *, flag: bool = False
) -> Any:
    meant(weight.is_constant and weight.ndim == 2)
    weights = codes_of(call, weight)
    weights = weights.transposed(call, (1, 0)) if flag else weights
    meant(weights.axis in (None, 0 if weights.block_size else 1))
    node = x.made_by("dequantize_linear")
    has_codes = node and node.specs[0].dtype.itemsize == node.specs[1].size == 1
    if not has_codes or weights.block_size:
        return _weight_only(call, x, weights, bias)
    return as_type(call, _in_int8(call, "linear_int8", per_tensor(call, x), weights, bias), x.dtype)


@replaces(
    lambda call, x, weight, x_zero=None, weight_zero=None, *, dtype: call(
        "cast", call("matmul_integer", x, weight, x_zero, weight_zero), dtype
    ),
    priority=FIRST,
)
def _integer_product(
    call: Builder, x: Value, weight: Value, x_zero: Any, weight_zero: Any, *, dtype: Any
) -> Any:
    """As dynamic quantisation writes it. The scales then become a part of the epilogue."""
    meant(dtype == np.float32 and weight.ndim == 2 and (x_zero is None or x_zero.size == 1))
    return call("linear_int8", *_unscaled(call, x, weight, x_zero, weight_zero))


@replaces(
    lambda call, x, filter, x_zero=None, filter_zero=None, *, dtype, **attrs: call(
        "cast", call("conv2d_integer", x, filter, x_zero, filter_zero, **attrs), dtype
    ),
    priority=FIRST,
)
def _integer_convolution(
    call: Builder,
    x: Value,
    filter: Value,
    x_zero: Any,
    filter_zero: Any,
    *,
    dtype: Any,
    **attrs: Any,
) -> Any:
    meant(dtype == np.float32)
    return call("conv2d_int8", *_unscaled(call, x, filter, x_zero, filter_zero), **attrs)


def _unscaled(call: Builder, x: Value, weight: Value, *zero_points: Any) -> list[Any]:
    x_zero, weight_zero = (v and (call("reshape", v, -1) if v.ndim > 1 else v) for v in zero_points)
    weight, weight_zero = _signed(call, weight, weight_zero)
    return [x, weight, call.constant(1, np.float32), without_zeros(call, x_zero), weight_zero]


@replaces(
    lambda call, x, **attrs: call(
        "pool2d", x, pooling_type="avg", adaptive=False, global_pooling=False, **attrs
    ),
    priority=FIRST,
)
def _int8_mean(call: Builder, x: Value, **attrs: Any) -> Any:
    codes = per_tensor(call, x)
    means = call("avg_pool2d_int8", codes.x, _single(call, codes.scale), codes.zero_point, **attrs)
    return as_type(call, means, x.dtype)


@replaces(lambda call, x, *, keepdims: call("reduce_mean", x, (2, 3), keepdims), priority=FIRST)
def _int8_mean_of_images(call: Builder, x: Value, *, keepdims: bool) -> Any:
    meant(x.ndim == 4)
    means = _int8_mean(call, x, kernel_size=per_tensor(call, x).x.sizes[2:])
    return means if keepdims else squeezed(call, means, [2, 3])
