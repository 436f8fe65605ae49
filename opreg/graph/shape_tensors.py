"""Seeing through the ops with which a model file picks sizes out of shapes and joins them.

An exported transformer has hundreds, which would otherwise all run for each new shape of call.
"""

from typing import Any

import numpy as np

from opreg.graph.core import Node, Value
from opreg.graph.examples import by_reference

MAX_ELEMENTS = 16

_MOVING = frozenset(
    f"opreg::{name}" for name in ("cast", "concat", "expand", "gather", "reshape", "slice", "split")
)


def follow_elements(node: Node) -> None:
    """Give the results of a node that only moves sizes their `elements`. Its constants are read."""
    is_small = all(x.dtype == np.int64 and x.spec.size <= MAX_ELEMENTS for x in node.outputs)
    if node.op.key not in _MOVING or not (node.is_fixed and is_small):
        return
    count = 1 if node.op.name == "gather" else len(node.inputs)
    moved, indices = node.inputs[:count], node.inputs[count:]
    if not all(map(_has_elements, moved)) or any(_varies(each) for each in indices):
        return
    elements: list[Any] = []
    places = []
    for value in moved:
        places.append(len(elements) + np.arange(value.spec.size).reshape(value.spec.shape))
        elements += value.elements or value.array.ravel().tolist()
    results = by_reference(node.call, [*places, *(getattr(x, "array", x) for x in indices)])
    for value, taken in zip(node.outputs, results, strict=True):
        value.elements = tuple(elements[place] for place in taken.flat)


def array_of(elements: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    return np.array(elements, np.int64).reshape(shape)


def _has_elements(operand: Any) -> bool:
    is_integers = type(operand) is Value and operand.dtype == np.int64
    return is_integers and bool(operand.elements or operand.is_constant)


def _varies(operand: Any) -> bool:
    return type(operand) is Value and not operand.is_constant
