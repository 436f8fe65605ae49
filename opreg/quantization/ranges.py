"""From the values that a tensor took to the range in which to quantise it."""

from __future__ import annotations

from typing import Literal, NamedTuple, get_args

import numpy as np

from opreg.errors import InvalidArgumentError, unknown

Method = Literal["mse", "minmax", "percentile"]
Range = tuple[float, float]

_BINS = 2**16
_CHUNK = 2**18  # elements that are counted at once, which keeps their indices in the cache
_FRACTIONS = np.geomspace(1, 2**-8, 177)  # of an extreme, that are tried as an end of the range


def check_method(method: Method, percentile: float) -> None:
    if method not in get_args(Method):
        raise InvalidArgumentError(unknown("calibration", method, get_args(Method)))
    if not (isinstance(percentile, int | float) and 50 < percentile <= 100):
        raise InvalidArgumentError(f"expected a percentile above 50, up to 100, got {percentile!r}")


class Histogram:
    """The values of one tensor over any number of samples, in constant memory.

    A bin is the upper half of a float32, so it is under 1% wide at any magnitude, and the result
    depends neither on the order of the samples nor on how they are batched.
    """

    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)
        self._low, self._high = np.float32(0), np.float32(0)

    def add(self, values: np.ndarray) -> None:
        """Count the elements of an array."""
        flat = np.asarray(values, np.float32).ravel("K")
        self._low = np.minimum(self._low, flat.min(initial=0))
        self._high = np.maximum(self._high, flat.max(initial=0))
        for start in range(0, flat.size, _CHUNK):
            bins = flat[start : start + _CHUNK].view(np.uint32) >> 16
            self._counts += np.bincount(bins, minlength=_BINS)

    @property
    def is_finite(self) -> bool:
        """Whether it has met neither NaN nor infinity."""
        return bool(np.isfinite([self._low, self._high]).all())

    def range(
        self, method: Method = "mse", *, percentile: float = 99.999, symmetric: bool = False
    ) -> Range:
        """The least and greatest value to keep in 8 bits. Zero lies between them."""
        check_method(method, percentile)
        if not self.is_finite:
            raise InvalidArgumentError("values that hold NaN or infinity have no range")
        low, high = float(self._low), float(self._high)
        below, above = self._tail(_BINS // 2, -low), self._tail(0, high)
        if symmetric:
            magnitudes, counts = map(np.append, below[:2], above[:2])
            below = above = _Tail(magnitudes, counts, max(high, -low))
        if method == "minmax":
            return -below.extreme, above.extreme
        if method == "percentile":
            clipped = self._counts.sum() * (1 - percentile / 100)
            return -below.beyond(clipped), above.beyond(clipped)
        return _least_error(below, above)

    def _tail(self, first: int, extreme: float) -> _Tail:
        counts = self._counts[first + 1 : first + _BINS // 2]  # zero is exact in any range
        (taken,) = counts.nonzero()
        centres = ((taken + 1) << 16 | 2**15).astype(np.uint32).view(np.float32)
        magnitudes = np.minimum(centres.astype(np.float64), extreme)
        magnitudes[-1:] = extreme
        return _Tail(magnitudes, counts[taken], extreme)


class _Tail(NamedTuple):
    """The values on one side of zero."""

    magnitudes: np.ndarray
    counts: np.ndarray
    extreme: float

    def beyond(self, count: float) -> float:
        """The least magnitude that at most `count` values exceed, unless that is all of them."""
        order = np.argsort(-self.magnitudes)
        kept = self.magnitudes[order][self.counts[order].cumsum() > count]
        return float(kept[0]) if kept.size else self.extreme

    def clipping_error(self, ends: np.ndarray) -> np.ndarray:
        return np.maximum(self.magnitudes - ends[:, None], 0) ** 2 @ self.counts

    def rounding_error(self, steps: np.ndarray) -> np.ndarray:
        """A value loses a twelfth of a squared step on average, and never more than itself."""
        order = np.argsort(self.magnitudes)
        squares, counts = self.magnitudes[order] ** 2, self.counts[order]
        lost, flushed = (np.append(0, each.cumsum()) for each in (squares * counts, counts))
        at = squares.searchsorted(noise := steps**2 / 12)
        return lost[at] + (flushed[-1] - flushed[at]) * noise


def _least_error(below: _Tail, above: _Tail) -> Range:
    lows, highs = below.extreme * _FRACTIONS, above.extreme * _FRACTIONS
    steps = np.add.outer(lows, highs) / 255
    errors = np.add.outer(below.clipping_error(lows), above.clipping_error(highs))
    errors = errors + below.rounding_error(steps) + above.rounding_error(steps)
    if below is above:
        low = high = errors.diagonal().argmin()
    else:
        low, high = np.unravel_index(errors.argmin(), errors.shape)
    return -float(lows[low]), float(highs[high])
