"""The arithmetic and the memory traffic that a call needs at the least."""

from collections.abc import Callable
from math import prod
from typing import Any

from opreg.op.call import Call


def _convolution(call: Call, out: Any, x: Any, filter: Any, *_: Any) -> int:
    return out.size * prod(filter.shape[1:])


def _transposed_convolution(call: Call, out: Any, x: Any, filter: Any, *_: Any) -> int:
    return x.size * prod(filter.shape[1:])


def _product(call: Call, out: Any, x: Any, *_: Any) -> int:
    return out.size * x.shape[-2 if call.attrs.get("transpose_x") and x.ndim > 1 else -1]


def _attention(call: Call, out: Any, query: Any, key: Any, *_: Any) -> int:
    return (query.size + out.size) * key.shape[2]


def _packed_attention(call: Call, out: Any, *_: Any) -> int:
    return 2 * out.size * out.shape[2]


def _recurrence(call: Call, out: Any, x: Any, weight: Any, recurrence: Any, *_: Any) -> int:
    return prod(x.shape[:2]) * (weight.size + recurrence.size)


_FAMILIES: dict[str, Callable[..., int]] = {
    "conv1d conv2d conv3d fused_conv2d conv2d_with_epilogue": _convolution,
    "conv2d_integer conv2d_int8": _convolution,
    "conv2d_transpose conv_transpose": _transposed_convolution,
    "matmul linear linear_with_epilogue": _product,
    "matmul_integer linear_int8 linear_weight_only": _product,
    "attention": _attention,
    "packed_attention": _packed_attention,
    "lstm gru": _recurrence,
}
_MULTIPLY_ADDS = {f"opreg::{op}": rule for ops, rule in _FAMILIES.items() for op in ops.split()}


def flops_of(call: Call) -> int:
    """Those of the direct method, for an op that is made of products; otherwise 0."""
    rule = _MULTIPLY_ADDS.get(call.op.key)
    return 2 * rule(call, call.outputs[0], *call.inputs) if rule and call.outputs else 0


def bytes_of(call: Call) -> int:
    """Each input read once, and each output of known size written once."""
    written = sum(spec.nbytes for spec in call.outputs or () if None not in spec.shape)
    read = [spec.nbytes for spec in call.present]
    if call.op.key in ("opreg::gather", "opreg::embedding", "opreg::slice"):
        read = [min(size, written) for size in read]  # of a table, only what is looked up
    return sum(read) + written
