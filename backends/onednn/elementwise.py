"""Elementwise ops and expressions of them, as generated loops on the library's threads.

They are faster than the library's own primitives, broadcast in any way, and keep a NaN.
"""

from typing import Any

import numpy as np

from opreg import Context, Declined, Spec
from opreg.backends.host.elementwise import ARITHMETIC, elementwise
from opreg.backends.onednn.kernel import MODEL_DTYPES, Run, kernel
from opreg.backends.onednn.threads import library_threads
from opreg.codegen import Elementwise
from opreg.op import Expr, Op
from opreg.ops.fused import ELEMENTWISE_OPS, cast_to


def _register(op: Op) -> None:
    def prepare(ctx: Context, *inputs: Spec, **attrs: Any) -> Run:
        return elementwise(op, attrs, inputs, ctx.outputs[0], library_threads())

    dtypes = [dtype for dtype in MODEL_DTYPES if dtype in op.dtypes]
    if op.name in ARITHMETIC:
        kernel(op.name, ["ELEMENTWISE"], dtypes, name="binary")(prepare)
    if len(op.inputs) > 1:
        kernel(op.name, ["BROADCAST"], dtypes, name="broadcast", priority=-1)(prepare)
    else:
        kernel(op.name, ["ELEMENTWISE"], dtypes, name="eltwise")(prepare)


for _op in ELEMENTWISE_OPS:
    _register(_op)


@kernel("fused_elementwise", ["BROADCAST"], MODEL_DTYPES)
def broadcast(ctx: Context, x: list[Spec], *, expression: Expr) -> Run:
    return Elementwise(expression, x, ctx.outputs[0], library_threads())


@kernel("cast", ["ELEMENTWISE"], MODEL_DTYPES)
def cast(ctx: Context, x: Spec, *, dtype: np.dtype[Any]) -> Run:
    if dtype.name not in MODEL_DTYPES:
        raise Declined(f"casts to {', '.join(MODEL_DTYPES)}, not {dtype}")
    return Elementwise(cast_to(dtype), [x], ctx.outputs[0], library_threads())
