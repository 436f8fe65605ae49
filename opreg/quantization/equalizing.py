"""Bringing a tensor's channels closer in size, since they must share one range.

A quiet channel that meets large weights is what 8 bits lose most on. The layer before can amplify
it, and those after can undo that, in their weights and at no cost.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg.graph.examples import Examples
from opreg.graph.sizes import examples
from opreg.quantization.layers import Link
from opreg.quantization.recipe import Equalized, packed
from opreg.tensors.core import Tensor

MAX_GAIN = 4  # and gains go only half way, since unseen inputs may wake a quiet channel
MAX_WIDENING = 1.25  # of the range. More shows rare, tall peaks, and the samples will lack some
LEAST_BENEFIT = 2  # by which the noise in the readers' results must fall


class Equalizer:
    def __init__(self, link: Link, known: Examples) -> None:
        self._axes = (0, 2, 3) if link.writer.channel_axis == 1 else (0, 1, 2)
        self._sensitivity: Any = 0.0  # of the readers' results, to noise in each channel
        for reader in link.readers:
            filter, groups = known.array(reader.weight), examples(reader.node.attrs["groups"])
            squares = np.square(filter, dtype=np.float64).sum((2, 3))
            self._sensitivity += squares.reshape(groups, -1, squares.shape[1]).sum(1).ravel()
        self._lows, self._highs, self._squares = np.zeros((3, link.writer.weight.shape[0]))

    @np.errstate(all="ignore")
    def see(self, tensor: Tensor) -> None:
        x = tensor.numpy()
        self._lows = np.minimum(self._lows, x.min(self._axes, initial=0))
        self._highs = np.maximum(self._highs, x.max(self._axes, initial=0))
        self._squares += np.square(x).sum(self._axes, np.float64)

    @np.errstate(all="ignore")
    def result(self, symmetric: bool) -> Equalized | None:
        """None where it would not be worth the risk."""

        def extent(gains: Any) -> tuple[float, float]:
            return float((self._lows * gains).min()), float((self._highs * gains).max())

        def width(gains: Any) -> float:
            low, high = extent(gains)
            return max(high, -low) if symmetric else high - low

        def noise(gains: Any) -> float:
            return width(gains) ** 2 * (self._sensitivity / gains**2).sum()

        gains = np.minimum((self._squares.max() / self._squares) ** 0.25, MAX_GAIN)
        if width(gains) <= width(1) * MAX_WIDENING and noise(gains) * LEAST_BENEFIT < noise(1):
            return Equalized(packed(gains), extent(gains))
        return None
