"""An expression as typed primitives, which is what a code generator translates."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opreg.cache import freeze
from opreg.dtypes import is_inexact, scalar_dtype, sum_dtype
from opreg.errors import InvalidArgumentError, KernelNotFoundError, RegistrationError, raised
from opreg.op.definition import Op
from opreg.op.expression import Expr
from opreg.op.symbolic import BOOL, Symbolic, common_dtype, erf, erfc

DType = np.dtype[Any]

_FLOAT64 = np.dtype(np.float64)
_FOLDED = ("subtract", "divide")  # of numbers alone, they are worked out once and not in each loop


class Step(NamedTuple):
    """One of `symbolic.PRIMITIVES` or "cast", on the results of the steps at `operands`.

    Or it is a leaf: "input" or "parameter" number `value`, or the "constant" `value`.
    Only an input or a cast has a 16-bit float dtype, and only a cast reads one.
    """

    primitive: str
    dtype: DType
    operands: tuple[int, ...] = ()
    value: Any = None


class Program(NamedTuple):
    """The last step is the result. Code is keyed by `steps`, and is passed `parameters`."""

    steps: tuple[Step, ...]
    parameters: tuple[Any, ...]  # the scalars and numeric attributes, as Python numbers

    @property
    def dtype(self) -> DType:
        return self.steps[-1].dtype

    @np.errstate(all="ignore")
    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        """By NumPy, with float64 for every float."""
        values: list[np.ndarray] = []
        for primitive, dtype, operands, value in self.steps:
            args = [values[at] for at in operands]
            if primitive in ("input", "parameter"):
                value = (inputs if primitive == "input" else self.parameters)[value]
            elif primitive == "cast":
                value = args[0].astype(dtype)
            elif primitive != "constant":
                value = (_NOT_IN_NUMPY.get(primitive) or getattr(np, primitive))(*args)
            values.append(np.asarray(value, np.float64 if is_inexact(dtype) else dtype))
        shape = np.broadcast_shapes(*map(np.shape, inputs))
        return np.broadcast_to(values[-1], shape).astype(self.dtype, order="C")


_NOT_IN_NUMPY: dict[str, Any] = {
    "erf": erf,
    "erfc": erfc,
    "quotient": lambda x, y: (x - np.fmod(x, y)) // y,
}


@lru_cache(4096)
def lower(expression: Expr, dtypes: tuple[DType, ...]) -> Program:
    """Inline the formulas, for inputs of `dtypes`."""
    if max(expression.inputs, default=0) >= len(dtypes):
        raise InvalidArgumentError(f"expected every input of {expression}, got {len(dtypes)}")
    tape = _Tape()
    inputs = {at: tape.input(at, dtypes[at]) for at in sorted(expression.inputs)}
    result = expression.evaluate(tape.inline, inputs)  # type: ignore[arg-type]
    if result.at == len(tape.steps) - 1 and _is_widened_cast(tape.steps, result.dtype):
        tape.steps.pop()
    elif result.at != len(tape.steps) - 1 or result.dtype != tape.steps[-1].dtype:
        tape.steps.append(Step("cast", result.dtype, (result.at,)))
    return Program(tuple(tape.steps), tuple(tape.parameters))


def _is_widened_cast(steps: list[Step], dtype: DType) -> bool:
    """Whether the last step only widens a cast to `dtype`, which is then the result itself."""
    widening = Step("cast", sum_dtype(dtype), (len(steps) - 2,))
    return dtype != widening.dtype and steps[-1] == widening and steps[-2][:2] == ("cast", dtype)


class _Tape:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.parameters: list[Any] = []
        self._positions: dict[Hashable, int] = {}

    def add(self, step: Step) -> int:
        at = self._positions.setdefault((*step, freeze(step.value)), len(self.steps))
        if at == len(self.steps):
            self.steps.append(step)
        return at

    def widened(self, step: Step) -> _Traced:
        at, wide = self.add(step), sum_dtype(step.dtype)
        at = at if wide == step.dtype else self.add(Step("cast", wide, (at,)))
        return _Traced(self, at, step.dtype)

    def input(self, index: int, dtype: DType) -> _Traced:
        if dtype.kind == "c":
            raise KernelNotFoundError(f"expected real inputs to a formula, got {dtype}")
        return self.widened(Step("input", dtype, value=index))

    def parameter(self, value: Any, dtype: DType, held_as: DType) -> _Traced:
        try:
            with np.errstate(over="ignore"):
                self.parameters.append(np.asarray(value, held_as).item())
        except OverflowError:
            raise InvalidArgumentError(f"the scalar {value} does not fit in {dtype}") from None
        step = Step("parameter", sum_dtype(dtype), value=len(self.parameters) - 1)
        return _Traced(self, self.add(step), dtype)

    def number(self, at: int) -> Any:
        """The value of a step that reads no input, or else None."""
        primitive, _, _, value = self.steps[at]
        if primitive in ("constant", "parameter"):
            return value if primitive == "constant" else self.parameters[value]
        return None

    def inline(self, op: Op, /, *args: Any, **attrs: Any) -> _Traced:
        assert op.formula
        dtype = common_dtype([getattr(arg, "dtype", arg) for arg in args])
        if dtype.name not in op.dtypes:
            raise KernelNotFoundError(f"{op.name} takes {', '.join(op.dtypes)}, not {dtype}")
        args = tuple(x if type(x) is _Traced else self.parameter(x, dtype, dtype) for x in args)
        keeps_masks = op.dtype_from not in op.outputs
        inputs = [x if x.dtype == BOOL and keeps_masks else x.promoted_to(dtype) for x in args]
        for name, value in attrs.items():
            if type(value) in (int, float):
                own = scalar_dtype(type(value), dtype)
                attrs[name] = self.parameter(
                    value, own, np.dtype(float) if is_inexact(own) else own
                )
        try:
            result = op.formula(*inputs, **attrs)
            if type(result) is not _Traced:
                raise TypeError(f"it returns {type(result).__name__}, not a function of its inputs")
        except Exception as error:
            raise RegistrationError(
                f"expected a formula of NumPy's elementwise functions, "
                f"but tracing {op.name} on {dtype} {raised(error)}"
            ) from error
        return result


class _Traced(Symbolic):
    """The result of step `at`. If `dtype` is a 16-bit float, the step holds it in float32."""

    def __init__(self, tape: _Tape, at: int, dtype: DType) -> None:
        self.tape, self.at, self.dtype = tape, at, dtype

    def emit(self, primitive: str, operands: Sequence[_Traced], dtype: DType) -> _Traced:
        numbers = [self.tape.number(x.at) for x in operands]
        if primitive in _FOLDED and is_inexact(dtype) and None not in numbers:
            with np.errstate(all="ignore"):
                return self.tape.parameter(getattr(np, primitive)(*numbers), dtype, _FLOAT64)
        step = Step(primitive, sum_dtype(dtype), tuple(x.at for x in operands))
        return _Traced(self.tape, self.tape.add(step), dtype)

    def constant(self, value: Any, dtype: DType) -> _Traced:
        value = float(value) if is_inexact(dtype) else dtype.type(value).item()
        return _Traced(
            self.tape, self.tape.add(Step("constant", sum_dtype(dtype), (), value)), dtype
        )

    def astype(self, dtype: Any) -> _Traced:
        if (dtype := np.dtype(dtype)).kind == "c":
            raise TypeError(f"a formula cannot give {dtype}")
        return self if dtype == self.dtype else self.tape.widened(Step("cast", dtype, (self.at,)))

    def promoted_to(self, dtype: DType) -> _Traced:
        if sum_dtype(dtype) == sum_dtype(self.dtype):
            return _Traced(self.tape, self.at, dtype)
        return self.emit("cast", [self], dtype)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError("an input of a formula cannot be made an array")
