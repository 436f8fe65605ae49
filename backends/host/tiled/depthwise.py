"""Convolution with a filter for each channel, or for each small group of them, in NHWC.

A task is a vector of channels in a strip: a few neighbouring pixels, which share what they load.
The pixels that a strip reads are listed once for all its channels, so borders cost nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from opreg import Spec
from opreg.backends.host.epilogue import Epilogue, Writer
from opreg.backends.host.tiled.product import aligned
from opreg.backends.host.tiled.windows import Window
from opreg.codegen import Code, Launch, Number, Pointer, Threads, generated, vector_bytes

_MOST_ROWS = 64  # of a filter
_MOST_UNROLLED = 32  # taps across, times the channels in a group
_PIXELS = 8  # in a strip
_LINE = 16  # floats in a cache line


class _Row(NamedTuple):
    """What is compiled in of a filter's row."""

    taps: int
    stride: int
    dilation: int
    group: int  # its channels

    @property
    def uses(self) -> dict[int, list[tuple[int, int]]]:
        """By column of the input, in order, the (pixel, tap) pairs of a strip that read it."""
        uses: dict[int, list[tuple[int, int]]] = {}
        for pixel, tap in product(range(_PIXELS), range(self.taps)):
            uses.setdefault(pixel * self.stride + tap * self.dilation, []).append((pixel, tap))
        return dict(sorted(uses.items()))


def suits(filter: Spec, groups: int) -> bool:
    """Whether a vector holds whole groups, each with as many outputs as inputs."""
    filters, group, rows, taps = filter.shape
    is_narrow = groups > 1 and filters == groups * group and vector_bytes() // 4 % group == 0
    return is_narrow and rows <= _MOST_ROWS and taps * group <= _MOST_UNROLLED


@dataclass(frozen=True)
class ByTap:
    """Packs `[channels, group, kh, kw]` as `[vectors, kh, group, kw, lanes]` after a zero pixel."""

    lanes: int

    def __call__(self, filter: np.ndarray) -> np.ndarray:
        padded = np.pad(filter, [(0, -len(filter) % self.lanes), (0, 0), (0, 0), (0, 0)])
        taps = padded.reshape(-1, self.lanes, *filter.shape[1:]).transpose(0, 3, 2, 4, 1)
        return aligned(np.concatenate([np.zeros(len(padded), filter.dtype), taps.ravel()]))


