"""Stand-ins for arrays, on which a NumPy formula comes apart into a few primitives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from opreg.dtypes import as_dtype, is_inexact, promoted, scalar_dtype

BOOL = np.dtype(bool)

# The primitives are NumPy's ufuncs of these names. The operands of each have one dtype.
OF_FLOATS = {
    *("divide", "floor", "ceil", "rint", "trunc", "sqrt", "copysign"),
    *("exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "tan", "arctan", "erf", "erfc"),
}
# `quotient` truncates. It and `fmod` give 0 for an integer divisor of 0, and never trap.
OF_INTEGERS = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "quotient"}
OF_NUMBERS = {"add", "subtract", "multiply", "negative", "absolute", "power", "fmod"}
COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
PRIMITIVES = {*OF_FLOATS, *OF_INTEGERS, *OF_NUMBERS, *COMPARISONS, "maximum", "minimum", "where"}


class Symbolic(NDArrayOperatorsMixin):
    """Takes NumPy's operators and functions, and promotes as ops do. A subclass does the rest."""

    dtype: np.dtype[Any]

    def emit(self, primitive: str, operands: Sequence[Self], dtype: np.dtype[Any]) -> Self:
        raise NotImplementedError

    def constant(self, value: Any, dtype: np.dtype[Any]) -> Self:
        raise NotImplementedError

    def astype(self, dtype: Any) -> Self:
        dtype = as_dtype(dtype)
        return self if dtype == self.dtype else self.emit("cast", [self], dtype)

    def promoted_to(self, dtype: np.dtype[Any]) -> Self:
        return self.astype(dtype)

    def apply(self, name: str, *operands: Any) -> Any:
        """NumPy's function `name`, of symbols and numbers."""
        operands = tuple(x.item() if isinstance(x, np.generic) else x for x in operands)
        if name == "power" and type(operands[1]) in (int, float) and operands[1] in (2, 3, 4):
            return reduce(np.multiply, [operands[0]] * int(operands[1]))
        if name in _COMPOSITES:
            return _COMPOSITES[name](*self._alike(operands))
        if name not in PRIMITIVES:
            raise TypeError(f"np.{name} is not among the functions that a formula may use")
        if name == "where":
            condition = self._alike(operands[:1])[0].astype(BOOL)
            chosen = self._alike(operands[1:])
            return self.emit(name, [condition, *chosen], chosen[0].dtype)
        alike = self._alike(operands, *[1.0][: name in OF_FLOATS])
        dtype = alike[0].dtype
        if dtype == BOOL:
            name = _OF_BOOLS.get(name, name)
        if (name in OF_INTEGERS and is_inexact(dtype)) or (name in OF_NUMBERS and dtype == BOOL):
            raise TypeError(f"np.{name} does not take {dtype}")
        return self.emit(name, alike, BOOL if name in COMPARISONS else dtype)

    def _alike(self, operands: Sequence[Any], *also: float) -> list[Self]:
        dtype = common_dtype([getattr(x, "dtype", x) for x in (*operands, *also)])
        for x in operands:
            if not isinstance(x, Symbolic | int | float):
                raise TypeError(f"a formula takes its inputs and numbers, not {type(x).__name__}")
        return [
            x.promoted_to(dtype) if isinstance(x, Symbolic) else self.constant(x, dtype)  # type: ignore[misc]
            for x in operands
        ]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        written = options.pop("out", inputs)  # `x += y` binds a new symbol to the name
        if method != "__call__" or options or written[0] is not inputs[0]:
            raise TypeError(f"a formula may only call np.{ufunc.__name__}, and without keywords")
        return self.apply(ufunc.__name__, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if name == "clip":
            x, (low, high) = args[0], (*args[1:], None, None)[:2]
            low = kwargs.get("min", kwargs.get("a_min", low))
            high = kwargs.get("max", kwargs.get("a_max", high))
            x = x if low is None else np.maximum(x, low)
            return x if high is None else np.minimum(x, high)
        if kwargs or (name, len(args)) not in _FUNCTIONS:
            raise TypeError(f"np.{name}, so called, is not among what a formula may use")
        return self.apply(name, *args)

    def __bool__(self) -> bool:
        raise TypeError("Python cannot branch on an element or a numeric attribute; use np.where")


def common_dtype(operands: Sequence[Any]) -> np.dtype[Any]:
    """Of dtypes and Python numbers. A number takes the others' dtype, if that is of its kind."""
    strong = [x for x in operands if isinstance(x, np.dtype)]
    dtype = promoted(*strong) if strong else BOOL
    for x in operands:
        if not isinstance(x, np.dtype):
            dtype = scalar_dtype(type(x), dtype)
    return dtype


def _special(function: Callable[[float], float]) -> Callable[[Any], Any]:
    of_arrays = np.vectorize(function, otypes=[np.float64])
    return lambda x: x.apply(function.__name__, x) if isinstance(x, Symbolic) else of_arrays(x)


# NumPy lacks these two.
erf, erfc = _special(math.erf), _special(math.erfc)


def _rounds_up(rest: Any, y: Any) -> Any:
    """Whether the truncated quotient that left `rest` lies above the true one."""
    return (rest != 0) & ((rest < 0) != (y < 0))


def _remainder(x: Any, y: Any) -> Any:
    rest = np.fmod(x, y)
    return np.where(_rounds_up(rest, y), rest + y, rest)


def _floor_divide(x: Any, y: Any) -> Any:
    rest = np.fmod(x, y)
    if not is_inexact(x.dtype):
        return x.apply("quotient", x, y) - _rounds_up(rest, y)
    return np.where(y == 0, x / y, np.rint((x - rest) / y) - _rounds_up(rest, y))


def _logaddexp(x: Any, y: Any) -> Any:
    return np.maximum(x, y) + np.log1p(np.exp(np.where(x == y, 0, -abs(x - y))))


_OF_BOOLS = {"add": "bitwise_or", "multiply": "bitwise_and"}
_OF_BOOLS |= {"maximum": "bitwise_or", "minimum": "bitwise_and"}
_FUNCTIONS = {("where", 3), ("round", 1), ("zeros_like", 1), ("ones_like", 1)}
_COMPOSITES: dict[str, Callable[..., Any]] = {
    "positive": lambda x: x,
    "zeros_like": lambda x: x.constant(0, x.dtype),
    "ones_like": lambda x: x.constant(1, x.dtype),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "fabs": np.absolute,
    "round": lambda x: np.rint(x) if is_inexact(x.dtype) else x,
    "sign": lambda x: np.where(x > 0, 1, np.where(x < 0, -np.ones_like(x), abs(x))),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "fmax": lambda x, y: np.where((x > y) | (y != y), x, y),
    "fmin": lambda x, y: np.where((x < y) | (y != y), x, y),
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "logaddexp": _logaddexp,
    "sinh": lambda x: (np.expm1(x) - np.expm1(-x)) / 2,
    "cosh": lambda x: (np.exp(x) + np.exp(-x)) / 2,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x * 1.0) == math.inf,
    "isfinite": lambda x: abs(x * 1.0) < math.inf,
    "logical_not": lambda x: ~x.astype(BOOL),
    "logical_and": lambda x, y: x.astype(BOOL) & y.astype(BOOL),
    "logical_or": lambda x, y: x.astype(BOOL) | y.astype(BOOL),
    "logical_xor": lambda x, y: x.astype(BOOL) ^ y.astype(BOOL),
}
