"""What the lowerings of any format say again and again."""

from collections.abc import Iterable, Sequence
from math import ceil
from operator import contains
from typing import Any

import numpy as np

from opreg.dtypes import is_inexact, sum_dtype
from opreg.errors import InvalidArgumentError
from opreg.graph.builder import Builder
from opreg.graph.core import Value
from opreg.graph.sizes import fixed

Ints = Sequence[int]
Listed = Value | Sequence[Any] | None  # an input in some versions of an op, else an attribute


def listed(call: Builder, given: Listed) -> Any:
    """A tuple of numbers for an attribute, which may differ from call to call."""
    if isinstance(given, list) and any(type(each) is Value for each in given):
        return call.on_host(_joined, *given)
    return None if given is None else call.on_host(_joined, given)


def decided(call: Builder, given: Listed) -> Any:
    """As `listed`, for numbers that decide a rank or which ops to call."""
    return fixed(listed(call, given))


def number(call: Builder, given: Value | float | None) -> Any:
    return None if given is None else call.on_host(_as_number, given)


def _joined(*parts: Any) -> tuple[Any, ...]:
    return tuple(number for part in parts for number in np.ravel(part).tolist())


def _as_number(given: Any) -> Any:
    return np.asarray(given).item()


def from_front(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidArgumentError(f"expected an axis from {-rank} to {rank - 1}, got {axis}")
    return axis % rank


def as_type(call: Builder, x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else call("cast", x, dtype)


def as_scalar(call: Builder, x: Value) -> Value:
    return call("reshape", x, ()) if x.ndim else x


def filled(call: Builder, shape: Any, value: Any, dtype: Any) -> Value:
    return call("expand", call.constant(value, dtype), shape)


def counting(call: Builder, count: Any, dtype: Any = np.int64) -> Value:
    return call("arange", call.constant(0, dtype), call.constant(1, dtype), count)


def along(call: Builder, vector: Value, axis: int, rank: int) -> Value:
    """`vector` as it broadcasts along one axis of a tensor."""
    return call("reshape", vector, (-1, *[1] * (rank - 1 - from_front(axis, rank))))


def squeezed(call: Builder, x: Value, axes: Iterable[int]) -> Value:
    dropped = {from_front(axis, x.ndim) for axis in axes}
    return call("reshape", x, [size for at, size in enumerate(x.sizes) if at not in dropped])


def unsqueezed(call: Builder, x: Value, axes: Ints) -> Value:
    """`axes` are those of the result."""
    sizes = list(x.sizes)
    for axis in sorted(from_front(axis, x.ndim + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return call("reshape", x, sizes)


def with_zeros_copied(call: Builder, sizes: Any, x: Value) -> Any:
    """A new shape for `x`, in which 0 stands for the size that `x` has there."""
    has_zero = call.decide(contains, sizes, 0)
    return call.on_host(_zeros_replaced, sizes, x.whole_shape) if has_zero else sizes


def _zeros_replaced(sizes: Ints, old: Ints) -> Ints:
    return tuple(size or old[axis] for axis, size in enumerate(sizes))


def ranging(call: Builder, start: Value, stop: Value, step: Value) -> Value:
    count = call.on_host(_count, *(number(call, x) for x in (start, stop, step)))
    return call("arange", as_scalar(call, start), as_scalar(call, step), count)


def _count(start: float, stop: float, step: float) -> int:
    if not step:
        raise InvalidArgumentError("expected a range whose step is not 0")
    return max(ceil((stop - start) / step), 0)


def moments(call: Builder, x: Value, axes: Ints, keepdims: bool) -> tuple[Value, Value]:
    """The mean and the variance."""
    squares = call("square", call("subtract", x, call("reduce_mean", x, axes, True)))
    return call("reduce_mean", x, axes, keepdims), call("reduce_mean", squares, axes, keepdims)


def log_sum_exp(call: Builder, x: Value, axes: Ints, keepdims: bool) -> Value:
    terms = as_type(call, x, sum_dtype(x.dtype) if is_inexact(x.dtype) else np.float64)
    largest = call("reduce_max", terms, axes, True)
    shift = call("where", call("isinf", largest), 0, largest)
    total = call("reduce_sum", call("exp", call("subtract", terms, shift)), axes, keepdims)
    out = call("add", call("log", total), call("reshape", shift, total.sizes))
    return as_type(call, out, x.dtype)


def product(call: Builder, x: Value, y: Value) -> Value:
    """`x @ y`, also for integers."""
    if is_inexact(x.dtype):
        return call("matmul", x, y)
    if y.ndim == 1:
        return call("reduce_sum", call("multiply", x, y), -1)
    if x.ndim == 1:
        return squeezed(call, product(call, unsqueezed(call, x, [0]), y), [-2])
    terms = call("multiply", unsqueezed(call, x, [-1]), unsqueezed(call, y, [-3]))
    return call("reduce_sum", terms, -2)


def dynamically_quantized(call: Builder, x: Value) -> tuple[Value, Value, Value]:
    """uint8 over the range that `x` has in each call, with its scale and its zero point."""
    low = call("minimum", call("reduce_min", x), 0)
    span = call("subtract", call("maximum", call("reduce_max", x), 0), low)
    scale = call("where", call("equal", span, 0), 1, call("divide", span, 255))
    zero_point = call("quantize_linear", call("negative", low), scale)
    return call("quantize_linear", x, scale, zero_point), scale, zero_point
