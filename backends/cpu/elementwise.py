"""Elementwise ops and expressions of them, as generated loops."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg import Arg, Context, Key, Spec, register_kernel
from opreg.backends.cpu.precision import convert
from opreg.backends.cpu.threads import POOL, SILENT
from opreg.codegen import Elementwise
from opreg.op import Expr, Op, expression_of
from opreg.ops.fused import ELEMENTWISE_OPS, cast_to

_ARITHMETIC = ("add", "subtract", "multiply", "divide")
_TINY = 1 << 10  # up to here, a call of NumPy is cheaper than a launch


def _by_numpy(ufunc: Any, loop: Elementwise) -> Callable[..., np.ndarray]:
    """Arithmetic is correctly rounded, so NumPy gives the loop's values."""
    silent = SILENT.copy

    def run(ctx: Context, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return silent().run(ufunc, x, y)

    vars(run)["for_replay"] = loop.for_replay
    return run


def _single_values_as_they_are(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    """One value broadcasts against any layout."""
    return Arg(layout="PLAIN") if spec.size == 1 else None


def _register(op: Op) -> None:
    def prepare(ctx: Context, *inputs: Spec, **attrs: Any) -> Callable[..., np.ndarray]:
        out = ctx.outputs[0]
        loop = Elementwise(expression_of(op, attrs), inputs, out, POOL)
        is_tiny = out.size <= _TINY and all(spec.layout.is_plain for spec in (*inputs, out))
        return _by_numpy(op.formula, loop) if is_tiny and op.name in _ARITHMETIC else loop

    def kernel(layout: str, name: str, args: Any = None) -> None:
        register_kernel(op.name, "cpu", layout, name=name, args=args, prepares=True)(prepare)

    if op.name in _ARITHMETIC:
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
