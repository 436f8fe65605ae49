"""What works on this machine, and what is wrong with the configuration."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from opreg.config.validation import Place
from opreg.dispatching import rules
from opreg.dispatching.scope import Scope
from opreg.errors import ConfigError, OpregError, unknown


def backend_reports(scope: Scope) -> Iterator[dict[str, Any]]:
    for name in scope.backend_names:
        try:
            target = scope.target(name)
            detail = target.backend.describe(target.options) or target.device.describe()
        except OpregError as error:
            cause = str(error).removeprefix(f"the backend {name} is unavailable: ")
            is_broken = error.__cause__ is not None or isinstance(error, ConfigError)
            yield {"name": name, "available": False, "broken": is_broken, "detail": cause}
        else:
            yield {"name": name, "available": True, "broken": False, "detail": detail}


def configuration_problems(scope: Scope) -> Iterator[str]:
    """Every mistake that would otherwise wait for its first use."""
    for check in _checks(scope):
        try:
            check()
        except ConfigError as error:
            yield str(error)
    names = scope.backend_names
    for kernel in scope.catalog.kernels():
        if kernel.backend not in names:
            yield f"{kernel.origin.place}: {unknown('backend', kernel.backend, names)}"


def _checks(scope: Scope) -> Iterator[Callable[[], object]]:
    config, settings = scope.config, scope.config.settings
    scope.available(scope.backend_names)  # they may define ops

    def backends(names: list[str], *path: str) -> list[Callable[[], object]]:
        return [partial(config.place_of(*path).check, scope.resolve, name) for name in names]

    yield from backends([settings.default_backend], "default_backend")
    for device, names in settings.auto.items():
        yield from backends(names, "auto", device)
    for name, entry in settings.backends.items():
        yield from backends([name], "backends", name)
        yield from backends(entry.fallback or [], "backends", name, "fallback")
        for op in entry.deny:
            yield partial(config.place_of("backends", name, "deny").check, scope.catalog.op, op)
    for kernel, place in config.kernels:
        yield partial(_check_kernels, scope, kernel.op, place)
    for rule, place in config.rules:
        yield partial(rules.check, scope, rule, place)


def _check_kernels(scope: Scope, op: str, place: Place) -> None:
    scope.kernels((place / "op").check(scope.catalog.op, op))
