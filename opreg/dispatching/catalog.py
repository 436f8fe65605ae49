"""The ops and kernels that one registry knows."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from types import ModuleType
from typing import Any

from opreg.cache import writing
from opreg.dtypes import as_dtype
from opreg.errors import RegistrationError, UnknownNameError, unknown
from opreg.kernel.definition import Kernel
from opreg.layouts import as_layout
from opreg.op.definition import Op
from opreg.op.origins import Origin

# True while ops or a backend load on first use. No plan can have seen them, so plans stay valid.
loading: ContextVar[bool] = ContextVar("loading", default=False)


class Catalog:
    def __init__(self) -> None:
        self.ops: dict[str, Op] = {}
        self._kernels: dict[str, tuple[Kernel, ...]] = {}
        self._loaded: set[str] = set()

    def op(self, name: str) -> Op:
        if name not in self.ops:
            raise UnknownNameError(unknown("op", name, self.ops))
        return self.ops[name]

    def kernels(self, op: str | None = None) -> Sequence[Kernel]:
        if op is not None:
            return self._kernels.get(op, ())
        return [kernel for kernels in list(self._kernels.values()) for kernel in kernels]

    def add_op(self, op: Op) -> None:
        if old := self.ops.get(op.name):
            _require_same_origin(f"the op {op.name}", old.origin, op.origin)
            if (old.inputs, old.kernel_attrs) != (op.inputs, op.kernel_attrs):
                self._kernels.pop(op.name, None)  # they were written for another signature
        self.ops[op.name] = op

    def add_kernels(self, added: Sequence[Kernel]) -> None:
        """Add one registration. It takes the place of an earlier one of the same function."""
        new = added[0]
        with writing:
            kernels = list(self.kernels(new.op))
            replaced = [old for old in kernels if _is_replaced(old, added)]
            at = kernels.index(replaced[0]) if replaced else len(kernels)
            later = [kernel for kernel in kernels[at:] if kernel not in replaced]
            self._kernels[new.op] = (*kernels[:at], *added, *later)

    def forget(self, module: str) -> None:
        """Drop what a module registered before its import failed."""
        self.ops = {name: op for name, op in self.ops.items() if not op.origin.is_within(module)}
        for op, kernels in list(self._kernels.items()):
            self._kernels[op] = tuple(k for k in kernels if not k.origin.is_within(module))

    def load(self, name: str) -> ModuleType:
        """Import a module that defines ops or kernels, and take on what it defines.

        Its decorators register with the default registry, whichever registry asked for it.
        """
        token = loading.set(True)
        try:
            module = importlib.import_module(name)
        finally:
            loading.reset(token)
        if self is not SHARED and name not in self._loaded:
            with writing:
                self._adopt(name)
        return module

    def _adopt(self, module: str) -> None:
        for op in list(SHARED.ops.values()):
            if op.origin.is_within(module):
                self.ops.setdefault(op.name, op)
        for kernel in SHARED.kernels():
            if kernel.origin.is_within(module) and kernel not in self.kernels(kernel.op):
                self._kernels[kernel.op] = (*self.kernels(kernel.op), kernel)
        self._loaded.add(module)


SHARED = Catalog()


def make_kernels(
    op: Op,
    function: Callable[..., Any],
    *,
    layout: str | Iterable[str],
    dtypes: Iterable[Any] | None,
    name: str | None,
    **properties: Any,
) -> list[Kernel]:
    """Validate one registration, and make a kernel for each of its layouts."""
    layouts = list(map(as_layout, [layout] if isinstance(layout, str | None) else layout))
    if dtypes is not None and (isinstance(dtypes, str) or not isinstance(dtypes, Iterable)):
        dtypes = [dtypes]
    names = tuple(as_dtype(dtype).name for dtype in (op.dtypes if dtypes is None else dtypes))
    if not callable(function):
        raise RegistrationError(f"[{op.name}] expected a function as the kernel, got {function!r}")
    if not layouts or not names:
        raise RegistrationError(f"[{op.name}] expected at least one layout and one dtype")
    if not isinstance(properties["priority"], int | float):
        raise RegistrationError(
            f"[{op.name}] expected a number as the priority, got {properties['priority']!r}"
        )
    kernel = Kernel(
        op=op.name,
        layout=layouts[0],
        dtypes=names,
        name=name or str(getattr(function, "__name__", type(function).__name__)),
        function=function,
        origin=Origin.of(function),
        **properties,
    )
    kernel.check_against(op)
    return [replace(kernel, layout=layout) for layout in layouts]


def _is_replaced(old: Kernel, added: Sequence[Kernel]) -> bool:
    new = added[0]
    if (old.backend, old.name) != (new.backend, new.name):
        return False
    if old.origin.is_built_in != new.origin.is_built_in:
        return False  # users need not know our names, and a backend may load after their kernel
    if set(old.dtypes) & set(new.dtypes) and old.layout in [kernel.layout for kernel in added]:
        _require_same_origin(f"the {new.op} kernel {old}", old.origin, new.origin)
        return True
    return new.origin.redefines(old.origin)  # with another key


def _require_same_origin(what: str, old: Origin, new: Origin) -> None:
    if not new.is_same_function(old):
        raise RegistrationError(
            f"{what} is registered at {old.place} and again at {new.place}; give one another name"
        )
