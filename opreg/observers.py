"""The hooks through which tools watch the dispatcher, in the current thread or task."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from opreg.conversions import Conversion, Transform
    from opreg.plan import Plan
    from opreg.selection import Fallback
    from opreg.tensors import Tensor


class Observer:
    """Override the hooks of interest. Times are those of `time.perf_counter`."""

    def on_operands(self, operands: Sequence[Any]) -> Sequence[Any]:
        """The flattened inputs of a call, or stand-ins that hold the same arrays."""
        return operands

    def on_call(self, plan: Plan, operands: Sequence[Any], proceed: Callable[[], Any]) -> Any:
        """Wrap one op call: `proceed()` converts, runs the kernel and returns the result."""
        return proceed()

    def on_kernel(self, plan: Plan, start: float, end: float) -> None:
        """A kernel ran."""

    def on_transform(self, transform: Transform, start: float, end: float) -> None:
        """An array was moved, reordered, cast or packed."""

    def on_fallback(self, fallback: Fallback) -> None:
        """A call is about to run elsewhere than asked."""

    def on_conversion(self, tensor: Tensor, conversion: Conversion, result: Tensor) -> Tensor:
        """`tensor.to()` made `result`. Returns that, or a stand-in."""
        return result

    def on_read(self, tensor: Tensor) -> None:
        """A tensor's values are about to leave opreg."""


Watcher = TypeVar("Watcher", bound=Observer)

active: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())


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
