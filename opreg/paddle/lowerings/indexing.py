"""Slices, gathers, scatters and searches."""

from math import prod
from typing import Any

import numpy as np

from opreg.errors import Declined
from opreg.graph import Builder, Value
from opreg.graph.idioms import (
    Ints,
    Listed,
    along,
    as_type,
    counting,
    decided,
    filled,
    from_front,
    listed,
    number,
    squeezed,
    unsqueezed,
)
from opreg.paddle.lowerings.common import Number, chosen
from opreg.paddle.lowerings.filling import assign_value
from opreg.paddle.lowerings.shapes import broadcast_tensors, flatten, stack
from opreg.paddle.table import register_lowering as lowers
from opreg.runtime.lowerings import check_shape

_REDUCTIONS = {"assign": "none", "multiply": "mul", "amax": "max", "amin": "min"}


@lowers("slice", "strided_slice")
def slice_(
    call: Builder,
    x: Value | list[Value],
    starts: Listed,
    ends: Listed,
    strides: Listed = None,
    *,
    axes: Ints,
    decrease_axis: Ints = (),
    minus_one_is_before: bool = False,
) -> Any:
    first, last, steps = (listed(call, each) for each in (starts, ends, strides))
    if isinstance(x, list):  # a tensor array
        return x[first[0]] if decrease_axis else x[first[0] : last[0]]
    if minus_one_is_before:
        last = call.on_host(_before_the_first, last, steps)
    if decrease_axis:
        last = call.on_host(_past_the_last, first, last, [axis in decrease_axis for axis in axes])
    out = call("slice", x, first, last, steps, axes)
    return squeezed(call, out, decrease_axis) if decrease_axis else out


def _before_the_first(ends: Ints, steps: Ints) -> tuple[int | None, ...]:
    """In Paddle 2, a slice that runs backwards to -1 takes the first element too."""
    bounds = zip(ends, steps, strict=True)
    return tuple(None if end == -1 and step < 0 else end for end, step in bounds)


def _past_the_last(starts: Ints, ends: Ints, is_single: list[bool]) -> tuple[int | None, ...]:
    """`x[-1]` arrives as the range from -1 to 0."""
    bounds = zip(starts, ends, is_single, strict=True)
    return tuple(None if single and start == -1 else end for start, end, single in bounds)


@lowers("set_value", "set_value_with_tensor")
def set_value(
    call: Builder,
    x: Value,
    *inputs: Any,
    axes: Ints,
    decrease_axes: Ints = (),
    none_axes: Ints = (),
    shape: Ints = (),
    dtype: Any = None,
    **lists: Any,
) -> Any:
    given, *bounds = inputs if len(inputs) == 4 else (None, *inputs)
    values = given or assign_value(call, shape=shape, dtype=x.dtype, **lists)
    if len(axes) == 1 and not none_axes and decided(call, bounds[2]) == (1,):
        window = slice_(call, x, *bounds, axes=axes, decrease_axis=decrease_axes)
        update = _spread(call, as_type(call, values, x.dtype), window)
        start = call.on_host(_first_place, listed(call, bounds[0]), x.sizes[axes[0]])
        return call(
            "update_slice", x, unsqueezed(call, update, decrease_axes), call.tensor(start), *axes
        )
    places = slice_(call, _positions(call, x), *bounds, axes=axes, decrease_axis=decrease_axes)
    return _put(call, x, unsqueezed(call, places, none_axes), values, "none")


def _first_place(starts: Ints, size: int) -> int:
    return slice(starts[0], None).indices(size)[0]


def _positions(call: Builder, x: Value) -> Value:
    """Indexed as `x` would be, they say where values go."""
    return call("reshape", counting(call, prod(x.sizes)), x.sizes)


def _spread(call: Builder, values: Value, target: Value) -> Value:
    """As in an assignment, which also drops leading axes of size 1."""
    return call("reshape", call("expand", values, target.sizes), target.sizes)


def _put(call: Builder, x: Value, places: Value, values: Value, reduction: str) -> Any:
    """`x.flat[places] = values`."""
    updates = _spread(call, as_type(call, values, x.dtype), places)
    flat = (flatten(call, each) for each in (x, places, updates))
    return call("reshape", call("scatter_elements", *flat, 0, reduction), x.sizes)


