"""The ways to multiply bytes exactly, and how each wants its weights."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from opreg.backends.host.quantized.layer import DType
from opreg.backends.host.quantized.tiles import Panels
from opreg.codegen import machine

_LEAST_CROSSED = 128  # columns and depth, to repay what is worked out for each row
_MOST_HALVED = 1 / 6  # of the lines; beyond it, int16 is faster


class Method(Enum):
    BYTES = auto()  # with VNNI. The zero point comes off the sums
    # As bytes, by the instruction that saturates. A line of weights with which it could do so is
    # halved, and its other half is added afterwards.
    HALVED = auto()
    SPLIT = auto()  # by the same instruction, with the input halved instead: see `excess.py`
    PAIRS = auto()  # of int16, to which the weights are widened as they are read
    # Winograd's inner product: (x0 + w1) * (x1 + w0), less x0 * x1 and w0 * w1, which are known for
    # each row and each column. Zen adds integers twice as fast as it multiplies them.
    CROSSED = auto()

    @classmethod
    def in_int16(cls, depth: int, columns: int) -> "Method":
        is_zen = machine.host()[0].startswith("znver")
        return cls.CROSSED if is_zen and min(depth, columns) >= _LEAST_CROSSED else cls.PAIRS

    @property
    def staged(self) -> DType:
        return np.dtype(np.int16 if self in (Method.PAIRS, Method.CROSSED) else np.uint8)

    @property
    def word(self) -> int:
        """The elements of a row that meet one lane of the sums at once."""
        return 4 // self.staged.itemsize

    @property
    def step(self) -> int:
        """A run is padded to a multiple of this, with weights of 0."""
        return 2 if self is Method.PAIRS else 4


@dataclass(frozen=True)
class Form:
    method: Method
    panels: Panels

    @classmethod
    def of(cls, method: Method, columns: int) -> "Form":
        needs_registers = method not in (Method.BYTES, Method.PAIRS)
        return cls(method, Panels.of(columns, 4 if needs_registers else 6).narrowing(columns))

    def packed(self, weights: np.ndarray) -> list[np.ndarray]:
        """`[groups, columns, runs, run]` as panels, which have a line of words for each step.

        All but PAIRS add a term for each column. It is empty if HALVED does not suit the weights.
        """
        method, (groups, columns, _, run) = self.method, weights.shape
        padded = np.pad(weights, [(0, 0)] * 3 + [(0, -run % method.step)])
        flat = np.ascontiguousarray(padded).reshape(groups * columns, -1)
        words = flat.view(f"u{method.word * flat.itemsize}").reshape(groups, columns, -1)
        panels = self.panels.packed(words.mT)
        if method is Method.PAIRS:
            return [panels]
        if method is Method.CROSSED:
            pairs = flat.reshape(len(flat), -1, 2, 2)
            return [panels, np.einsum("cij,cij->c", pairs[:, :, 0], pairs[:, :, 1], dtype=np.int32)]
        if method is not Method.HALVED:
            return [panels, flat.sum(-1, np.int32)]
        halves = _halve(panels.view(np.int8).reshape(-1, panels.shape[2], 4 * self.panels.width))
        return halves and [panels, flat.sum(-1, np.int32), *halves]


def _halve(panels: np.ndarray) -> list[np.ndarray]:
    """Gives the other halves, the line of each, and where those of each panel start."""
    pairs = np.add(panels[..., ::2], panels[..., 1::2], dtype=np.int16)
    could_saturate = np.abs(pairs).max(-1) > 128
    if could_saturate.mean() > _MOST_HALVED:
        return []
    halves = panels[could_saturate] >> 1
    panels[could_saturate] -= halves
    owners, lines = could_saturate.nonzero()
    return [halves, lines.astype(np.int64), owners.searchsorted(range(len(panels) + 1))]
