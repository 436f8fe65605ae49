"""The dispatcher: from a call to its plan, under the configuration in force."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg import observers
from opreg.cache import BoundedCache, cached_property, freeze
from opreg.devices.core import HOST, Spec
from opreg.dispatching.catalog import SHARED, Catalog
from opreg.dispatching.observing import run_fully
from opreg.dtypes import SUPPORTED
from opreg.errors import (
    BackendUnavailableError,
    ConfigWarning,
    FallbackWarning,
    InvalidTypeError,
    UnknownNameError,
)
from opreg.layouts import NCHW, PLAIN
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


class Dispatcher:
    """The state behind a `Registry`. What only planning needs is imported on first use.

    `search(plan, operands)` gives the plan that `exhaustive_search` puts in a plan's place.
    """

    def __init__(self, search: Callable[[Plan, Sequence[Any]], Plan]) -> None:
        self.catalog = Catalog()
        self._search = search
        self._plans: BoundedCache[Hashable, Plan] = BoundedCache(MAX_PLANS)
        self._version = 0
        self._functions: dict[str, Callable[..., Any]] = {}
        self._warned: set[tuple[str, str, str]] = set()
        self.local = ContextVar("local", default=_NOTHING_LOCAL)

    def call(
        self, op: Op, operands: Sequence[Any], attrs: Sequence[Any], backend: Any, kernel: Any
    ) -> Any:
        """Every dispatched call passes here, so it is written for speed."""
        if op.list_input is not None:
            operands = op.flatten(operands)
        key: list[Any] = [op, backend, kernel, self.local.get().key, attrs and freeze(attrs)]
        arrays = []
        for value in operands:
            kind = type(value)
            if kind is np.ndarray and value.flags.carray and value.dtype in SUPPORTED:
                shape = value.shape
                key.append((shape, value.dtype, NCHW if len(shape) == 4 else PLAIN, HOST, False))
            elif value is None or (kind is not Tensor and kind in SCALARS):
                key.append(kind)
            else:
                if kind is not Tensor:
                    value = as_tensor(value)
                key.append(value.spec)
                value = value._array
            arrays.append(value)
        try:
            plan = self._plans.get(tuple(key))
        except TypeError as error:
            raise InvalidTypeError(f"[{op.name}] an attribute cannot be a key: {error}") from None
        if plan is None:
            plan = self._plan(tuple(key), op, operands, attrs, backend, kernel)
        if plan.is_simple and not observers.active.get():
            return plan.run(operands, arrays)
        return run_fully(plan, operands, arrays)

    def dispatch(self, op: str, /, *inputs: Any, **attrs: Any) -> Any:
        function = self._functions.get(op)
        if function is None:
            definition = self.op(op)
            function = self._functions[definition.name] = definition.bind(self.call)
        try:
            return function(*inputs, **attrs)
        except TypeError:
            self.op(op).check_arguments(inputs, attrs)
            raise

    def _plan(self, key: tuple[Any, ...], op: Op, operands: Sequence[Any], *request: Any) -> Plan:
        from opreg.dispatching.plan import Plan

        plans = self._plans  # if this cache is replaced meanwhile, the plan goes with it
        described = [
            Spec(*entry) if isinstance(entry, tuple) else operand
            for entry, operand in zip(key[-len(operands) :], operands, strict=True)
        ]
        selection = self.select(op, op.regroup(described), *request)
        plan = Plan(self, selection, operands)
        if selection.is_open_to_search:
            plan = self._search(plan, operands)
        if plan.fallback and not selection.is_auto and plan.site.options.fallback == "warn":
            self.warn_once(plan.fallback)
        return plans.keep(key, plan)

    def select(
        self, op: Op, inputs: Sequence[Any], attrs: Sequence[Any], backend: Any, kernel: Any
    ) -> Selection:
        from opreg.dispatching.selection import Selection

        call = Call.validate(op, specs_of(op.flatten(inputs)), attrs)
        self.load_ops()
        return Selection(self.scope(), call, backend, kernel)

    def warn_once(self, fallback: Fallback) -> None:
        key = (fallback.op, fallback.backend, fallback.dtype)
        if key not in self._warned:
            message = f"{fallback}. Set `fallback` to error or allow to refuse or accept this."
            warnings.warn(FallbackWarning(message), stacklevel=_first_frame_outside())
            self._warned.add(key)

    def invalidate(self) -> None:
        self._plans = BoundedCache(MAX_PLANS)
        self._version += 1

    def state(self) -> tuple[int, str]:
        """Equal at two moments if every call would be planned alike at both."""
        return self._version, self.local.get().key

    def op(self, op: str | Callable[..., Any]) -> Op:
        name = op.op.name if hasattr(op, "op") else op
        if name not in self.catalog.ops:
            self.load_ops()
        return self.catalog.op(str(name))

    def load_ops(self) -> None:
        config = self.scope().config
        for module in config.settings.ops:
            config.place_of("ops").check(self.catalog.load, module)

    def scope(self) -> Scope:
        from opreg.dispatching.scope import Scope

        local = self.local.get()
        config = self.config.overlaid(*local.layers)
        return Scope(self.catalog, self.backends, config, local.backend)

    def kernels(self, op: str | None = None, backend: str | None = None) -> list[Kernel]:
        self.load_ops()
        return self.scope().all_kernels(op and self.op(op).name, backend)

    def add_op(self, op: Op) -> Callable[..., Any]:
        """Returns the function that dispatches it."""
        if op.name in self.catalog.ops:
            self.invalidate()
        self.catalog.add_op(op)
        self._functions[op.name] = function = op.bind(self.call)
        return function

    def load_config(self, path: str | os.PathLike[str]) -> None:
        from opreg.config.schema import Config, Layer

        layer = Layer.read(path)
        shipped, *loaded = self.config.layers
        kept = [old for old in loaded if old.file != layer.file]
        self.config = self.overlaid(Config(shipped, *kept), layer)
        self.invalidate()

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
        from opreg.dispatching.scope import Scope

        if difference := Scope(self.catalog, self.backends, below, None).foreign_hardware(layer):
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
        from opreg.dispatching.backend_table import BackendTable

        return vars(self).setdefault("backends", BackendTable(self.catalog))  # threads may race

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
            load_plugins(self.catalog, self.plugins)
            if self.plugins:
                self.invalidate()  # another thread may have planned without them

    @cached_property
    def config(self) -> Config:
        from opreg.config.schema import Layer

        shipped, path = _shipped_config(), os.environ.get("OPREG_CONFIG")
        return self.overlaid(shipped, Layer.read(path)) if path else shipped


def _shipped_config() -> Config:
    from opreg.config.schema import Config, Layer

    return Config(Layer.read(Path(__file__).parents[1] / "registry.yaml"))


class Local:
    """What `use` and `options` have set in one thread or task."""

    def __init__(self, backend: str | None = None, layers: tuple[Layer, ...] = ()) -> None:
        self.backend, self.layers = backend, layers
        # A string, since that remembers its hash.
        self.key = repr((backend, [layer.values for layer in layers]))


_NOTHING_LOCAL = Local()


def _first_frame_outside() -> int:
    """The stack level, as seen from our caller, of the code that called opreg."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "opreg").partition(".")[0] == "opreg":
        level, frame = level + 1, frame.f_back
    return level
