"""Ops that are a few calls of NumPy. They run the function of their reference, in float32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opreg import Context, Spec, register_kernel
from opreg.backends.cpu.precision import in_sum_dtype
from opreg.ops import (
    filling,
    indexing,
    nd_convolution,
    nd_pooling,
    normalization,
    quantization,
    recurrent,
    reduction,
    resizing,
    rotation,
    searching,
    slicing,
)


def _register(op: str, function: Callable[..., Any], **settings: Any) -> None:
    @register_kernel(op, "cpu", name="numpy", **settings)
    @np.errstate(all="ignore")
    def kernel(ctx: Context, *inputs: Any, **attrs: Any) -> Any:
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


def _unless_interpolation(ctx: Context, x: Spec, **attrs: Any) -> str | None:
    found = resizing.interpolation_op(x, attrs)
    return f"{found[0]} is faster" if found else None


_summing = partial(_register, args=in_sum_dtype)

_register("arange", filling.sequence)
_register("dequantize_linear", quantization.dequantized)
_register("non_max_suppression", searching.surviving_boxes)
_register("nonzero", np.argwhere)
_register("pad", slicing.padded)
_register("quantize_linear", quantization.quantized)
_summing("argmax", partial(searching.position, np.argmax))
_summing("argmin", partial(searching.position, np.argmin))
_summing("conv_transpose", nd_convolution.spread, supports=_unless_conv2d_transpose)
_summing("cumsum", reduction.running_total)
_summing("gru", recurrent.run_gru)
_summing("log_softmax", normalization.log_probabilities)
_summing("lstm", recurrent.run_lstm)
_summing("max_pool_with_indices", nd_pooling.maxima)
_summing("pool", nd_pooling.pooled, supports=_unless_pool2d)
_summing("reduce_max", reduction.largest)
_summing("reduce_mean", reduction.mean)
_summing("reduce_min", reduction.smallest)
_summing("reduce_prod", reduction.product)
_summing("reduce_sum", reduction.total)
_summing("resize", resizing.resized, supports=_unless_interpolation)
_summing("rotary_embedding", rotation.rotated)
_summing("scatter_elements", indexing.scattered_elements)
_summing("scatter_nd", indexing.scattered_nd)
