"""The dispatcher: from a call to its plan, under the configuration in force."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from opreg import observers
from opreg.cache import BoundedCache, freeze
from opreg.call import Call
from opreg.catalog import Catalog
from opreg.devices import HOST
from opreg.dtypes import SUPPORTED
from opreg.errors import (
    BackendUnavailableError,
    ConfigWarning,
    FallbackWarning,
    InvalidTypeError,
    UnknownNameError,
)
from opreg.layouts import NCHW, PLAIN
from opreg.op import Op
from opreg.operands import SCALARS, specs_of
from opreg.spec import Spec
from opreg.tensors import Tensor, as_tensor

if TYPE_CHECKING:
    from opreg.backend_table import BackendTable
    from opreg.config import Config, Layer
    from opreg.plan import Plan
    from opreg.registry import Registry
    from opreg.scope import Scope
    from opreg.selection import Fallback

MAX_PLANS = 1024


class Dispatcher:
    """The state behind a `Registry`. What only planning needs is imported on first use."""

    def __init__(self) -> None:
        self._catalog = Catalog()
        self._plans: BoundedCache[Hashable, Plan] = BoundedCache(MAX_PLANS)
        self._version = 0
        self._functions: dict[str, Callable[..., Any]] = {}
        self._warned: set[tuple[str, str, str]] = set()
        self._local = ContextVar("local", default=_NOTHING_LOCAL)

    def _call(
        self, op: Op, operands: Sequence[Any], attrs: Sequence[Any], backend: Any, kernel: Any
    ) -> Any:
        """Every dispatched call passes here, so it is written for speed."""
        if op.list_input is not None:
            operands = op.flatten(operands)
        key: list[Any] = [op, backend, kernel, self._local.get().key, attrs and freeze(attrs)]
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
                key.append(value._spec)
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
        return plan.run_fully(operands, arrays)

    def _plan(self, key: tuple[Any, ...], op: Op, operands: Sequence[Any], *request: Any) -> Plan:
        from opreg.plan import Plan

        plans = self._plans  # if this cache is replaced meanwhile, the plan goes with it
        described = [
            Spec(*entry) if isinstance(entry, tuple) else operand
            for entry, operand in zip(key[-len(operands) :], operands, strict=True)
        ]
        selection = self._select(op, op.regroup(described), *request)
        plan = Plan(cast("Registry", self), selection, operands)
        if selection.is_open_to_search:
            from opreg.tuning.contest import searched

            plan = searched(plan, operands)
        if plan.fallback and not selection.is_auto and plan.site.options.fallback == "warn":
            self._warn_once(plan.fallback)
        return plans.keep(key, plan)

    def _select(
        self, op: Op, inputs: Sequence[Any], attrs: Sequence[Any], backend: Any, kernel: Any
    ) -> Any:
        from opreg.selection import Selection

        call = Call.validate(op, specs_of(op.flatten(inputs)), attrs)
        self._load_ops()
        return Selection(self._scope(), call, backend, kernel)

    def _warn_once(self, fallback: Fallback) -> None:
        key = (fallback.op, fallback.backend, fallback.dtype)
        if key not in self._warned:
            message = f"{fallback}. Set `fallback` to error or allow to refuse or accept this."
            warnings.warn(FallbackWarning(message), stacklevel=_first_frame_outside())
            self._warned.add(key)

    def _invalidate(self) -> None:
        self._plans = BoundedCache(MAX_PLANS)
        self._version += 1

    def _state(self) -> tuple[int, str]:
        """Equal at two moments if every call would be planned alike at both."""
        return self._version, self._local.get().key

    def _op(self, op: str | Callable[..., Any]) -> Op:
        name = op.op.name if hasattr(op, "op") else op
        if name not in self._catalog.ops:
            self._load_ops()
        return self._catalog.op(str(name))

    def _load_ops(self) -> None:
        config = self._scope().config
        for module in config.settings.ops:
            config.place_of("ops").check(self._catalog.load, module)

    def _scope(self) -> Scope:
        from opreg.scope import Scope

        local = self._local.get()
        config = self._config.overlaid(*local.layers)
        return Scope(self._catalog, self._backends, config, local.backend)

    @contextmanager
    def _locally(self, local: Local) -> Iterator[None]:
        token = self._local.set(local)
        try:
            yield
        finally:
            self._local.reset(token)

    def _overlaid(self, below: Config, layer: Layer) -> Config:
        """Add a layer, once the options that it gives to importable backends prove valid."""
        from opreg.scope import Scope

        if difference := Scope(self._catalog, self._backends, below, None).foreign_hardware(layer):
            warning = ConfigWarning(f"{layer.place.source} is ignored: {difference}")
            warnings.warn(warning, stacklevel=_first_frame_outside())
            return below
        config = below.overlaid(layer)
        for written, entry in layer.values.get("backends", {}).items():
            with suppress(UnknownNameError, BackendUnavailableError):
                name = self._backends.resolve(written, config)[0]
                if entry.get("options"):
                    config.options(name, self._backends.backend(name, config).options)
        return config

    @cached_property
    def _backends(self) -> BackendTable:
        from opreg.backend_table import BackendTable

        return vars(self).setdefault("_backends", BackendTable(self._catalog))  # threads may race

    @cached_property
    def _config(self) -> Config:
        from opreg.config import Config, Layer

        return Config(Layer.read(Path(__file__).with_name("registry.yaml")))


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
