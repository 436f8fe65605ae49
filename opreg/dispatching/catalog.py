"""The ops and kernels that one registry knows."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

from opreg.cache import writing
from opreg.dispatching.interrupts import uninterrupted
from opreg.dtypes import as_dtype
from opreg.errors import RegistrationError, UnknownNameError, unknown
from opreg.kernel.definition import Kernel
from opreg.kernel.variants import Params, variants
from opreg.layouts import as_layout
from opreg.op.definition import Op
from opreg.op.origins import Origin
from opreg.op.spellings import our_ops

if TYPE_CHECKING:
    from opreg.op.pattern import Pattern

# True while ops or a backend load on first use. No plan can have seen them, so plans stay valid.
loading: ContextVar[bool] = ContextVar("loading", default=False)


# These ops have been built in from the first release, and so no program can have its own. The name
# of any later one may be a user's already, and keeps that meaning for them.
_TAKEN = frozenset(
    """add batch_norm bilinear_interp bottom_pool bottom_pool_grad cast col2im concat conv2d
    conv2d_transpose conv2d_xpu divide fold fused_conv2d gelu hard_sigmoid hard_swish im2col
    leaky_relu left_pool left_pool_grad linear matmul max_pool2d_v2 max_pool2d_v2_grad multiply
    nearest_interp pool2d relu relu6 reshape right_pool right_pool_grad sigmoid softmax subtract
    swish tanh top_pool top_pool_grad transpose unfold""".split()  # noqa: SIM905
)


class Caller(Protocol):
    @property
    def is_built_in(self) -> bool: ...


class Catalog:
    def __init__(self) -> None:
        self.ops: dict[str, Op] = {}  # by name: a user's op, or else the built-in one
        self.revision = 0  # it counts changes, those made while `loading` too
        self.patterns: list[Pattern] = []
        self._by_key: dict[str, Op] = {}
        self._kernels: dict[str, list[Kernel]] = {}  # by their op's key
        self._names: set[tuple[str, str, str]] = set()  # each kernel's op key, backend and name
        self._loaded: set[str] = set()

    def find(self, name: str, caller: Caller | None = None) -> Op | None:
        """What `name` means to users, or in the code of `caller`."""
        own = self._by_key.get(f"opreg::{name}") if caller and caller.is_built_in else None
        return own or self.ops.get(name) or self._by_key.get(name)

    def op(self, name: str | Op, caller: Caller | None = None) -> Op:
        op = name if isinstance(name, Op) else self.find(name, caller)
        if op is None:
            raise UnknownNameError(unknown("op", name, self.ops, our_ops(str(name))))
        return op

    def name_of(self, op: Op) -> str:
        """What users must write to mean `op`."""
        return op.name if self.ops.get(op.name) is op else op.key

    def kernels(self, op: Op | None = None) -> Sequence[Kernel]:
        if op is not None:
            return tuple(self._kernels.get(op.key, ()))
        return [kernel for kernels in list(self._kernels.values()) for kernel in tuple(kernels)]

    def add_op(self, op: Op) -> None:
        namesake = self.ops.get(op.name)
        if old := namesake if op.name in _TAKEN else self._by_key.get(op.key):
            _require_same_origin(f"the op {op.name}", old.origin, op.origin)
            if (old.inputs, old.kernel_attrs) != (op.inputs, op.kernel_attrs):
                self._kernels.pop(op.key, None)  # they were written for another signature
        self._by_key[op.key] = op
        if not op.is_built_in or not namesake or namesake.is_built_in:
            self.ops[op.name] = op
        self.revision += 1

    def add_pattern(self, new: Pattern) -> None:
        with writing:
            self.patterns = [*(old for old in self.patterns if not old.is_replaced_by(new)), new]
            self.revision += 1

    def add_kernels(self, key: str, added: Sequence[Kernel]) -> None:
        """Add one registration. It takes the place of an earlier one of the same function."""
        name = key, added[0].backend, added[0].name
        with writing:
            kernels = self._kernels.setdefault(key, [])
            namesakes = kernels if name in self._names else ()
            replaced = [old for old in namesakes if _is_replaced(old, added)]
            at = kernels.index(replaced[0]) if replaced else len(kernels)
            kernels[at:] = [*added, *(kernel for kernel in kernels[at:] if kernel not in replaced)]
            self._names.add(name)
            self.revision += 1

    def forget(self, module: str) -> None:
        """Drop what a module registered before its import failed."""
        with writing:
            kept = [op for op in self._by_key.values() if not op.origin.is_within(module)]
            self._by_key = {op.key: op for op in kept}
            self.ops = {op.name: op for op in sorted(kept, key=lambda op: not op.is_built_in)}
            for kernels in self._kernels.values():
                kernels[:] = [kernel for kernel in kernels if not kernel.origin.is_within(module)]
            self.patterns = [each for each in self.patterns if not each.origin.is_within(module)]
            self.revision += 1

    def load(self, name: str) -> ModuleType:
        """Import a module that defines ops or kernels, and take on what it defines.

        Its decorators register with the default registry, whichever registry asked for it.
        """
        token = loading.set(True)
        try:
            with uninterrupted():
                module = importlib.import_module(name)
        finally:
            loading.reset(token)
        if self is not SHARED and name not in self._loaded:
            with writing:
                self._adopt(name)
        return module

    def _adopt(self, module: str) -> None:
        for key, op in list(SHARED._by_key.items()):
            if op.origin.is_within(module) and key not in self._by_key:
                self._by_key[key] = op
                if not op.is_built_in or op.name not in self.ops:
                    self.ops[op.name] = op
        for key, shared in list(SHARED._kernels.items()):
            if brought := [kernel for kernel in shared if kernel.origin.is_within(module)]:
                known = set(own := self._kernels.setdefault(key, []))
                own += [kernel for kernel in brought if kernel not in known]
                self._names.update((key, kernel.backend, kernel.name) for kernel in brought)
        brings = [each for each in SHARED.patterns if each.origin.is_within(module)]
        self.patterns = list(dict.fromkeys((*self.patterns, *brings)))
        self._loaded.add(module)
        self.revision += 1


SHARED = Catalog()


def make_kernels(
    op: Op,
    function: Callable[..., Any],
    *,
    layout: str | Iterable[str],
    dtypes: Iterable[Any] | None,
    name: str | None,
    params: Params | None = None,
    **properties: Any,
) -> list[Kernel]:
    """Validate one registration, and make a kernel for each layout and set of parameters."""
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
    kernels = list(variants(kernel, params)) if params else [kernel]
    return [replace(each, layout=layout) for layout in layouts for each in kernels]


def _is_replaced(old: Kernel, added: Sequence[Kernel]) -> bool:
    new = added[0]
    if (old.backend, old.family or old.name) != (new.backend, new.name):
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
