"""The table that maps torch's functions to our ops."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch

from opreg.errors import RegistrationError
from opreg.op.definition import F
from opreg.torch.compat import is_allowed_in_graph, overload_packet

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
    for target in targets:
        _check_target(target)

    def register(lowering: F) -> F:
        global version
        _lowerings.update(dict.fromkeys(map(overload_packet, targets), lowering))
        version += 1
        return lowering

    return register


def _check_target(target: Any) -> None:
    """Dynamo traces into modules and Python functions, so that no graph holds a call of them."""
    if isinstance(target, type | torch.nn.Module):
        raise RegistrationError(
            f"[register_lowering] expected a function, got {target!r}; map those that it calls"
        )
    is_users = inspect.isfunction(target) and f"{target.__module__}.".split(".")[0] != "torch"
    if is_users and not is_allowed_in_graph(target):
        warnings.warn(
            f"[register_lowering] {target.__name__} is lowered only if it is under "
            "torch.compiler.allow_in_graph",
            stacklevel=3,
        )


def find_lowering(node: torch.fx.Node) -> Lowering | None:
    if node.op == "call_method":
        return _lowerings.get(getattr(torch.Tensor, node.target, None))
    return _lowerings.get(overload_packet(node.target)) if node.op == "call_function" else None
