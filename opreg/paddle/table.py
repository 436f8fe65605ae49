"""The table that maps Paddle's ops to ours."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from opreg.op.definition import F
from opreg.runtime.lowerings import Lowering, Lowerings

table = Lowerings()


def register_lowering(*names: str) -> Callable[[F], F]:
    """Decorate `lowering(call, *inputs, **attrs)` to have it translate these ops, in both formats.

    It gets an op's inputs, with None for an absent one and a list for a list, and those attributes
    that it has a parameter for. It returns what `call(op, *inputs, **attrs)` gave it, a list for
    an output that is one, or a tuple of outputs. Names are Paddle 3's, without a trailing "_".
    """
    return table.register(*names)


def supported_ops() -> list[str]:
    """Those with a lowering, by Paddle 3's names."""
    return list(table)


signature_of = cache(inspect.signature)


def attributes_for(lowering: Lowering, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Files hold many more, for training, placement and debugging."""
    parameters = signature_of(lowering).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in attrs.items() if takes_all or name in parameters}
