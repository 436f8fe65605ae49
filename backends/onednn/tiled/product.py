"""Rows times packed weights, a tile at a time, with the tile's sums in registers.

A row is a run of the input, or for a convolution one run for each tap. The weights lie in panels,
each as wide as a tile. A task is a tile; in order, tasks take a block of rows through every panel.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from opreg import Declined
from opreg.backends.host.epilogue import Epilogue, Writer
from opreg.backends.onednn.primitive import allocate
from opreg.backends.onednn.threads import library_threads
from opreg.codegen import Code, Launch, Number, Pointer, generated, vector_bytes

MAX_DEPTH = 4096
_PANEL_BYTES = 3 * 2**18  # it must stay in the cache while a block of rows passes it
_TILES_IN_A_BLOCK = 16
_LINE = 16  # floats in a cache line


class Window(NamedTuple):
    """Where the rows of a convolution lie in NHWC images. Each field is a (height, width)."""

    size: Any
    windows: Any
    kernel: Any
    strides: Any
    dilations: Any
    before: Any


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
    def count(self) -> int:
        """In a group."""
        return -(-self.columns // (self.lanes * self.vectors))

    def __call__(self, matrices: np.ndarray) -> np.ndarray:
        """Pack `[groups, depth, columns]`, or one matrix, as `[groups, panels, depth, width]`."""
        width = self.lanes * self.vectors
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
def panels_of(groups: int, depth: int, columns: int) -> Panels:
    """Wide tiles load the least for each multiplication, and narrow ones pad the least."""
    if not 0 < depth <= MAX_DEPTH:
        raise Declined(f"sums from 1 to {MAX_DEPTH} products")
    lanes = vector_bytes() // 4
    choices = [Panels(groups, columns, lanes, n) for n in range(4 if lanes == 16 else 3, 0, -1)]
    choices = [each for each in choices if each.vectors * lanes * depth * 4 <= _PANEL_BYTES]
    return min(choices, key=lambda each: each.count * (each.vectors + 0.3))


def prepare(
    panels: Panels,
    rows: int,
    channels: int,
    window: Window | None,
    epilogue: Epilogue,
    numbers: Sequence[Any],
) -> Launch:
    """It takes the input, the panels, with a window `channels` zeros, and the epilogue's arrays.

    `channels` is the length of a run, and `numbers` are the epilogue's.
    """
    tiles, count = -(-rows // panels.rows), panels.groups * panels.count
    blocks = -(-tiles // _TILES_IN_A_BLOCK)
    block = -(-tiles // blocks)
    sizes = rows, channels, panels.groups, panels.columns, panels.count, block
    geometry = [size for pair in window or () for size in pair]
    taps = window.kernel[0] * window.kernel[1] if window else 1
    work = max(rows, panels.rows) * count * panels.vectors * channels * taps
    function = _product(panels.rows, panels.vectors, bool(window), epilogue)
    tasks = blocks * count * block
    return function.prepare(library_threads(), tasks, work, *sizes, *geometry, *numbers)


@generated
def _product(code: Code, height: int, vectors: int, has_window: bool, epilogue: Epilogue) -> None:
    x, packed = code.array(np.float32), code.array(np.float32)
    rows, channels, groups, columns, panels, block = code.numbers(6)
    pitch, lanes, width = groups * channels, code.lanes, vectors * code.lanes
    depth, runs = channels, _adjacent_runs(pitch)
    if has_window:
        window = Window(*(code.numbers(2) for _ in Window._fields))
        depth = channels * window.kernel[0] * window.kernel[1]
        runs = _window_runs(code, window, pitch, code.array(np.float32))
    writer, sums = Writer(code, epilogue, groups * columns), code.stack(np.float32, height * width)
    for outer, tiles in _passes(code, block):
        of_rows, group, panel = outer.unravel(groups, panels)
        weights, left = packed + (group * panels + panel) * depth * width, panel * width
        column, filled = group * columns + left, np.minimum(columns - left, width)
        starts = range(0, width, lanes)
        biases = [writer.bias(column + at, code.first(filled - at)) for at in starts]
        for tile in tiles:
            first = (of_rows * block + tile) * height
            count = np.minimum(rows - first, height)
            # The first tiles of a block each fetch a part of the next panel.
            ahead = weights + depth * (width + np.minimum(tile, (width - 1) // _LINE) * _LINE)
            for fewer, most in pairwise(sorted({0, 1, 2, 4, height})):
                with code.when((count > fewer) & (count <= most)):
                    numbers = [np.minimum(first + at, rows - 1) for at in range(most)]
                    taps = runs(x + group * channels, numbers)
                    multiply(code, taps, most, channels, weights, ahead, biases, sums)
            with code.when(filled == width):
                for row in code.range(count):
                    for at in starts:
                        writer.store(sums.load(row * width + at), first + row, column + at, None)
            with code.when(filled < width):
                for at in code.range(0, filled, lanes):
                    mask = code.first(filled - at)
                    for row in code.range(count):
                        writer.store(sums.load(row * width + at), first + row, column + at, mask)


def _passes(code: Code, block: Number) -> Iterator[tuple[Number, Iterator[Number]]]:
    """The tasks, as passes of a block through a panel: the number of each, and its tiles."""
    for outer in code.range(code.start // block, (code.stop + block - 1) // block):
        start, stop = code.start - outer * block, code.stop - outer * block
        yield outer, code.range(np.maximum(start, 0), np.minimum(stop, block))


# From the input and the numbers of some rows, to a loop over taps: its index, and each row's run.
Runs = Callable[[Pointer, list[Number]], Iterator[tuple[Number, list[Pointer]]]]


def _adjacent_runs(pitch: Number) -> Runs:
    return lambda x, rows: iter([(0, [x + row * pitch for row in rows])])


def _window_runs(code: Code, window: Window, pitch: Number, zeros: Pointer) -> Runs:
    (height, width), (down, across), (top, left) = window.size, window.strides, window.before

    def runs(x: Pointer, rows: list[Number]) -> Iterator[tuple[Number, list[Pointer]]]:
        corners = []
        for row in rows:
            image, i, j = row.unravel(*window.windows)
            i, j = i * down - top, j * across - left
            corners.append((x + ((image * height + i) * width + j) * pitch, i, j))
        for tap_row in code.range(window.kernel[0]):
            for tap_column in code.range(window.kernel[1]):
                below, beside = tap_row * window.dilations[0], tap_column * window.dilations[1]
                offset, pixels = (below * width + beside) * pitch, []
                for corner, i, j in corners:
                    exists = (i + below).is_index_of(height) & (j + beside).is_index_of(width)
                    pixels.append((corner + offset).where(exists, zeros))
                yield tap_row * window.kernel[1] + tap_column, pixels

    return runs


def multiply(
    code: Code,
    runs: Iterator[tuple[Number, list[Pointer]]],
    height: int,
    channels: Number,
    weights: Pointer,
    ahead: Pointer,
    biases: list[Number],
    sums: Pointer,
) -> None:
    """Leave in `sums` a tile of `height` rows and a vector for each of `biases`."""
    lanes, width = code.lanes, len(biases) * code.lanes
    totals = [[code.variable(bias) for bias in biases] for _ in range(height)]
    for tap, rows in runs:
        own, coming = weights + tap * channels * width, ahead + tap * channels * _LINE
        for channel in code.range(channels):
            line = own + channel * width
            factors = [line.load(at) for at in range(0, width, lanes)]
            coming.prefetch(channel * _LINE)
            for row, of_row in zip(rows, totals, strict=True):
                element = row[channel].broadcast(lanes)
                for factor, total in zip(factors, of_row, strict=True):
                    total.value = element.fma(factor, total.value)
    for at, total in enumerate(total for of_row in totals for total in of_row):
        sums.store(at * lanes, total.value)
