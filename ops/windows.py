"""The geometry of sliding windows, which convolutions, pools and patches share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from opreg.ops import checks

Pair = tuple[int, ...]
Region = tuple[Any, slice, slice]


@dataclass(slots=True, unsafe_hash=True)  # a frozen one takes three times as long to make
class WindowAxis:
    """A window's way along one axis of `size` pixels, padded by `before` and `after`."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def count(self, ceil_mode: bool = False) -> int:
        """The number of windows."""
        padded = self.size + self.before + self.after
        count = (padded - self.span + ceil_mode * (self.stride - 1)) // self.stride + 1
        if count < 1:
            checks.refuse(f"a window within {padded} padded pixels", f"one of {self.span}")
        return count

    def taps(self, count: int) -> Iterator[tuple[int, slice, slice]]:
        """For each tap: those of `count` windows in which it is no padding, and their pixels."""
        for tap in range(self.kernel):
            offset = tap * self.dilation - self.before
            first = max(-(offset // self.stride), 0)
            last = min((self.size - 1 - offset) // self.stride, count - 1)
            if first <= last:
                start, stop = first * self.stride + offset, last * self.stride + offset + 1
                yield tap, slice(first, last + 1), slice(start, stop, self.stride)


def window_axes(
    size: Pair, kernel: Pair, strides: Pair, dilations: Pair, pads: Pair
) -> list[WindowAxis]:
    """Height and width. `pads` is (top, bottom, left, right)."""
    axes = zip(size, kernel, strides, dilations, pads[::2], pads[1::2], strict=True)
    return [WindowAxis(*axis) for axis in axes]


def taps(axes: Sequence[WindowAxis], counts: Pair) -> Iterator[tuple[int, int, Region, Region]]:
    """For each tap (i, j): indices of the windows that hold it and of the pixels that it reads."""
    rows, columns = (axis.taps(count) for axis, count in zip(axes, counts, strict=True))
    for (i, window_rows, pixel_rows), (j, window_columns, pixel_columns) in product(rows, columns):
        yield i, j, (..., window_rows, window_columns), (..., pixel_rows, pixel_columns)


def explicit(
    size: Pair, kernel: Pair, strides: Any, dilations: Any, paddings: Any, algorithm: Any
) -> tuple[Pair, Pair, Pair]:
    """Strides, dilations and (top, bottom, left, right) pads, with SAME and VALID worked out."""
    strides, dilations = checks.pair("strides", strides), checks.pair("dilations", dilations)
    pads = checks.integers("paddings", paddings, [2, 4], least=0)
    algorithm = checks.choice("padding_algorithm", algorithm, ("EXPLICIT", "SAME", "VALID"))
    if algorithm == "VALID":
        return strides, dilations, (0, 0, 0, 0)
    if algorithm == "SAME":
        height, width = (
            max((-(-n // s) - 1) * s + k - n, 0)
            for n, k, s in zip(size, kernel, strides, strict=True)
        )
        return strides, (1, 1), (height // 2, height - height // 2, width // 2, width - width // 2)
    return strides, dilations, pads if len(pads) == 4 else (pads[0], pads[0], pads[1], pads[1])
