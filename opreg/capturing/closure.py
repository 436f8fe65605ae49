"""Keeping up with the arrays that a captured function uses without being passed them."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from opreg.trees import is_array

Lookup = Callable[[], Any]


def follow(operand: Any) -> Lookup:
    """A function that returns `operand`, or None once its owner has let go of it.

    A view such as `w.T` is made anew on each call, so what is followed is the array that it views.
    """
    owner = operand
    while isinstance(owner, np.ndarray) and type(owner.base) is np.ndarray:
        owner = owner.base
    if owner is operand or not (owner.flags.c_contiguous or owner.flags.f_contiguous):
        try:
            return weakref.ref(operand)
        except TypeError:  # a list, whose fate cannot be watched
            return lambda: None
    shape, dtype, strides = operand.shape, operand.dtype, operand.strides
    offset, reference = operand.ctypes.data - owner.ctypes.data, weakref.ref(owner)

    def view() -> np.ndarray | None:
        memory = reference()
        return None if memory is None else np.ndarray(shape, dtype, memory, offset, strides)

    return view


def bindings(function: Any, objects: list[Any]) -> list[tuple[Lookup, int]]:
    """Each variable in plain sight of `function` that holds an array, and that array's id."""
    lookups: list[Lookup] = []
    for owner in (function, getattr(function, "__self__", None), *objects):
        attributes = getattr(owner, "__dict__", {})
        lookups += [partial(attributes.get, name) for name in attributes]
    if code := getattr(function, "__code__", None):
        lookups += [partial(function.__globals__.get, name) for name in code.co_names]
        lookups += [partial(_contents, cell) for cell in function.__closure__ or ()]
    for container in [lookup() for lookup in lookups]:
        if type(container) is dict:
            lookups += [partial(container.get, key) for key in container]
    return [(lookup, id(lookup())) for lookup in lookups if is_array(lookup())]


def _contents(cell: Any) -> Any:
    with suppress(ValueError):  # the variable is unbound
        return cell.cell_contents
    return None
