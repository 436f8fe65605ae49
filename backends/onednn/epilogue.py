"""What follows a product of the library's: one of its post-ops, or a generated loop."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg import Context, Spec, ops
from opreg.backends.host.kernel import Call, Scratch
from opreg.backends.onednn.kernel import PreparedPrimitive
from opreg.backends.onednn.library import Algorithm
from opreg.backends.onednn.primitive import Eltwise
from opreg.backends.onednn.threads import library_threads
from opreg.codegen import Elementwise
from opreg.dtypes import sum_dtype
from opreg.op import Expr
from opreg.ops.fused import SUMS, operands_of

# Only these beat a loop over the result.
_POST_OPS: dict[Any, Callable[..., Eltwise]] = {
    ops.relu: lambda: Eltwise(Algorithm.RELU),
    ops.relu6: lambda: Eltwise(Algorithm.CLIP, 0, 6),
    ops.leaky_relu: lambda negative_slope: Eltwise(Algorithm.RELU, negative_slope),
}
_BY_OP = {function.op: post_op for function, post_op in _POST_OPS.items()}


class WithEpilogue:
    """A kernel's `run`, whose inputs are the data, the weights, the bias and the operands.

    `fit(post_ops, dtype)` gives the product, for a result of `dtype`.
    """

    def __init__(
        self,
        fit: Callable[[list[Eltwise], np.dtype[Any]], PreparedPrimitive],
        epilogue: Expr,
        operands: Sequence[Spec],
        out: Spec,
    ) -> None:
        # A post-op turns NaN into 0, so it is only for where a loop would need a wider copy.
        is_narrow = out.dtype != sum_dtype(out.dtype)
        post_ops = post_ops_of(epilogue) if is_narrow or epilogue is SUMS else None
        self._out = out
        self._sums, self._loop = out, None
        if post_ops is None:
            self._sums = out._replace(dtype=sum_dtype(out.dtype))
            self._loop = Elementwise(epilogue, [self._sums, *operands], out, library_threads())
        self._product = fit(post_ops or [], self._sums.dtype)

    def __call__(
        self, ctx: Context, x: Any, weights: Any, bias: Any = None, more: Any = None
    ) -> np.ndarray:
        out = ctx.output()
        sums = out if self._sums == self._out else ctx.empty(out.shape, self._sums.dtype)
        self._product.into(sums, ctx, (x, weights, bias))
        return self._loop.into(out, sums, *operands_of(more)) if self._loop else out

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
        multiply = self._product.bound(sums, ctx, scratch, (x, weights, bias))
        if not self._loop:
            return multiply
        return [multiply, self._loop.bound(out, sums, *operands_of(more))]


def post_ops_of(epilogue: Expr, of: Expr = SUMS) -> list[Eltwise] | None:
    """What takes `of` to the epilogue, if the library has it."""
    if epilogue is of:
        return []
    is_known = epilogue.op in _BY_OP and epilogue.args == (of,)
    return [_BY_OP[epilogue.op](**epilogue.attrs)] if is_known else None
