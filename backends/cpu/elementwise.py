"""Elementwise ops and expressions of them, as generated loops."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg import Arg, Context, Key, Spec, register_kernel
from opreg.backends.cpu.precision import convert
from opreg.backends.cpu.threads import POOL
from opreg.backends.host.elementwise import ARITHMETIC, elementwise
from opreg.codegen import Elementwise
from opreg.op import Expr, Op
from opreg.ops.fused import ELEMENTWISE_OPS, cast_to


def _single_values_as_they_are(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    """One value broadcasts against any layout."""
    return Arg(layout="PLAIN") if spec.size == 1 else None


def _register(op: Op) -> None:
    def prepare(ctx: Context, *inputs: Spec, **attrs: Any) -> Callable[..., np.ndarray]:
        return elementwise(op, attrs, inputs, ctx.outputs[0], POOL)

    def kernel(layout: str, name: str, args: Any = None) -> None:
        register_kernel(op.name, "cpu", layout, name=name, args=args, prepares=True)(prepare)

    if op.name in ARITHMETIC:
        kernel("ELEMENTWISE", "elementwise", _single_values_as_they_are)
    if len(op.inputs) > 1:
        kernel("BROADCAST", "broadcast")
    else:
        kernel("ELEMENTWISE", "vectorised")


for _op in ELEMENTWISE_OPS:
    _register(_op)


@register_kernel("fused_elementwise", "cpu", "BROADCAST", prepares=True)
def broadcast(ctx: Context, x: list[Spec], *, expression: Expr) -> Elementwise:
    return Elementwise(expression, x, ctx.outputs[0], POOL)


@register_kernel("cast", "cpu", "ELEMENTWISE", name="convert", prepares=True)
def cast(ctx: Context, x: Spec, *, dtype: np.dtype[Any]) -> Callable[..., np.ndarray]:
    if "c" in (x.dtype.kind, dtype.kind):
        return lambda ctx, x: convert(x, ctx.output())
    return Elementwise(cast_to(dtype), [x], ctx.outputs[0], POOL)
