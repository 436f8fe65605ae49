"""What follows a product of the library's. A generated loop keeps a NaN, as post-ops do not."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg import Context, Spec, ops
from opreg.backends.host.kernel import Call, Scratch
from opreg.backends.onednn.kernel import PreparedPrimitive
from opreg.backends.onednn.threads import library_threads
from opreg.codegen import Elementwise
from opreg.dtypes import sum_dtype
from opreg.op import Expr
from opreg.ops.fused import SUMS, operands_of

# They commute with rounding, so the sums need no wider copy.
_CLAMPS = ops.relu, ops.relu6


class WithEpilogue:
    """A kernel's `run`, whose inputs are the data, the weights, the bias and the operands.

    `fit(dtype)` gives the product, for a result of `dtype`. If it `takes_residual`, the first
    operand is its own, and not among `operands`.
    """

    def __init__(
        self,
        fit: Callable[[np.dtype[Any]], PreparedPrimitive],
        epilogue: Expr,
        operands: Sequence[Spec],
        out: Spec,
        takes_residual: bool = False,
    ) -> None:
        self._out = self._sums = out
        self._taken = 3 + takes_residual
        if clamp_after(SUMS, epilogue) is None:
            self._sums = out._replace(dtype=sum_dtype(out.dtype))
        self._product, self._loop = fit(self._sums.dtype), None
        if epilogue is not SUMS:
            self._loop = Elementwise(epilogue, [self._sums, *operands], out, library_threads())

    def __call__(
        self, ctx: Context, x: Any, weights: Any, bias: Any = None, more: Any = None
    ) -> np.ndarray:
        out = ctx.output()
        sums = out if self._sums == self._out else ctx.empty(out.shape, self._sums.dtype)
        arrays, operands = self._shared_out(x, weights, bias, *operands_of(more))
        self._product.into(sums, ctx, arrays)
        return self._loop.into(out, sums, *operands) if self._loop else out

    def for_replay(
        self,
        ctx: Context,
        scratch: Scratch,
        x: Any,
        weights: Any,
        bias: Any = None,
        more: Any = None,
    ) -> Call | list[Call] | None:
        if not self._product.can_bind(ctx):
            return None
        out = ctx.output()
        sums = out if self._sums == self._out else scratch(self._sums.nbytes)
        arrays, operands = self._shared_out(x, weights, bias, *operands_of(more))
        multiply = self._product.bound(sums, ctx, scratch, arrays)
        if not self._loop:
            return multiply
        return [multiply, self._loop.bound(out, sums, *operands)]

    def _shared_out(self, *arrays: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        """Among the product and the loop."""
        return arrays[: self._taken], arrays[self._taken :]


def clamp_after(inner: Expr, epilogue: Expr) -> Expr | None:
    """What takes `inner` to the epilogue, if that is a clamp or nothing."""
    if epilogue is inner:
        return SUMS
    return next((Expr.apply(op, SUMS) for op in _CLAMPS if epilogue is Expr.apply(op, inner)), None)
