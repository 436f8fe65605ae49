"""Bringing a tensor's channels closer in size, since they must share one range.

Each channel is multiplied by a gain, and the layers that read it divide their weights by that.
Gains go only part of the way, since unseen inputs may wake a channel that the samples left quiet.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg.graph.examples import Examples
from opreg.graph.sizes import examples
from opreg.quantization.layers import Layer
from opreg.quantization.ranges import Range
from opreg.quantization.recipe import Equalized, packed

MAX_GAIN = 4
MIN_GAIN = 2**-6
MAX_WIDENING = 1.25  # of the range. More shows rare, tall peaks, and the samples will lack some
LEAST_BENEFIT = 2  # by which the noise in the readers' results must fall
LEAST_COUNT = 256  # of values in a channel. With fewer, which ones look loud is chance
LEAST_PIXELS = 4096  # the same for images, whose neighbouring values say much the same
_COLUMNS = 512  # of a matrix, which are enough to estimate that noise


class Channels:
    """What each channel of a tensor held."""

    def __init__(self) -> None:
        self.count = 0
        self.lows: Any = 0.0
        self.highs: Any = 0.0
        self.sums: Any = 0.0
        self.squares: Any = 0.0

    @np.errstate(all="ignore")
    def add(self, x: np.ndarray, axis: int) -> None:
        others = tuple(np.delete(range(x.ndim), axis))
        self.count += x.size // x.shape[axis]
        self.lows = np.minimum(self.lows, x.min(others, initial=0))
        self.highs = np.maximum(self.highs, x.max(others, initial=0))
        self.sums += x.sum(others, np.float64)
        self.squares += np.square(x).sum(others, np.float64)

    def range(self, gains: Any) -> Range:
        return float((self.lows * gains).min()), float((self.highs * gains).max())

    def step(self, gains: Any, symmetric: bool) -> float:
        low, high = self.range(gains)
        return max(high, -low) / 127 if symmetric else (high - low) / 255


class Amplifier:
    """For convolutions, where 8 bits lose most on a quiet channel that meets large weights."""

    def __init__(self, readers: Sequence[Layer], known: Examples) -> None:
        self._sensitivity: Any = 0.0  # of the readers' results, to noise in each channel
        for reader in readers:
            filter, groups = known.array(reader.weight), examples(reader.node.attrs["groups"])
            squares = np.square(filter, dtype=np.float64).sum((2, 3))
            self._sensitivity += squares.reshape(groups, -1, squares.shape[1]).sum(1).ravel()

    @np.errstate(all="ignore")
    def result(self, seen: Channels, symmetric: bool) -> Equalized | None:
        def noise(gains: Any) -> float:
            return seen.step(gains, symmetric) ** 2 * (self._sensitivity / gains**2).sum()

        if seen.count < LEAST_PIXELS:
            return None
        gains = np.minimum((seen.squares.max() / seen.squares) ** 0.25, MAX_GAIN)
        is_safe = seen.step(gains, symmetric) <= seen.step(1, symmetric) * MAX_WIDENING
        pays = noise(gains) * LEAST_BENEFIT < noise(1)
        return Equalized(packed(gains), seen.range(gains)) if is_safe and pays else None


class Attenuator:
    """For linear layers. In a transformer a few channels are huge, and set the step for all."""

    def __init__(self, readers: Sequence[Layer], known: Examples) -> None:
        weights = [known.array(reader.weight) for reader in readers]
        stride = -(-sum(each.shape[1] for each in weights) // _COLUMNS)
        self._magnitudes = np.abs(np.hstack([each[:, ::stride] for each in weights]))

    @np.errstate(all="ignore")
    def result(self, seen: Channels, symmetric: bool) -> Equalized | None:
        def noise(gains: np.ndarray) -> float:
            """From rounding the input, and from rounding the weights, which grow."""
            weights = self._magnitudes / gains[:, None]
            of_input = seen.step(gains, symmetric) ** 2 * np.square(weights).sum()
            power = (seen.squares * gains**2).sum() / seen.count
            return of_input + power * np.square(weights.max(0) / 127).sum()

        if seen.count < LEAST_COUNT:
            return None
        peaks = np.maximum(seen.highs, -seen.lows).astype(np.float64)
        usual = np.quantile(peaks, 0.75)
        tried = [np.clip((usual / peaks) ** part, MIN_GAIN, 1) for part in (0, 0.25, 0.5, 0.75)]
        gains = min(tried, key=noise)
        pays = noise(gains) * LEAST_BENEFIT < noise(tried[0])
        return Equalized(packed(gains), seen.range(gains)) if pays else None
