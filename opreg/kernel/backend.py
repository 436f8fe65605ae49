"""The interface that a backend implements."""

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from opreg.devices.core import HOST, Device
from opreg.errors import InvalidArgumentError


class Options(Mapping[str, Any]):
    """The configuration's switches and one backend's options, read as attributes or by key."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)
        vars(self).update({name: values[name] for name in values if not hasattr(Options, name)})

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(f"no option is called {name!r}")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Options({self._values})"


class Backend:
    """A family of kernels and the device that they run on. Each registry makes one instance."""

    name: str = ""
    """The backend string. By default, the name under which the class is registered."""

    modules: Sequence[str] = ()
    """The modules that register its kernels. They are imported once it proves available."""

    fallback: Sequence[str] = ()
    """The backends to try where it has no kernel, unless the configuration names others."""

    options: type | None = None
    """A dataclass with a default for each field, against which its options are validated."""

    exact_options: Mapping[str, Any] = MappingProxyType({})
    """The options under which `check_kernel` runs it, if its usual ones lower the precision."""

    check_options: Mapping[str, Any] = MappingProxyType({})
    """More options for `check_kernel`, such as one that lets a kernel take the small samples."""

    def unavailable(self, options: Options) -> str | None:
        """None if the backend can run here; otherwise the cause and the remedy."""
        return None

    def device(self, options: Options, index: int | None = None) -> Device:
        """The device of its kernels. `index` is the number in `name:1`, if one was given."""
        if index:
            raise InvalidArgumentError(f"the backend {self.name} has no device {index}")
        return HOST

    def describe(self, options: Options) -> str:
        """One line on the library and hardware behind an available backend."""
        return ""
