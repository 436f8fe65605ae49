"""The scales and zero points of an int8 layer, and the way from its sums to its result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opreg import Spec
from opreg.backends.host.epilogue import Epilogue, Writer, epilogue_of
from opreg.codegen import Code, Number
from opreg.op import Expr

DType = np.dtype[Any]


class Term(NamedTuple):
    """One value, or one for each column. If it is absent, it has no dtype and reads as 0."""

    dtype: DType | None
    varies: bool

    @classmethod
    def of(cls, spec: Spec | None) -> "Term":
        return cls(spec and spec.dtype, bool(spec and spec.size > 1))


class Reader:
    """Declares the array of a term."""

    def __init__(self, code: Code, term: Term) -> None:
        self._code, self._varies = code, term.varies
        self._array = None if term.dtype is None else code.array(term.dtype)

    def __call__(self, dtype: Any, column: Number = 0, mask: Number = None) -> Number:
        if not self._array:
            return self._code.constant(0, dtype)
        return (self._array.load(column, mask) if self._varies else self._array[0]).astype(dtype)


class Ending(NamedTuple):
    """Without a scale, the sums are stored as they are."""

    scale: Term
    epilogue: Epilogue


def ending_of(
    out: Spec,
    scale: Spec | None,
    bias: Spec | None,
    operands: Sequence[Spec],
    expression: Expr,
    axis: int,
) -> tuple[Ending, list[Any]]:
    """With the numbers that its `Finisher` declares. `axis` is that of the columns."""
    epilogue, numbers = epilogue_of(out, bias, operands, expression, axis, scale and scale.dtype)
    return Ending(Term.of(scale), epilogue), numbers


class Finisher:
    """Declares the last arrays of a function: the scale, and those of a `Writer`."""

    def __init__(self, code: Code, ending: Ending, width: Number) -> None:
        self._is_scaled, self._scale = ending.scale.dtype is not None, Reader(code, ending.scale)
        self._writer = Writer(code, ending.epilogue, width)

    def __call__(self, sums: Number, row: Number, column: Number, mask: Number) -> None:
        if self._is_scaled:
            scale, bias = self._scale(np.float32, column, mask), self._writer.bias(column, mask)
            sums = sums.astype(np.float32).fma(scale, bias)
        else:
            sums = sums.astype(np.int32)
        self._writer.store(sums, row, column, mask)
