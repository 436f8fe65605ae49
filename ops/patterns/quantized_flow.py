"""Keeping values in 8 bits between layers.

Dequantising moves down past the ops that only pick elements, until it meets a layer or cancels.
What is left becomes elementwise ops, which fuse with their neighbours and into epilogues.
"""

from typing import Any

import numpy as np

from opreg.graph import Builder, Node, Value
from opreg.graph.idioms import as_type
from opreg.ops.patterns.common import meant, replaces
from opreg.ops.patterns.quantized_values import (
    FIRST,
    LAST,
    Codes,
    codes_of,
    made_by,
    numbers_of,
    per_tensor,
)
from opreg.ops.quantization import BYTES

_BOUNDS: dict[str, tuple[float, ...]] = {"relu": (0, np.inf), "relu6": (0, 6)}


def _register_move(op: str) -> None:
    @replaces(lambda call, x, **attrs: call(op, x, **attrs), priority=FIRST)
    def _move_of_bytes(call: Builder, x: Value, **attrs: Any) -> Any:
        codes = per_tensor(call, x)
        return codes._replace(x=call(op, codes.x, **attrs)).dequantized(call)


for _op in ("reshape", "transpose", "slice"):
    _register_move(_op)


def _register_lookup(op: str, find: Any) -> None:
    @replaces(find, priority=FIRST)
    def _lookup_of_bytes(call: Builder, table: Value, indices: Value, **attrs: Any) -> Any:
        """A table of embeddings is never expanded. Its rows come with their own scales."""

        def picked(x: Any) -> Any:
            return x and call(op, *((x, indices) if op == "gather" else (indices, x)), **attrs)

        codes = codes_of(call, table)
        x, scale, zero_point, axis, block_size = codes
        if axis is not None:
            meant(table.ndim == 2 and not attrs.get("axis") and not (block_size and axis == 0))
            if axis == 0:
                scale = call("reshape", scale, (-1, 1))
                zero_point = zero_point and call("reshape", zero_point, (-1, 1))
                block_size = table.shape[1]
            if block_size:
                scale, zero_point = picked(scale), picked(zero_point)
            axis = indices.ndim
        rows = Codes(picked(x), scale, zero_point, axis, block_size).dequantized(call)
        return as_type(call, rows, table.dtype)


_register_lookup("embedding", lambda call, table, indices: call("embedding", indices, table))
_register_lookup(
    "gather", lambda call, table, indices, *, axis: call("gather", table, indices, axis)
)


@replaces(
    lambda call, x, *, window, strides, paddings, ceil_mode, exclusive: call(
        "pool2d", x, window, strides, paddings, ceil_mode, exclusive
    ),
    lambda call, x, *, window, strides, paddings, ceil_mode, exclusive: call(
        "pool", x, window, strides, paddings, 1, ceil_mode, exclusive
    ),
    priority=FIRST,
)
def _maximum_of_bytes(call: Builder, x: Value, *, window: Any, **attrs: Any) -> Any:
    codes = per_tensor(call, x)
    numbers_of(call, codes.scale, codes.zero_point)  # a negative scale would reverse the order
    meant(all(pad < window[at // 2] for at, pad in enumerate(attrs["paddings"])))
    return codes._replace(x=call("pool", codes.x, window, **attrs)).dequantized(call)


def _quantized(call: Any, x: Any, scale: Any, zero_point: Any = None, *, dtype: Any) -> Any:
    return call("quantize_linear", x, scale, zero_point, dtype=dtype)


@replaces(_quantized, priority=FIRST)
def _round_trip(call: Builder, x: Value, scale: Value, zero_point: Any, *, dtype: Any) -> Any:
    codes = per_tensor(call, x)
    before = numbers_of(call, codes.scale, codes.zero_point)
    meant(codes.x.dtype == dtype and before == numbers_of(call, scale, zero_point))
    return codes.x


@replaces(_quantized, priority=FIRST)
def _concat_of_bytes(call: Builder, x: Value, scale: Value, zero_point: Any, *, dtype: Any) -> Any:
    node = made_by(x, "concat")
    meant(scale.size == 1 and all(part.made_by("dequantize_linear") for part in node.values))
    parts = [_quantized(call, part, scale, zero_point, dtype=dtype) for part in node.inputs]
    return call("concat", parts, **node.attrs)


@replaces(_quantized, priority=FIRST)
def _saturation_as_clip(
    call: Builder, x: Value, scale: Value, zero_point: Any, *, dtype: Any
) -> Any:
    """Of an activation that changes nothing within the range of the integers."""
    op = next((name for name in _BOUNDS if x.made_by(name)), "clip")
    node, numbers = made_by(x, op), numbers_of(call, scale, zero_point)
    real, bounds = node.inputs[0], [*node.inputs[1:], *_BOUNDS.get(op, ())]
    meant(type(real) is Value and all(type(bound) in (int, float) for bound in bounds))
    low, high = np.rint(np.divide(bounds, numbers["scale"])) + numbers["zero_point"]
    meant(low <= np.iinfo(dtype).min and np.iinfo(dtype).max <= high)
    return _quantized(call, real, scale, zero_point, dtype=dtype)


@replaces(_quantized, priority=LAST)
def _fusing_quantize(call: Builder, x: Value, scale: Value, zero_point: Any, *, dtype: Any) -> Any:
    """Where there is nothing to fuse with, the exact quotient costs little."""
    node = x.origin
    meant(
        dtype.name in BYTES and type(node) is Node and (node.op.formula or "epilogue" in node.attrs)
    )
    return call("quantize_per_tensor", x, dtype=dtype, **numbers_of(call, scale, zero_point))


@replaces(
    lambda call, x, scale, zero_point=None: call("dequantize_linear", x, scale, zero_point),
    priority=LAST,
)
def _fusing_dequantize(call: Builder, x: Value, scale: Value, zero_point: Any) -> Any:
    meant(x.dtype.name in BYTES)
    return call("dequantize_per_tensor", x, **numbers_of(call, scale, zero_point))
