"""Batch normalisation."""

import numpy as np

from opreg import Context, register_kernel
from opreg.backends.cpu.axes import around, physical_axis
from opreg.backends.cpu.jit import Input, Loop, Output
from opreg.backends.cpu.simd import at, lanes, load_first, multiply_add, store_first
from opreg.backends.host.kernel import in_sum_dtype


@Loop
def _normalize(start: int, stop: int, x: Input, out: Output, terms: Input) -> None:
    """A task is a row of `x`. `terms` holds the mean, gain and bias of each channel."""
    channels, inner = terms.shape[1], x.shape[1]
    mean, gain, bias = at(terms, 0), at(terms, 1), at(terms, 2)
    for row in range(start, stop):
        c = row % channels
        for index in range(0, inner, lanes(x)):
            centred = load_first(at(x, row, index), inner - index) - mean[c]
            store_first(at(out, row, index), multiply_add(centred, gain[c], bias[c]), inner - index)


@Loop
def _normalize_pixels(start: int, stop: int, x: Input, out: Output, terms: Input) -> None:
    channels = x.shape[1]
    for pixel in range(start, stop):
        for c in range(0, channels, lanes(x)):
            left = channels - c
            centred = load_first(at(x, pixel, c), left) - load_first(at(terms, 0, c), left)
            gain, bias = load_first(at(terms, 1, c), left), load_first(at(terms, 2, c), left)
            store_first(at(out, pixel, c), multiply_add(centred, gain, bias), left)


@register_kernel("batch_norm", "cpu", ["PLAIN", "NHWC"], name="vectorised", args=in_sum_dtype)
def batch_norm(
    ctx: Context,
    x: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    scale: np.ndarray | None,
    bias: np.ndarray | None,
    *,
    epsilon: float,
) -> np.ndarray:
    terms = np.empty((3, len(mean)), x.dtype)
    with np.errstate(all="ignore"):
        terms[0] = mean
        terms[1] = (1 if scale is None else scale) / np.sqrt(variance.astype(np.float64) + epsilon)
        terms[2] = 0 if bias is None else bias
    out = ctx.output()
    _, channels, inner = around(x, physical_axis(ctx.inputs[0], 1)).shape
    loop, length = (_normalize, inner) if inner > 1 else (_normalize_pixels, channels)
    loop(x.size // length, x.size, x.reshape(-1, length), out.reshape(-1, length), terms)
    return out
