"""Activations on their own, by the same unit that ends a convolution."""

import numpy as np

from opreg import register_kernel
from opreg.backends.xpu.device import FLOATS, XpuArray, XpuContext, on_chip
from opreg.backends.xpu.vector_unit import Activation, activate
from opreg.ops.quantized_convolution import ACT_TYPES


def _register(op: str) -> None:
    @register_kernel(op, backend="xpu", layout="ELEMENTWISE", dtypes=FLOATS, name=op)
    def kernel(ctx: XpuContext, x: XpuArray, **attrs: float) -> XpuArray:
        y = on_chip(x).astype(np.float64)
        activate(y.reshape(-1), *Activation.of_op(op, **attrs))
        return ctx.device.store(y, x.dtype)


for _op in filter(None, ACT_TYPES.values()):
    _register(_op)
