"""An expression over whole tensors, in one pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np

from opreg.cache import cached_property
from opreg.codegen.broadcasting import Axis, Box, boxes
from opreg.codegen.code import Code, Pointer
from opreg.codegen.function import Function, Launch, generated
from opreg.codegen.programs import cost_of, parameters_of, translate
from opreg.codegen.threads import INLINE, Threads
from opreg.codegen.value import Number
from opreg.devices.core import Spec
from opreg.dtypes import sum_dtype
from opreg.kernel.context import Context
from opreg.op import Expr, Step, lower

_GRAIN = 64  # elements in a task, so that no two threads write to one cache line
_LEAST_AXES = 4  # so that images in any layout share their code


class Elementwise:
    """A kernel's `run`, which takes the inputs one by one or as a list. It compiles when it first
    runs. An input may have any layout without blocks, or that of the result.

    With `in_float64`, every float is computed in float64 and rounded at the end.
    """

    def __init__(
        self,
        expression: Expr,
        inputs: Sequence[Spec],
        out: Spec,
        threads: Threads = INLINE,
        in_float64: bool = False,
    ) -> None:
        self._expression, self._inputs, self._out = expression, inputs, out
        self._threads, self._in_float64 = threads, in_float64
        self._padding = out.layout.spare_lanes(out.shape) if out.size else []

    def __call__(self, ctx: Context, *arrays: Any) -> np.ndarray:
        return self.into(ctx.output(), *_flattened(arrays))

    def into(self, out: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        """`out` may be one of the inputs."""
        for launch in self._launches:
            launch(*arrays, out)
        for lanes in self._padding:
            out.reshape(self._out.physical_shape)[lanes] = 0
        return out

    def for_replay(self, ctx: Context, scratch: Any, *arrays: Any) -> Callable[[], Any]:
        return self.bound(ctx.output(), *_flattened(arrays))

    def bound(self, out: np.ndarray, *arrays: np.ndarray) -> Callable[[], Any]:
        """`into` without arguments."""
        if len(self._launches) == 1 and not self._padding:
            return self._launches[0].bound(*arrays, out)
        return partial(self.into, out, *arrays)

    @contextmanager
    def by_address(self, out: np.ndarray, *arrays: np.ndarray) -> Iterator[tuple[int, int, int]]:
        """As `Launch.by_address`, where a task is one element of a result without blocks."""
        with self._by_element.by_address(*arrays, out) as addresses:
            yield addresses

    @cached_property
    def _launches(self) -> list[Launch]:
        return [
            self._launch(box, _GRAIN) for box in boxes(self._inputs, self._out) if self._out.size
        ]

    @cached_property
    def _by_element(self) -> Launch:
        (box,) = boxes(self._inputs, self._out)
        return self._launch(box, 1)

    def _launch(self, box: Box, grain: int) -> Launch:
        dtypes = tuple([spec.dtype for spec in (*self._inputs, self._out)])
        axes = [Axis(1, (0,) * len(box.starts))] * (_LEAST_AXES - len(box.axes)) + box.axes
        kinds = tuple([step if step < 2 else None for step in axes[-1].steps])
        form = dtypes, len(axes), kinds, self._in_float64
        loop, parameters, cost = _loop_for(self._expression, *form)
        sizes, pitches = zip(*axes, strict=True)
        numbers = [n for each in zip(box.starts, *pitches, strict=True) for n in each]
        count = prod(sizes)
        tasks, work = -(-count // grain), count * cost
        return loop.prepare(self._threads, tasks, work, *parameters, grain, *sizes, *numbers)


@lru_cache(1024)  # an expression is hashed much sooner than its steps
def _loop_for(
    expression: Expr, dtypes: tuple[np.dtype[Any], ...], *form: Any
) -> tuple[Function, Sequence[Any], int]:
    """With its parameters, and the work for an element."""
    steps, parameters = lower(expression, dtypes[:-1])
    return _loop(steps, dtypes, *form), parameters, cost_of(steps)


def _flattened(arrays: Sequence[Any]) -> Sequence[Any]:
    return arrays[0] if type(arrays[0]) is list else arrays


@generated
def _loop(
    code: Code,
    steps: tuple[Step, ...],
    dtypes: tuple[np.dtype[Any], ...],
    rank: int,
    kinds: tuple[int | None, ...],
    in_float64: bool,
) -> None:
    """`kinds` has each array's step along the last axis if that is 0 or 1, and else None."""
    widest = 8 if in_float64 else max(sum_dtype(step.dtype).itemsize for step in steps)
    code.lanes = code.lanes * 4 // widest
    code.keeps_nans = all(step.primitive in ("input", "cast") for step in steps)
    parameters, grain = parameters_of(code, steps, in_float64), code.number()
    sizes, arrays = code.numbers(rank), [code.array(dtype) for dtype in dtypes]
    starts, *pitches = zip(*(code.numbers(1 + rank) for _ in dtypes), strict=True)
    first, last = code.start * grain, np.minimum(code.stop * grain, prod(sizes))
    for index, count in _rows(code, sizes, first, last):
        *rows, out = (
            array
            + sum((at * pitch[n] for at, pitch in zip(index, pitches, strict=True)), starts[n])
            for n, array in enumerate(arrays)
        )
        readers = list(map(_reader, rows, kinds, pitches[-1]))
        for at, mask in code.vectors(count):
            inputs = [read(at, mask) for read in readers]
            out.store(at, translate(code, steps, inputs, parameters, in_float64), mask)


def _rows(
    code: Code, sizes: list[Number], first: Number, last: Number
) -> Iterator[tuple[list[Number], Number]]:
    """The runs along the last axis that cover a range of elements: where, and how long."""
    *outer, height, width = sizes
    for plane, begin, end in code.pieces(first, last, height * width):
        index = plane.unravel(*outer[1:])
        for row, left, right in code.pieces(begin, end, width):
            yield [*index, row, left], right - left


def _reader(row: Pointer, kind: int | None, step: Number) -> Callable[[Number, Number], Number]:
    if kind == 0:
        value = row[0]
        return lambda at, mask: value
    if kind == 1:
        return row.load
    offsets = row.code.arange(np.int64) * step
    return lambda at, mask: (row + at * step).gather(offsets, mask)
