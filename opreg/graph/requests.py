"""Who is asked to run a node, and how."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from opreg.dispatching.dispatcher import Dispatcher, Local
from opreg.op.definition import Attrs, Op

if TYPE_CHECKING:
    from opreg.dispatching.plan import Plan
    from opreg.dispatching.scope import Scope
    from opreg.dispatching.selection import Selection

T = TypeVar("T")


class Request(NamedTuple):
    """A node's `backend=` and `kernel=`, and the `use` and `options` that it was written under.

    Operands are flattened.
    """

    dispatcher: Dispatcher
    local: Local
    backend: str | None = None
    kernel: Any = None

    @classmethod
    def now(cls, dispatcher: Dispatcher, backend: str | None = None, kernel: Any = None) -> Request:
        return cls(dispatcher, dispatcher.local.get(), backend, kernel)

    @property
    def key(self) -> Hashable:
        """Among those of one dispatcher. It is hashed without a call of Python."""
        return self.local.key, self.backend, self.kernel

    def scope(self) -> Scope:
        return self._asked(self.dispatcher.loaded_scope)

    def plan(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Plan:
        values = [*attrs.values()]
        return self._asked(self.dispatcher.plan, op, operands, values, self.backend, self.kernel)

    def select(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Selection:
        inputs, values = op.regroup(operands), [*attrs.values()]
        return self._asked(self.dispatcher.select, op, inputs, values, self.backend, self.kernel)

    def _asked(self, method: Callable[..., T], *args: Any) -> T:
        if self.dispatcher.local.get() is self.local:
            return method(*args)
        with self.dispatcher.locally(self.local):
            return method(*args)
