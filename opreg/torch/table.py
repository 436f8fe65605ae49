"""The table that maps torch's functions to our ops."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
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
    The lowering gets its arguments, with an `opreg.graph.Value` for each tensor, and returns what
    `call(op, *inputs, **attrs)` gave it. To leave a call in torch, it raises `NotImplementedError`
    with the reason. A later registration replaces an earlier one.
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


@lru_cache(1024)
def signature_of(lowering: Lowering) -> inspect.Signature:
    return inspect.signature(lowering)


def is_built_in(lowering: Lowering) -> bool:
    return str(getattr(lowering, "__module__", "")).startswith("opreg.torch.lowerings")


def wants_result(lowering: Lowering) -> bool:
    """A built-in lowering may ask for `result`, which describes what torch would return."""
    return is_built_in(lowering) and "result" in signature_of(lowering).parameters


def misfit(lowering: Lowering, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Why the lowering cannot take these arguments."""
    extra = {"result": None} if wants_result(lowering) else {}
    try:
        signature_of(lowering).bind(None, *args, **kwargs, **extra)
    except TypeError as error:
        return f"its lowering {error}"
    return None


def lowering_of(target: Any) -> Lowering | None:
    return _lowerings.get(overload_packet(target))


def find_lowering(node: torch.fx.Node) -> Lowering | None:
    if node.op == "call_method":
        return _lowerings.get(getattr(torch.Tensor, node.target, None))
    return lowering_of(node.target) if node.op == "call_function" else None
