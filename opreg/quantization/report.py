"""What quantisation lost, as a table and a plot."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opreg.errors import InvalidArgumentError, OpregError
from opreg.tables import render

_MOST_LABELS = 120
_LONGEST_LABEL = 48


@dataclass
class Noise:
    """The summed squares of exact values, and of what others differ from them by."""

    signal: float = 0.0
    noise: float = 0.0

    @np.errstate(all="ignore")
    def add(self, got: np.ndarray, want: np.ndarray) -> None:
        """Another shape, or a NaN or infinity that the two do not share, is infinite noise."""
        got, want = (np.asarray(each, np.float64) for each in (got, want))
        is_finite = np.isfinite(want)
        self.signal += float(np.square(want).sum(where=is_finite))
        if got.shape != want.shape or not np.array_equal(got[~is_finite], want[~is_finite], True):
            self.noise = math.inf
        else:
            noise = float(np.square(got - want).sum(where=is_finite))
            self.noise += math.inf if math.isnan(noise) else noise

    @property
    def error(self) -> float:
        """The norm of the differences over that of the exact values."""
        return math.sqrt(self.noise / self.signal) if self.signal else self.noise and math.inf

    @property
    def snr(self) -> float:
        """Signal to noise, in decibels: 20 is an error of 10%, and 40 of 1%."""
        return -20 * math.log10(self.error) if self.error else math.inf


class LayerLoss(NamedTuple):
    """The noise in a layer's result: `alone` from exact inputs, `accumulated` within the model.

    `weights` and `input` are what rounding does to those two, where they are known.
    """

    name: str
    alone: Noise
    accumulated: Noise
    weights: Noise | None = None
    input: Noise | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """The quantised layers in order, and the noise in the model's float outputs. Print it."""

    layers: Sequence[LayerLoss]
    output: Noise

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the table, in the format that the suffix names. It needs matplotlib."""
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise OpregError("a plot needs `pip install 'opreg[plot]'`") from None
        count = len(self.layers)
        figure = Figure(figsize=(min(6 + 0.12 * count, 20), 7), layout="constrained")
        axes = figure.subplots()
        for column in ("alone", "accumulated"):
            axes.plot([getattr(each, column).snr for each in self.layers], ".-", label=column)
        places = range(0, count, count // _MOST_LABELS + 1)
        labels = [self.layers[at].name[-_LONGEST_LABEL:] for at in places]
        axes.set_xticks(places, labels, rotation=90, fontsize=7, parse_math=False)
        axes.set(title=self._summary, ylabel="signal to noise, dB: higher is better", xmargin=0.01)
        axes.grid(alpha=0.3)
        axes.legend()
        try:
            figure.savefig(path, dpi=120)
        except ValueError as error:
            raise InvalidArgumentError(f"cannot write {path}: {error}") from None

    @property
    def _summary(self) -> str:
        return f"The outputs are off by {self.output.error:.2%} ({self.output.snr:.1f} dB)"

    def __repr__(self) -> str:
        columns = "weights", "input", "alone", "accumulated"
        rows = [
            (each.name, *(_decibels(getattr(each, column)) for column in columns))
            for each in self.layers
        ]
        return f"{render(('signal to noise, dB', *columns), rows)}\n{self._summary}."


def _decibels(noise: Noise | None) -> str:
    return f"{noise.snr:.1f}" if noise else ""
