"""Random numbers, as a hash of a key and a counter. The graph stays pure, on any backend."""

from collections.abc import Callable
from math import prod, tau
from typing import Any

import numpy as np

from opreg.graph import Builder, Value
from opreg.graph.idioms import Ints, as_type, counting
from opreg.onnx.table import register_lowering as lowers
from opreg.onnx.weights import dtype_of

# SplitMix64's: the step of its counter, and the shifts and factors of its mix.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)
_BITS = 24  # of a float32's significand


def _mixed(call: Builder, bits: Value) -> Value:
    for shift, factor in _ROUNDS:
        bits = call("bitwise_xor", bits, call("floor_divide", bits, 2**shift))
        bits = call("multiply", bits, call.constant(factor, np.uint64))
    return bits


def _fractions(call: Builder, key: Value, shape: Ints) -> list[Value]:
    """Two independent float32 tensors, uniform from 0 to below 1."""
    steps = call(
        "multiply", counting(call, prod(shape), np.uint64), call.constant(_STEP, np.uint64)
    )
    bits = call("reshape", _mixed(call, call("add", steps, _mixed(call, key))), shape)
    halves = call("floor_divide", bits, 2 ** (64 - _BITS)), call("bitwise_and", bits, 2**_BITS - 1)
    return [call("multiply", call("cast", each, np.float32), 2.0**-_BITS) for each in halves]


def _uniform(call: Builder, x: Value, _: Value, *, low: float = 0.0, high: float = 1.0) -> Any:
    return call("add", call("multiply", x, high - low), low)


def _normal(call: Builder, x: Value, y: Value, *, mean: float = 0.0, scale: float = 1.0) -> Any:
    """By Box and Muller's transform."""
    radius = call("sqrt", call("multiply", call("log", call("subtract", 1, x)), -2))
    standard = call("multiply", radius, call("cos", call("multiply", y, tau)))
    return call("add", call("multiply", standard, scale), mean)


def _register(op_type: str, distribution: Callable[..., Any]) -> None:
    @lowers(op_type, f"{op_type}Like")
    def draw(
        call: Builder,
        like: Value | None = None,
        *,
        random_key: Value,
        dtype: int = 0,
        seed: float | None = None,
        shape: Ints = (),
        **parameters: float,
    ) -> Any:
        key = random_key if seed is None else call.constant(np.float64(seed).view(np.uint64))
        out = distribution(
            call, *_fractions(call, key, like.sizes if like else shape), **parameters
        )
        return as_type(call, out, dtype_of(dtype) if dtype else like.dtype if like else np.float32)


_register("RandomUniform", _uniform)
_register("RandomNormal", _normal)
