"""Exact products of bytes: rows, or the windows of NHWC images, times packed weights.

A first launch stages the input with its padding. It takes the zero point off, in int16, and the
weights are widened as they are read. With VNNI, both stay bytes, and the zero point comes off the
sums. A window is then a few runs of memory, each read as words of four bytes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opreg import Context, Declined, Spec
from opreg.backends.host.kernel import threads_of
from opreg.backends.host.quantized.terms import DType, Ending, Finisher, Reader, Term
from opreg.backends.host.quantized.tiles import HEIGHT, MOST_ROWS, Panels, Task, Tiles
from opreg.codegen import Code, Number, Pointer, dot, generated, has_byte_dots
from opreg.ops.windows import Sweep

_WORD = 4  # bytes
_MOST_PADDING = 2**28  # elements


class Images(NamedTuple):
    """A matrix is an image that is one pixel wide."""

    count: int
    down: Sweep
    across: Sweep
    channels: int  # of a group
    groups: int


@dataclass(frozen=True)
class Pack:
    """Weights as `[groups, panels, words, width]`, where a word holds `taken` of one column."""

    panels: Panels
    taken: int
    groups: int
    run: int
    by_column: Callable[[np.ndarray], np.ndarray]  # views them as `[columns, ...]`

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        weights = self.by_column(weights)
        runs = weights.reshape(self.groups, len(weights) // self.groups, -1, self.run)
        runs = np.pad(runs, [(0, 0)] * 3 + [(0, -self.run % self.taken)])
        words = np.ascontiguousarray(runs).reshape(*runs.shape[:2], -1).view(f"u{self.taken}")
        return self.panels.packed(words.mT)


def _column_sums(by_column: Callable[[np.ndarray], np.ndarray], weights: np.ndarray) -> np.ndarray:
    weights = by_column(weights)
    return weights.sum(tuple(range(1, weights.ndim)), np.int32)


class Product:
    """A `run` on the input, the weights, both zero points and the arrays of `ending`."""

    def __init__(
        self,
        ctx: Context,
        images: Images,
        name: str,
        by_column: Callable[[np.ndarray], np.ndarray],
        zero_points: tuple[Spec | None, Spec | None],
        ending: Ending,
        numbers: list[Any],
    ) -> None:
        (x, weights, *_), (count, down, across, channels, groups) = ctx.inputs, images
        height, width = (axis.before + axis.size + axis.after for axis in (down, across))
        pitch, rows = groups * channels, count * down.count() * across.count()
        size, columns = count * height * width * pitch, ctx.outputs[0].size // (rows * groups)
        if not channels or size - x.size > _MOST_PADDING:
            raise Declined("has nothing to sum, or too much padding to store")

        in_bytes = has_byte_dots() and weights.dtype == np.int8 and not zero_points[1]
        staged, (x_zero, weight_zero) = (
            np.dtype("u1" if in_bytes else "i2"),
            map(Term.of, zero_points),
        )
        joined = across.kernel if groups == across.dilation == 1 else 1  # taps in a run
        run, panels, threads = joined * channels, Panels.of(columns), threads_of(ctx)
        self._name, self._pack = (
            name,
            Pack(panels, _WORD // staged.itemsize, groups, run, by_column),
        )
        self._sums = partial(_column_sums, by_column) if in_bytes else None

        self._staged_bytes, self._stage = size * staged.itemsize + _WORD, None
        if x.dtype != staged or size > x.size or run % _WORD:
            margins = down.size, down.before, height, across.before, across.size, across.after
            self._stage = _stage(x.dtype, x_zero, staged).prepare(
                threads, count * height, size // 4, pitch, *margins
            )

        steps = [width * pitch * down.stride, pitch * across.stride]
        places = down.count(), across.count(), height * width * pitch, *steps, channels
        runs = down.kernel, across.kernel // joined, width * pitch * down.dilation
        row_bytes = pitch * down.stride * across.stride * staged.itemsize
        tasks, cuts = panels.tasks(rows, row_bytes, groups, columns)
        function = _product(panels, x.dtype, staged, weights.dtype, x_zero, weight_zero, ending)
        work = max(rows, HEIGHT) * weights.size // 32
        self._launch = function.prepare(
            threads, tasks, work, *cuts, *places, *runs, pitch * across.dilation, run, *numbers
        )

    def __call__(self, ctx: Context, x: Any, weights: Any, x_zero: Any, *rest: Any) -> np.ndarray:
        if self._stage:
            staged = ctx.empty(self._staged_bytes, np.uint8)
            self._stage(*_present(x, x_zero), x := staged)
        self._launch(x, *self._derived(ctx), *_present(x_zero, *rest), out := ctx.output())
        return out

    def for_replay(
        self, ctx: Context, scratch: Any, x: Any, weights: Any, x_zero: Any, *rest: Any
    ) -> Callable[[], Any] | None:
        if not ctx.inputs[1].constant:
            return None
        staged = scratch(self._staged_bytes) if self._stage else x
        arrays = staged, *self._derived(ctx), *_present(x_zero, *rest), ctx.output()
        multiply = self._launch.bound(*arrays)
        if not self._stage:
            return multiply
        stage = self._stage.bound(*_present(x, x_zero), staged)
        return lambda: (stage(), multiply())

    def _derived(self, ctx: Context) -> list[np.ndarray]:
        return [ctx.derived(self._name, each) for each in (self._pack, self._sums) if each]


def _present(*arrays: Any) -> list[np.ndarray]:
    return [each for each in arrays if each is not None]


def _offset(dtype: DType, staged: DType, zero_point: Number) -> Number:
    """What staging adds."""
    return -zero_point if staged == np.int16 else -int(np.iinfo(dtype).min)


@generated
def _stage(code: Code, dtype: DType, x_zero: Term, staged: DType) -> None:
    """A task is a row of a padded image."""
    code.lanes *= 2
    x, zero_point, out = code.array(dtype), Reader(code, x_zero)(np.int16), code.array(staged)
    pitch, rows, top, height, *margins = code.numbers(7)
    before, length, after = (pixels * pitch for pixels in margins)
    offset, whole = _offset(dtype, staged, zero_point), before + length + after
    for task in code.tasks():
        image, row = task.unravel(height)
        source, target = x + (image * rows + row - top) * length, out + task * whole
        filled = np.where((row - top).is_index_of(rows), length, 0)
        for at, mask in code.vectors(filled):
            target.store(before + at, source.load(at, mask).astype(np.int16) + offset, mask)
        for start, stop in ((0, before), (before + filled, whole)):
            for at, mask in code.vectors(stop - start):
                target.store(start + at, zero_point + offset, mask)


def _locate(code: Code, places: list[Number], task: Task, offsets: Pointer) -> None:
    """Where the window of each row of a block starts. The last is there twice."""
    down, across, *steps = places
    image, i, j = map(code.variable, task.first.unravel(down, across))
    for row in code.range(task.rows):
        offset = image.value * steps[0] + i.value * steps[1] + j.value * steps[2]
        offsets[row] = offsets[row + 1] = offset
        j.value += 1
        with code.when(j.value == across):
            j.value, i.value = 0, i.value + 1
            with code.when(i.value == down):
                i.value, image.value = 0, image.value + 1


@generated
def _product(
    code: Code,
    panels: Panels,
    dtype: DType,
    staged: DType,
    stored: DType,
    x_zero: Term,
    weight_zero: Term,
    ending: Ending,
) -> None:
    taken, in_bytes, width = _WORD // staged.itemsize, staged == np.uint8, panels.width
    x, packed = code.array(staged), code.array(f"u{taken}")
    column_sums = code.array(np.int32) if in_bytes else None
    zero_point, weight_zeros = Reader(code, x_zero)(np.int32), Reader(code, weight_zero)
    tiles, places, channels = Tiles(code, panels, np.int32), code.numbers(5), code.number()
    runs_down, runs_across, step_down, step_across, run = code.numbers(5)
    finish, offsets = Finisher(code, ending, tiles.all_columns), code.stack(np.int64, MOST_ROWS + 1)
    words, starts = (run + taken - 1).unravel(taken)[0], range(0, width, code.lanes)
    size = runs_down * runs_across * words * width  # of a panel

    def multiply(
        task: Task, firsts: list[Number], zeros: list[Number], top: Number, height: int
    ) -> None:
        totals = [[code.variable(first) for first in firsts] for _ in range(height)]
        corners = [x + (offsets[top + row] + task.group * channels) for row in range(height)]
        line = code.variable(task.panel * size)
        # Four tiles in a row each fetch a quarter of the next panel.
        ahead = code.variable((task.panel + 1) * size + (top.unravel(HEIGHT)[0] & 3) * (size >> 2))

        def add(at: Number, factors: list[Number]) -> None:
            for corner, of_row in zip(corners, totals, strict=True):
                word = (corner + at).view(np.int32)[0].broadcast(code.lanes).view(staged)
                for factor, total in zip(factors, of_row, strict=True):
                    total.value = dot(word, factor, total.value)

        for i in code.range(runs_down):
            for j in code.range(runs_across):
                start = i * step_down + j * step_across
                for at in code.range(start, start + run, taken):
                    factors = [packed.load(line.value + left).view(stored) for left in starts]
                    if not in_bytes:
                        pairs = zip(factors, zeros, strict=True)
                        factors = [
                            factor.astype(staged) - zero.view(staged) for factor, zero in pairs
                        ]
                    add(at, factors)
                    packed.prefetch(ahead.value)
                    line.value, ahead.value = line.value + width, ahead.value + width // 4
                if weight_zero.dtype is not None:  # the 0 that pads an odd run was not one
                    with code.when(run & 1 == 1):
                        add(start + run - 1, [(zero << 16).view(staged) for zero in zeros])
        for at, total in enumerate(total for of_row in totals for total in of_row):
            tiles.sums.store(at * code.lanes, total.value)

    for task in tiles.tasks():
        with code.when(task.starts_block):
            _locate(code, places, task, offsets)
        firsts, zeros = [], []
        for left in starts:
            column, mask = task.column + left, code.first(task.columns - left)
            sums = column_sums.load(column, mask) if column_sums else code.full(0, np.int32)
            firsts.append(sums * -(zero_point + _offset(dtype, staged, zero_point)))
            zero = weight_zeros(np.int32, column, mask).broadcast(code.lanes)
            zeros.append(zero << 16 | zero & 0xFFFF)
        tiles.run(task, partial(multiply, task, firsts, zeros), finish)
