"""Float weights as the pipeline takes them, in the precision that the options ask for."""

import numpy as np

from opreg.backends.xpu.device import XpuArray, XpuContext, on_chip
from opreg.backends.xpu.pipeline import Operand
from opreg.backends.xpu.vector_unit import widened
from opreg.ops.quantized_convolution import quantize_filter


def prepared_weights(ctx: XpuContext, op: str, name: str, weights: XpuArray) -> Operand:
    """The input `name` as a filter. A constant is quantised once, and stays so on the device."""
    device, per_channel = ctx.device, ctx.options.per_channel
    dtype = np.dtype(ctx.options.precision)
    if dtype == np.float32:
        return Operand(widened(_as_filter(weights)))

    def derive(weights: XpuArray) -> Operand:
        integers, maxima = quantize_filter(op, _as_filter(weights), dtype, per_channel)
        stored = device.store(integers)
        return Operand(on_chip(stored), maxima.astype(np.float64), owner=stored)

    return ctx.derived(name, derive)


def _as_filter(weights: XpuArray) -> np.ndarray:
    """A matrix `[in, out]` is the filter of a 1x1 convolution."""
    cells = on_chip(weights)
    return cells if cells.ndim == 4 else cells.T[:, :, None, None]
