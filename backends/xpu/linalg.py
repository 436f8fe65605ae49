"""linear, as a 1x1 convolution over one image whose pixels are the rows of x."""

from math import prod

import numpy as np

from opreg import register_kernel
from opreg.backends.xpu.device import FLOATS, XpuArray, XpuContext, on_chip
from opreg.backends.xpu.pipeline import POINTWISE, Operand, Pipeline
from opreg.backends.xpu.weights import prepared_weights


@register_kernel("linear", backend="xpu", dtypes=FLOATS)
def linear(ctx: XpuContext, x: XpuArray, weight: XpuArray, bias: XpuArray | None) -> XpuArray:
    rows, (depth, columns) = prod(x.shape[:-1]), weight.shape
    out = ctx.output()
    transposed = np.empty((columns, rows), out.dtype)
    Pipeline("linear", ctx.device, POINTWISE).run(
        x=Operand(on_chip(x).reshape(rows, depth).T[None, :, None]),
        filter=prepared_weights(ctx, "linear", "weight", weight),
        bias=on_chip(bias),
        out=Operand(transposed[None, :, None]),
    )
    on_chip(out).reshape(rows, columns)[...] = transposed.T
    return out
