"""Ingredients of sample calls. An op's `samples(rng, dtype)` yields other ones for another seed."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opreg.dtypes import is_inexact

Rng = np.random.Generator
DType = np.dtype[Any]

# Below, at and above the widths of channel blocks and vector registers.
AWKWARD_CHANNELS = (1, 3, 8, 15, 17, 33)


def values(rng: Rng, dtype: Any, *shape: int) -> np.ndarray:
    """Normal values, or small integers."""
    dtype = np.dtype(dtype)
    if not is_inexact(dtype):
        return np.asarray(rng.integers(0 if dtype.kind in "ub" else -9, 10, shape)).astype(dtype)
    real = np.asarray(rng.standard_normal(shape))
    return np.asarray(real + 1j * rng.standard_normal(shape) if dtype.kind == "c" else real, dtype)


def contested(rng: Rng, dtype: Any, *shape: int) -> np.ndarray:
    """Values that make a maximum hard to pick: ties, both zeros, infinities and NaN."""
    pool = np.array([-np.inf, -np.inf, -1, -0.0, 0.0, 1, 1, np.inf, np.nan, np.nan])
    return rng.choice(pool, shape).astype(dtype)


def pick(rng: Rng, low: int, high: int, count: int = 2) -> tuple[int, ...]:
    """`count` integers from `low` to `high`, both included."""
    return tuple(rng.integers(low, high + 1, count).tolist())


def geometries(rng: Rng) -> Iterator[tuple[int, tuple[int, ...], tuple[int, ...], dict[str, Any]]]:
    """Channels, image size, kernel size, and strides, dilations and four pads that suit them."""
    for channels in AWKWARD_CHANNELS:
        kernel, dilations = pick(rng, 1, 4), pick(rng, 1, 2)
        size = tuple(
            d * (k - 1) + extra
            for k, d, extra in zip(kernel, dilations, pick(rng, 1, 9), strict=True)
        )
        window = {
            "strides": pick(rng, 1, 3),
            "dilations": dilations,
            "paddings": pick(rng, 0, 2, 4),
        }
        yield channels, size, kernel, window


def channels_last(image: np.ndarray) -> np.ndarray:
    """A channels-first image or batch, as a caller passes it with data_format "NHWC"."""
    return np.ascontiguousarray(np.moveaxis(image, -3, -1))
