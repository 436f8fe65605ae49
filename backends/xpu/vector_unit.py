"""What happens to single elements: ranges, rounding to integers, scaling back and activations."""

from typing import Any

import numpy as np

from opreg.codegen import INLINE, Code, generated, parameters_of, translate
from opreg.op import Expr, Step, lower
from opreg.ops.quantized_convolution import levels, multiplier

_FLOAT64 = np.dtype(np.float64)


def widened(values: np.ndarray) -> np.ndarray:
    """float16 and int8 as float32, which holds them exactly."""
    return values.astype(np.float32, copy=False)


def magnitude(values: np.ndarray) -> float:
    """`max(abs(values))`: NaN if there is one, and 0 for none."""
    return abs(float(np.maximum(values.max(initial=0), -values.min(initial=0))))


def quantize(values: np.ndarray, largest: float, out: np.ndarray) -> None:
    """Round finite values to the integers of `out`, saturating beyond `largest`."""
    numbers = out.size, multiplier(largest, out.dtype)[()], levels(out.dtype)
    _quantize(out.dtype).prepare(INLINE, 1, 0, *numbers)(widened(values).ravel(), out)


@generated
def _quantize(code: Code, dtype: np.dtype[Any]) -> None:
    values, out = code.array(np.float32), code.array(dtype)
    count, factor, limit = code.number(), code.number(np.float32), code.number(np.float32)
    for at, mask in code.vectors(count):
        out.store(at, np.clip(np.rint(values.load(at, mask) * factor), -limit, limit), mask)


def finish(
    sums: np.ndarray,
    scales: np.ndarray,
    bias: np.ndarray,
    branch: np.ndarray | None,
    branch_scale: tuple[float, float],
    activation: Expr,
    out: np.ndarray,
    first_pixel: int,
) -> None:
    """`act(sums * scales + bias + branch * p / q)` in float64, where `branch_scale` is `(p, q)`.

    `sums` is `[n, OC, pixels]`, and covers `branch` and the float32 `out` from `first_pixel` on.
    """
    (images, channels, count), (steps, parameters) = sums.shape, lower(activation, (_FLOAT64,))
    numbers = channels, count, out.shape[2], first_pixel, *branch_scale, *parameters
    loop = _finish(sums.dtype, steps, branch is not None)
    arrays = np.ascontiguousarray(sums), scales, bias, out if branch is None else branch, out
    loop.prepare(INLINE, images * channels, 0, *numbers)(*arrays)


@generated
def _finish(code: Code, dtype: np.dtype[Any], steps: tuple[Step, ...], has_branch: bool) -> None:
    code.lanes //= 2
    sums, scales, bias, branch, out = map(code.array, (dtype, "d", "d", "f", "f"))
    channels, count, pitch, first = code.numbers(4)
    p, q, parameters = code.number("d"), code.number("d"), parameters_of(code, steps)
    for plane in code.tasks():
        channel, row = plane.unravel(channels)[1], plane * pitch + first
        for at, mask in code.vectors(count):
            y = sums.load(plane * count + at, mask) * scales[channel] + bias[channel]
            if has_branch:
                y += branch.load(row + at, mask) * p / q
            out.store(row + at, translate(code, steps, [y], parameters), mask)
