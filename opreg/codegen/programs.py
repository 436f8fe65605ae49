"""The steps of a `Program` as vector code."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg.codegen.code import Code
from opreg.codegen.value import Number
from opreg.dtypes import is_inexact, sum_dtype
from opreg.op import Step

# Beside the 1 of going through memory.
_COSTS = dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc"), 3)
_COSTS |= dict.fromkeys(("sin", "cos", "tan", "arctan", "power", "fmod", "quotient"), 16)


def cost_of(steps: Sequence[Step]) -> int:
    """The `work` of one element."""
    return 1 + sum([_COSTS.get(step.primitive, 0) for step in steps])


def parameters_of(code: Code, steps: Sequence[Step], in_float64: bool = False) -> list[Number]:
    """Declare the numbers that `Program.parameters` are passed as."""
    dtypes = [step.dtype for step in steps if step.primitive == "parameter"]
    return [code.number(_held_as(dtype, in_float64)) for dtype in dtypes]


def translate(
    code: Code,
    steps: Sequence[Step],
    inputs: Sequence[Number],
    parameters: Sequence[Number],
    in_float64: bool = False,
) -> Number:
    """The result. If it is a 16-bit float, storing it does the rounding."""
    values: list[Number] = []
    for at, (primitive, dtype, operands, value) in enumerate(steps, 1):
        args, held = [values[operand] for operand in operands], _held_as(dtype, in_float64)
        if primitive in ("input", "parameter"):
            result = (inputs if primitive == "input" else parameters)[value]
        elif primitive == "constant":
            result = code.constant(value, held)
        elif primitive != "cast":
            result = args[0].emit(primitive, args, held)
        elif at == len(steps) and dtype != sum_dtype(dtype):
            return args[0]
        else:
            result = args[0].astype(dtype)
        values.append(result.astype(held))
    return values[-1]


def _held_as(dtype: np.dtype[Any], in_float64: bool) -> np.dtype[Any]:
    return np.dtype(np.float64) if in_float64 and is_inexact(dtype) else sum_dtype(dtype)
