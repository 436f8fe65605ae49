"""Rows of floats times weights in 8 or 4 bits, which become floats only in registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opreg import Context
from opreg.backends.host.epilogue import Epilogue, Writer
from opreg.backends.host.kernel import threads_of
from opreg.backends.host.quantized.layer import DType, Launches, Scratch
from opreg.backends.host.quantized.tiles import Panels, Task, Tiles
from opreg.codegen import Code, Number, Pointer, generated

_RUN = 256  # products that are summed before their scale is applied, if there are no blocks
_CHAINS = 8  # sums that must be under way at once to keep the multipliers busy
_AHEAD = 1024  # bytes


@dataclass(frozen=True)
class _Pack:
    panels: Panels
    is_transposed: bool = False
    dtype: Any = None

    def __call__(self, array: np.ndarray) -> np.ndarray:
        matrix = np.atleast_2d(array.T if self.is_transposed else array)
        return self.panels.packed(np.asarray(matrix, self.dtype)[None])


class WeightOnly(Launches):
    def __init__(
        self, ctx: Context, bits: int, block_size: int, epilogue: Epilogue, numbers: list[Any]
    ) -> None:
        x, weight, scale, zero_point, *_ = ctx.inputs
        depth, columns = x.shape[-1], weight.shape[1]
        panels, rows = Panels.of(columns), x.size // depth
        self._packs = {"weight": _Pack(panels, not weight.layout.is_plain)}
        self._packs["scale"] = _Pack(panels, dtype=np.float32)
        self._packs |= {"zero_point": _Pack(panels)} if zero_point else {}
        self.packs_constants = all(spec.constant for spec in (weight, scale, zero_point) if spec)
        tasks, cuts = panels.tasks(rows, depth * x.dtype.itemsize, 1, columns)
        function = _product(panels, x.dtype, weight.dtype, bits, bool(zero_point), epilogue)
        blocks = (block_size, -(-depth // block_size), 1) if block_size else (_RUN, 1, 0)
        work = max(rows, panels.height) * depth * columns // 16
        self._launch = function.prepare(
            threads_of(ctx), tasks, work, *cuts, depth, *blocks, *numbers
        )

    def launches(
        self, ctx: Context, scratch: Scratch, inputs: Sequence[Any], out: np.ndarray
    ) -> Iterator[Any]:
        x, *_, bias, operands = inputs
        packed = [ctx.derived(name, pack) for name, pack in self._packs.items()]
        yield self._launch, (x, *packed, bias, *operands, out)


def _centred(stored: Number, bits: int, part: int, zero_point: Number) -> Number:
    """Of the rows that a vector of bytes holds, number `part`."""
    wide = stored.astype(np.int32)
    if part:  # x86 cannot shift bytes, and LLVM would have it do so
        upper = (wide & -16).astype(np.float32) * (1 / 16)
        return upper if zero_point is None else upper - zero_point
    if bits == 4:
        wide = wide & 15 if stored.dtype == np.uint8 else wide << 28 >> 28
    return wide.astype(np.float32) if zero_point is None else wide.astype(np.float32) - zero_point


@generated
def _product(
    code: Code,
    panels: Panels,
    dtype: DType,
    stored: DType,
    bits: int,
    has_zero_point: bool,
    epilogue: Epilogue,
) -> None:
    x, packed, scales = code.array(dtype), code.array(stored), code.array(np.float32)
    zero_points = code.array(stored) if has_zero_point else None
    tiles, (depth, block, blocks, scale_step) = Tiles(code, panels, np.float32), code.numbers(4)
    writer, per_byte, width = Writer(code, epilogue, tiles.all_columns), 8 // bits, panels.width
    starts, lines = range(0, width, code.lanes), (depth + per_byte - 1) >> per_byte - 1

    def multiply(task: Task, top: Number, height: int, _: int, sums: Pointer) -> None:
        rows = [
            x + (task.first + np.minimum(top + at, task.rows - 1)) * depth for at in range(height)
        ]
        weights, terms = (
            packed + task.panel * lines * width,
            code.variable(task.panel * blocks * width),
        )
        places = [[row * width + left for left in starts] for row in range(height)]
        chains = max(_CHAINS // (height * panels.vectors), 1)
        for place in np.ravel(places).tolist():
            sums.store(place, 0)

        def add(at: Number, count: int, totals: Any, zeros: list[Number]) -> None:
            """`count` rows of the weights, from one that begins a byte."""
            line = weights + (at >> per_byte - 1) * width
            line.prefetch(_AHEAD)
            for step in range(count):
                byte, part = divmod(step, per_byte)
                factors = [
                    _centred(line.load(byte * width + left), bits, part, zero)
                    for left, zero in zip(starts, zeros, strict=True)
                ]
                for row, of_row in zip(rows, totals[step % chains], strict=True):
                    element = (row + at)[step].broadcast(code.lanes)
                    for factor, total in zip(factors, of_row, strict=True):
                        total.value = element.fma(factor, total.value)

        for first in code.range(0, depth, block):
            totals = [
                [[code.variable(code.full(0)) for _ in starts] for _ in rows] for _ in range(chains)
            ]
            zeros = [
                zero_points and zero_points.load(terms.value + left).astype(np.float32)
                for left in starts
            ]
            stop, done = np.minimum(first + block, depth), first
            for count in sorted({max(chains, per_byte), per_byte, 1}, reverse=True):
                end = done + (stop - done & -count)
                for at in code.range(done, end, count):
                    add(at, count, totals, zeros)
                done = end
            for row, vector in np.ndindex(height, panels.vectors):
                first_chain, *others = (chain[row][vector].value for chain in totals)
                place, scale = places[row][vector], scales.load(terms.value + starts[vector])
                sums.store(place, sum(others, first_chain).fma(scale, sums.load(place)))
            terms.value += scale_step * width

    def store(column: Number, mask: Number) -> Any:
        bias = writer.bias(column, mask)
        return lambda sums, row: writer.store(sums + bias, row, column, mask)

    for task in tiles.tasks():
        tiles.run(task, partial(multiply, task), store)
