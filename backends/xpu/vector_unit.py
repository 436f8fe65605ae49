"""What happens to single elements: ranges, rounding to integers, scaling back and activations.

numba's cache misses a change to a callee in another file, so these loops stay together.
"""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from opreg.ops.quantized_convolution import levels, multiplier

compiled = njit(cache=True, nogil=True, error_model="numpy")


class Act(IntEnum):
    """The activations, under the numbers of `act_type`."""

    LINEAR = 0
    RELU = 1
    SIGMOID = 2
    TANH = 3
    GELU = 4
    LEAKY_RELU = 5
    HARD_SWISH = 14
    HARD_SIGMOID = 15
    SWISH = 16
    RELU6 = 17


class Activation(NamedTuple):
    act_type: int
    slope: float
    offset: float = 0.5

    @classmethod
    def of_op(
        cls, op: str | None, negative_slope: float = 0.01, slope: float = 1 / 6, offset: float = 0.5
    ) -> "Activation":
        """What the activation op of this name computes, given its attributes."""
        act = Act[(op or "linear").upper()]
        return cls(act.value, negative_slope if act is Act.LEAKY_RELU else slope, offset)


NO_ACTIVATION = Activation.of_op(None)


def widened(values: np.ndarray) -> np.ndarray:
    """float16 and int8 as float32, which holds them exactly and which numba can read."""
    return values.astype(np.float32, copy=False)


def magnitude(values: np.ndarray) -> float:
    """`max(abs(values))`: NaN if there is one, and 0 for none."""
    return abs(float(np.maximum(values.max(initial=0), -values.min(initial=0))))


def quantize(values: np.ndarray, largest: float, out: np.ndarray) -> None:
    """Round finite values to the integers of `out`, saturating beyond `largest`."""
    factor, limit = multiplier(largest, out.dtype)[()], np.float32(levels(out.dtype))
    _quantize(widened(values).reshape(-1), factor, limit, out.reshape(-1))


@compiled
def _quantize(values: np.ndarray, factor: Any, limit: Any, out: np.ndarray) -> None:
    for i in range(len(values)):
        out[i] = np.int32(min(max(np.rint(values[i] * factor), -limit), limit))


@compiled
def activate(y: np.ndarray, act_type: int, slope: float, offset: float) -> None:
    """Apply an activation to a float64 vector, in place."""
    if act_type == Act.RELU:  # the usual one gets a loop that vectorises
        for i in range(len(y)):
            y[i] = 0.0 if y[i] < 0 else y[i]
    elif act_type != Act.LINEAR:
        for i in range(len(y)):
            y[i] = _activated(y[i], act_type, slope, offset)


@compiled
def _activated(y: float, act_type: int, slope: float, offset: float) -> float:
    if act_type == Act.SIGMOID:
        return 1 / (1 + math.exp(-y))
    if act_type == Act.TANH:
        return math.tanh(y)
    if act_type == Act.GELU:
        return y * math.erfc(-y / math.sqrt(2)) / 2
    if act_type == Act.LEAKY_RELU:
        return y if y >= 0 else slope * y
    if act_type == Act.HARD_SWISH:
        return y * _clipped(y + 3, 6.0) / 6
    if act_type == Act.HARD_SIGMOID:
        return _clipped(slope * y + offset, 1.0)
    if act_type == Act.SWISH:
        return y / (1 + math.exp(-y))
    return _clipped(y, 6.0)


@compiled
def _clipped(y: float, top: float) -> float:
    """Unlike `min` and `max`, this keeps a NaN."""
    return 0.0 if y < 0 else top if y > top else y


@compiled
def finish(
    sums: np.ndarray,
    scales: np.ndarray,
    bias: np.ndarray,
    branch: np.ndarray | None,
    branch_scale: tuple[float, float],
    activation: tuple[int, float, float],
    out: np.ndarray,
    first_pixel: int,
) -> None:
    """`act(sums * scales + bias + branch * p / q)` in float64, where `branch_scale` is `(p, q)`.

    `sums` is `[n, OC, pixels]`, and covers `branch` and the float32 `out` from `first_pixel` on.
    """
    images, channels, count = sums.shape
    pixels = slice(first_pixel, first_pixel + count)
    y = np.empty(count)
    for n in range(images):
        for c in range(channels):
            for i in range(count):
                y[i] = sums[n, c, i] * scales[c] + bias[c]
            if branch is not None:
                added = branch[n, c, pixels]
                for i in range(count):
                    y[i] += added[i] * branch_scale[0] / branch_scale[1]
            activate(y, *activation)
            row = out[n, c, pixels]
            for i in range(count):
                row[i] = y[i]
