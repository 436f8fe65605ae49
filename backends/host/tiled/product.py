"""Rows times packed weights, a tile at a time, with the tile's sums in registers.

A row is a run of the input, or for a convolution the pixels of a window. The weights lie in panels,
each as wide as a tile. A task is a tile; in order, tasks take a block of rows through every panel.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from opreg.backends.host.epilogue import Epilogue, Writer
from opreg.backends.host.kernel import allocate
from opreg.backends.host.tiled.rows import Rows, Segment
from opreg.codegen import Code, Launch, Number, Pointer, Threads, Variable, generated, vector_bytes

SLICE_BYTES = 96 << 10  # of a panel: two stay in the cache, beside the block that passes one
_TILES_IN_A_BLOCK = 16
_LINE = 16  # floats in a cache line
_UNROLLED = 4
_STREAMS = 4
LONGEST_SUM = 2**14  # that runs on in float32 without drifting


@dataclass(frozen=True)
class Panels:
    """How weights are cut for tiles that are `vectors` wide."""

    groups: int
    columns: int  # of a group
    lanes: int
    vectors: int

    @property
    def rows(self) -> int:
        """Of a tile, whose sums take up to three quarters of the registers."""
        return min((24 if self.lanes == 16 else 12) // self.vectors, 8)

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def count(self) -> int:
        """In a group."""
        return -(-self.columns // self.width)

    def __call__(self, matrices: np.ndarray) -> np.ndarray:
        """Pack `[groups, depth, columns]`, or one matrix, as `[groups, panels, depth, width]`."""
        width = self.width
        packed = allocate((self.groups, self.count, matrices.shape[-2], width), matrices.dtype)
        packed[:, -1] = 0
        for at in range(self.count):
            part = matrices[..., at * width : (at + 1) * width]
            packed[:, at, :, : part.shape[-1]] = part
        return packed


@dataclass(frozen=True)
class PackColumns:
    """Packs weights that lie as `[..., depth]`, a column after another."""

    panels: Panels

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        return self.panels(weights.reshape(self.panels.groups, self.panels.columns, -1).mT)


def aligned(array: np.ndarray) -> np.ndarray:
    """A copy in which no vector straddles two cache lines."""
    np.copyto(copy := allocate(array.shape, array.dtype), array)
    return copy


@lru_cache(1024)
def panels_of(groups: int, columns: int) -> Panels:
    """Wide tiles load the least for each multiplication, and narrow ones pad the least."""
    lanes = vector_bytes() // 4
    choices = [Panels(groups, columns, lanes, n) for n in range(4 if lanes == 16 else 3, 0, -1)]
    return min(choices, key=lambda each: each.count * (each.vectors + 0.3))


def prepare(
    threads: Threads,
    panels: Panels,
    rows: int,
    depth: int,
    epilogue: Epilogue,
    numbers: Sequence[Any] = (),
    kind: type[Rows] = Rows,
    geometry: Sequence[int] = (),
    is_batch: bool = False,
) -> Launch:
    """It takes the input, the panels, the arrays of `kind`, and those of the epilogue.

    `numbers` are the epilogue's. `geometry` is the step from one group's input to the next, and
    then the numbers of `kind`. By default each row of a matrix holds its groups in turn.
    So does each row of the result, unless `is_batch` gives each group a matrix of its own.
    """
    if rows == panels.groups == 1 and kind is Rows and depth <= LONGEST_SUM:
        function, work = _one_row(panels.vectors, epilogue), depth * panels.columns // 2
        return function.prepare(threads, panels.count, work, depth, panels.columns, *numbers)
    tiles, count = -(-rows // panels.rows), panels.groups * panels.count
    blocks, width = -(-tiles // _TILES_IN_A_BLOCK), panels.width
    block, slices = -(-tiles // blocks), -(-depth * width * 4 // SLICE_BYTES)
    sizes = rows, depth, panels.groups, panels.columns, panels.count, block, -(-depth // slices)
    geometry = geometry or (depth, panels.groups * depth)
    placing = (
        (panels.columns, rows, 0)
        if is_batch
        else (panels.groups * panels.columns, 0, panels.columns)
    )
    tasks, work = blocks * count * block, max(rows, panels.rows) * count * panels.vectors * depth
    function = _product(panels.rows, panels.vectors, kind, epilogue)
    return function.prepare(threads, tasks, work, *sizes, *placing, *geometry, *numbers)


@generated
def _product(code: Code, height: int, vectors: int, kind: type[Rows], epilogue: Epilogue) -> None:
    work = _Product(code, height, vectors * code.lanes, kind, epilogue)
    for number, start, stop in code.passes(work.block):
        work.do_pass(number, start * height, stop * height)


@generated
def _one_row(code: Code, vectors: int, epilogue: Epilogue) -> None:
    """A task is a panel. Memory sets the pace, and delivers most when read in several places."""
    x, packed, (depth, columns) = code.array(np.float32), code.array(np.float32), code.numbers(2)
    writer, width = Writer(code, epilogue, columns), vectors * code.lanes
    sums, places, part = (
        code.stack(np.float32, width),
        range(0, width, code.lanes),
        depth // _STREAMS,
    )
    for panel in code.tasks():
        weights, left = packed + panel * depth * width, panel * width
        totals = [[code.variable(code.full(0)) for _ in places] for _ in range(_STREAMS)]
        for streams, steps in (totals, (0, part)), (totals[:1], (_STREAMS * part, depth)):
            for step in code.range(*steps):
                for stream, own in enumerate(streams):
                    line, element = (
                        weights + (stream * part + step) * width,
                        x[stream * part + step],
                    )
                    for at, total in zip(places, own, strict=True):
                        total.value = line.load(at).fma(element, total.value)
        for at, parts in zip(places, zip(*totals, strict=True), strict=True):
            sums.store(at, reduce(np.add, [total.value for total in parts]))
        for at, mask in code.vectors(np.minimum(columns - left, width)):
            writer.store(sums.load(at) + writer.bias(left + at, mask), 0, left + at, mask)


class _Pass(NamedTuple):
    """Some rows of a block, and a panel. `start` and `stop` count rows from the block's `top`."""

    x: Pointer  # from the group's first channel
    weights: Pointer
    top: Number  # in the result
    start: Number
    stop: Number
    column: Number
    filled: Number  # of the panel's columns


