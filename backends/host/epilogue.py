"""What a tiled kernel does with its sums: it adds the bias, applies an expression and stores.

A result is a matrix here, with a row for each pixel and a column for each channel.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from opreg import Declined, Spec
from opreg.backends.host.vectors import joined
from opreg.codegen import Code, Number, Pointer, parameters_of, translate
from opreg.codegen.programs import cost_of
from opreg.op import Expr, Step, lower
from opreg.ops.fused import SUMS

_TOGETHER = 4


class Operand(NamedTuple):
    dtype: np.dtype[Any]
    has_columns: bool
    repeats: bool  # whether it has several rows, and yet fewer than the result


class Epilogue(NamedTuple):
    """All that its code depends on."""

    steps: tuple[Step, ...]
    has_bias: bool
    operands: tuple[Operand, ...]


NO_EPILOGUE = Epilogue(lower(SUMS, (np.dtype(np.float32),)).steps, False, ())


def epilogue_of(
    out: Spec,
    bias: Spec | None,
    operands: Sequence[Spec],
    expression: Expr,
    axis: int = -1,
    sums: Any = None,
) -> tuple[Epilogue, list[Any]]:
    """With the numbers that its `Writer` declares. `axis` is that of the columns.

    `sums` is the dtype that the expression takes them to have, if it is not that of `out`.
    """
    kinds, numbers = [], []
    for operand in operands:
        own, full = [*[1] * (out.ndim - operand.ndim), *operand.shape] or [1], [*out.shape] or [1]
        shape, columns, _ = tuple(own), own.pop(axis), full.pop(axis)
        varying = [at for at, size in enumerate(own) if size != 1] or [0]
        first, stop, rows = varying[0], varying[-1] + 1, prod(own)
        lies_alike = (
            (operand.layout.is_plain and out.layout.is_plain)
            or rows == 1
            or (operand.ndim == out.ndim and operand.layout.same_bytes(out.layout, shape))
        )
        if rows > 1 and not (own[first:stop] == full[first:stop] and lies_alike):
            raise Declined(f"cannot broadcast an operand of shape {operand.shape}")
        repeats = 1 < rows < prod(full)
        kinds.append(Operand(operand.dtype, columns > 1, repeats))
        numbers += [columns if rows > 1 else 0, *[prod(full[stop:]), rows] * repeats]
    program = lower(
        expression, (out.dtype if sums is None else sums, *[dtype for dtype, *_ in kinds])
    )
    return Epilogue(program.steps, bool(bias), tuple(kinds)), [*numbers, *program.parameters]


class Writer:
    """Declares the last numbers of a function, and its last arrays: bias, operands and result."""

    def __init__(self, code: Code, epilogue: Epilogue, width: Number, dtype: Any = None) -> None:
        self._code, self._epilogue, self._width = code, epilogue, width
        # Whether it needs so few registers that a tile's sums may stay in theirs.
        self.is_light = cost_of(epilogue.steps) == 1
        self._bias = code.array(np.float32) if epilogue.has_bias else None
        self._operands = [
            (code.array(dtype), code.number(), has_columns, code.numbers(2 * repeats))
            for dtype, has_columns, repeats in epilogue.operands
        ]
        self._parameters = parameters_of(code, epilogue.steps)
        self._out = code.array(dtype or epilogue.steps[-1].dtype)

    def bias(self, column: Number, mask: Number) -> Number:
        """The vector with which sums start."""
        return self._bias.load(column, mask) if self._bias else self._code.full(0)

    def prefetch(self, row: Number, column: Number) -> None:
        """What a later `store` will read and write."""
        self._out.prefetch(row * self._width + column)
        for array, pitch, has_columns, repetition in self._operands:
            if has_columns and not repetition:
                array.prefetch(row * pitch + column)

    def store(
        self,
        sums: Number | list[Number],
        row: Number,
        column: Number,
        mask: Number,
        last: Callable[[Number], Number] | None = None,
    ) -> None:
        """`last` follows the expression, and gives the writer's own `dtype`.

        A list has a vector for each of 2 or 4 rows. As one wide vector they hide its latency.
        """
        sums = sums if isinstance(sums, list) else [sums]
        rows, lanes = [row + at for at in range(len(sums))], self._code.lanes
        inputs = zip(*[self._operands_at(each, column, mask) for each in rows], strict=True)
        wide = [joined(vectors) for vectors in (sums, *inputs)]
        result = translate(self._code, self._epilogue.steps, wide, self._parameters)
        for at, each in enumerate(rows):
            own = result.broadcast(wide[0].lanes).shuffle(range(at * lanes, (at + 1) * lanes))
            self._out.store(each * self._width + column, last(own) if last else own, mask)

    def store_kept(
        self, sums: Pointer, pitch: int, top: Number, count: Number, column: Number, mask: Number
    ) -> None:
        """A vector for each of `count` rows, whose sums lie `pitch` apart."""
        code, together = self._code, 0 if self.is_light or mask is not None else _TOGETHER
        for first in code.range(0, count & -together, together) if together else ():
            rows = [(sums + first * pitch).load(at * pitch) for at in range(together)]
            self.store(rows, top + first, column, mask)
        for row in code.range(count & -together, count):
            self.store(sums.load(row * pitch), top + row, column, mask)

    def _operands_at(self, row: Number, column: Number, mask: Number) -> list[Number]:
        vectors = []
        for array, pitch, has_columns, repetition in self._operands:
            # A row stands for several in turn, and the rows come round again.
            own = self._code.constant(row).unravel(*repetition[::-1])[1] if repetition else row
            line = array + own * pitch
            vectors.append(
                line.load(column, mask) if has_columns else line[0].broadcast(self._code.lanes)
            )
        return vectors
