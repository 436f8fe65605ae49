"""Rotary embedding from the spelling that rotates half of each row."""

from typing import Any

import numpy as np

from opreg.dtypes import is_inexact
from opreg.graph import Builder, Node, Value
from opreg.ops.patterns.common import meant, replaces

_KEEP_ROWS = ("cast", "expand", "reshape")  # if the last size stays as it is


def _rotated_half(
    call: Any, x: Any, lower: Any, upper: Any, cos: Any, sin: Any, *, axis: Any
) -> Any:
    swapped = call("concat", [call("negative", upper), lower], axis)
    return call("add", call("multiply", x, cos), call("multiply", swapped, sin))


@replaces(_rotated_half)
def _rotary_embedding(
    call: Builder, x: Value, lower: Value, upper: Value, cos: Value, sin: Value, *, axis: int
) -> Any:
    meant(axis == x.ndim - 1 and x.ndim >= cos.ndim > 0 and is_inexact(x.dtype))
    meant(cos.sizes == sin.sizes and cos.sizes[-1] == x.sizes[-1])
    meant(_is_half(call, x, lower, 0) and _is_half(call, x, upper, 1))
    meant(cos.dtype == sin.dtype == x.dtype and all(_repeats(call, each) for each in (cos, sin)))
    tables = [call("slice", each, 0, lower.sizes[-1], axes=-1) for each in (cos, sin)]
    return call("rotary_embedding", x, *tables)


def _is_half(call: Builder, x: Value, part: Value, which: int) -> bool:
    node = part.made_by("slice") or part.made_by("split")
    if not node or node.inputs[0] is not x:
        return False
    sized = node.sized_call(call.known.guards)
    return call.decide(_takes_half, sized, node.outputs.index(part), which)


def _takes_half(cut: Any, output: int, which: int) -> bool:
    (*rows, width), taken = cut.inputs[0].shape, cut.outputs[output].shape
    if taken != (*rows, width / 2):
        return False
    if "steps" not in cut.attrs:
        return output == which and len(cut.outputs) == 2
    return set(cut.attrs["steps"]) == {1} and cut.attrs["starts"][-1] == which * taken[-1]


def _repeats(call: Builder, table: Any) -> bool:
    """Whether the second half of each row is sure to equal the first."""
    if type(table) is not Value or not table.ndim:
        return True
    if table.is_constant:
        return call.decide(_has_equal_halves, table)
    node = table.origin
    if type(node) is not Node or not node.op.is_built_in:
        return False
    name, source = node.op.name, node.inputs[0]
    if name == "concat":
        return node.call.attrs["axis"] == table.ndim - 1 and node.inputs == (source, source)
    if node.op.formula:
        return all(_repeats(call, each) for each in node.inputs)
    keeps_rows = name in _KEEP_ROWS or (
        name == "gather" and node.call.attrs["axis"] < source.ndim - 1
    )
    if name == "transpose":
        keeps_rows = node.call.attrs["perm"][-1] == table.ndim - 1
    if name == "slice":
        keeps_rows = node.call.attrs["steps"][-1] == 1
    is_as_wide = keeps_rows and source.ndim and source.sizes[-1] == table.sizes[-1]
    return bool(is_as_wide) and _repeats(call, source)


def _has_equal_halves(table: np.ndarray) -> bool:
    first, second = np.array_split(table, 2, -1)
    return table.shape[-1] == 1 or np.array_equal(first, second)
