"""Pooling, which is not quantised."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit

from opreg import Declined, Spec, register_kernel
from opreg.backends.xpu.device import FLOATS, XpuArray, XpuContext, on_chip
from opreg.backends.xpu.vector_unit import widened
from opreg.ops.nd_pooling import pool2d_attrs
from opreg.ops.pooling import window_bounds


@register_kernel("max_pool2d_v2", backend="xpu", dtypes=FLOATS)
def max_pool2d_v2(ctx: XpuContext, x: XpuArray, **attrs: Any) -> tuple[XpuArray, XpuArray]:
    out, saved_idx = ctx.output(0), ctx.output(1)
    on_chip(saved_idx)[...] = _pool_maxima(on_chip(x), on_chip(out), attrs)
    return out, saved_idx


@register_kernel("pool2d", backend="xpu", dtypes=FLOATS)
def pool2d(ctx: XpuContext, x: XpuArray, **attrs: Any) -> XpuArray:
    out = ctx.output()
    if attrs["pooling_type"] == "max":
        _pool_maxima(on_chip(x), on_chip(out), attrs)
    else:
        on_chip(out)[...] = _means(widened(on_chip(x)), *window_bounds(x.shape[2:], attrs))
    return out


@register_kernel("pool", backend="xpu", dtypes=["int8"], prepares=True)
def pool(ctx: XpuContext, x: Spec, **attrs: Any) -> Callable[..., XpuArray]:
    """Between quantised layers."""
    planar = pool2d_attrs(x._replace(dtype=np.dtype(np.float32)), attrs)
    if not planar or attrs["pooling_type"] != "max" or x.ndim != 4:
        raise Declined("takes only the maxima that pool2d could")
    window = planar | {"adaptive": False}

    def run(ctx: XpuContext, x: XpuArray) -> XpuArray:
        _pool_maxima(on_chip(x), on_chip(out := ctx.output()), window)
        return out

    return run


def _pool_maxima(x: np.ndarray, out: np.ndarray, attrs: dict[str, Any]) -> np.ndarray:
    """Fill `out` with the winning pixels, bit for bit, and return their places in their planes."""
    winners = _winners(widened(x), *window_bounds(x.shape[2:], attrs))
    plane_starts = np.arange(0, x.size, x.shape[2] * x.shape[3]).reshape(*x.shape[:2], 1, 1)
    x.take(plane_starts + winners, out=out)
    return winners


@njit(cache=True, nogil=True, error_model="numpy")
def _winners(x: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    images, channels, _, width = x.shape
    winners = np.empty((images, channels, len(rows), len(columns)), np.int64)
    for n, c, y, z in np.ndindex(winners.shape):
        top, left = rows[y, 0], columns[z, 0]
        best, place = x[n, c, top, left], top * width + left
        for h in range(top, rows[y, 1]):
            for w in range(left, columns[z, 1]):
                pixel = x[n, c, h, w]
                wins = (pixel > best) | (np.isnan(best) & ~np.isnan(pixel))
                place += wins * (h * width + w - place)  # no branch, since none could be predicted
                best = np.fmax(best, pixel)
        winners[n, c, y, z] = place
    return winners


@njit(cache=True, nogil=True, error_model="numpy")
def _means(x: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    means = np.empty((x.shape[0], x.shape[1], len(rows), len(columns)))
    for n, c, y, z in np.ndindex(means.shape):
        total = 0.0
        for h in range(rows[y, 0], rows[y, 1]):
            for w in range(columns[z, 0], columns[z, 1]):
                total += x[n, c, h, w]
        means[n, c, y, z] = total / (rows[y, 2] * columns[z, 2])
    return means
