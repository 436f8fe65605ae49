"""A few rows times weights that lie as `[columns, depth]`, which are read once and in place."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg.backends.host.epilogue import Epilogue, Writer
from opreg.codegen import Code, Launch, Threads, generated, vector_bytes

MAX_ROWS = 32  # more repay the library's copy of the weights
_COLUMNS = 4  # that are summed at once


def prepare(
    threads: Threads,
    rows: int,
    depth: int,
    columns: int,
    epilogue: Epilogue,
    numbers: Sequence[Any],
) -> Launch:
    """It takes the input, the weights and the epilogue's arrays. A task is a vector of columns."""
    lanes = vector_bytes() // 4
    function = _dots(1 if rows == 1 else 4 if lanes == 16 else 2, epilogue)
    tasks, work = -(-columns // lanes), rows * depth * columns // 4
    return function.prepare(threads, tasks, work, rows, depth, columns, *numbers)


@generated
def _dots(code: Code, height: int, epilogue: Epilogue) -> None:
    x, weights = code.array(np.float32), code.array(np.float32)
    (rows, depth, columns), lanes = code.numbers(3), code.lanes
    writer, sums = Writer(code, epilogue, columns), code.stack(np.float32, height * lanes)
    for task in code.tasks():
        left = task * lanes
        for first in code.range(0, rows, height):
            runs = [x + np.minimum(first + at, rows - 1) * depth for at in range(height)]
            for lane in code.range(0, lanes, _COLUMNS):
                places = (np.minimum(left + lane + at, columns - 1) for at in range(_COLUMNS))
                lines = [weights + place * depth for place in places]
                totals = [[code.variable(code.full(0)) for _ in lines] for _ in runs]
                for at, mask in code.vectors(depth):
                    factors = [line.load(at, mask) for line in lines]
                    for run, of_row in zip(runs, totals, strict=True):
                        vector = run.load(at, mask)
                        for factor, total in zip(factors, of_row, strict=True):
                            total.value = vector.fma(factor, total.value)
                for row, column in np.ndindex(height, _COLUMNS):
                    sums[lane + (row * lanes + column)] = totals[row][column].value.sum()
            mask = code.first(columns - left)
            for at in code.range(np.minimum(rows - first, height)):
                writer.store(
                    sums.load(at * lanes) + writer.bias(left, mask), first + at, left, mask
                )
