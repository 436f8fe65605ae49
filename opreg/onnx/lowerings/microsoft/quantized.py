"""The ops of the domain com.microsoft that ONNX Runtime's quantisers write.

Most are an op in floats between dequantising and quantising, which the patterns turn into int8 ops.
"""

from typing import Any

import numpy as np

from opreg.errors import Declined
from opreg.graph import Builder, Value
from opreg.graph.idioms import as_type, unsqueezed
from opreg.onnx.lowerings import quantized, windows
from opreg.onnx.lowerings.microsoft.common import lowers
from opreg.onnx.lowerings.products import gemm, transposed
from opreg.onnx.lowerings.recurrent import lstm
from opreg.ops.weight_only import unpacked_nibbles

lowers("QuantizeLinear")(quantized.quantize_linear)
lowers("DequantizeLinear")(quantized.dequantize_linear)


def _reals(call: Builder, triples: Any) -> list[Value]:
    """Of integers, their scale and their zero point, one after another."""
    return [call("dequantize_linear", *triples[at : at + 3]) for at in range(0, len(triples), 3)]


def _between(op_type: str, count: int, compute: Any) -> None:
    @lowers(op_type)
    def lowering(call: Builder, *inputs: Any, channels_last: int = 0, **attrs: Any) -> Any:
        if channels_last:
            raise Declined("its channels are last")
        *triples, scale, zero_point = (*inputs, None)[: 3 * count + 2]
        real = compute(call, *_reals(call, triples), **attrs)
        return call("quantize_linear", real, scale, zero_point, dtype=inputs[0].dtype)


def _softmax(call: Builder, x: Value, *, axis: int = -1, opset: int) -> Any:
    if opset < 13 and axis not in (-1, x.ndim - 1):
        raise Declined("it is over several axes")
    return call("softmax", x, axis)


_between("QLinearAdd", 2, lambda call, x, y: call("add", x, y))
_between("QLinearMul", 2, lambda call, x, y: call("multiply", x, y))
_between("QLinearSigmoid", 1, lambda call, x: call("sigmoid", x))
_between("QLinearLeakyRelu", 1, lambda call, x, alpha=0.01: call("leaky_relu", x, alpha))
_between("QLinearSoftmax", 1, _softmax)
_between("QLinearAveragePool", 1, windows.average_pool)
_between("QLinearGlobalAveragePool", 1, windows.global_average_pool)


@lowers("QLinearConcat")
def qlinear_concat(call: Builder, scale: Value, zero_point: Value, *parts: Value, axis: int) -> Any:
    return call("quantize_linear", call("concat", _reals(call, parts), axis), scale, zero_point)


@lowers("QLinearWhere")
def qlinear_where(call: Builder, condition: Value, *inputs: Value) -> Any:
    return call("quantize_linear", call("where", condition, *_reals(call, inputs[:6])), *inputs[6:])


@lowers("QGemm")
def qgemm(
    call: Builder,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    left = call("dequantize_linear", a, a_scale, a_zero)
    right = call("dequantize_linear", b, b_scale, b_zero, 0 if transB else 1)
    c = c and call("multiply", call("cast", c, np.float32), call("multiply", a_scale, b_scale))
    out = gemm(call, left, right, c, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return call("quantize_linear", out, scale, zero_point) if scale else out


@lowers("MatMulIntegerToFloat")
def matmul_integer_to_float(
    call: Builder,
    x: Value,
    y: Value,
    x_scale: Value,
    y_scale: Value,
    x_zero: Value | None = None,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Any:
    sums = call("cast", call("matmul_integer", x, y, x_zero, y_zero), np.float32)
    out = call("multiply", sums, call("multiply", x_scale, y_scale))
    return as_type(call, call("add", out, bias) if bias else out, x_scale.dtype)


@lowers("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    call: Builder, x: Value, y: Value, y_scale: Value, y_zero: Any = None, bias: Any = None
) -> Any:
    codes, scale, zero_point = quantized.dynamic_quantize_linear(call, x)
    return matmul_integer_to_float(call, codes, y, scale, y_scale, zero_point, y_zero, bias)


@lowers("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(call: Builder, x: Value, *inputs: Any, **attrs: Any) -> Any:
    """In floats: only its weights are rounded, where ONNX Runtime rounds each step's states too."""

    def floats(weight: Value, *quantization: Value) -> Value:
        scale, zero = (unsqueezed(call, each, range(1, 4 - each.ndim)) for each in quantization)
        steps = call("subtract", *(call("cast", each, x.dtype) for each in (weight, zero)))
        return transposed(call, call("multiply", steps, scale), True)

    weight, recurrence = floats(inputs[0], *inputs[7:9]), floats(inputs[1], *inputs[9:])
    return lstm(call, x, weight, recurrence, *inputs[2:7], **attrs)


def _signed_rows(packed: np.ndarray, columns: int, bits: int, count: int) -> np.ndarray:
    """The first `count` bytes of each column, with the middle of the range as their 0."""
    return (packed.reshape(columns, -1)[:, :count].T ^ (0x88 if bits == 4 else 0x80)).view(np.int8)


def _zero_points(packed: np.ndarray, columns: int, bits: int, blocks: int) -> np.ndarray:
    rows = _signed_rows(packed, columns, bits, blocks)
    return (unpacked_nibbles(rows) if bits == 4 else rows)[:blocks]


@lowers("MatMulNBits")
def matmul_n_bits(
    call: Builder,
    x: Value,
    weight: Value,
    scales: Value,
    zero_points: Value | None = None,
    group_index: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Any:
    if bits not in (4, 8) or group_index or (zero_points and zero_points.dtype != np.uint8):
        raise Declined("it is not of 4 or 8 bits, in order and with whole zero points")
    blocks = -(-K // block_size)
    weight = call.folded(_signed_rows, weight, N, bits, -(-K * bits // 8))
    scales = call("transpose", call("reshape", scales, (N, blocks)), (1, 0))
    zero_points = zero_points and call.folded(_zero_points, zero_points, N, bits, blocks)
    inputs = x, weight, scales, zero_points, bias
    return call("linear_weight_only", *inputs, bits=bits, block_size=block_size)


def _unpacked(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` codes of each row. A byte's low bits come first."""
    codes = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
    return codes.reshape(*packed.shape[:-1], -1)[..., :count]


@lowers("GatherBlockQuantized")
def gather_block_quantized(
    call: Builder,
    table: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Any:
    if table.dtype == np.uint8:
        if zero_points is None:
            zero_points = call.constant(np.full(scales.shape, 2 ** (bits - 1), np.uint8))
        elif bits < 8:
            zero_points = call.folded(_unpacked, zero_points, bits, scales.shape[-1])
        if bits < 8:
            table = call.folded(_unpacked, table, bits, table.shape[-1] * 8 // bits)
    reals = call("dequantize_linear", table, scales, zero_points, quantize_axis, block_size)
    return call("gather", reals, indices, gather_axis)
