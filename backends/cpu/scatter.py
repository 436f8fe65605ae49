"""The gradient of every pool that saves its winners."""

from typing import Any

import numpy as np

from opreg import Arg, InvalidArgumentError, Key, Spec
from opreg.backends.cpu.jit import Input, Loop, Output
from opreg.backends.cpu.simd import at, fill
from opreg.backends.host.kernel import in_sum_dtype


def gradient_args(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    """`x` and `out` supply only shapes, so they are not converted."""
    if name in ("x", "out"):
        return Arg(layout="ELEMENTWISE")
    return in_sum_dtype(name, spec, attrs, key)


@Loop
def _scatter_add(start: int, stop: int, grad: Input, index: Input, out: Output) -> bool:
    """Stops at an index that is out of range, and says whether there was none."""
    _, count, inner = grad.shape
    limit = out.shape[1]
    for outer in range(start, stop):
        values, places, totals = at(grad, outer), at(index, outer), at(out, outer)
        fill(totals, 0, limit * inner)
        if inner == 1:
            for element in range(count):
                if not 0 <= places[element] < limit:
                    return False
                totals[places[element]] += values[element]
            continue
        for row in range(0, count * inner, inner):
            for offset in range(inner):
                place = places[row + offset]
                if not 0 <= place < limit:
                    return False
                totals[place * inner + offset] += values[row + offset]
    return True


def scatter_add(grad: np.ndarray, index: np.ndarray, out: np.ndarray, op: str, name: str) -> None:
    """From zero, `out[a, index[a, i, b], b] += grad[a, i, b]`. `name` is that of the index."""
    if not all(_scatter_add(len(grad), 2 * grad.size + out.size, grad, index, out)):
        raise InvalidArgumentError(
            f"[{op}] expected {name} from 0 to {out.shape[1] - 1}, "
            f"got {index.min()} to {index.max()}"
        )
