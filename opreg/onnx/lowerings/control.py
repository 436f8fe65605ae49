"""Constants, branches, and sequences, which are Python's lists while a graph is built."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg.graph import Builder, Value
from opreg.graph.idioms import decided, listed
from opreg.onnx.lowerings.shapes import squeeze, unsqueeze
from opreg.onnx.table import register_lowering as lowers


@lowers("Identity")
def identity(call: Builder, x: Any) -> Any:
    return x


@lowers("Constant")
def constant(
    call: Builder,
    *,
    value: Value | None = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
) -> Any:
    numbers = zip((value_int, value_ints, value_float, value_floats), "qqff", strict=True)
    given = [call.constant(np.array(each, code)) for each, code in numbers if each is not None]
    (only,) = [*given, value] if value else given
    return only


@lowers("If")
def branch(
    call: Builder,
    condition: Value,
    *,
    then_branch: Callable[[], Any],
    else_branch: Callable[[], Any],
) -> Any:
    (holds,) = decided(call, condition)
    return then_branch() if holds else else_branch()


@lowers("SequenceConstruct")
def sequence_construct(call: Builder, *items: Value) -> Any:
    return list(items)


@lowers("SequenceEmpty")
def sequence_empty(call: Builder, *, dtype: int = 1) -> Any:
    return []


@lowers("SequenceAt")
def sequence_at(call: Builder, items: list[Value], position: Value) -> Any:
    return items[decided(call, position)[0]]


@lowers("SequenceInsert")
def sequence_insert(
    call: Builder, items: list[Value], item: Value, position: Value | None = None
) -> Any:
    at = decided(call, position)[0] if position else len(items)
    return [*items[:at], item, *items[at:]]


@lowers("SequenceLength")
def sequence_length(call: Builder, items: list[Value]) -> Any:
    return call.constant(len(items), np.int64)


@lowers("SplitToSequence")
def split_to_sequence(
    call: Builder, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Any:
    if split and split.ndim:
        sections = tuple(listed(call, split))
    else:
        size, step = x.sizes[axis], listed(call, split)[0] if split else 1
        count = int(-(-size // step))
        sections = (*[step] * (count - 1), size - step * (count - 1))
    parts = call("split", x, sections, axis) if len(sections) > 1 else (x,)
    return [part if split or keepdims else squeeze(call, part, [axis]) for part in parts]


@lowers("ConcatFromSequence")
def concat_from_sequence(call: Builder, items: list[Value], *, axis: int, new_axis: int = 0) -> Any:
    return call("concat", [unsqueeze(call, x, [axis]) if new_axis else x for x in items], axis)
