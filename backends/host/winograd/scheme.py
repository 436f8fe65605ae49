"""The arithmetic: a tile of outputs from one product per point, by polynomial interpolation."""

from dataclasses import dataclass

import numpy as np

# By the side of an input tile; infinity is one more. Each is exact in float32, and they are spread
# so that rounding errors stay small. With more points no choice would keep them small.
POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}
_WINDOWS_AT_ONCE = 512  # of a filter, in float64


@dataclass(frozen=True)
class Scheme:
    """Along one axis, the correlation is `gather @ ((spread @ pixels) * (weigh @ taps))`."""

    side: int  # of an input tile
    taps: int

    @property
    def step(self) -> int:
        """The side of an output tile."""
        return self.side - self.taps + 1

    @property
    def spread(self) -> np.ndarray:
        points = np.array(POINTS[self.side])
        roots = [*(np.delete(points, at) for at in range(len(points))), points]
        return np.array([np.pad(np.poly(r)[::-1], (0, len(points) - len(r))) for r in roots])

    @property
    def weigh(self) -> np.ndarray:
        scales = np.diag(self.spread @ self._powers(self.side).T)
        return self._powers(self.taps) / scales[:, None]

    @property
    def gather(self) -> np.ndarray:
        return self._powers(self.step).T

    @np.errstate(all="ignore")
    def __call__(self, filter: np.ndarray) -> np.ndarray:
        """A filter, from `[outputs, inputs, taps, taps]` to `[points, outputs * inputs]`."""
        matrix, windows = np.kron(self.weigh, self.weigh), filter.reshape(-1, self.taps**2)
        weights = np.empty((len(matrix), len(windows)), np.float32)
        for start in range(0, len(windows), _WINDOWS_AT_ONCE):
            part = slice(start, start + _WINDOWS_AT_ONCE)
            weights[:, part] = matrix @ windows[part].T
        return weights

    def _powers(self, count: int) -> np.ndarray:
        """Evaluates a polynomial of `count` coefficients at each point."""
        finite = np.vander(POINTS[self.side], count, increasing=True)
        return np.vstack([finite, np.eye(count)[-1]])
