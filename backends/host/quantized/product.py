"""Exact products of staged rows and packed weights. A row is a few runs of memory."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opreg.backends.host.quantized.ending import Ended, Ending, Finisher
from opreg.backends.host.quantized.excess import Excess, store_split
from opreg.backends.host.quantized.layer import DType, Reader, Term
from opreg.backends.host.quantized.packing import Form, Method
from opreg.backends.host.quantized.staging import offset_of
from opreg.backends.host.quantized.tiles import MOST_ROWS, Task, Tiles
from opreg.codegen import Code, Launch, Number, Pointer, Threads, dot, generated, saturating_dot

LONGEST_UNSTAGED = 512  # of the rows of a matrix, if a task is to stage its own on the stack
_UNSTAGED = (MOST_ROWS + 1) * LONGEST_UNSTAGED
_TILES_FOR_PREFETCH = 8  # while this many pass a panel, the next one is fetched


class Rows(NamedTuple):
    """Where the runs lie, in elements. Rows are numbered as the pixels of images are."""

    height: Any
    width: Any
    image_step: Any
    row_step: Any
    pixel_step: Any
    group_step: Any
    run: Any
    runs_down: Any = 1
    runs_across: Any = 1
    step_down: Any = 0
    step_across: Any = 0
    plane: Any = 0  # from an element to its excess


class Factors(NamedTuple):
    """The dtypes of the input before staging and of the weights, and their zero points."""

    x: DType
    weights: DType
    x_zero: Term = Term()
    weight_zero: Term = Term()
    is_unstaged: bool = False  # each row is one pixel of the input, as it was given
    has_gaps: bool = False  # between those


def prepare(
    threads: Threads,
    form: Form,
    factors: Factors,
    rows: Rows,
    shape: tuple[int, int, int],
    ended: Ended,
    blocks: int = 1,
) -> Launch:
    """For a result of `shape`: rows, groups and the columns of each.

    It takes the rows, the packed weights, the zero points, and a `Finisher`'s arrays.
    """
    (count, groups, columns), (ending, numbers) = shape, ended
    tasks, cuts = form.panels.tasks(
        count, rows.run * form.method.staged.itemsize, groups, columns, blocks
    )
    depth = rows.runs_down * rows.runs_across * rows.run
    work = max(count, form.panels.height) * groups * columns * depth // 32
    function = _product(form, factors, ending, depth > rows.run)
    return function.prepare(threads, tasks, work, *cuts, *rows, *numbers)


@generated
def _product(code: Code, form: Form, factors: Factors, ending: Ending, has_runs: bool) -> None:
    _Product(code, form, factors, ending, has_runs).write()


class _Product:
    def __init__(
        self, code: Code, form: Form, factors: Factors, ending: Ending, has_runs: bool
    ) -> None:
        self._has_runs = has_runs
        self._code, self._method, self._panels, self._factors = (
            code,
            form.method,
            form.panels,
            factors,
        )
        self._x = self._given = code.array(factors.x if factors.is_unstaged else form.method.staged)
        if factors.is_unstaged:
            self._x = code.stack(np.int16, _UNSTAGED).view(form.method.staged)
        self._packed = code.array(f"u{form.method.word * factors.weights.itemsize}")
        self._column_terms = None if form.method is Method.PAIRS else code.array(np.int32)
        kinds = (np.uint32, np.int64, np.int64) if form.method is Method.HALVED else ()
        self._halves = [code.array(dtype) for dtype in kinds]
        self._x_zero = Reader(code, factors.x_zero)(np.int32)
        self._weight_zeros = Reader(code, factors.weight_zero)
        self._tiles = Tiles(code, form.panels, np.int32)
        self._rows = Rows(*code.numbers(len(Rows._fields)))
        self._finish = Finisher(code, ending, self._tiles.all_columns)
        # For each row of a block, and once more for the last.
        self._offsets = code.stack(np.int64, MOST_ROWS + 1)
        self._row_terms = code.stack(np.int32, MOST_ROWS + 1)
        self._run = self._rows.run + (-self._rows.run & form.method.step - 1)
        words = (
            self._rows.runs_down * self._rows.runs_across * self._run.unravel(form.method.word)[0]
        )
        self._panel_size, self._ahead = words * form.panels.width, code.variable(code.constant(0))
        self._lefts = range(0, form.panels.width, code.lanes)
        self._plane, self._excess = _UNSTAGED if factors.is_unstaged else self._rows.plane, None
        if form.method is Method.SPLIT:
            self._excess = Excess(code, form.panels.height, self._run, self._starts)

    def write(self) -> None:
        code, factors = self._code, self._factors
        for task in self._tiles.tasks():
            with code.when(task.has_new_rows):
                if factors.has_gaps or not factors.is_unstaged:
                    self._locate(task)
                if factors.is_unstaged:
                    self._stage(task)
                if self._method is Method.CROSSED:
                    self._cross_rows(task)
                if self._excess:
                    self._excess.find(task.rows, self._x + self._plane, self._offsets)
            self._ahead.value = (task.panel + 1) * self._panel_size
            firsts, zeros = [], []
            for left in self._lefts:
                column, mask = task.column + left, code.first(task.columns - left)
                terms: Number = self._column_terms.load(column, mask) if self._column_terms else 0
                if self._method.staged == np.uint8:
                    terms *= self._x_zero + offset_of(factors.x, self._method.staged, self._x_zero)
                firsts.append(code.full(-terms, np.int32))
                zeros.append(code.full(self._weight_zeros(np.int32, column, mask), np.int32))
            self._tiles.run(task, partial(self._multiply, task, firsts, zeros), self._finish.at)

    def _stage(self, task: Task) -> None:
        """Its rows then never leave this core's cache."""
        code, run, staged = self._code, self._rows.run, self._method.staged
        offset = offset_of(self._factors.x, staged, self._x_zero.astype(np.int16))

        def copy(source: Pointer, target: Pointer, count: Number) -> None:
            with code.with_lanes((4 if self._excess else 2) * code.lanes):
                for at, mask in code.vectors(count):
                    if self._excess:
                        store_split(target, self._plane, at, source.load(at, mask), mask)
                    else:
                        target.store(at, source.load(at, mask).astype(np.int16) + offset, mask)

        if self._factors.has_gaps:
            for row in code.range(task.rows):
                copy(self._given + self._offsets[row], self._x + row * run, run)
        else:
            copy(self._given + task.first * run, self._x, task.rows * run)
        for row in code.range(task.rows):
            self._offsets[row] = self._offsets[row + 1] = row * run

    def _locate(self, task: Task) -> None:
        code, rows = self._code, self._rows
        image, i, j = map(code.variable, task.first.unravel(rows.height, rows.width))
        for row in code.range(task.rows):
            offset = image.value * rows.image_step + i.value * rows.row_step
            offset += j.value * rows.pixel_step + task.group * rows.group_step
            self._offsets[row] = self._offsets[row + 1] = offset
            j.value += 1
            with code.when(j.value == rows.width):
                j.value, i.value = 0, i.value + 1
                with code.when(i.value == rows.height):
                    i.value, image.value = 0, image.value + 1

    def _starts(self) -> Iterator[Number]:
        """Of each run of a row."""
        loop = self._code.range if self._has_runs else lambda _: [0]
        for i in loop(self._rows.runs_down):
            for j in loop(self._rows.runs_across):
                yield i * self._rows.step_down + j * self._rows.step_across

    def _cross_rows(self, task: Task) -> None:
        code = self._code
        for row in code.range(task.rows):
            total = code.variable(code.full(0, np.int32))
            for start in self._starts():
                words = (self._x + (self._offsets[row] + start)).view(np.int32)
                for at, mask in code.vectors(self._run >> 1):
                    pairs = words.load(at, mask)
                    swapped = pairs.shuffle([lane ^ 1 for lane in range(code.lanes)])
                    total.value = dot(pairs.view(np.int16), swapped.view(np.int16), total.value)
            once = total.value.shuffle(range(0, code.lanes, 2))
            self._row_terms[row] = self._row_terms[row + 1] = once.sum()

    def _multiply(
        self,
        task: Task,
        firsts: Any,
        zeros: Any,
        top: Number,
        height: int,
        vectors: int,
        sums: Pointer,
    ) -> None:
        code, method, rows, width = self._code, self._method, self._rows, self._panels.width
        is_crossed, words = method is Method.CROSSED, range(method.step // method.word)
        corners = [self._x + self._offsets[top + row] for row in range(height)]
        own_terms = [self._row_terms[top + row] if is_crossed else 0 for row in range(height)]
        lefts, firsts, zeros = self._lefts[:vectors], firsts[:vectors], zeros[:vectors]
        totals = [[code.variable(first - term) for first in firsts] for term in own_terms]
        summed = saturating_dot if method in (Method.HALVED, Method.SPLIT) else dot

        def add(at: Number, weights: list[list[Number]]) -> None:
            for corner, of_row in zip(corners, totals, strict=True):
                line = (corner + at).view(np.int32)
                xs = [line[word].broadcast(code.lanes).view(method.staged) for word in words]
                for ws, total in zip(weights, of_row, strict=True):
                    operands = (xs[0] + ws[1], xs[1] + ws[0]) if is_crossed else (xs[0], ws[0])
                    total.value = summed(*operands, total.value)

        line, ahead = code.variable(task.panel * self._panel_size), self._ahead
        for start in self._starts():
            for at in code.range(start, start + rows.run, method.step):
                add(
                    at,
                    [
                        [self._weights(line.value + (word * width + left), zero) for word in words]
                        for left, zero in zip(lefts, zeros, strict=True)
                    ],
                )
                self._packed.prefetch(ahead.value)
                line.value += len(words) * width
                ahead.value += len(words) * width // _TILES_FOR_PREFETCH
            if self._factors.weight_zero:  # the weight that pads an odd run lost it too
                with code.when(rows.run & 1 == 1):
                    add(start + rows.run - 1, [[(zero << 16).view(np.int16)] for zero in zeros])
        if self._halves:
            halves, lines, firsts = self._halves
            for half in code.range(firsts[task.panel], firsts[task.panel + 1]):
                i, j, word = lines[half].unravel(rows.runs_across, self._run >> 2)
                at = i * rows.step_down + j * rows.step_across + word * 4
                add(at, [[halves.load(half * width + left).view(np.int8)] for left in lefts])
        for at, word in self._excess.of_tile(top) if self._excess else ():
            first = task.panel * self._panel_size + word * width
            add(at + self._plane, [[self._weights(first + left, 0)] for left in lefts])
        for row, of_row in enumerate(totals):
            for left, total in zip(lefts, of_row, strict=True):
                sums.store(row * width + left, total.value)

    def _weights(self, at: Number, zero_point: Number) -> Number:
        stored = self._packed.load(at).view(self._factors.weights)
        if self._method.staged == np.uint8:
            return stored
        return stored.astype(np.int16) - (zero_point << 16 | zero_point & 0xFFFF).view(np.int16)
