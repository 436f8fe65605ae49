"""Arithmetic, with broadcasting."""

from collections.abc import Sequence

import numpy as np

from opreg import register_kernel
from opreg.backends.xpu.device import FLOATS, XpuArray, XpuContext, on_chip


def _register(ufunc: np.ufunc, dtypes: Sequence[str]) -> None:
    @register_kernel(ufunc.__name__, backend="xpu", dtypes=dtypes, name=ufunc.__name__)
    def kernel(ctx: XpuContext, x: XpuArray, y: XpuArray) -> XpuArray:
        out = ctx.output()
        with np.errstate(all="ignore"):
            ufunc(on_chip(x), on_chip(y), out=on_chip(out))
        return out


for _ufunc in (np.add, np.subtract, np.multiply):
    _register(_ufunc, (*FLOATS, "int32", "int64"))
_register(np.divide, FLOATS)
