"""Exact products of staged rows and packed weights. A row is a few runs of memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opreg.backends.host.quantized.ending import Ended, Ending, Finisher
from opreg.backends.host.quantized.layer import DType, Reader, Term
from opreg.backends.host.quantized.staging import offset_of
from opreg.backends.host.quantized.tiles import MOST_ROWS, Panels, Task, Tiles
from opreg.codegen import Code, Launch, Number, Pointer, Threads, dot, generated, machine

_TILES_FOR_PREFETCH = 8  # while this many pass a panel, the next one is fetched
_LEAST_CROSSED = 128  # columns and depth, to repay what is worked out for each row


class Method(Enum):
    BYTES = auto()  # with VNNI. The zero point comes off the sums
    PAIRS = auto()  # of int16, to which the weights are widened as they are read
    # Winograd's inner product: (x0 + w1) * (x1 + w0), less x0 * x1 and w0 * w1, which are known for
    # each row and each column. Zen adds integers twice as fast as it multiplies them.
    CROSSED = auto()

    @classmethod
    def in_int16(cls, depth: int, columns: int) -> "Method":
        is_zen = machine.host()[0].startswith("znver")
        return cls.CROSSED if is_zen and min(depth, columns) >= _LEAST_CROSSED else cls.PAIRS

    @property
    def staged(self) -> DType:
        return np.dtype(np.uint8 if self is Method.BYTES else np.int16)

    @property
    def word(self) -> int:
        """The elements of a row that meet one lane of the sums at once."""
        return 4 // self.staged.itemsize

    @property
    def step(self) -> int:
        """A run is padded to a multiple of this, with weights of 0."""
        return 2 if self is Method.PAIRS else 4


@dataclass(frozen=True)
class Form:
    """How a product is computed, and so how its weights are packed."""

    method: Method
    panels: Panels

    @classmethod
    def of(cls, method: Method, columns: int) -> "Form":
        return cls(method, Panels.of(columns, 4 if method is Method.CROSSED else 6))

    def packed(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """`[groups, columns, runs, run]` as panels of words, and a term for each column."""
        method, (groups, columns, _, run) = self.method, weights.shape
        padded = np.pad(weights, [(0, 0)] * 3 + [(0, -run % method.step)])
        flat, terms = np.ascontiguousarray(padded).reshape(groups * columns, -1), None
        if method is Method.BYTES:
            terms = flat.sum(-1, np.int32)
        elif method is Method.CROSSED:
            pairs = flat.reshape(len(flat), -1, 2, 2)
            terms = np.einsum("cij,cij->c", pairs[:, :, 0], pairs[:, :, 1], dtype=np.int32)
        words = flat.view(f"u{method.word * flat.itemsize}").reshape(groups, columns, -1)
        return self.panels.packed(words.mT), terms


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


class Factors(NamedTuple):
    """The dtypes of the input before staging and of the weights, and their zero points."""

    x: DType
    weights: DType
    x_zero: Term = Term()
    weight_zero: Term = Term()


def prepare(
    threads: Threads,
    form: Form,
    factors: Factors,
    rows: Rows,
    shape: tuple[int, int, int],
    ended: Ended,
) -> Launch:
    """For a result of `shape`: rows, groups and the columns of each.

    It takes the rows, both parts of the packed weights, the zero points, and a `Finisher`'s arrays.
    """
    (count, groups, columns), (ending, numbers) = shape, ended
    tasks, cuts = form.panels.tasks(count, rows.run * form.method.staged.itemsize, groups, columns)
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
        self._x = code.array(form.method.staged)
        self._packed = code.array(f"u{form.method.word * factors.weights.itemsize}")
        self._column_terms = None if form.method is Method.PAIRS else code.array(np.int32)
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

    def write(self) -> None:
        code, factors = self._code, self._factors
        for task in self._tiles.tasks():
            with code.when(task.has_new_rows):
                self._locate(task)
                if self._method is Method.CROSSED:
                    self._cross_rows(task)
            self._ahead.value = (task.panel + 1) * self._panel_size
            firsts, zeros = [], []
            for left in self._lefts:
                column, mask = task.column + left, code.first(task.columns - left)
                terms = self._column_terms and self._column_terms.load(column, mask)
                if self._method is Method.BYTES:
                    terms *= self._x_zero + offset_of(factors.x, self._method.staged, self._x_zero)
                firsts.append(code.full(0 if terms is None else -terms, np.int32))
                zeros.append(code.full(self._weight_zeros(np.int32, column, mask), np.int32))
            self._tiles.run(task, partial(self._multiply, task, firsts, zeros), self._finish)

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
        self, task: Task, firsts: Any, zeros: Any, top: Number, height: int, sums: Pointer
    ) -> None:
        code, method, rows, width = self._code, self._method, self._rows, self._panels.width
        is_crossed, words = method is Method.CROSSED, range(method.step // method.word)
        corners = [self._x + self._offsets[top + row] for row in range(height)]
        own_terms = [self._row_terms[top + row] if is_crossed else 0 for row in range(height)]
        totals = [[code.variable(first - term) for first in firsts] for term in own_terms]

        def add(at: Number, vectors: list[list[Number]]) -> None:
            for corner, of_row in zip(corners, totals, strict=True):
                line = (corner + at).view(np.int32)
                xs = [line[word].broadcast(code.lanes).view(method.staged) for word in words]
                for ws, total in zip(vectors, of_row, strict=True):
                    operands = (xs[0] + ws[1], xs[1] + ws[0]) if is_crossed else (xs[0], ws[0])
                    total.value = dot(*operands, total.value)

        line, ahead = code.variable(task.panel * self._panel_size), self._ahead
        for start in self._starts():
            for at in code.range(start, start + rows.run, method.step):
                add(
                    at,
                    [
                        [self._weights(line.value + (word * width + left), zero) for word in words]
                        for left, zero in zip(self._lefts, zeros, strict=True)
                    ],
                )
                self._packed.prefetch(ahead.value)
                line.value += len(words) * width
                ahead.value += len(words) * width // _TILES_FOR_PREFETCH
            if self._factors.weight_zero:  # the weight that pads an odd run lost it too
                with code.when(rows.run & 1 == 1):
                    add(start + rows.run - 1, [[(zero << 16).view(np.int16)] for zero in zeros])
        for at, total in enumerate(total for of_row in totals for total in of_row):
            sums.store(at * code.lanes, total.value)

    def _weights(self, at: Number, zero_point: Number) -> Number:
        stored = self._packed.load(at).view(self._factors.weights)
        if self._method is Method.BYTES:
            return stored
        return stored.astype(np.int16) - (zero_point << 16 | zero_point & 0xFFFF).view(np.int16)
