"""How the windows of a convolution lie over its images, and the zeros around those."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opreg import Spec
from opreg.codegen import Code, Launch, Threads, generated


class Window(NamedTuple):
    """Each field is a (height, width)."""

    size: Any
    windows: Any
    kernel: Any
    strides: Any
    dilations: Any
    before: Any

    @property
    def numbers(self) -> list[int]:
        return [size for pair in self for size in pair]

    @property
    def is_pointwise(self) -> bool:
        is_single = self.kernel == self.strides == (1, 1) and not any(self.before)
        return is_single and tuple(self.windows) == self.size

    @property
    def reach(self) -> tuple[int, int]:
        """The pixels that windows cover, padding included."""
        height, width = (
            (count - 1) * stride + (taps - 1) * dilation + 1
            for count, taps, stride, dilation in zip(*self[1:5], strict=True)
        )
        return height, width

    @property
    def overhangs(self) -> bool:
        (height, width), (rows, columns) = self.size, self.reach
        return any(self.before) or rows > height or columns > width


@lru_cache(256)
def offsets_of(shape: tuple[int, ...], steps: tuple[int, ...]) -> np.ndarray:
    """Of each element of a window, whose three axes have those lengths and steps."""
    rows, columns, channels = (
        np.arange(count, dtype=np.int32) * (step if count > 1 else 0)
        for count, step in zip(shape, steps, strict=True)
    )
    return (rows[:, None] + columns)[..., None] + channels


def prepare_padding(threads: Threads, x: Spec, window: Window) -> Launch:
    """It takes images, plain or in NHWC, and room for all that windows reach."""
    (batch, channels, height, width), (rows, columns) = x.shape, window.reach
    planes, pixel = (batch * channels, 1) if x.layout.is_plain else (batch, channels)
    top, left = window.before[0], min(window.before[1], columns)
    across = width, columns, left, min(width, columns - left)
    numbers = height, rows, top, *[pixel * each for each in across]
    return _pad().prepare(threads, planes * rows, x.size, *numbers)


@generated
def _pad(code: Code) -> None:
    """A task is a row of the result."""
    x, out = code.array(np.float32), code.array(np.float32)
    height, rows, top, width, columns, left, kept = code.numbers(7)
    for plane, start, stop in code.passes(rows):
        for row in code.range(start, stop):
            source = x + (plane * height + row - top) * width
            target = out + (plane * rows + row) * columns
            copied = np.where((row - top).is_index_of(height), kept, 0)
            for at, mask in code.vectors(left):
                target.store(at, 0, mask)
            for at, mask in code.vectors(copied):
                target.store(left + at, source.load(at, mask), mask)
            for at, mask in code.vectors(columns - left - copied):
                target.store(left + copied + at, 0, mask)
