"""The table that maps torch's functions to our ops."""

from collections.abc import Callable
from typing import Any

import torch

from opreg.errors import RegistrationError
from opreg.op.definition import F

Lowering = Callable[..., Any]

_lowerings: dict[Any, Lowering] = {}
version = 0  # programs that were made from an earlier table are not used again


def register_lowering(*targets: Callable[..., Any]) -> Callable[[F], F]:
    """Decorate `lowering(call, *args, **kwargs)` to have compiled models run it for `targets`.

    A target is a torch function, a method such as `torch.Tensor.relu`, or a `torch.library` op.
    The lowering gets its arguments, with a stand-in that has `shape`, `ndim` and `dtype` for each
    tensor, and returns what `call(op, *inputs, **attrs)` gave it. To leave a call in torch, it
    raises `NotImplementedError` with the reason. A later registration replaces an earlier one.
    """
    if not targets or not all(map(callable, targets)):
        raise RegistrationError(
            f"[register_lowering] expected one or more of torch's functions, got {targets!r}"
        )

    def register(lowering: F) -> F:
        global version
        _lowerings.update(dict.fromkeys(map(_key, targets), lowering))
        version += 1
        return lowering

    return register


def find_lowering(node: torch.fx.Node) -> Lowering | None:
    if node.op == "call_method":
        return _lowerings.get(getattr(torch.Tensor, node.target, None))
    return _lowerings.get(_key(node.target)) if node.op == "call_function" else None


def _key(target: Any) -> Any:
    """A `torch.library` op has three faces: its definition, its overloads and their packet."""
    overload = getattr(target, "_opoverload", target)
    return getattr(overload, "overloadpacket", overload)
