"""Fourier transforms, as products with their basis. A last axis of size 2 is a complex number."""

from math import tau
from typing import Any

import numpy as np

from opreg.errors import Declined
from opreg.graph import Builder, Value
from opreg.graph.idioms import along, as_type, counting, decided, from_front
from opreg.onnx.table import register_lowering as lowers
from opreg.ops.composing import widened

MAX_LENGTH = 4096  # the basis grows with its square


def _basis(length: int, count: int, parts: int, onesided: int, inverse: int, dtype: Any) -> Any:
    """From the `parts` of `count` points to those of the transform's, as a real matrix."""
    kept = length // 2 + 1
    turns = np.outer(np.arange(count), np.arange(kept if onesided and not inverse else length))
    roots = np.exp(1j * tau / length * (turns % length))
    roots = roots / length if inverse else roots.conj()
    roots[kept if onesided and inverse else length :] = 0
    rows = np.stack([roots, 1j * roots][:parts], 1).reshape(count * parts, -1)
    if onesided and inverse:  # most points also stand for their mirror image
        rows[parts : parts * ((length + 1) // 2)] *= 2
        return rows.real.astype(dtype)
    return rows.view(np.float64).astype(dtype)


def _transformed(call: Builder, x: Value, length: int, onesided: int, inverse: int = 0) -> Value:
    """Along the axis before the last."""
    count, parts = map(int, x.sizes[-2:])
    if max(length, count) > MAX_LENGTH:
        raise Declined(f"it has more than {MAX_LENGTH} points")
    rows = widened(call, call("reshape", x, (*x.sizes[:-2], count * parts)))
    basis = call.folded(_basis, length, count, parts, onesided, inverse, rows.dtype)
    shape = *x.sizes[:-2], -1, 1 if onesided and inverse else 2
    return as_type(call, call("reshape", call("matmul", rows, basis), shape), x.dtype)


def _register_dft(since: int, usual_axis: int) -> None:
    @lowers("DFT", since=since)
    def dft(
        call: Builder,
        x: Value,
        length: Value | None = None,
        axis: Any = None,
        *,
        inverse: int = 0,
        onesided: int = 0,
    ) -> Any:
        at = from_front(usual_axis if axis is None else decided(call, axis)[0], x.ndim)
        count = int(x.sizes[at])
        (points,) = decided(call, length) or (2 * count - 2 if onesided and inverse else count,)
        perm = (*(each for each in range(x.ndim - 1) if each != at), at, x.ndim - 1)
        out = _transformed(call, call("transpose", x, perm), points, onesided, inverse)
        return call("transpose", out, np.argsort(perm).tolist())


_register_dft(17, usual_axis=1)
_register_dft(20, usual_axis=-2)


@lowers("STFT")
def stft(
    call: Builder,
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Any:
    (hop,), (points,) = decided(call, step), window.shape if window else decided(call, length)
    if signal.ndim == 2:
        signal = call("reshape", signal, (*signal.sizes, 1))
    starts = call("multiply", counting(call, (signal.sizes[1] - points) // hop + 1), hop)
    frames = call(
        "gather", signal, call("add", along(call, starts, 0, 2), counting(call, points)), 1
    )
    frames = call("multiply", frames, along(call, window, 0, 2)) if window else frames
    return _transformed(call, frames, points, onesided)
