"""Running any model with one more pass over its graphs, whichever front end builds them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from opreg.graph.passes import Pass

T = TypeVar("T")

extra_pass: ContextVar[Pass | None] = ContextVar("extra_pass", default=None)


@contextmanager
def rewritten_by(rewrite: Pass | None) -> Iterator[None]:
    token = extra_pass.set(rewrite)
    try:
        yield
    finally:
        extra_pass.reset(token)


class PerVariant(Generic[T]):
    """Call it for the model's own `T`, or for that of the extra pass, which goes with the pass."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make, self._own = make, make()
        self._others: WeakKeyDictionary[Pass, T] = WeakKeyDictionary()

    def __call__(self) -> T:
        if (rewrite := extra_pass.get()) is None:
            return self._own
        found = self._others.get(rewrite)
        return self._others.setdefault(rewrite, self._make()) if found is None else found
