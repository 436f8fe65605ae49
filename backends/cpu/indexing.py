"""Ops that pick elements and copy them."""

from typing import Any

import numpy as np

from opreg import Context, register_kernel
from opreg.backends.cpu.precision import assign, in_sum_dtype
from opreg.backends.cpu.threads import for_slices
from opreg.ops.indexing import checked, elements_index, nd_index
from opreg.ops.searching import ranking
from opreg.ops.slicing import block, region

_SORTED_SHARE = 8  # to find more than one element in this many, sorting them all is as fast


@register_kernel("gather", "cpu", name="take")
def gather(ctx: Context, x: np.ndarray, indices: np.ndarray, *, axis: int) -> np.ndarray:
    # In its default mode, `take` would fill a buffer first.
    return x.take(checked("gather", indices, x.shape[axis]), axis, ctx.output(), "wrap")


@register_kernel("embedding", "cpu", name="take")
def embedding(ctx: Context, indices: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return weight.take(checked("embedding", indices, len(weight), False), 0, ctx.output(), "wrap")


@register_kernel("gather_elements", "cpu", name="numpy")
def gather_elements(ctx: Context, x: np.ndarray, indices: np.ndarray, *, axis: int) -> np.ndarray:
    return x[elements_index("gather_elements", x, indices, axis)]


@register_kernel("gather_nd", "cpu", name="numpy")
def gather_nd(ctx: Context, x: np.ndarray, indices: np.ndarray, *, batch_dims: int) -> np.ndarray:
    return x[nd_index("gather_nd", x, indices, batch_dims)]


@register_kernel("slice", "cpu", name="copy")
def slice_(ctx: Context, x: np.ndarray, **attrs: Any) -> np.ndarray:
    return for_slices(assign, ctx.output(), x[region(**attrs)])


@register_kernel("update_slice", "cpu", name="copy")
def update_slice(
    ctx: Context, x: np.ndarray, update: np.ndarray, start: np.ndarray, *, axis: int
) -> np.ndarray:
    written = block(x, update, start, axis)
    out = for_slices(assign, ctx.output(), x)
    out[written] = update
    return out


@register_kernel("expand", "cpu", name="copy")
def expand(ctx: Context, x: np.ndarray, *, shape: tuple[int, ...]) -> np.ndarray:
    return for_slices(assign, ctx.output(), x)


@register_kernel("topk", "cpu", name="partition", args=in_sum_dtype)
def topk(
    ctx: Context, x: np.ndarray, *, k: int, axis: int, largest: bool
) -> tuple[np.ndarray, np.ndarray]:
    lines = x.swapaxes(axis, -1)
    if k * _SORTED_SHARE > lines.shape[-1] or np.isnan(x).any():
        order = ranking(lines, largest)[..., :k]
    else:
        best = _best_unordered(lines, k, largest)
        order = np.take_along_axis(best, ranking(np.take_along_axis(lines, best, -1), largest), -1)
    indices = order.swapaxes(axis, -1)
    return np.take_along_axis(x, indices, axis), indices


def _best_unordered(lines: np.ndarray, k: int, largest: bool) -> np.ndarray:
    """Of the elements that tie for the last place, the first are taken."""
    place = -k if largest else k - 1
    last = np.partition(lines, place)[..., place, None]
    chosen, tied = lines > last if largest else lines < last, lines == last
    chosen |= tied & (tied.cumsum(-1) <= k - chosen.sum(-1, keepdims=True))
    return chosen.nonzero()[-1].reshape(*lines.shape[:-1], k)
