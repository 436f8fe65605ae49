"""Moving elements about, in every dtype that the chip knows."""

from typing import Any

import numpy as np

from opreg import Spec, register_kernel
from opreg.backends.xpu.device import DTYPES, Shape, XpuArray, XpuContext, on_chip


@register_kernel("reshape", backend="xpu", dtypes=DTYPES)
def reshape(ctx: XpuContext, x: XpuArray, *, shape: Shape) -> XpuArray:
    return ctx.device.store(on_chip(x).reshape(shape))


@register_kernel("concat", backend="xpu", dtypes=DTYPES)
def concat(ctx: XpuContext, x: list[XpuArray], *, axis: int) -> XpuArray:
    out = ctx.output()
    np.concatenate([on_chip(part) for part in x], axis, out=on_chip(out))
    return out


def _to_known_dtype(ctx: XpuContext, x: Spec, *, dtype: np.dtype[Any]) -> str | None:
    return None if dtype.name in DTYPES else f"casts to {', '.join(DTYPES)}, not to {dtype}"


@register_kernel("cast", backend="xpu", dtypes=DTYPES, supports=_to_known_dtype)
def cast(ctx: XpuContext, x: XpuArray, *, dtype: np.dtype[Any]) -> XpuArray:
    return ctx.device.store(on_chip(x), dtype)
