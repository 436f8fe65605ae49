"""Matrix products by NumPy's BLAS."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from opreg import Arg, Context, Key, Spec, ops, register_kernel
from opreg.backends.cpu.threads import POOL, for_slices
from opreg.backends.host.kernel import in_sum_dtype
from opreg.codegen import Elementwise
from opreg.op import Expr
from opreg.ops.fused import operands_of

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


def _operands_as_they_are(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    return None if name == "operands" else in_sum_dtype(name, spec, attrs, key)


@register_kernel("linear_with_epilogue", "cpu", args=_operands_as_they_are, prepares=True)
def blas(
    ctx: Context, x: Spec, weight: Spec, bias: Spec | None, operands: list[Spec], *, epilogue: Expr
) -> Callable[..., np.ndarray]:
    if bias:  # it becomes the last operand
        *inputs, last = map(Expr.input, range(len(operands) + 2))
        epilogue = epilogue.evaluate(
            Expr.apply, [Expr.apply(ops.add, inputs[0], last), *inputs[1:]]
        )
        operands = [*operands, bias]
    loop = Elementwise(epilogue, [ctx.outputs[0], *operands], ctx.outputs[0], POOL)

    def run(ctx: Context, x: Any, weight: Any, bias: Any, operands: list[Any]) -> np.ndarray:
        out = _product(x, weight, ctx.output())
        return loop.into(out, out, *operands, *operands_of(bias))

    return run
