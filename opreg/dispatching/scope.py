"""A registry as it stands in one thread or task: its tables, under the configuration in force."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pkgutil import resolve_name
from typing import Any, TypeVar

from opreg.config.schema import Config, KernelEntry, Layer
from opreg.config.validation import Place
from opreg.devices.core import HOST, Device, known_devices
from opreg.dispatching.backend_table import AUTO, REFERENCE, BackendTable, Target
from opreg.dispatching.catalog import Catalog, make_kernels
from opreg.errors import BackendUnavailableError, InvalidArgumentError, UnknownNameError
from opreg.kernel.definition import Kernel
from opreg.layouts import PLAIN
from opreg.op.definition import Op
from opreg.tensors.core import read_only
from opreg.tensors.trees import map_leaves

T = TypeVar("T")


@dataclass(eq=False)
class Scope:
    """It lasts until something is registered or configured, and remembers what it worked out."""

    catalog: Catalog
    backends: BackendTable
    config: Config
    used_backend: str | None
    has_ops: bool = False  # whether the modules that the configuration names are loaded
    _declared: dict[Op, list[Kernel]] = field(default_factory=dict)
    _resolved: dict[str, tuple[str, int | None]] = field(default_factory=dict)
    _targets: dict[tuple[str, str], Target] = field(default_factory=dict)
    _memos: dict[Any, tuple[int, Any]] = field(default_factory=dict)

    def memo(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(self, *arguments)`, made again only after the catalog has changed."""
        key, revision = (make, arguments), self.catalog.revision
        known = self._memos.get(key)
        if known is None or known[0] != revision:
            self._memos[key] = known = revision, make(self, *arguments)
        return known[1]

    def resolve(self, backend: str) -> tuple[str, int | None]:
        if type(backend) is not str:
            return self.backends.resolve(backend, self.config)
        if backend not in self._resolved:
            self._resolved[backend] = self.backends.resolve(backend, self.config)
        return self._resolved[backend]

    def target(self, backend: str, near: Device = HOST) -> Target:
        """Load a backend. Without an index it takes that of `near`, the inputs' device."""
        if type(backend) is not str or (backend, near) not in self._targets:
            name, index = self.resolve(backend)
            kind, _, near_index = near.partition(":")
            if index is None and near_index and self.config.canonical(kind) == name:
                index = int(near_index)
            self._targets[backend, near] = self.backends.target(name, index, self.config)
        return self._targets[backend, near]

    def is_users(self, kernel: Kernel) -> bool:
        return kernel.backend != REFERENCE and not self.backends.ships(kernel)

    def means(self, name: str, op: Op) -> bool:
        """Whether the configuration means `op` by `name`."""
        return name == op.key or (name == op.name and self.catalog.name_of(op) == name)

    def find_device(self, name: str) -> Device:
        if str(name).lower() == HOST:
            return HOST
        try:
            backend, _ = self.resolve(name)
        except UnknownNameError:
            if name not in known_devices:
                raise
            return known_devices[name]
        return HOST if backend == AUTO else self.target(name).device

    def auto_backends(self, device: Device) -> list[str]:
        """The backends that `auto` tries on a device, best first."""
        kind = device.partition(":")[0]
        if kind in self.config.settings.auto:
            place = self.config.place_of("auto", kind)
            return [place.check(self.resolve, name)[0] for name in self.config.settings.auto[kind]]
        names = self.backend_names
        return [kind] if kind in names else [n for n in self.backends.owners(device) if n in names]

    def kernels(self, op: Op) -> list[Kernel]:
        """The kernels of `op`: those loaded so far, those configured, and its reference."""
        if op not in self._declared:
            configured: dict[Any, Kernel] = {}
            for entry, place in self.config.kernels:
                if self.means(entry.op, op):
                    for kernel in self._configured_kernels(op, entry, place):
                        key = (kernel.backend, kernel.layout, kernel.dtypes, kernel.name)
                        configured.setdefault(key, kernel)
            self._declared[op] = [*configured.values(), _reference_kernel(op)]
        return [*self.catalog.kernels(op), *self._declared[op]]

    def all_kernels(self, op: str | None = None, backend: str | None = None) -> list[Kernel]:
        """Those of one backend or of all. One that is unavailable has loaded none of its own."""
        names = self.backend_names
        if backend:
            name = self.resolve(backend)[0]
            names = self.auto_backends(HOST) if name == AUTO else [name]
        self.available(names)
        ops = [self.catalog.op(op)] if op else list(self.catalog.ops.values())
        return [kernel for each in ops for kernel in self.kernels(each) if kernel.backend in names]

    def require(self, backend: str | None) -> None:
        """Raise if a backend is named that cannot run here."""
        if backend and self.resolve(backend)[0] != AUTO:
            self.target(backend)

    def available(self, backends: Iterable[str]) -> list[str]:
        """Those of `backends` that can run here, now loaded."""
        names = []
        for name in backends:
            with suppress(BackendUnavailableError):
                names.append(self.target(name).name)
        return names

    @property
    def backend_names(self) -> list[str]:
        return self.backends.names(self.config)

    def foreign_hardware(self, layer: Layer) -> str | None:
        """How this machine differs from the one on which a file was tuned, if it does."""
        for name, model in layer.values.get("hardware", {}).items():
            try:
                found = self.find_device(name).describe()
            except (BackendUnavailableError, InvalidArgumentError):
                found = "none"
            if found != model:
                return f"it was tuned where {name} is {model!r}, and here that is {found!r}"
        return None

    def _configured_kernels(self, op: Op, entry: KernelEntry, place: Place) -> list[Kernel]:
        properties = asdict(entry)
        del properties["op"]
        function = (place / "impl").check(resolve_name, properties.pop("impl"))
        properties["backend"] = (place / "backend").check(self.resolve, entry.backend)[0]
        if entry.supports:
            properties["supports"] = (place / "supports").check(resolve_name, entry.supports)
        return place.check(make_kernels, op, function, **properties)


def _reference_kernel(op: Op) -> Kernel:
    names_format = op.images and op.reference is op.function
    fixed = {"data_format": "NCHW"} if names_format else {}

    def reference(ctx: Any, /, *inputs: Any, **attrs: Any) -> Any:
        return op.reference(*map_leaves(_guarded, inputs), **attrs, **fixed)

    return Kernel(op.name, REFERENCE, PLAIN, tuple(op.dtypes), REFERENCE, reference, op.origin)


def _guarded(array: Any) -> Any:
    """A reference that writes to its input must fail, and not change the caller's array."""
    return None if array is None else read_only(array.view())
