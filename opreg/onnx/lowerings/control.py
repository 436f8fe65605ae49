"""Constants, branches, loops, and sequences, which are Python's lists while a graph is built."""

from collections.abc import Callable, Sequence
from itertools import repeat
from math import inf
from typing import Any

import numpy as np

from opreg.errors import Declined
from opreg.graph import Builder, Value
from opreg.graph.idioms import Ints, decided, filled, from_front, listed
from opreg.onnx.lowerings.shapes import squeeze, unsqueeze
from opreg.onnx.table import register_lowering as lowers

MAX_TRIPS = 4096

Subgraph = Callable[..., tuple[Any, ...]]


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
def branch(call: Builder, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Any:
    (holds,) = decided(call, condition)
    return then_branch() if holds else else_branch()


@lowers("Loop")
def loop(
    call: Builder,
    limit: Value | None = None,
    condition: Value | None = None,
    *states: Any,
    body: Subgraph,
) -> Any:
    """Unrolled, so that each number of trips has its own graph."""

    def trip(number: int, states: Sequence[Any]) -> tuple[Value, Sequence[Any], Sequence[Value]]:
        goes_on, *results = body(call.constant(number, np.int64), call.constant(True), *states)
        return goes_on, results[: len(states)], results[len(states) :]

    (most,) = decided(call, limit) or (inf,)
    rows: list[Sequence[Value]] = []
    carried: Sequence[Any] = states
    while len(rows) < most and decided(call, condition) != (False,):
        _check_trips(len(rows) + 1)
        goes_on, carried, row = trip(len(rows), carried)
        condition = condition and goes_on
        rows.append(row)
    if not rows:
        return *states, *(_none_of(call, each, 0) for each in trip(0, states)[2])
    return *carried, *(_stacked(call, each, 0) for each in zip(*rows, strict=True))


@lowers("Scan", since=9)
def scan(
    call: Builder,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> Any:
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    axes, reverses = scan_input_axes or repeat(0), scan_input_directions or repeat(0)
    sources = list(zip(scanned, axes, reverses, strict=False))
    (length,) = {int(x.sizes[axis]) for x, axis, _ in sources}
    _check_trips(length)

    def item(at: int, x: Value, axis: int, is_reversed: int) -> Value:
        if not length:  # the body still has to show the shapes of its results
            return filled(call, np.delete(x.shape, axis).tolist(), 0, x.dtype)
        return call("gather", x, call.constant(~at if is_reversed else at, np.int64), axis)

    rows, carried = [], states
    for at in range(length or 1):
        results = body(*carried, *(item(at, *source) for source in sources))
        carried = results[: len(states)]
        rows.append(results[len(states) :])
    axes, reverses = scan_output_axes or repeat(0), scan_output_directions or repeat(0)
    columns = zip(zip(*rows, strict=True), axes, reverses, strict=False)
    if not length:
        return *states, *(_none_of(call, each[0], axis) for each, axis, _ in columns)
    return *carried, *(_stacked(call, xs[:: -1 if back else 1], axis) for xs, axis, back in columns)


def _check_trips(count: int) -> None:
    if count > MAX_TRIPS:
        raise Declined(f"loops are unrolled, and this one makes more than {MAX_TRIPS:,} trips")


def _stacked(call: Builder, items: Sequence[Value], axis: int) -> Value:
    return call("concat", [unsqueeze(call, x, [axis]) for x in items], axis)


def _none_of(call: Builder, item: Value, axis: int) -> Value:
    """An empty stack of such items."""
    sizes = list(item.sizes)
    sizes.insert(from_front(axis, item.ndim + 1), 0)
    return filled(call, sizes, 0, item.dtype)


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
    return _stacked(call, items, axis) if new_axis else call("concat", items, axis)
