"""Joining, reshaping and casting."""

from math import gcd
from typing import Any

import numpy as np

from opreg import Context, Spec
from opreg.backends.cuda.copying import Walk, prepare_walk
from opreg.backends.cuda.launching import Run, kernel, runner
from opreg.layouts import Shape, strides_of


@kernel("cast", layout="ELEMENTWISE")
def cast(ctx: Context, x: Spec, *, dtype: np.dtype[Any]) -> Run:
    step = ctx.device.prepare_cast(x, dtype)
    return lambda ctx, x: step(x)


@kernel("reshape")
def reshape(ctx: Context, x: Spec, *, shape: Shape) -> Run:
    return runner(ctx, prepare_walk(ctx.device, (x.size,), x.dtype, Walk((1,)), Walk((1,))))


@kernel("transpose")
def transpose(ctx: Context, x: Spec, *, perm: Shape) -> Run:
    shape, strides = ctx.outputs[0].shape, strides_of(x.shape)
    walks = Walk(tuple(strides[axis] for axis in perm)), Walk(strides_of(shape))
    return runner(ctx, prepare_walk(ctx.device, shape, x.dtype, *walks))


@kernel("concat", layout=("PLAIN", "NHWC"))
def concat(ctx: Context, x: list[Spec], *, axis: int) -> Run:
    (out,), copies, start = ctx.outputs, [], 0
    strides = strides_of(out.shape, out.layout)
    for at, part in enumerate(x):
        if part.size:
            source = Walk(strides_of(part.shape, part.layout))
            target = Walk(strides, start * strides[axis] * out.dtype.itemsize)
            total = gcd(part.nbytes, out.nbytes)
            copy = prepare_walk(ctx.device, part.shape, out.dtype, source, target, total)
            copies.append((at, copy))
        start += part.shape[axis]

    def run(ctx: Context, parts: list[Any]) -> Any:
        out = ctx.output()
        for at, copy in copies:
            copy(parts[at], out)
        return out

    return run
