"""Convolution of volumes: the windows of one tile at a time, times the filter."""

from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

import numpy as np

from opreg import Context, register_kernel
from opreg.backends.host.kernel import in_sum_dtype
from opreg.ops import nd_windows

_BUFFER = 1 << 21  # elements, unless a single window has more


def _tile(size: tuple[int, ...], pixels: int) -> list[int]:
    """The shape of up to `pixels` neighbouring pixels, in whole rows and planes where they fit."""
    return [min(max(pixels // prod(size[at + 1 :]), 1), n) for at, n in enumerate(size)]


@register_kernel("conv3d", "cpu", name="im2col_blas", args=in_sum_dtype)
@np.errstate(all="ignore")
def conv3d(
    ctx: Context, input: np.ndarray, filter: np.ndarray, bias: np.ndarray | None, **attrs: Any
) -> np.ndarray:
    out, channels, kernel = ctx.output(), input.shape[1], filter.shape[2:]
    weights = filter.reshape(attrs["groups"], -1, filter[0].size)
    axes, size = nd_windows.window_axes(input.shape[2:], kernel, attrs), out.shape[2:]
    tile = _tile(size, _BUFFER // max(channels * prod(kernel), len(filter)))
    for corner in product(*map(range, (0, 0, 0), size, tile)):
        part = out[..., *(slice(first, first + n) for first, n in zip(corner, tile, strict=True))]
        shifted = [
            replace(a, before=a.before - first * a.stride)
            for a, first in zip(axes, corner, strict=True)
        ]
        taps = list(nd_windows.taps(shifted, part.shape[2:]))
        columns = np.zeros((channels, *kernel, *part.shape[2:]), out.dtype)
        for image, sums in zip(input, part, strict=True):
            for (_, *tap), holding, pixels in taps:
                columns[:, *tap][holding] = image[pixels]
            sums[...] = (weights @ columns.reshape(len(weights), filter[0].size, -1)).reshape(
                sums.shape
            )
        if bias is not None:
            part += bias[:, None, None, None]
    return out
