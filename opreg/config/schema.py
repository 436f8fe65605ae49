"""The schema of registry.yaml, and how one file is laid over another."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
)

import msgspec

from opreg.config.validation import Place, clean, convert, fields_of
from opreg.config.yaml_file import read_yaml
from opreg.dtypes import as_dtype

SWITCHES = ("fallback", "deterministic", "exhaustive_search", "allow_tf32", "check_nan_inf")

Module = Annotated[str, msgspec.Meta(pattern=r"^\w+(\.\w+)*(:\w+)?$")]
Function = Annotated[str, msgspec.Meta(pattern=r"^\w+(\.\w+)*:\w+(\.\w+)*$")]


@dataclass(frozen=True)
class BackendEntry:
    module: Module | None = None
    aliases: list[str] = field(default_factory=list)
    fallback: list[str] | None = None
    deny: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Rule:
    op: str
    when: dict[str, Any] = field(default_factory=dict)
    backend: str | None = None
    kernel: str | None = None
    layout: str | None = None


@dataclass(frozen=True)
class KernelEntry:
    op: str
    backend: str
    impl: Function
    layout: str | list[str] = "PLAIN"
    dtypes: list[str] | None = None
    name: str | None = None
    priority: int = 0
    supports: Function | None = None
    prepares: bool = False
    deterministic: bool = True
    capturable: bool = False


@dataclass(frozen=True)
class Passes:
    simplify: bool = True
    patterns: bool = True
    fold_constants: bool = True
    fuse: bool = True
    views: bool = True
    layouts: bool = True


@dataclass(frozen=True)
class Quantization:
    keep_float: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Settings:
    version: Literal[1] = 1
    default_backend: str = "auto"
    fallback: Literal["warn", "error", "allow"] = "warn"
    deterministic: bool = False
    exhaustive_search: bool = False
    allow_tf32: bool = False
    check_nan_inf: bool = False
    hardware: dict[str, str] = field(default_factory=dict)
    ops: list[Module] = field(default_factory=list)
    patterns: list[Module] = field(default_factory=list)
    passes: Passes = field(default_factory=Passes)
    quantization: Quantization = field(default_factory=Quantization)
    readers: dict[str, Function] = field(default_factory=dict)
    auto: dict[str, list[str]] = field(default_factory=dict)
    backends: dict[str, BackendEntry] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)
    kernels: list[KernelEntry] = field(default_factory=list)


class Layer(NamedTuple):
    """One file's validated keys, and no defaults."""

    values: dict[str, Any]
    place: Place
    reviews: set[bool]  # those that its rules have had
    file: str | None = None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Layer:
        values, lines = read_yaml(path)
        layer = cls.validate({} if values is None else values, Place(os.fspath(path), lines))
        return layer._replace(file=os.path.realpath(path))

    @classmethod
    def validate(cls, values: Any, place: Place) -> Layer:
        return cls(clean(values, Settings, place), place, set())


class Config:
    """Layers merged, oldest first."""

    def __init__(self, *layers: Layer) -> None:
        self.layers = layers
        merged: dict[str, Any] = {}
        for layer in layers:
            values = dict(layer.values)
            if "backends" in values:
                values["backends"] = self._under_own_names(layer, merged.get("backends", {}))
            for key in {"rules", "kernels"} & values.keys():
                values[key] = [*values[key], *merged.get(key, ())]
            for key in ("ops", "patterns"):
                values[key] = [*merged.get(key, ()), *values.get(key, ())]
            merged = _merge(merged, values)
        self.settings = msgspec.convert(merged, Settings)
        self.rules = self._with_places("rules")
        self.kernels = self._with_places("kernels")
        self._aliases = {
            alias.lower(): name
            for name, entry in self.settings.backends.items()
            for alias in entry.aliases
        }
        self._check_consistency()

    def overlaid(self, *layers: Layer) -> Config:
        return Config(*self.layers, *layers) if layers else self

    def canonical(self, backend: str) -> str:
        """A backend's own name, given that or an alias in any letter case."""
        name = backend.lower()
        return name if name in self.settings.backends else self._aliases.get(name, name)

    def entry(self, backend: str) -> BackendEntry:
        return self.settings.backends.get(backend) or BackendEntry()

    def place_of(self, *path: str) -> Place:
        """Where a key was last set."""
        for layer in reversed(self.layers):
            place, node = layer.place, layer.values
            for step in path:
                keys = [key for key in node if step in (key, self.canonical(key))]
                if not keys:
                    break
                place, node = place / keys[0], node[keys[0]]
            else:
                return place
        return self.layers[-1].place._replace(path=path)

    def options(self, backend: str, kind: type | None) -> dict[str, Any]:
        """The switches, and a backend's options once they are valid for the dataclass `kind`."""
        values = {name: getattr(self.settings, name) for name in SWITCHES}
        kind = kind or _NoOptions
        given: dict[str, Any] = {}
        for name, value in self.entry(backend).options.items():
            place = self.place_of("backends", backend, "options", name)
            given |= clean({name: value}, kind, place._replace(path=place.path[:-1]))
        options = convert(given, kind, self.place_of("backends", backend, "options"))
        return values | {name: getattr(options, name) for name in fields_of(kind) or ()}

    @staticmethod
    def _under_own_names(layer: Layer, older: dict[str, Any]) -> dict[str, Any]:
        own = {alias.lower(): name for name in older for alias in older[name].get("aliases", ())}
        entries: dict[str, Any] = {}
        for written, entry in layer.values["backends"].items():
            name = own.get(written.lower(), written.lower())
            if name in entries:
                raise (layer.place / "backends" / written).error(f"{name} is given twice")
            entries[name] = entry
        return entries

    def _with_places(self, key: str) -> list[tuple[Any, Place]]:
        places = [
            layer.place / key / index
            for layer in reversed(self.layers)
            for index in range(len(layer.values.get(key, ())))
        ]
        return list(zip(getattr(self.settings, key), places, strict=True))

    def _check_consistency(self) -> None:
        if self.settings.deterministic and self.settings.exhaustive_search:
            raise self.place_of("exhaustive_search").error(
                "cannot be on together with deterministic, since timings vary from run to run"
            )
        for rule, place in self.rules:
            if not (rule.backend or rule.kernel or rule.layout):
                raise place.error("expected a backend, a kernel or a layout to choose")
        for kernel, place in self.kernels:
            for dtype in kernel.dtypes or ():
                (place / "dtypes").check(as_dtype, dtype)
        chains = {
            name: list(map(self.canonical, entry.fallback or ()))
            for name, entry in self.settings.backends.items()
        }
        try:
            TopologicalSorter(chains).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            places = [self.place_of("backends", name, "fallback") for name in cycle]
            newest = next(
                (p for p in places if p.source == self.layers[-1].place.source), places[0]
            )
            raise newest.error(f"the fallbacks form a cycle: {' -> '.join(cycle)}") from None


@dataclass
class _NoOptions:
    pass


def _merge(older: dict[str, Any], newer: dict[str, Any]) -> dict[str, Any]:
    merged = older | newer
    for key in older.keys() & newer.keys():
        if isinstance(older[key], dict) and isinstance(newer[key], dict):
            merged[key] = _merge(older[key], newer[key])
    return merged
