"""Finding backends by name, and loading each on first use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from opreg.cache import cached_property
from opreg.config.schema import Config
from opreg.devices.core import HOST, Device, known_devices
from opreg.dispatching.catalog import Catalog
from opreg.dispatching.interrupts import uninterrupted
from opreg.errors import (
    BackendUnavailableError,
    ConfigError,
    InvalidArgumentError,
    InvalidTypeError,
    RegistrationError,
    UnknownNameError,
    raised,
    unknown,
)
from opreg.kernel.backend import Backend, Options
from opreg.kernel.definition import Kernel

AUTO = "auto"
REFERENCE = "reference"


class Target(NamedTuple):
    """An available backend, as one configuration sets it up."""

    name: str
    backend: Backend
    device: Device
    options: Options
    fallback: Sequence[str]


class _Reference(Backend):
    def describe(self, options: Options) -> str:
        return "each op's plain NumPy definition: the oracle, and the last fallback"


class BackendTable:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._registered: dict[str, Backend] = {REFERENCE: _Reference()}
        self._imported: dict[tuple[str, str], Backend] = {}
        self._shipping: dict[str, tuple[str, ...]] = {}
        self._owners: dict[str, dict[str, None]] = {}

    def register(self, backend: Backend | type[Backend], name: str | None, config: Config) -> None:
        instance = backend() if isinstance(backend, type) else backend
        if not isinstance(instance, Backend):
            raise RegistrationError(f"expected a subclass of opreg.Backend, got {backend!r}")
        name = (name or instance.name).lower()
        if not name or ":" in name:
            raise RegistrationError(f"expected a name without ':' for {backend!r}, got {name!r}")
        old = self._registered.get(name)
        redefined = old is None or str(type(old)) == str(type(instance))
        if name == AUTO or config.entry(config.canonical(name)).module or not redefined:
            raise RegistrationError(f"there is a backend called {name!r} already")
        instance.name = name
        self._registered[name] = instance

    def names(self, config: Config) -> list[str]:
        configured = [name for name, entry in config.settings.backends.items() if entry.module]
        return list(dict.fromkeys((*configured, *self._registered, *self._entry_points)))

    def resolve(self, text: str, config: Config) -> tuple[str, int | None]:
        """Split a backend string such as "GPU:1" into the backend's own name and a device index."""
        if not isinstance(text, str):
            raise InvalidTypeError(f"expected a backend's name, got {text!r}")
        head, colon, index = text.partition(":")
        name = config.canonical(head)
        known = name == AUTO or name in self._registered or self._module(name, config)
        if not known or (colon and not index.isdecimal()):
            aliases = [a for entry in config.settings.backends.values() for a in entry.aliases]
            raise UnknownNameError(unknown("backend", text, [*self.names(config), *aliases, AUTO]))
        return name, int(index) if colon else None

    def backend(self, name: str, config: Config) -> Backend:
        """The backend object, imported but with its kernels not yet loaded."""
        if name in self._registered:
            return self._registered[name]
        path = str(self._module(name, config))
        if (name, path) not in self._imported:
            module, _, attribute = path.partition(":")
            with _blaming(name):
                instance = _backend_class(self._catalog.load(module), attribute)()
            instance.name = name
            self._imported.setdefault((name, path), instance)
        return self._imported[name, path]

    def target(self, name: str, index: int | None, config: Config) -> Target:
        """Load a backend, or raise `BackendUnavailableError`."""
        if name == AUTO:
            raise InvalidArgumentError("expected the name of one backend here, got 'auto'")
        backend = self.backend(name, config)
        shipped = (type(backend).__module__, *_as_list(backend.modules))
        if self._shipping.get(name) != shipped:
            self._shipping[name] = shipped
            self._catalog.revision += 1
        with uninterrupted(), _blaming(name, excused=ConfigError):
            options = Options(config.options(name, backend.options))
            if cause := backend.unavailable(options):
                raise BackendUnavailableError(f"the backend {name} is unavailable: {cause}")
            for module in _as_list(backend.modules):
                self._catalog.load(module)
        with uninterrupted(), _blaming(name, excused=InvalidArgumentError):
            device = backend.device(options, index)
        if device != HOST:
            known_devices[device] = device
            self._owners.setdefault(device, {})[name] = None
        fallback = config.entry(name).fallback
        chain = backend.fallback if fallback is None else fallback
        return Target(name, backend, device, options, _as_list(chain))

    def ships(self, kernel: Kernel) -> bool:
        """Whether a kernel came with its backend, and not from a user."""
        return any(map(kernel.origin.is_within, self._shipping.get(kernel.backend, ())))

    def owners(self, device: Device) -> list[str]:
        """The loaded backends whose kernels run on an accelerator."""
        return list(self._owners.get(device, ()))

    def _module(self, name: str, config: Config) -> str | None:
        return config.entry(name).module or self._entry_points.get(name)

    @cached_property
    def _entry_points(self) -> dict[str, str]:
        from importlib.metadata import entry_points

        return {entry.name.lower(): entry.value for entry in entry_points(group="opreg.backends")}


@contextmanager
def _blaming(backend: str, excused: type[Exception] = BackendUnavailableError) -> Iterator[None]:
    """A stranger's backend can fail in any way. That makes it unavailable, and breaks no other."""
    try:
        yield
    except (BackendUnavailableError, excused):
        raise
    except Exception as error:
        raise BackendUnavailableError(
            f"the backend {backend} is unavailable: loading it {raised(error)}; "
            "repair or reinstall its package"
        ) from error


def _as_list(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _backend_class(module: Any, attribute: str) -> type[Backend]:
    members = [getattr(module, attribute, None)] if attribute else list(vars(module).values())
    classes = [m for m in members if isinstance(m, type) and issubclass(m, Backend)]
    leaves = {c for c in classes if not any(c in other.__mro__[1:] for other in classes)} - {
        Backend
    }
    if len(leaves) != 1:
        raise BackendUnavailableError(
            f"expected one subclass of opreg.Backend in {module.__name__}, found {len(leaves)}; "
            "name it as module:Class"
        )
    return leaves.pop()
