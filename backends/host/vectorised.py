"""Ops that are a few calls of NumPy. Most run the function of their reference, in float32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opreg import Context, Spec, ops
from opreg.backends.host.kernel import in_sum_dtype, kernel
from opreg.ops import (
    filling,
    indexing,
    nd_convolution,
    nd_pooling,
    quantization,
    recurrent,
    reduction,
    resizing,
    searching,
    slicing,
)

_SORTED_SHARE = 8  # to find more than one element in this many, sorting them all is as fast


def _register(op: str, function: Callable[..., Any], args: Any = None, **settings: Any) -> None:
    @kernel(getattr(ops, op), "numpy", "PLAIN", prepares=False, args=args, **settings)
    @np.errstate(all="ignore")
    def by_numpy(ctx: Context, *inputs: Any, **attrs: Any) -> Any:
        return function(*inputs, **attrs)


def _unless_conv2d_transpose(
    ctx: Context, x: Spec, filter: Spec, bias: Spec | None, **attrs: Any
) -> str | None:
    return (
        "conv2d_transpose is faster"
        if nd_convolution.is_conv2d_transpose(x, filter, attrs)
        else None
    )


def _unless_pool2d(ctx: Context, x: Spec, **attrs: Any) -> str | None:
    return "pool2d is faster" if nd_pooling.pool2d_attrs(x, attrs) else None


def _gathered_elements(x: np.ndarray, indices: np.ndarray, *, axis: int) -> np.ndarray:
    return x[indexing.elements_index("gather_elements", x, indices, axis)]


def _gathered_nd(x: np.ndarray, indices: np.ndarray, *, batch_dims: int) -> np.ndarray:
    return x[indexing.nd_index("gather_nd", x, indices, batch_dims)]


def _best(x: np.ndarray, *, k: int, axis: int, largest: bool) -> tuple[np.ndarray, np.ndarray]:
    lines = x.swapaxes(axis, -1)
    if k * _SORTED_SHARE > lines.shape[-1] or np.isnan(x).any():
        order = searching.ranking(lines, largest)[..., :k]
    else:
        best = _best_unordered(lines, k, largest)
        order = np.take_along_axis(
            best, searching.ranking(np.take_along_axis(lines, best, -1), largest), -1
        )
    indices = order.swapaxes(axis, -1)
    return np.take_along_axis(x, indices, axis), indices


def _best_unordered(lines: np.ndarray, k: int, largest: bool) -> np.ndarray:
    """Of the elements that tie for the last place, the first are taken."""
    place = -k if largest else k - 1
    last = np.partition(lines, place)[..., place, None]
    chosen, tied = lines > last if largest else lines < last, lines == last
    chosen |= tied & (tied.cumsum(-1) <= k - chosen.sum(-1, keepdims=True))
    return chosen.nonzero()[-1].reshape(*lines.shape[:-1], k)


_summing = partial(_register, args=in_sum_dtype)

_register("arange", filling.sequence)
_register("dequantize_linear", quantization.dequantized)
_register("gather_elements", _gathered_elements)
_register("gather_nd", _gathered_nd)
_register("non_max_suppression", searching.surviving_boxes)
_register("nonzero", np.argwhere)
_register("pad", slicing.padded)
_register("quantize_linear", quantization.quantized)
_summing("argmax", partial(searching.position, np.argmax))
_summing("argmin", partial(searching.position, np.argmin))
_summing("conv_transpose", nd_convolution.spread, supports=_unless_conv2d_transpose)
_summing("cumsum", reduction.running_total)
_summing("gru", recurrent.run_gru)
_summing("lstm", recurrent.run_lstm)
_summing("max_pool_with_indices", nd_pooling.maxima)
_summing("pool", nd_pooling.pooled, supports=_unless_pool2d)
_summing("reduce_max", reduction.largest)
_summing("reduce_mean", reduction.mean)
_summing("reduce_min", reduction.smallest)
_summing("reduce_prod", reduction.product)
_summing("reduce_sum", reduction.total)
_summing("resize", resizing.resized)
_summing("scatter_elements", indexing.scattered_elements)
_summing("scatter_nd", indexing.scattered_nd)
_summing("topk", _best)
