"""The kernels that one registration's tunable parameters stand for."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

from opreg.errors import RegistrationError
from opreg.kernel.definition import Kernel

Params = Mapping[str, Collection[Any]]

_MOST = 1024
_SPELLABLE = (bool, int, float, str, tuple, type(None))


def variants(kernel: Kernel, params: Params) -> Iterator[Kernel]:
    """The first has each parameter's first value, and keeps the plain name."""
    _validate(kernel, params)
    for at, values in enumerate(product(*params.values())):
        chosen = dict(zip(params, values, strict=True))
        suffix = ",".join(f"{name}={value}" for name, value in chosen.items())
        name = f"{kernel.name}[{suffix}]" if at else kernel.name
        yield replace(kernel, name=name, family=kernel.name, params=chosen, registration=object())


def _validate(kernel: Kernel, params: Any) -> None:
    def refuse(expected: str) -> None:
        raise RegistrationError(f"[{kernel.op}] expected params {expected}, got {params!r}")

    if not isinstance(params, Mapping) or not all(
        isinstance(values, list | tuple | range) and values for values in params.values()
    ):
        refuse("such as {'tile': (32, 64)}")
    if prod(map(len, params.values())) > _MOST:
        refuse(f"with at most {_MOST} combinations")
    for values in params.values():
        is_spellable = all(isinstance(value, _SPELLABLE) for value in values)
        if not is_spellable or len(set(map(str, values))) < len(values):
            refuse("whose values are distinct numbers, strings or tuples")
