"""Elementwise ops and expressions of them, which the vector unit computes in float64."""

from collections.abc import Callable, Sequence
from typing import Any

from opreg import Spec, register_kernel
from opreg.backends.xpu.device import DTYPES, XpuArray, XpuContext, on_chip
from opreg.codegen import Elementwise
from opreg.op import Expr, Op, expression_of
from opreg.ops.fused import ELEMENTWISE_OPS

Run = Callable[..., XpuArray]

_DTYPES = (*DTYPES, "bool")


def _prepared(expression: Expr, inputs: Sequence[Spec], result: Spec) -> Run:
    loop = Elementwise(expression, inputs, result, in_float64=True)

    def run(ctx: XpuContext, *arrays: XpuArray) -> XpuArray:
        loop.into(on_chip(out := ctx.output()), *map(on_chip, arrays))
        return out

    return run


def _register(op: Op) -> None:
    layout = "ELEMENTWISE" if len(op.inputs) == 1 else "PLAIN"
    dtypes = [dtype for dtype in _DTYPES if dtype in op.dtypes]

    @register_kernel(op.name, "xpu", layout, dtypes, name=op.name, prepares=True)
    def prepare(ctx: XpuContext, *inputs: Spec, **attrs: Any) -> Run:
        return _prepared(expression_of(op, attrs), inputs, ctx.outputs[0])


for _op in ELEMENTWISE_OPS:
    _register(_op)


@register_kernel("fused_elementwise", "xpu", dtypes=_DTYPES, prepares=True)
def fused_elementwise(ctx: XpuContext, x: list[Spec], *, expression: Expr) -> Run:
    run = _prepared(expression, x, ctx.outputs[0])
    return lambda ctx, x: run(ctx, *x)
