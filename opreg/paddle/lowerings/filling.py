"""Ops that make tensors of numbers and sizes."""

from math import prod
from typing import Any

import numpy as np

from opreg.graph import Builder, Value
from opreg.graph.idioms import (
    Ints,
    Listed,
    along,
    as_scalar,
    as_type,
    counting,
    filled,
    listed,
    number,
    ranging,
    unsqueezed,
)
from opreg.paddle.lowerings.common import Number, chosen
from opreg.paddle.table import register_lowering as lowers
from opreg.runtime.lowerings import check_shape

_SMALL = 16  # elements; `expand` makes any more


@lowers("shape")
def shape32(call: Builder, x: Value) -> Any:
    return call.tensor(x.sizes, np.int32)


@lowers("shape64")
def shape64(call: Builder, x: Value) -> Any:
    return call.tensor(x.sizes)


@lowers("numel")
def numel(call: Builder, x: Value) -> Any:
    return call.tensor(prod(x.sizes))


@lowers("full")
def full(call: Builder, *, shape: Ints, value: float, dtype: Any) -> Any:
    return full_with_tensor(call, value, shape, dtype=dtype)


@lowers("full_with_tensor")
def full_with_tensor(call: Builder, value: Number, shape: Listed, *, dtype: Any) -> Any:
    sizes = listed(call, shape)
    call.on_host(check_shape, sizes)
    if isinstance(value, Value) and not value.is_constant:
        return call("expand", as_type(call, as_scalar(call, value), dtype), sizes)
    element = _converted(number(call, value), dtype)
    if isinstance(sizes, tuple) and prod(sizes) <= _SMALL:
        return call.constant(np.full(sizes, element))
    return filled(call, sizes, element, dtype)


@np.errstate(all="ignore")
def _converted(numbers: Any, dtype: Any) -> np.ndarray:
    """The JSON has the largest int64 as a float, which is one too large."""
    if dtype == np.int64 and isinstance(numbers, float) and numbers >= 2**63:
        numbers = 2**63 - 1
    return np.array(numbers).astype(dtype)


@lowers("full_like", "empty_like")
def full_like(call: Builder, x: Value, value: Number = 0, *, dtype: Any = None) -> Any:
    return full_with_tensor(call, value, x.sizes, dtype=dtype or x.dtype)


@lowers("empty")
def empty(call: Builder, shape: Listed, *, dtype: Any) -> Any:
    return full_with_tensor(call, 0, shape, dtype=dtype)


@lowers("full_batch_size_like")
def full_batch_size_like(
    call: Builder,
    x: Value,
    *,
    shape: Ints,
    value: float,
    dtype: Any,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Any:
    sizes = list(shape)
    sizes[output_dim_idx] = x.sizes[input_dim_idx]
    return full_with_tensor(call, value, sizes, dtype=dtype)


@lowers("full_int_array")
def full_int_array(call: Builder, *, value: Ints, dtype: Any = np.int64) -> Any:
    return call.constant(_converted(value, dtype))


@lowers("assign_value")
def assign_value(
    call: Builder, overwritten: Any = None, *, shape: Ints, dtype: Any, **lists: Any
) -> Any:
    """Paddle 2 has a list for each type: `fp32_values`, `int64_values` and so on."""
    values = next((each for name, each in lists.items() if name.endswith("values") and each), ())
    return call.constant(_converted(values, dtype).reshape(shape))


@lowers("arange")
def arange(call: Builder, start: Value, end: Value, step: Value, *, dtype: Any = None) -> Any:
    return ranging(call, *(as_type(call, x, dtype or start.dtype) for x in (start, end, step)))


@lowers("linspace")
def linspace(call: Builder, start: Value, stop: Value, count: Value, *, dtype: Any) -> Any:
    ends = (as_type(call, as_type(call, as_scalar(call, x), dtype), float) for x in (start, stop))
    first, last, size = *ends, number(call, count)
    step = call("divide", call("subtract", last, first), call.on_host(max, size - 1, 1))
    return as_type(call, call("arange", first, step, size), dtype)


@lowers("eye")
def eye(call: Builder, num_rows: Number, num_columns: Number, *, dtype: Any) -> Any:
    rows, columns = number(call, num_rows), number(call, num_columns)
    sizes = (call.on_host(int, size) for size in (rows, rows if columns < 0 else columns))
    down, across = (counting(call, size) for size in sizes)
    return as_type(call, call("equal", along(call, down, 0, 2), across), dtype)


@lowers("one_hot")
def one_hot(call: Builder, x: Value, num_classes: Number) -> Any:
    classes = counting(call, int(chosen(call, num_classes)), x.dtype)
    return call("cast", call("equal", call("reshape", x, (*x.sizes, 1)), classes), np.float32)


@lowers("sequence_mask")
def sequence_mask(call: Builder, lengths: Value, max_len: Number, *, out_dtype: Any) -> Any:
    longest = number(call, max_len)
    longest = number(call, call("reduce_max", lengths)) if longest < 0 else longest
    places = counting(call, call.on_host(int, longest), lengths.dtype)
    return as_type(call, call("less", places, unsqueezed(call, lengths, [-1])), out_dtype)


@lowers("meshgrid")
def meshgrid(call: Builder, vectors: list[Value]) -> Any:
    sizes = [prod(each.sizes) for each in vectors]
    lines = (along(call, each, axis, len(sizes)) for axis, each in enumerate(vectors))
    return [call("expand", line, sizes) for line in lines]
