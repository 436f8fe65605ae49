"""Who is watching the dispatcher in the current thread or task."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from opreg.tables import abridged

Watcher = TypeVar("Watcher")

active: ContextVar[tuple[Any, ...]] = ContextVar("observers", default=())  # each is an `Observer`
step: ContextVar[Any] = ContextVar("step", default=None)  # of a graph, while observers watch it


def layer() -> str:
    """What its source model calls the node that is being watched."""
    node = getattr(step.get(), "node", None)
    return abridged(node.names) if node else ""


@contextmanager
def within(current: object) -> Iterator[None]:
    token = step.set(current)
    try:
        yield
    finally:
        step.reset(token)


@contextmanager
def unobserved() -> Iterator[None]:
    """For the calls that an observer makes itself."""
    token = active.set(())
    try:
        yield
    finally:
        active.reset(token)


@contextmanager
def observing(observer: Watcher) -> Iterator[Watcher]:
    token = active.set((*active.get(), observer))
    try:
        yield observer
    finally:
        active.reset(token)
