"""Matrix products by NumPy's BLAS."""

from math import prod

import numpy as np

from opreg import Context, register_kernel
from opreg.backends.cpu.precision import in_sum_dtype
from opreg.backends.cpu.threads import for_slices

_LONGEST_SUM = 2**14  # for thin matrices BLAS keeps one running sum, which would drift


@np.errstate(all="ignore")
def _product(x: np.ndarray, y: np.ndarray, out: np.ndarray) -> np.ndarray:
    if x.shape[-1] > _LONGEST_SUM and out.dtype == np.float32:
        total = np.zeros(out.shape)
        for start in range(0, x.shape[-1], _LONGEST_SUM):
            part = slice(start, start + _LONGEST_SUM)
            total += _product(x[..., part], y[..., part, :] if y.ndim > 1 else y[part], out)
        out[...] = total
    elif x.ndim > 2 and y.ndim == 2 and x.flags.c_contiguous:  # one tall product beats a batch
        rows = prod(x.shape[:-1])
        np.matmul(x.reshape(rows, len(y)), y, out.reshape(rows, -1))
    else:
        np.matmul(x, y, out)
    return out


@register_kernel("matmul", "cpu", name="blas", args=in_sum_dtype)
def matmul(
    ctx: Context, x: np.ndarray, y: np.ndarray, *, transpose_x: bool, transpose_y: bool
) -> np.ndarray:
    return _product(x.mT if transpose_x else x, y.mT if transpose_y else y, ctx.output())


@register_kernel("linear", "cpu", name="blas", args=in_sum_dtype)
def linear(ctx: Context, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    out = _product(x, weight, ctx.output())
    return out if bias is None else for_slices(np.add, out, out, bias)
