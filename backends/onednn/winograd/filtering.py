"""A convolution in three steps: spread tiles into points, multiply in the library, and gather."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opreg import Context, Spec
from opreg.backends.onednn.activation import activation_of
from opreg.backends.onednn.convolving import describer
from opreg.backends.onednn.kernel import Chain, Fitted, Operand, Role, Run
from opreg.backends.onednn.library import Slot, address_of
from opreg.backends.onednn.primitive import Call, Primitive, Scratch, fresh_scratch
from opreg.backends.onednn.winograd.tiling import Tiling, lanes_of
from opreg.backends.onednn.winograd.transforms import ITEM, gathering, spreading
from opreg.layouts import NHWC

_POINTWISE = {"strides": (1, 1), "dilations": (1, 1), "paddings": (0, 0, 0, 0)}


class Filtering:
    """A kernel's `run`. `direct` does a call again if a NaN would have spread over its tile."""

    def __init__(self, tiling: Tiling, direct: Run, activation: str | None = None) -> None:
        problem = tiling.problem
        self._tiling, self._direct, self._has_relu = tiling, direct, activation == "relu"
        self._lanes = lanes_of(problem.x), lanes_of(problem.out)
        self._inward = tiling.over(problem.x, problem.padding, (1, 1))
        self._outward = tiling.over(problem.out, problem.crop, problem.strides)
        self._bytes = [tiling.at_once * tiling.points * c * ITEM for c in problem.channels]
        self._product, self._no_bias = _product(tiling), np.zeros(problem.out.shape[1], np.float32)
        self._activation = None
        if activation and not self._has_relu:
            self._activation = activation_of(activation, problem.out).primitive

    def __call__(self, ctx: Context, *arrays: Any) -> np.ndarray:
        self._call(out := ctx.output(), ctx, arrays, fresh_scratch, partial)()
        return out

    def for_replay(self, ctx: Context, scratch: Scratch, *arrays: Any) -> Call | None:
        def bind(primitive: Primitive, *buffers: Any) -> Call:
            return primitive.bound(scratch, *buffers)

        is_packed = ctx.inputs[1].constant
        return self._call(ctx.output(), ctx, arrays, scratch, bind) if is_packed else None

    def _call(
        self,
        out: Any,
        ctx: Context,
        arrays: Sequence[Any],
        scratch: Scratch,
        bind: Callable[..., Call],
    ) -> Call:
        x, filter, bias, residual, *_ = *arrays, None, None
        tiling, (lanes_in, lanes_out) = self._tiling, self._lanes
        spread = spreading(tiling.scheme, lanes_in)
        gather = gathering(tiling.scheme, lanes_out, residual is not None, self._has_relu)
        (points, products), alarm = map(scratch, self._bytes), np.zeros(lanes_out, np.float32)
        addends = self._no_bias if bias is None else bias, out if residual is None else residual
        factors = self._product.buffers(ctx, (points, filter))
        multiply = bind(self._product.primitive, *factors, products)  # it keeps both alive
        source = address_of(x), address_of(points)
        target = [address_of(each) for each in (out, *addends, alarm, products)]
        steps = []
        for first in range(0, tiling.tiles, tiling.at_once):
            steps.append(spread(*source, first, tiling.at_once, *self._inward))
            steps += multiply, gather(*target, first, tiling.at_once, *self._outward)
        if self._activation:
            steps.append(bind(self._activation, out, out))

        def call() -> None:
            for step in steps:
                step()
            if alarm[0]:
                alarm[:] = 0
                np.copyto(out, self._direct(ctx, *arrays))

        return call


def _product(tiling: Tiling) -> Fitted:
    """One matrix product for each point: a pointwise convolution with a group for each."""
    problem, points, dtype = tiling.problem, tiling.points, np.dtype(np.float32)
    given, made = (Spec((1, points * c, 1, tiling.at_once), dtype, NHWC) for c in problem.channels)
    weights = Spec((points, *problem.channels[::-1], 1, 1), dtype)
    transform = Chain((problem.arrange, tiling.scheme))
    operands = [
        Operand(Slot.SRC, "", given),
        Operand(Slot.WEIGHTS, "filter", weights, Role.WEIGHTS, transform),
    ]
    return Fitted(describer("convolution", _POINTWISE), operands, made)
