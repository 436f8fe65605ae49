"""Runs of ops that decompositions and gradients share. They read only shapes and dtypes."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from opreg.dtypes import as_dtype, sum_dtype

Call = Callable[..., Any]


def widened(call: Call, x: Any) -> Any:
    """`x` in the dtype in which it is summed."""
    dtype = as_dtype(x.dtype)  # a gradient may get torch's tensors
    return x if dtype == sum_dtype(dtype) else call("cast", x, sum_dtype(dtype).name)


def rounded(call: Call, x: Any, like: Any) -> Any:
    return x if x.dtype == like.dtype else call("cast", x, as_dtype(like.dtype).name)


def zeros(call: Call, shape: tuple[int, ...], dtype: Any) -> Any:
    return call("expand", np.zeros((), as_dtype(dtype)), shape)


def counting(call: Call, *shape: int) -> Any:
    """0, 1, 2 and so on, in row-major order."""
    return call("reshape", call("arange", np.int64(0), np.int64(1), prod(shape)), shape)


def summed_to(call: Call, grad: Any, shape: tuple[int, ...]) -> Any:
    """The gradient of a tensor of `shape`, from that of what it was broadcast to."""
    padded = (1,) * (grad.ndim - len(shape)) + tuple(shape)
    axes = [axis for axis, size in enumerate(padded) if size != grad.shape[axis]]
    return call("reshape", call("reduce_sum", grad, axes), shape)


def moved_back(call: Call, x: Any, out_grad: Any, op: str, *inputs: Any, **attrs: Any) -> Any:
    """The gradient of an op that only copies elements of `x`. Run on their positions, it tells
    where each result came from. The position -1 stands for none."""
    size = prod(x.shape)
    sources = call("reshape", call(op, counting(call, *x.shape), *inputs, **attrs), -1)
    flat = zeros(call, (size + 1,), out_grad.dtype), sources, call("reshape", out_grad, -1)
    sums = call("scatter_elements", *flat, reduction="add")
    return call("reshape", call("slice", sums, 0, size), x.shape)
