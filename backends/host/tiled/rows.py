"""Where the rows of a product lie: in a matrix, or as the windows of a convolution.

Each class declares its own numbers and arrays. Rows are counted from the top of a block.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opreg.backends.host.tiled.windows import Window
from opreg.codegen import Code, Number, Pointer


class Segment(NamedTuple):
    """A stretch of the depth, over which each row is one of `runs`, or at `offsets` from it."""

    near: Number
    length: Number
    runs: list[Pointer]
    offsets: Pointer | None = None


class Rows:
    """Those of a matrix. It takes their pitch."""

    def __init__(self, code: Code, most: int) -> None:
        """`most` rows are in a block."""
        self.pitch = code.number()

    def begin(self, top: Number, count: Number) -> None:
        self._top = top

    def segments(
        self, x: Pointer, rows: list[Number], near: Number, far: Number
    ) -> Iterator[Segment]:
        yield Segment(near, far - near, [x + ((self._top + at) * self.pitch + near) for at in rows])


class _Windows(Rows):
    """It takes the pitches of a pixel and of an image, and `*Window`."""

    def __init__(self, code: Code, most: int) -> None:
        super().__init__(code, most)
        self._code, self._image_pitch = code, code.number()
        self._window = Window(*(code.numbers(2) for _ in Window._fields))
        self._starts, self._ys, self._xs = (
            code.stack(np.int64, most + code.lanes) for _ in range(3)
        )
        self._known = code.variable(code.constant(-1))

    def begin(self, top: Number, count: Number) -> None:
        code, window = self._code, self._window
        with code.when(self._known.value != top):
            self._known.value = top
            for line, first, stop in code.pieces(top, top + count, window.windows[1]):
                image, row = line.unravel(window.windows[0])
                y = row * window.strides[0] - window.before[0]
                corner = image * self._image_pitch + y * window.size[1] * self.pitch
                lanes = code.arange(np.int64) * window.strides[1]
                steps = lanes * self.pitch
                for column in code.range(first, stop, code.lanes):
                    x, at = (
                        column * window.strides[1] - window.before[1],
                        line * window.windows[1] + column - top,
                    )
                    self._starts.store(at, corner + x * self.pitch + steps)
                    self._ys.store(at, y)
                    self._xs.store(at, x + lanes)


class Taps(_Windows):
    """A run for each tap, in NHWC. It also takes a group's channels, and zeros for the padding."""

    def __init__(self, code: Code, most: int) -> None:
        super().__init__(code, most)
        self._channels, self._zeros = code.number(), code.array(np.float32)

    def segments(
        self, x: Pointer, rows: list[Number], near: Number, far: Number
    ) -> Iterator[Segment]:
        (height, width), dilations = self._window.size, self._window.dilations
        for tap, first, stop in self._code.pieces(near, far, self._channels):
            below, beside = map(np.multiply, tap.unravel(self._window.kernel[1]), dilations)
            pixels = x + ((below * width + beside) * self.pitch + first)
            runs = [
                (pixels + self._starts[at]).where(
                    (self._ys[at] + below).is_index_of(height)
                    & (self._xs[at] + beside).is_index_of(width),
                    self._zeros,
                )
                for at in rows
            ]
            yield Segment(tap * self._channels + first, stop - first, runs)


class Listed(_Windows):
    """For few channels, in any layout and without padding. It takes each element's int32 offset."""

    def __init__(self, code: Code, most: int) -> None:
        super().__init__(code, most)
        self._offsets = code.array(np.int32)

    def segments(
        self, x: Pointer, rows: list[Number], near: Number, far: Number
    ) -> Iterator[Segment]:
        yield Segment(near, far - near, [x + self._starts[at] for at in rows], self._offsets + near)
