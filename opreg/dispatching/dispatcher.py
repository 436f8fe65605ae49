"""The dispatcher: from a call to its plan, under the configuration in force."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg import observers
from opreg.cache import BoundedCache, cached_property, freeze
from opreg.dispatching.catalog import SHARED, Caller, Catalog, loading
from opreg.dispatching.interrupts import uninterrupted
from opreg.dispatching.observing import run_fully
from opreg.dtypes import SUPPORTED
from opreg.errors import (
    BackendUnavailableError,
    ConfigWarning,
    FallbackWarning,
    InvalidTypeError,
    UnknownNameError,
)
from opreg.kernel.context import Context
from opreg.op.call import Call
from opreg.op.definition import Op
from opreg.tensors.core import Tensor, as_tensor
from opreg.tensors.operands import SCALARS, specs_of

if TYPE_CHECKING:
    from opreg.config.schema import Config, Layer
    from opreg.dispatching.backend_table import BackendTable
    from opreg.dispatching.plan import Plan
    from opreg.dispatching.scope import Scope
    from opreg.dispatching.selection import Fallback, Selection
    from opreg.kernel.definition import Kernel

MAX_PLANS = 1024
MAX_SCOPES = 32

_NDARRAY, _new, _watchers = np.ndarray, object.__new__, observers.active.get

# While it is set, a search prepares its candidates, runs none of them, and keeps the default.
rehearsing = ContextVar("rehearsing", default=False)


class Dispatcher:
    """The state behind a `Registry`. What only planning needs is imported on first use.

    `search(plan, operands)` gives the plan that `exhaustive_search` puts in a plan's place.
    """

    def __init__(self, search: Callable[[Plan, Sequence[Any]], Plan]) -> None:
        self.catalog = Catalog()
        self._search = search
        # Plans that were used again are kept apart, so that a stream of new shapes leaves them be.
        self._plans: BoundedCache[Hashable, Plan] = BoundedCache(MAX_PLANS)
        self._new_plans: BoundedCache[Hashable, Plan] = BoundedCache(MAX_PLANS)
        self._scopes: BoundedCache[str, Scope] = BoundedCache(MAX_SCOPES)
        self._version = 0
        self._functions: dict[str | Op, Callable[..., Any]] = {}
        self._warned: set[Hashable] = set()
        self.local = ContextVar("local", default=_NOTHING_LOCAL)

    def call(
        self,
        op: Op,
        operands: Sequence[Any],
        attrs: Sequence[Any],
        backend: Any,
        kernel: Any,
        out: Any = None,
    ) -> Any:
        """Every dispatched call passes here, so it is written for speed."""
        if op.list_input is not None:
            operands = op.flatten(operands)
        key: tuple[Any, ...] = op, backend, kernel, self.local.get().key, attrs and freeze(attrs)
        arrays = []
        for value in operands:
            kind = type(value)
            if kind is _NDARRAY and value.flags.carray:
                key += value.shape, value.dtype
            elif kind is Tensor:
                key += (value.spec,)
                value = value._array
            elif value is None or kind in SCALARS:
                key += (kind,)
            else:
                value = as_tensor(value)
                key += (value.spec,)
                value = value._array
            arrays.append(value)
        try:
            plan = self._plans.get(key)
        except TypeError as error:
            raise InvalidTypeError(f"[{op.name}] an attribute cannot be a key: {error}") from None
        if plan is None:
            if any(map(_has_foreign_dtype, operands)):  # no key has one, so a hit needs no check
                native = [as_tensor(x) if _has_foreign_dtype(x) else x for x in operands]
                return self.call(op, op.regroup(native), attrs, backend, kernel, out)
            plan = self._cached_plan(key, op, operands, attrs, backend, kernel)
        if out is not None:
            from opreg.dispatching.destinations import run_into

            return run_into(plan, operands, arrays, out)
        if not plan.is_simple or _watchers():
            return run_fully(plan, operands, arrays)
        if plan.converters:  # from here on `plan.run`, but for the time that calling it takes
            plan.convert(operands, arrays)
        if direct := plan.direct:
            tensor = _new(Tensor)
            tensor._array, tensor.spec = direct(*arrays), plan.result_spec
            return tensor
        ctx = _new(Context)
        ctx._site, ctx._operands, ctx._arrays, ctx._buffers = plan.site, operands, arrays, None
        return plan.finish(plan.launch(ctx, *arrays), arrays)

    def dispatch(self, op: str | Op, /, *inputs: Any, **attrs: Any) -> Any:
        function = self._functions.get(op)
        if function is None:
            function = self._functions[op] = self.op(op).bind(self.call)
        try:
            return function(*inputs, **attrs)
        except TypeError:
            self.op(op).check_arguments(inputs, attrs)
            raise

    def _cached_plan(self, key: Hashable, op: Op, operands: Sequence[Any], *request: Any) -> Plan:
        plans, new_plans = self._plans, self._new_plans  # if they are replaced, the plan goes too
        plan = new_plans.take(key)
        if plan is None:
            return new_plans.keep(key, self.plan(op, operands, *request))
        for demoted in plans.make_room():
            new_plans.keep(*demoted)
        return plans.keep(key, plan)

    def plan(
        self, op: Op, operands: Sequence[Any], attrs: Sequence[Any], backend: Any, kernel: Any
    ) -> Plan:
        """A new plan, for flattened inputs."""
        call = Call.validate(op, specs_of(operands), attrs)
        selection = _planning().Selection(self.loaded_scope(), call, backend, kernel)
        plan = _planning().Plan(self, selection, operands)
        if plan.site.options.exhaustive_search and selection.is_open_to_search:
            plan = self._search(plan, operands)
        if plan.fallback and not selection.is_auto and plan.site.options.fallback == "warn":
            self.warn_once(plan.fallback)
        return plan

    def select(
        self, op: Op, inputs: Sequence[Any], attrs: Sequence[Any], backend: Any, kernel: Any
    ) -> Selection:
        """The whole search for a call, with a reason for every kernel. Inputs may be specs."""
        call = Call.validate(op, specs_of(op.flatten(inputs)), attrs)
        return _planning().Selection(self.loaded_scope(), call, backend, kernel, explains=True)

    def warn_once(self, fallback: Fallback) -> None:
        message = f"{fallback}. Set `fallback` to error or allow to refuse or accept this."
        self._warn(FallbackWarning(message), (fallback.op, fallback.backend, fallback.dtype))

    def _warn(self, warning: Warning, key: Hashable) -> None:
        if key not in self._warned:
            warnings.warn(warning, stacklevel=_first_frame_outside())
            self._warned.add(key)

    def invalidate(self) -> None:
        self._scopes = BoundedCache(MAX_SCOPES)
        self._new_plans = BoundedCache(MAX_PLANS)
        self._plans = BoundedCache(MAX_PLANS)
        self._version += 1

    def state(self) -> tuple[int, str]:
        """Equal at two moments if every call would be planned alike at both."""
        return self._version, self.local.get().key

    def op(self, op: str | Op | Callable[..., Any], caller: Caller | None = None) -> Op:
        """By its name or function. `caller` is the op or the lowering that names it."""
        if isinstance(op, Op):
            return op
        name = op.op.key if hasattr(op, "op") else str(op)
        if not self.catalog.find(name, caller):
            self.load_ops()
        return self.catalog.op(name, caller)

    def load_ops(self) -> None:
        scope = self.scope()
        if not scope.has_ops:
            for module in scope.config.settings.ops:
                scope.config.place_of("ops").check(self.catalog.load, module)
            scope.has_ops = not loading.get()  # or one of them may be but half imported

    def scope(self) -> Scope:
        local, scopes = self.local.get(), self._scopes
        if scope := scopes.get(local.key):
            return scope
        config = self.config.overlaid(*local.layers)
        scope = _planning().Scope(self.catalog, self.backends, config, local.backend)
        return scopes.keep(local.key, scope)

    def loaded_scope(self) -> Scope:
        """The scope, ready for a search."""
        self.load_ops()
        scope = self.scope()
        for layer in scope.config.layers:
            if "rules" in layer.values:
                self._review(layer, scope, expects_ops=False)
        return scope

    def _review(self, layer: Layer, scope: Scope, expects_ops: bool) -> None:
        """Warn of the rules that can never match, once for each layer."""
        if expects_ops not in layer.reviews:
            from opreg.dispatching.idle_rules import idle_rules

            layer.reviews.add(expects_ops)
            for problem in idle_rules(scope, layer, expects_ops):
                self._warn(ConfigWarning(problem), problem)

    def kernels(self, op: str | None = None, backend: str | None = None) -> list[Kernel]:
        self.load_ops()
        return self.scope().all_kernels(op and self.op(op).key, backend)

    def add_op(self, op: Op) -> Callable[..., Any]:
        """Returns the function that dispatches it."""
        is_known = op.name in self.catalog.ops
        self.catalog.add_op(op)
        self._functions = {}
        if is_known:
            self.invalidate()
        return op.bind(self.call)

    def load_config(self, path: str | os.PathLike[str]) -> None:
        from opreg.config.schema import Config, Layer

        layer = Layer.read(path)
        shipped, *loaded = self.config.layers
        kept = [old for old in loaded if old.file != layer.file]
        self.config = self.overlaid(Config(shipped, *kept), layer)
        self.invalidate()
        if layer.values.get("rules") and self.config.layers[-1] is layer:
            self.load_ops()
            self._review(layer, self.scope(), expects_ops=True)

    @contextmanager
    def use(self, backend: str) -> Iterator[None]:
        self.scope().resolve(backend)
        with self.locally(Local(backend, self.local.get().layers)):
            yield

    @contextmanager
    def options(self, **settings: Any) -> Iterator[None]:
        from opreg.config.schema import Layer
        from opreg.config.validation import Place

        layer = Layer.validate(settings, Place("opreg.options", {}))
        local, below = self.local.get(), self.scope().config
        added = self.overlaid(below, layer).layers[len(below.layers) :]
        with self.locally(Local(local.backend, (*local.layers, *added))):
            yield

    @contextmanager
    def locally(self, local: Local) -> Iterator[None]:
        token = self.local.set(local)
        try:
            yield
        finally:
            self.local.reset(token)

    def overlaid(self, below: Config, layer: Layer) -> Config:
        """Add a layer, once the options that it gives to importable backends prove valid."""
        scope = _planning().Scope(self.catalog, self.backends, below, None)
        if difference := scope.foreign_hardware(layer):
            warning = ConfigWarning(f"{layer.place.source} is ignored: {difference}")
            warnings.warn(warning, stacklevel=_first_frame_outside())
            return below
        config = below.overlaid(layer)
        for written, entry in layer.values.get("backends", {}).items():
            with suppress(UnknownNameError, BackendUnavailableError):
                name = self.backends.resolve(written, config)[0]
                if entry.get("options"):
                    config.options(name, self.backends.backend(name, config).options)
        return config

    @cached_property
    def backends(self) -> BackendTable:
        table = _planning().BackendTable(self.catalog)
        return vars(self).setdefault("backends", table)  # threads may race

    @cached_property
    def config(self) -> Config:
        return _shipped_config()


class DefaultDispatcher(Dispatcher):
    """That of the default registry. It alone has plug-ins and OPREG_CONFIG."""

    def __init__(self, search: Callable[[Plan, Sequence[Any]], Plan]) -> None:
        super().__init__(search)
        self.catalog = SHARED
        self.plugins: dict[str, str | None] | None = None  # by name, what is wrong with each

    def load_ops(self) -> None:
        super().load_ops()
        if self.plugins is None:
            from opreg.dispatching.plugins import load_plugins

            self.plugins = {}
            try:
                load_plugins(self.catalog, self.plugins)
            except KeyboardInterrupt:
                self.plugins = None
                raise
            if self.plugins:
                self.invalidate()  # another thread may have planned without them

    @cached_property
    def config(self) -> Config:
        shipped, path = _shipped_config(), os.environ.get("OPREG_CONFIG")
        from opreg.config.schema import Layer

        return self.overlaid(shipped, Layer.read(path)) if path else shipped


@cache
def _planning() -> Any:
    """What only planning needs. It brings YAML and validation, which `import opreg` must not."""
    with uninterrupted():
        from opreg.dispatching.backend_table import BackendTable
        from opreg.dispatching.plan import Plan
        from opreg.dispatching.scope import Scope
        from opreg.dispatching.selection import Selection

    return SimpleNamespace(BackendTable=BackendTable, Plan=Plan, Scope=Scope, Selection=Selection)


def _shipped_config() -> Config:
    with uninterrupted():
        from opreg.config.schema import Config, Layer

    return Config(Layer.read(Path(__file__).parents[1] / "registry.yaml"))


class Local:
    """What `use` and `options` have set in one thread or task."""

    def __init__(self, backend: str | None = None, layers: tuple[Layer, ...] = ()) -> None:
        self.backend, self.layers = backend, layers
        # A string, since that remembers its hash.
        self.key = repr((backend, [layer.values for layer in layers]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Local) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)


_NOTHING_LOCAL = Local()


def _has_foreign_dtype(value: Any) -> bool:
    return type(value) is _NDARRAY and value.dtype not in SUPPORTED


def _first_frame_outside() -> int:
    """The stack level, as seen from our caller, of the code that called opreg."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "opreg").partition(".")[0] == "opreg":
        level, frame = level + 1, frame.f_back
    return level