class Fetch(NamedTuple):
    """Memory that a tile asks for in advance: `pace` bytes at each step of the depth."""

    start: Pointer
    pace: Number
    lines: int  # in each turn of the innermost loop

    @classmethod
    def of(cls, start: Pointer, size: int, parts: Number, lines: int) -> "Fetch":
        """One of `parts` shares in `size` floats a step, as far as `lines` go."""
        pace = (4 * size + parts - 1).unravel(np.maximum(parts, 1))[0]
        return cls(start.view(np.uint8), np.minimum(pace, 4 * _LINE * lines // _UNROLLED), lines)

    def after(self, steps: Number) -> "Fetch":
        return self._replace(start=self.start + steps * self.pace)


class _Product:
    def __init__(
        self, code: Code, height: int, width: int, kind: type[Rows], epilogue: Epilogue
    ) -> None:
        self._code, self._height, self._width = code, height, width
        self._x, self._packed = code.array(np.float32), code.array(np.float32)
        self._count, self._depth, self._groups, self._columns, self._panels = code.numbers(5)
        self.block, self._slice_depth, out_width = code.numbers(3)
        self._group_rows, self._group_columns, self._group_step = code.numbers(3)
        self._rows = kind(code, _TILES_IN_A_BLOCK * height)
        self._writer = Writer(code, epilogue, out_width)
        self._biases = code.stack(np.float32, 2 * width)  # and zeros, for the later slices
        for at in range(width, 2 * width, code.lanes):
            self._biases.store(at, 0)
        self._sums = code.stack(np.float32, _TILES_IN_A_BLOCK * height * width)

    def do_pass(self, number: Number, start: Number, stop: Number) -> None:
        code, height, width, depth = self._code, self._height, self._width, self._depth
        block, group, panel = number.unravel(self._groups, self._panels)
        top, left = block * self.block * height, panel * width
        stop, filled = np.minimum(stop, self._count - top), np.minimum(self._columns - left, width)
        x, column = self._x + group * self._group_step, group * self._group_columns + left
        weights = self._packed + (group * self._panels + panel) * depth * width
        own = _Pass(x, weights, top + group * self._group_rows, start, stop, column, filled)
        for at in range(0, width, code.lanes):
            self._biases.store(at, self._writer.bias(column + at, code.first(filled - at)))
        self._rows.begin(top, self.block * height)
        tiles, rest = np.maximum(stop - start, 0).unravel(height)
        is_direct = (filled == width) & self._writer.is_light
        # Between them, the passes of a block fetch the next block, and its tiles the next slice.
        next_block = self._x + (top + self.block * height) * self._rows.pitch
        inputs = Fetch.of(next_block, height, self._panels, -(-height * _UNROLLED // _LINE))
        inputs = inputs.after((group * self._panels + panel) * self.block * depth)
        for near in code.range(0, depth, self._slice_depth):
            far = np.minimum(near + self._slice_depth, depth)
            lines = -(-width * _UNROLLED // (3 * _LINE))  # enough if there are three tiles
            coming = Fetch.of(weights + far * width, width, tiles, lines)
            for tile in code.range(tiles):
                fetches = [coming.after(tile * (far - near) - near)]
                fetches += [inputs.after(tile * depth)] * (type(self._rows) is Rows)
                first = start + tile * height
                totals = self._multiply(own, first, height, near, far, fetches)
                self._finish_tile(own, first, totals, is_direct & (far == depth))
            for count in (count for count in (4, 2, 1) if count < height):
                with code.when(rest & count != 0):
                    first = stop - (rest & 2 * count - 1)
                    self._keep(self._multiply(own, first, count, near, far), first)
        self._store_kept(own, np.where(is_direct, stop - rest, start))

    def _multiply(
        self,
        own: _Pass,
        first: Number,
        count: int,
        near: Number,
        far: Number,
        fetches: Sequence[Fetch] = (),
    ) -> list[Number]:
        """`count` rows, through the slice from `near` to `far`."""
        code, width = self._code, self._width
        places = range(0, width, code.lanes)
        starts = [(self._biases + np.minimum(near, 1) * width).load(at) for at in places]
        totals = list(map(code.variable, starts * count))
        for segment in self._rows.segments(own.x, [first + at for at in range(count)], near, far):
            multiply(code, totals, segment, own.weights, fetches)
        with code.when(near > 0):  # each slice is summed by itself, or a long sum would drift
            for at, total in enumerate(totals):
                total.value += (self._sums + first * width).load(at * code.lanes)
        return [total.value for total in totals]

    def _finish_tile(
        self, own: _Pass, first: Number, totals: list[Number], is_direct: Number
    ) -> None:
        code, writer, width, rows = self._code, self._writer, self._width, range(self._height)
        row, soon = own.top + first, own.column + width * writer.is_light
        for below, at in product(rows, range(_LINE, width + _LINE, _LINE)):
            writer.prefetch(row + below, soon + min(at, width) - 1)
        with code.when(is_direct):
            places = product(rows, range(0, width, code.lanes))
            for total, (below, at) in zip(totals, places, strict=True) if writer.is_light else ():
                writer.store(total, row + below, own.column + at, None)
        with code.when(~is_direct):
            self._keep(totals, first)

    def _keep(self, totals: list[Number], first: Number) -> None:
        for at, total in enumerate(totals):
            (self._sums + first * self._width).store(at * self._code.lanes, total)

    def _store_kept(self, own: _Pass, first: Number) -> None:
        sums, count = self._sums + first * self._width, np.maximum(own.stop - first, 0)
        for at, mask in self._code.vectors(own.filled):
            self._writer.store_kept(
                sums + at, self._width, own.top + first, count, own.column + at, mask
            )


def multiply(
    code: Code,
    totals: list[Variable],
    segment: Segment,
    weights: Pointer,
    fetches: Sequence[Fetch] = (),
) -> None:
    """Add to the vectors of a tile, which come row by row."""
    (near, length, runs, offsets), lanes = segment, code.lanes
    width = len(totals) // len(runs) * lanes
    weights, fetches = weights + near * width, [fetch.after(near) for fetch in fetches]

    def add(first: Number, count: int) -> None:
        lines, rows = weights + first * width, runs if offsets else [run + first for run in runs]
        sums = [total.value for total in totals]
        for step in range(count):
            factors = [lines.load(step * width + at) for at in range(0, width, lanes)]
            place = (offsets + first)[step] if offsets else step
            for at, row in zip(range(0, len(sums), len(factors)), rows, strict=True):
                element = row[place].broadcast(lanes)
                for own, factor in enumerate(factors, at):
                    sums[own] = code.by_now(element.fma(factor, sums[own]))
        for total, value in zip(totals, sums, strict=True):
            total.value = value

    unrolled = length & -_UNROLLED if fetches else 0  # only whole tiles repay the longer code
    for first in code.range(0, unrolled, _UNROLLED) if fetches else ():
        add(first, _UNROLLED)
        for fetch in fetches:
            start = fetch.after(first).start
            for line in range(fetch.lines):
                start.prefetch(line * 4 * _LINE)
    for first in code.range(unrolled, length):
        add(first, 1)
