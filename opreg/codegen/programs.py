"""The steps of a `Program` as vector code."""

from collections.abc import Mapping, Sequence

from opreg.codegen.code import Code
from opreg.codegen.value import Number
from opreg.dtypes import sum_dtype
from opreg.op import Step


def parameters_of(code: Code, steps: Sequence[Step]) -> list[Number]:
    """Declare the numbers that `Program.parameters` are passed as."""
    return [code.number(step.dtype) for step in steps if step.primitive == "parameter"]


def translate(
    code: Code,
    steps: Sequence[Step],
    inputs: Sequence[Number] | Mapping[int, Number],
    parameters: Sequence[Number],
) -> Number:
    """The result. If it is a 16-bit float, storing it does the rounding."""
    values: list[Number] = []
    for at, (primitive, dtype, operands, value) in enumerate(steps, 1):
        args = [values[operand] for operand in operands]
        if primitive in ("input", "parameter"):
            result = (inputs if primitive == "input" else parameters)[value]
        elif primitive == "constant":
            result = code.constant(value, dtype)
        elif primitive == "cast":
            is_stored = at == len(steps) and dtype != sum_dtype(dtype)
            result = args[0] if is_stored else args[0].astype(dtype)
        else:
            result = args[0].emit(primitive, args, dtype)
        values.append(result)
    return values[-1]
