"""Activations and powers that exporters write in pieces."""

from collections.abc import Iterator
from math import pi, sqrt
from typing import Any

from opreg.dtypes import is_inexact
from opreg.graph import Builder, Value
from opreg.ops.patterns.common import SPELLING, WHOLE, Find, meant, replaces


def _is(op: str, *finds: Find, priority: int = WHOLE) -> None:
    def replace(call: Builder, x: Value) -> Any:
        meant(is_inexact(x.dtype))
        return call(op, x)

    replace.__name__ = op
    replaces(*finds, priority=priority)(replace)


def _halved(gate: Find) -> Iterator[Find]:
    """`x * gate(x) / 2`, in every order."""
    yield lambda call, x: call("multiply", call("multiply", x, gate(call, x)), 0.5)
    yield lambda call, x: call("multiply", call("multiply", x, 0.5), gate(call, x))
    yield lambda call, x: call("multiply", x, call("multiply", gate(call, x), 0.5))


def _erf_gate(op: str, factor: float) -> Find:
    return lambda call, x: call("add", call("erf", call(op, x, factor)), 1)


def _tanh_gate(cube: Find) -> Find:
    def gate(call: Any, x: Any) -> Any:
        inner = call("add", x, call("multiply", cube(call, x), 0.044715))
        return call("add", call("tanh", call("multiply", inner, sqrt(2 / pi))), 1)

    return gate


def _ramp(call: Any, x: Any) -> Any:
    return call("relu6", call("add", x, 3))


_is(
    "square",
    lambda call, x: call("pow", x, 2),
    lambda call, x: call("multiply", x, x),
    priority=SPELLING,
)
_is(
    "rsqrt",
    lambda call, x: call("pow", x, -0.5),
    lambda call, x: call("reciprocal", call("sqrt", x)),
    lambda call, x: call("divide", 1, call("sqrt", x)),
    priority=SPELLING,
)
_is("relu6", lambda call, x: call("clip", x, 0, 6), priority=SPELLING)
_is("swish", lambda call, x: call("multiply", x, call("sigmoid", x)))
_is(
    "hard_swish",
    lambda call, x: call("multiply", x, call("hard_sigmoid", x)),
    lambda call, x: call("divide", call("multiply", x, _ramp(call, x)), 6),
    lambda call, x: call("multiply", x, call("divide", _ramp(call, x), 6)),
)
_is("mish", lambda call, x: call("multiply", x, call("tanh", call("softplus", x))))
_is("gelu", *_halved(_erf_gate("divide", sqrt(2))), *_halved(_erf_gate("multiply", sqrt(0.5))))
_is(
    "gelu_tanh",
    *_halved(_tanh_gate(lambda call, x: call("pow", x, 3))),
    *_halved(_tanh_gate(lambda call, x: call("multiply", x, call("square", x)))),
)
