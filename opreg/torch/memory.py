"""torch's views and in-place writes, in terms of a graph's values, which never change."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import numpy as np

from opreg.graph import Builder, Node, Value

REPEATS = "it writes through a view that may repeat elements"


@dataclass(eq=False)
class Memory:
    """`contents` is the value of the tensor that owns it, after the writes so far."""

    contents: Value


class View:
    """A tensor of torch's. `value` is made of its memory's contents by nodes that only select."""

    def __init__(self, memory: Memory, value: Value) -> None:
        self.memory, self._value, self._base = memory, value, memory.contents

    def read(self, call: Builder) -> Value:
        if self._base is not self.memory.contents:
            value = self.memory.contents
            for old in reversed(self._chain()):
                value = _selected(call, old, value)
            self._value, self._base = value, self.memory.contents
        return self._value

    def write(self, call: Builder, value: Value) -> None:
        self.read(call)
        for old in self._chain():
            value = _put_back(call, old, value)
        self.memory.contents = value

    def _chain(self) -> list[Value]:
        """From the view back to the base, without it."""
        chain, value = [], self._value
        while value is not self._base:
            if type(value) is not Value or type(value.origin) is not Node:
                raise NotImplementedError("opreg cannot follow a write through this view")
            chain.append(value)
            value = value.origin.inputs[0]
        return chain


def _node_of(value: Value) -> Node:
    assert isinstance(value.origin, Node)
    return value.origin


def _selected(call: Builder, like: Value, source: Value) -> Value:
    """What `like` is of its node's first input, of `source`."""
    node = _node_of(like)
    again = call.add(node.op, (source, *node.inputs[1:]), node.attrs, node.request)
    return again.outputs[node.outputs.index(like)]


def _put_back(call: Builder, part: Value, new: Value) -> Value:
    """The tensor that `part` was selected from, with `new` in its place."""
    node = _node_of(part)
    whole, name, attrs = node.inputs[0], node.op.name, node.attrs
    if name == "reshape":
        return call("reshape", new, whole.sizes)
    if name == "transpose":
        return call("transpose", new, np.argsort(node.call.attrs["perm"]).tolist())
    if name == "slice" and len(attrs["axes"]) == 1 and attrs["steps"] is None:
        (start,), (axis,) = attrs["starts"], attrs["axes"]
        first = call.on_host(_first_place, start, whole.sizes[axis])
        return call("update_slice", whole, new, call.tensor(first), axis)
    if name in ("expand", "gather"):  # an element's other copies would undo the write
        raise NotImplementedError(REPEATS)
    places = call("arange", call.tensor(0), 1, prod(whole.sizes))
    chosen = _selected(call, part, call("reshape", places, whole.sizes))
    flat = [call("reshape", each, -1) for each in (whole, chosen, new)]
    return call("reshape", call("scatter_elements", *flat), whole.sizes)


def _first_place(start: int | None, size: int) -> int:
    return slice(start, None).indices(size)[0]
