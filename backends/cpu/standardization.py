"""Layer, RMS and group norm, on blocks of rows that stay in the cache."""

from math import prod

import numpy as np

from opreg import Context, register_kernel
from opreg.backends.cpu.precision import in_sum_dtype
from opreg.backends.cpu.threads import for_ranges
from opreg.ops.standardization import Grouping, grouped, trailing

_BLOCK = 1 << 16


def _standardize(
    ctx: Context,
    x: np.ndarray,
    scale: np.ndarray | None,
    bias: np.ndarray | None,
    how: Grouping,
    epsilon: float,
) -> np.ndarray:
    out = ctx.output()
    rows, results = x.reshape(how.shape), out.reshape(how.shape)
    step = max(_BLOCK // prod(how.shape[1:]), 1)

    @np.errstate(all="ignore")
    def run(start: int, stop: int) -> None:
        for first in range(start, stop, step):
            block = slice(first, min(first + step, stop))
            source, target = rows[block], results[block]
            if how.centered:
                source = np.subtract(source, source.mean(how.axes, keepdims=True), target)
            variance = np.square(source).mean(how.axes, keepdims=True)
            np.multiply(source, 1 / np.sqrt(variance + epsilon), target)
            if scale is not None:
                target *= scale.reshape(how.affine)
            if bias is not None:
                target += bias.reshape(how.affine)

    for_ranges(run, len(rows), 4 * x.size)
    return out


@register_kernel("layer_norm", "cpu", name="blockwise", args=in_sum_dtype)
def layer_norm(
    ctx: Context,
    x: np.ndarray,
    scale: np.ndarray | None,
    bias: np.ndarray | None,
    *,
    epsilon: float,
    axis: int,
) -> np.ndarray:
    return _standardize(ctx, x, scale, bias, trailing(x, axis), epsilon)


@register_kernel("rms_norm", "cpu", name="blockwise", args=in_sum_dtype)
def rms_norm(
    ctx: Context, x: np.ndarray, scale: np.ndarray | None, *, epsilon: float, axis: int
) -> np.ndarray:
    return _standardize(ctx, x, scale, None, trailing(x, axis, centered=False), epsilon)


@register_kernel("group_norm", "cpu", name="blockwise", args=in_sum_dtype)
def group_norm(
    ctx: Context,
    x: np.ndarray,
    scale: np.ndarray | None,
    bias: np.ndarray | None,
    *,
    epsilon: float,
    groups: int,
) -> np.ndarray:
    return _standardize(ctx, x, scale, bias, grouped(x, groups), epsilon)
