"""Validating configuration with msgspec, so that every error names its file, line and key."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import (
    Any,
    NamedTuple,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec
import msgspec.inspect as schema

from opreg.config.yaml_file import Path
from opreg.errors import ConfigError, InvalidArgumentError, RegistrationError, unknown

T = TypeVar("T")


class Place(NamedTuple):
    """A key in a configuration, for messages."""

    source: str
    lines: Mapping[Path, int]
    path: Path = ()

    def __truediv__(self, step: str | int) -> Place:
        return self._replace(path=(*self.path, step))

    def __str__(self) -> str:
        line = f":{self.lines[self.path]}" if self.path in self.lines else ""
        key = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in self.path)
        return f"{self.source}{line}: {key.lstrip('.') or 'top level'}"

    def error(self, reason: object) -> ConfigError:
        return ConfigError(f"{self}: {reason}")

    def check(self, step: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Run a step that uses this key's value, and blame the key if that value is wrong."""
        try:
            return step(*args, **kwargs)
        except (InvalidArgumentError, RegistrationError, ImportError, AttributeError) as error:
            raise self.error(error) from error


_type_info = lru_cache(256)(schema.type_info)


def clean(value: Any, kind: Any, place: Place) -> Any:
    """Validate `value` key by key, so that an error names its line.

    An empty section counts as absent, and a choice may be written in any letter case.
    """
    info = _type_info(kind)
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(info, schema.LiteralType):
        return _choose(value, info.values, place)
    if isinstance(value, Mapping) and (fields := fields_of(kind)) is not None:
        for key in value:
            if key not in fields:
                raise (place / str(key)).error(unknown("key", key, fields))
        value = _clean_items(value, fields.__getitem__, place)
    elif isinstance(value, Mapping) and origin is dict:
        value = _clean_items(value, lambda _: arguments[1], place)
    elif isinstance(value, list | tuple) and origin is list:
        value = [clean(item, arguments[0], place / at) for at, item in enumerate(value)]
    convert(value, kind, place)
    return value


def _clean_items(items: Mapping[Any, Any], kind_of: Callable[[Any], Any], place: Place) -> Any:
    return {
        key: clean(item, kind_of(key), place / str(key))
        for key, item in items.items()
        if item is not None or kind_of(key) is Any
    }


@lru_cache(256)
def fields_of(kind: Any) -> dict[str, Any] | None:
    """The type of each field, if `kind` is a dataclass or a struct."""
    info = _type_info(kind)
    if not isinstance(info, schema.DataclassType | schema.StructType):
        return None
    hints = get_type_hints(kind, include_extras=True)
    return {entry.name: hints[entry.name] for entry in info.fields}


def _choose(value: Any, choices: tuple[Any, ...], place: Place) -> Any:
    for choice in choices:
        if str(value).lower() == str(choice).lower():
            return choice
    raise place.error(unknown("value", value, map(str, choices)))


def convert(value: Any, kind: Any, place: Place) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise place.error(error) from None
