"""Matrix products and convolutions, exact for integers.

BLAS has no integer product, and the integer instructions of some CPUs saturate. But a float sum of
integers is exact, in any order, while it stays within the mantissa. So a long sum is cut into runs
that do, and the runs are added in int64.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

import numpy as np

from opreg.ops import convolution, windows

RUN = 1024  # int8 products reach 2**14, so this many fill float32's 24 bits
PATCH_ELEMENTS = 2**19  # the most that are gathered at once, unless one window holds more


def matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right` for int8, int16 or float32. Sums of integers come back as floats."""
    if left.dtype == np.float32:
        return left @ right
    carrier = np.float32 if left.dtype == np.int8 else np.float64

    def run(start: int) -> np.ndarray:
        terms = slice(start, start + RUN)
        return left[..., terms].astype(carrier) @ right[..., terms, :].astype(carrier)

    depth = left.shape[-1]
    if depth <= RUN:
        return run(0)
    total = run(0).astype(np.int64)
    for start in range(RUN, depth, RUN):
        total += run(start).astype(np.int64)
    return total.astype(np.float64)


def correlate(
    images: np.ndarray, filter: np.ndarray, attrs: dict[str, Any]
) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """A convolution, tile by tile: which images, which output pixels, and the sums `[n, OC, p]`."""
    axes = convolution.window_axes(images.shape[2:], filter, attrs)
    height, width = (axis.count() for axis in axes)
    groups, depth = attrs["groups"], prod(filter.shape[1:])
    weights = filter.reshape(groups, len(filter) // groups, depth)
    most_windows = PATCH_ELEMENTS // max(groups * depth, len(filter))
    for batch, rows, columns in _tiles((len(images), height, width), most_windows):
        patches = _patches(images[batch], axes, rows, columns)
        matrices = patches.reshape(len(patches), groups, depth, prod(patches.shape[-2:]))
        sums = matmul(weights, matrices)
        pixels = slice(rows.start * width + columns.start, (rows.stop - 1) * width + columns.stop)
        yield batch, pixels, sums.reshape(len(patches), len(filter), -1)


def _tiles(shape: tuple[int, ...], most: int) -> Iterator[tuple[slice, ...]]:
    """Cut `shape` into boxes of at most `most` cells, each a run of cells in row-major order."""
    cuts = []
    for axis, size in enumerate(shape):
        step = max(most // prod(shape[axis + 1 :]), 1)
        cuts.append([slice(start, min(start + step, size)) for start in range(0, size, step)])
    return product(*cuts)


def _patches(images: np.ndarray, axes: list[windows.WindowAxis], *box: slice) -> np.ndarray:
    """The windows in a box of output pixels, as `[n, C, kh, kw, rows, columns]`."""
    counts = tuple(part.stop - part.start for part in box)
    shifted = [
        replace(axis, before=axis.before - part.start * axis.stride)
        for axis, part in zip(axes, box, strict=True)
    ]
    patches = np.zeros((*images.shape[:2], *(axis.kernel for axis in axes), *counts), images.dtype)
    for i, j, holding, pixels in windows.taps(shifted, counts):
        patches[:, :, i, j][holding] = images[pixels]
    return patches
