"""The steps of a `Program` as vector code."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opreg.codegen.code import Code, Pointer
from opreg.codegen.lookups import Lookup, lookups_in, numbers_in
from opreg.codegen.value import Number
from opreg.dtypes import is_inexact, sum_dtype
from opreg.op import Step

# Beside the 1 of going through memory.
_COSTS = dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc"), 3)
_COSTS |= dict.fromkeys(("sin", "cos", "tan", "arctan", "power", "fmod", "quotient"), 16)
_INSTRUCTIONS_IN_A_COST = 10


class Parameters(NamedTuple):
    """What an expression needs that is the same for every element."""

    numbers: list[Number]
    tables: dict[Lookup, Pointer]
    settled: dict[int, Number]  # the results of the steps that read no input


def cost_of(steps: Sequence[Step]) -> int:
    """The `work` of one element."""
    return 1 + sum([_COSTS.get(step.primitive, 0) for step in steps])


def parameters_of(code: Code, steps: Sequence[Step], in_float64: bool = False) -> Parameters:
    """Declare the numbers that `Program.parameters` are passed as. Call it outside any loop."""
    dtypes = [step.dtype for step in steps if step.primitive == "parameter"]
    plain = Parameters([code.number(_held_as(dtype, in_float64)) for dtype in dtypes], {}, {})
    if settled := sorted(numbers_in(steps) - {len(steps) - 1}):
        _last_of(code, steps, settled, plain.settled, (), plain, in_float64)
    costs = [1 + _INSTRUCTIONS_IN_A_COST * _COSTS.get(step.primitive, 0) for step in steps]
    tables = {
        each: _table(code, steps, each, plain, in_float64) for each in lookups_in(steps, costs)
    }
    return plain._replace(tables=tables)


def translate(
    code: Code,
    steps: Sequence[Step],
    inputs: Sequence[Number],
    parameters: Parameters,
    in_float64: bool = False,
) -> Number:
    """The result. If it is a 16-bit float, storing it does the rounding."""
    skipped = {at for lookup in parameters.tables for at in lookup.part[:-1]}
    skipped.update(parameters.settled)
    positions = [at for at in range(len(steps)) if at not in skipped]
    return _last_of(
        code, steps, positions, dict(parameters.settled), inputs, parameters, in_float64
    )


def _table(
    code: Code, steps: Sequence[Step], lookup: Lookup, parameters: Parameters, in_float64: bool
) -> Pointer:
    """Its elements are wide enough for a gather."""
    held = _held_as(steps[lookup.part[-1]].dtype, in_float64)
    table = code.stack(held if held.itemsize >= 4 else np.int32, 256)
    for first in code.range(0, 256, code.lanes):
        byte = (code.arange() + first.astype(np.int32)).astype(steps[lookup.byte].dtype)
        known = parameters.settled | {lookup.byte: byte}
        table.store(first, _last_of(code, steps, lookup.part, known, (), parameters, in_float64))
    return table


def _last_of(
    code: Code,
    steps: Sequence[Step],
    positions: Iterable[int],
    values: dict[int, Number],
    inputs: Sequence[Number],
    parameters: Parameters,
    in_float64: bool,
) -> Number:
    looked_up = {
        lookup.part[-1]: (lookup.byte, table) for lookup, table in parameters.tables.items()
    }
    for at in positions:
        primitive, dtype, operands, value = steps[at]
        args: list[Number] = [values.get(operand) for operand in operands]
        held = _held_as(dtype, in_float64)
        if at in looked_up:
            byte, table = looked_up[at]
            index = values[byte].view(np.uint8)
            result = table.gather(index) if index.lanes > 1 else table[index]
        elif primitive in ("input", "parameter"):
            result = (inputs if primitive == "input" else parameters.numbers)[value]
        elif primitive == "constant":
            result = code.constant(value, held)
        elif primitive != "cast":
            result = args[0].emit(primitive, args, held)
        elif at == len(steps) - 1 and dtype != sum_dtype(dtype):
            return args[0]
        else:
            result = args[0].astype(dtype)
        values[at] = result.astype(held)
    return values[at]


def _held_as(dtype: np.dtype[Any], in_float64: bool) -> np.dtype[Any]:
    return np.dtype(np.float64) if in_float64 and is_inexact(dtype) else sum_dtype(dtype)
