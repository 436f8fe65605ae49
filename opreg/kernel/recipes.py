"""Knowing a function again, though a lambda inside a kernel is a new object on every call."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from opreg.cache import freeze

_MAX_COMPARED_BYTES = 4096
_VALUES = (int, float, complex, str, bytes, range, type(None), np.dtype, np.generic)


class Recipe:
    """`key` is equal for two functions with the same code, which captured the same things.

    Containers and small arrays count by their contents. Anything else counts by its identity, and
    so the key is good only while `held` lives. `stand_ins` replaces objects, by their ids.
    """

    def __init__(self, function: Any, stand_ins: Mapping[int, Any]) -> None:
        self.held: list[Any] = []
        self._stand_ins, self._met = stand_ins, dict[int, Any]()
        self._has_surface = True  # not with an array that may change, or what must not be kept
        self.key = self._key(function, is_called=True)
        self._parts = tuple(_parts(function) or ()) if self._has_surface else ()  # keeps the ids
        self._surface = self._parts and (_label(function), *map(id, self._parts))
        del self._stand_ins, self._met

    def is_like(self, other: Recipe) -> bool:
        """Whether both captured the very same objects, though those have changed, as a log does."""
        return bool(self._surface) and self._surface == other._surface

    def holds(self, value: Any) -> bool:
        return any(each is value for each in self.held)

    def _key(self, value: Any, is_called: bool = False) -> Hashable:
        if isinstance(value, _VALUES):
            return freeze(value)
        if (parts := _parts(value)) is not None:
            if id(value) in self._met:  # it refers to itself, or stands twice
                return list(self._met).index(id(value)), ...
            self._met[id(value)] = value
            return _label(value), *map(self._key, parts)
        if (is_called or is_dataclass(value)) and (key := key_of_value(value)):
            return key
        if isinstance(value, np.ndarray) and value.nbytes <= _MAX_COMPARED_BYTES:
            self._has_surface = False
            return freeze(value)
        self._has_surface &= id(value) not in self._stand_ins
        self.held.append(value := self._stand_ins.get(id(value), value))
        return ..., id(value)


def key_of_value(value: Any) -> Hashable | None:
    """A recipe's key for an object that compares by itself, such as a frozen dataclass."""
    if type(value) in (FunctionType, partial, MethodType):
        return None
    try:
        return hash(value), value
    except TypeError:
        return None


def _label(value: Any) -> object:
    return value.__code__ if type(value) is FunctionType else type(value)


def _parts(value: Any) -> Any:
    if type(value) is FunctionType:
        captured = map(_contents, value.__closure__ or ())
        return *captured, value.__defaults__, value.__kwdefaults__
    if type(value) is partial:
        return value.func, value.args, value.keywords
    if type(value) is MethodType:
        return value.__func__, value.__self__
    if type(value) is slice:
        return value.start, value.stop, value.step
    if type(value) is dict:
        return value.items()
    return value if isinstance(value, tuple | list) else None


def _contents(cell: Any) -> Any:
    with suppress(ValueError):  # the variable is unbound
        return cell.cell_contents
    return None
