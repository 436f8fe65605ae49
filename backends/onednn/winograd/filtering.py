"""A convolution in three steps: spread tiles into points, multiply, and gather."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opreg import Context
from opreg.backends.onednn.activation import activation_of
from opreg.backends.onednn.kernel import Chain, Run
from opreg.backends.onednn.library import address_of
from opreg.backends.onednn.primitive import Call, Primitive, Scratch, fresh_scratch
from opreg.backends.onednn.tiled import product
from opreg.backends.onednn.tiled.epilogue import NO_EPILOGUE
from opreg.backends.onednn.winograd.tiling import Tiling, lanes_of
from opreg.backends.onednn.winograd.transforms import ITEM, gathering, spreading


class Filtering:
    """A kernel's `run`. `direct()` prepares another, for a call in which a NaN would spread."""

    def __init__(
        self, tiling: Tiling, direct: Callable[[], Run], activation: str | None = None
    ) -> None:
        problem = tiling.problem
        self._tiling, self._direct, self._has_relu = tiling, direct, activation == "relu"
        self._lanes = lanes_of(problem.x), lanes_of(problem.out)
        self._inward = tiling.over(problem.x, problem.padding, (1, 1))
        self._outward = tiling.over(problem.out, problem.crop, problem.strides)
        self._bytes = [tiling.at_once * tiling.points * c * ITEM for c in problem.channels]
        self._no_bias = np.zeros(problem.out.shape[1], np.float32)
        panels = product.panels_of(tiling.points, *problem.channels)  # a group for each point
        self._pack = Chain((problem.arrange, tiling.scheme, product.PackColumns(panels)))
        self._product = product.prepare(
            panels, tiling.at_once, problem.channels[0], None, NO_EPILOGUE, ()
        )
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
        x, _, bias, residual, *_ = *arrays, None, None
        tiling, (lanes_in, lanes_out) = self._tiling, self._lanes
        spread = spreading(tiling.scheme, lanes_in)
        gather = gathering(tiling.scheme, lanes_out, residual is not None, self._has_relu)
        (points, products), alarm = map(scratch, self._bytes), np.zeros(lanes_out, np.float32)
        addends = self._no_bias if bias is None else bias, out if residual is None else residual
        multiply = self._product.bound(points, ctx.derived("filter", self._pack), products)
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
                np.copyto(out, self._direct()(ctx, *arrays))

        return call
