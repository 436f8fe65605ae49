"""The one kind of cache that the framework keeps, and keys for it."""

import os
import threading
from collections.abc import Callable
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

K = TypeVar("K")
V = TypeVar("V")

_UNAMBIGUOUS = frozenset((int, str, type(None)))

# Held while a shared table changes, never while user code runs. A fork waits for it.
writing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=writing.acquire, after_in_parent=writing.release, after_in_child=writing.release
    )


class BoundedCache(dict[K, V]):
    """A dict that drops its oldest entry when full. Reading costs what reading a dict costs."""

    __slots__ = ("limit",)

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def keep(self, key: K, value: V) -> V:
        with writing:
            self[key] = value
            if len(self) > self.limit:
                del self[next(iter(self))]
        return value

    def make_room(self) -> list[tuple[K, V]]:
        """Take out the entry that the next `keep` would drop, if there is one."""
        with writing:
            oldest = list(islice(self, max(len(self) + 1 - self.limit, 0)))
            return [(key, self.pop(key)) for key in oldest]

    def take(self, key: K) -> V | None:
        with writing:
            return self.pop(key, None)


class cached_property(Generic[V]):
    """Python 3.11's holds one lock for all instances, which a forked child may never get."""

    def __init__(self, compute: Callable[[Any], V]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> V:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


def freeze(value: Any) -> Any:
    """A key for `value` that tells apart what `==` does not: 1, 1.0 and True; 0.0 and -0.0."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind, *[item if type(item) in _UNAMBIGUOUS else freeze(item) for item in value]
    if kind in _UNAMBIGUOUS:
        return value
    if kind is bool:
        return kind, value
    if kind is float or kind is complex:
        return kind, repr(value)
    if isinstance(value, tuple | frozenset):
        return kind, *map(freeze, value)
    if kind is dict:
        return kind, freeze(list(value.items()))
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    return kind, value
