"""Joining, reshaping, transposing and casting."""

from collections.abc import Callable

import numpy as np

from opreg import Context, Layout, Spec, register_kernel
from opreg.backends.cpu import reorder
from opreg.backends.cpu.axes import physical_axis
from opreg.backends.cpu.precision import assign, convert
from opreg.backends.cpu.threads import for_slices


@register_kernel("concat", "cpu", ["PLAIN", "NHWC"], name="copy")
def concat(ctx: Context, x: list[np.ndarray], *, axis: int) -> np.ndarray:
    out, axis = ctx.output(), physical_axis(ctx.outputs[0], axis)
    start = 0
    for part in x:
        stop = start + part.shape[axis]
        for_slices(assign, out[(*[slice(None)] * axis, slice(start, stop))], part)
        start = stop
    return out


@register_kernel("reshape", "cpu", name="copy")
def reshape(ctx: Context, x: np.ndarray, *, shape: tuple[int, ...]) -> np.ndarray:
    return convert(x, ctx.output())


@register_kernel("transpose", "cpu", name="tiled", prepares=True)
def transpose(ctx: Context, x: Spec, *, perm: tuple[int, ...]) -> Callable[..., np.ndarray]:
    copy = reorder.prepare_copy(x, Layout("transposed", perm))
    return lambda ctx, x: copy(x, ctx.output())
