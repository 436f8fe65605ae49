"""For mypy, in `make lint`: each ignored line must be an error, and no other."""

from typing import Any

import opreg


@opreg.define_op
def scaled(x: Any, *, factor: float = 2) -> Any:
    return x * factor


@opreg.define_elementwise("typed::shifted", edges=[0])
def shifted(x: Any, *, by: int = 1) -> Any:
    return x + by


scaled(shifted([1.0], by=2), factor=0.5)
scaled([1.0], factor=0.5, backend="cpu", kernel="mine")
scaled([1.0], factr=0.5)  # type: ignore[call-overload]
shifted([1.0], by="one")  # type: ignore[call-overload]
shifted()  # type: ignore[call-overload]