@lowers("index_put")
def index_put(
    call: Builder, x: Value, indices: list[Value], value: Value, *, accumulate: bool = False
) -> Any:
    columns = [column for index in indices for column in _as_integers(call, index)]
    rows = stack(call, broadcast_tensors(call, columns), axis=-1)
    places = call("gather_nd", _positions(call, x), rows)
    return _put(call, x, places, value, "add" if accumulate else "none")


def _as_integers(call: Builder, index: Value) -> list[Value]:
    if index.dtype != bool:
        return [as_type(call, index, np.int64)]
    places = call("nonzero", index)
    return [call("gather", places, call.constant(axis), 1) for axis in range(index.ndim)]


@lowers("embedding")
def embedding(
    call: Builder, x: Value, weight: Value, *, padding_idx: int = -1, drops_last_axis: bool = False
) -> Any:
    if padding_idx != -1:
        is_padding = call("equal", counting(call, weight.sizes[0]), padding_idx)
        weight = call("where", along(call, is_padding, 0, 2), 0, weight)
    return call("embedding", squeezed(call, x, [-1]) if drops_last_axis else x, weight)


@lowers("gather", "index_select")
def gather(call: Builder, x: Value, index: Value, axis: Number | None = 0) -> Any:
    rows = flatten(call, index) if index.ndim > 1 else index
    return call("gather", x, rows, int(chosen(call, axis or 0)))


@lowers("gather_nd")
def gather_nd(call: Builder, x: Value, index: Value) -> Any:
    return call("gather_nd", x, index)


@lowers("take_along_axis", "index_sample")
def take_along_axis(call: Builder, x: Value, index: Value, *, axis: int = 1) -> Any:
    return call("gather_elements", x, index, axis)


@lowers("put_along_axis")
def put_along_axis(
    call: Builder,
    x: Value,
    index: Value,
    values: Value,
    *,
    axis: int,
    reduce: str = "assign",
    include_self: bool = True,
) -> Any:
    if reduce == "mean" or (reduce != "assign" and not include_self):
        raise Declined("it takes a mean, or leaves out what was there")
    updates = call("slice", values, (0,) * index.ndim, index.sizes)
    return call("scatter_elements", x, index, updates, axis, _REDUCTIONS.get(reduce, reduce))


@lowers("scatter")
def scatter(call: Builder, x: Value, index: Value, updates: Value, *, overwrite: bool) -> Any:
    rows = call("reshape", index, (-1, 1))
    updates = call("reshape", updates, (rows.sizes[0], *x.sizes[1:]))
    if overwrite:
        return call("scatter_nd", x, rows, updates)
    cleared = call("scatter_nd", x, rows, filled(call, updates.sizes, 0, x.dtype))
    return call("scatter_nd", cleared, rows, updates, "add")


@lowers("scatter_nd_add")
def scatter_nd_add(call: Builder, x: Value, index: Value, updates: Value) -> Any:
    return call("scatter_nd", x, index, updates, "add")


@lowers("index_add")
def index_add(call: Builder, x: Value, index: Value, values: Value, *, axis: int = 0) -> Any:
    places = call("expand", along(call, index, axis, x.ndim), values.sizes)
    return call("scatter_elements", x, places, values, axis, "add")


@lowers("repeat_interleave", "repeat_interleave_with_tensor_index")
def repeat_interleave(call: Builder, x: Value, repeats: Number, *, axis: int) -> Any:
    places = call.on_host(_repeated, x.sizes[axis], listed(call, repeats))  # type: ignore[arg-type]
    return call("gather", x, call.tensor(places), axis)


def _repeated(size: int, repeats: Ints) -> np.ndarray:
    check_shape((size, max(repeats, default=0)))  # NumPy would crash on a total that overflows
    return np.repeat(np.arange(size), repeats)


@lowers("nonzero")
def nonzero(call: Builder, x: Value) -> Any:
    return call("nonzero", x)


@lowers("masked_select")
def masked_select(call: Builder, x: Value, mask: Value) -> Any:
    x, mask = broadcast_tensors(call, [x, mask])
    return call("gather_nd", x, call("nonzero", mask))


@lowers("topk")
def topk(call: Builder, x: Value, k: Number, *, axis: int = -1, largest: bool = True) -> Any:
    return call("topk", x, call.on_host(int, number(call, k)), from_front(axis, x.ndim), largest)


@lowers("argsort")
def argsort(call: Builder, x: Value, *, axis: int = -1, descending: bool = False) -> Any:
    return call("topk", x, None, axis, descending)
