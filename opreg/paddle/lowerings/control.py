"""Lists and tensor arrays, which are Python's lists while a graph is built; branches and loops."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg.errors import InvalidArgumentError
from opreg.graph import Builder, Value
from opreg.graph.idioms import decided, unsqueezed
from opreg.paddle.lowerings.common import chosen
from opreg.paddle.table import register_lowering as lowers

MAX_ITERATIONS = 1024

Body = Callable[..., tuple[Any, ...]]
Array = list[Value]


@lowers("assign", "assign_array", "assign_out", "memcpy", "print", "share_data")
def identity(call: Builder, x: Any, overwritten: Any = None) -> Any:
    return x


@lowers("shadow_output")
def named_output(call: Builder, x: Any) -> Any:
    return ()


@lowers("combine")
def combine(call: Builder, *items: Value) -> Any:
    return list(items)


@lowers("unpack")
def unpack(call: Builder, items: Array) -> Any:
    return tuple(items)


@lowers("pick")
def pick(call: Builder, items: Array, *, index: int) -> Any:
    return items[index]


@lowers("if")
def branch(call: Builder, then: Body, otherwise: Body, condition: Value) -> Any:
    return then() if chosen(call, condition) else otherwise()


@lowers("select_input")
def select_input(call: Builder, mask: Value, *choices: Any) -> Any:
    return (choices[0] if len(choices) == 1 else choices)[chosen(call, mask)]


@lowers("while")
def loop(call: Builder, body: Body, condition: Value, *carried: Any) -> Any:
    """Written out, so each count of iterations is a graph of its own."""
    for _ in range(MAX_ITERATIONS + 1):
        if not chosen(call, condition):
            return tuple(carried)
        condition, *carried = body(*carried)  # type: ignore[assignment]
    raise InvalidArgumentError(f"expected a loop of at most {MAX_ITERATIONS} iterations")


@lowers("assert")
def assertion(call: Builder, condition: Value, data: Any = None) -> Any:
    if not all(decided(call, condition)):
        raise InvalidArgumentError("an assertion of the model fails")
    return ()


@lowers("create_array", "create_array_like")
def create_array(call: Builder, like: Array | None = None) -> Any:
    return []


@lowers("array_length")
def array_length(call: Builder, items: Array) -> Any:
    return call.constant([len(items)], np.int64)


@lowers("array_read", "slice_array_dense")
def array_read(call: Builder, items: Array, position: Value) -> Any:
    return items[chosen(call, position)]


@lowers("array_write")
def array_write(call: Builder, items: Array, item: Value, position: Value) -> Any:
    if not 0 <= (at := chosen(call, position)) <= len(items):
        raise InvalidArgumentError(f"expected a position up to {len(items)}, got {at}")
    return [*items[:at], item, *items[at + 1 :]]


@lowers("array_pop")
def array_pop(call: Builder, items: Array, *, index: int = -1) -> Any:
    item = (rest := list(items)).pop(index)
    return rest, item


@lowers("array_to_tensor")
def array_to_tensor(call: Builder, items: Array, *, axis: int = 0, use_stack: bool = False) -> Any:
    return call("concat", [unsqueezed(call, x, [axis]) if use_stack else x for x in items], axis)