def prepare(
    threads: Threads,
    out: Spec,
    group: int,
    window: Window,
    epilogue: Epilogue,
    numbers: Sequence[Any],
) -> Launch:
    """It takes the images, the packed filter, and the epilogue's arrays."""
    (batch, channels, rows, columns), lanes = out.shape, vector_bytes() // 4
    row = _Row(window.kernel[1], window.strides[1], window.dilations[1], group)
    function = _depthwise(row, channels % lanes > 0, epilogue)
    strips, vectors = -(-columns // _PIXELS), -(-channels // lanes)
    tasks, work = batch * rows * strips * vectors, out.size * window.kernel[0] * group
    sizes = channels, strips, vectors, *window.numbers
    return function.prepare(threads, tasks, work, *sizes, *numbers)


@generated
def _depthwise(code: Code, row: _Row, is_ragged: bool, epilogue: Epilogue) -> None:
    work = _Strips(code, row, epilogue)
    whole = work.channels // code.lanes
    for strip, start, stop in work.strips():
        for vector in code.range(start, np.minimum(stop, whole)):
            work.compute(strip, vector * code.lanes, None)
        if is_ragged:
            with code.when(stop > whole):
                work.compute(strip, whole * code.lanes, code.first(work.channels % code.lanes))


class _Strip(NamedTuple):
    first: Number  # of the result's pixels
    count: Number
    skipped: Number  # the filter's rows that lie above the image
    used: Number  # and those on it
    following: Pointer  # the pixel after the last that it reads


class _Strips:
    def __init__(self, code: Code, row: _Row, epilogue: Epilogue) -> None:
        self._code, self._row, self._uses = code, row, row.uses
        self._x, self._packed = code.array(np.float32), code.array(np.float32)
        self.channels, self._strips, self._vectors = code.numbers(3)
        self._window = Window(*(code.numbers(2) for _ in Window._fields))
        self._writer = Writer(code, epilogue, self.channels)
        self._sums = code.stack(np.float32, _PIXELS * code.lanes)
        self._addresses = code.stack(np.int64, _MOST_ROWS * len(self._uses))

    def strips(self) -> Iterator[tuple[_Strip, Number, Number]]:
        """Each with its range of vectors."""
        code, window, channels = self._code, self._window, self.channels
        (height, width), (rows, columns), down = window.size, window.windows, window.dilations[0]
        for line, *tasks in code.passes(self._strips * self._vectors):
            image, y = line.unravel(rows)
            top = y * window.strides[0] - window.before[0]
            skipped = np.maximum(down - 1 - top, 0) // down
            used = np.minimum((height - top + down - 1) // down, window.kernel[0]) - skipped
            pixels = self._x + (image * height + top + skipped * down) * width * channels
            for number, start, stop in code.pieces(tasks[0], tasks[1], self._vectors):
                first = number * _PIXELS
                left = first * self._row.stride - window.before[1]
                for at in code.range(used):
                    self._list(at, pixels + at * down * width * channels, left)
                end = (used - 1) * down * width + left + max(self._uses) + 1
                own = line * columns + first, np.minimum(columns - first, _PIXELS)
                yield _Strip(*own, skipped, used, pixels + end * channels), start, stop

    def _list(self, row: Number, pixels: Pointer, left: Number) -> None:
        for at, column in enumerate(left + each for each in self._uses):
            exists = column.is_index_of(self._window.size[1])
            pixel = (pixels + column * self.channels).where(exists, self._packed)
            self._addresses[row * len(self._uses) + at] = pixel.address

    def compute(self, strip: _Strip, channel: Number, mask: Number) -> None:
        code, writer, taps = self._code, self._writer, self._row.group * self._row.taps
        self._prefetch(strip, channel * _PIXELS)
        above = channel * self._window.kernel[0] + strip.skipped * code.lanes
        weights = self._packed + (self._vectors * code.lanes + above * taps)
        totals = list(map(code.variable, [writer.bias(channel, mask)] * _PIXELS))
        for at in code.range(strip.used):
            addresses = self._addresses + at * len(self._uses)
            self._add_row(totals, addresses, weights + at * taps * code.lanes, channel, mask)
        is_direct = (strip.count == _PIXELS) & writer.is_light
        with code.when(is_direct):
            for at, total in enumerate(totals) if writer.is_light else ():
                writer.store(total.value, strip.first + at, channel, mask)
        with code.when(~is_direct):
            for at, total in enumerate(totals):
                self._sums.store(at * code.lanes, total.value)
            writer.store_kept(self._sums, code.lanes, strip.first, strip.count, channel, mask)

    def _prefetch(self, strip: _Strip, share: Number) -> None:
        """Between them, a strip's tasks fetch what is new to the next strip."""
        size, stride = _PIXELS * self._code.lanes, min(self._row.stride, 2)
        for at in range(0, size, _LINE):
            self._writer.prefetch(strip.first + _PIXELS, share + at)
        for above in range(stride):
            pixels = strip.following + (
                share * stride - above * self._window.size[1] * self.channels
            )
            for at in range(0, size * stride, _LINE):
                pixels.prefetch(at)

    def _add_row(
        self, totals: list[Any], addresses: Pointer, weights: Pointer, channel: Number, mask: Number
    ) -> None:
        code, (taps, _, _, group) = self._code, self._row
        sums = [total.value for total in totals]
        for member in range(group):
            factors = [weights.load((member * taps + tap) * code.lanes) for tap in range(taps)]
            lanes = [lane - lane % group + member for lane in range(code.lanes)]
            for at, pairs in enumerate(self._uses.values()):
                vector = code.pointer(addresses[at], np.float32).load(channel, mask).shuffle(lanes)
                for pixel, tap in pairs:
                    sums[pixel] = code.by_now(vector.fma(factors[tap], sums[pixel]))
        for total, value in zip(totals, sums, strict=True):
            total.value = value
