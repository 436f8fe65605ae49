"""A convolution in three steps: the input transform, a product per point, the output transform."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opreg import Context, Spec
from opreg.backends.host.epilogue import NO_EPILOGUE
from opreg.backends.host.kernel import Call, Chain, Scratch, fresh_scratch
from opreg.backends.host.tiled import product
from opreg.backends.host.winograd.tiling import ITEM, Tiling, lanes_of
from opreg.backends.host.winograd.transforms import input_transform, output_transform
from opreg.cache import cached_property
from opreg.codegen import Elementwise, Launch, Threads
from opreg.op import Expr, lower
from opreg.ops.fused import SUMS, operands_of


class Filtering:
    """A kernel's `run`. `direct()` prepares another, for a call in which a NaN would spread."""

    def __init__(
        self,
        threads: Threads,
        tiling: Tiling,
        direct: Callable[[], Callable[..., Any]],
        epilogue: Expr = SUMS,
        operands: Sequence[Spec] = (),
    ) -> None:
        problem, out = tiling.problem, tiling.problem.out
        self._tiling, self._direct, self._afterwards = tiling, direct, None
        if any((each.shape, each.dtype) != (out.shape, out.dtype) for each in operands):
            self._afterwards = Elementwise(epilogue, [out, *operands], out, threads)
            epilogue, operands = SUMS, ()
        self._threads, self._inlined = threads, len(operands)
        self._program = lower(epilogue, (out.dtype,) * (1 + self._inlined))
        self._bytes = [tiling.at_once * tiling.points * c * ITEM for c in problem.channels]
        self._no_bias = np.zeros(out.shape[1], np.float32)
        panels = product.panels_of(tiling.points, problem.channels[1])  # a group for each point
        self._pack = Chain((problem.arrange, tiling.scheme, product.PackColumns(panels)))
        self._product = product.prepare(
            threads, panels, tiling.at_once, problem.channels[0], NO_EPILOGUE
        )

    def __call__(self, ctx: Context, *arrays: Any) -> np.ndarray:
        for call in self._calls(out := ctx.output(), ctx, arrays, fresh_scratch, partial):
            call()
        return out

    def for_replay(self, ctx: Context, scratch: Scratch, *arrays: Any) -> list[Call] | None:
        is_packed = ctx.inputs[1].constant
        return self._calls(ctx.output(), ctx, arrays, scratch, Launch.bound) if is_packed else None

    @cached_property
    def _rounds(self) -> list[tuple[Launch, Launch]]:
        """The two transforms, for each batch of tiles."""
        tiling, problem = self._tiling, self._tiling.problem
        x, out, (steps, parameters) = problem.x, problem.out, self._program
        inward = tiling.over(x, problem.padding, (1, 1))
        outward = *tiling.over(out, problem.crop, problem.strides), *parameters
        before = input_transform(tiling.scheme, lanes_of(x))
        after = output_transform(tiling.scheme, lanes_of(out), steps, self._inlined)
        threads, work = self._threads, max(self._bytes)
        tasks = [tiling.at_once * images.shape[1] // lanes_of(images) for images in (x, out)]
        return [
            (
                before.prepare(threads, tasks[0], work, first, *inward),
                after.prepare(threads, tasks[1], work, first, *outward),
            )
            for first in range(0, tiling.tiles, tiling.at_once)
        ]

    def _calls(
        self,
        out: Any,
        ctx: Context,
        arrays: Sequence[Any],
        scratch: Scratch,
        bind: Callable[..., Call],
    ) -> list[Call]:
        x, _, bias, more, *_ = *arrays, None, None
        bias, operands = self._no_bias if bias is None else bias, operands_of(more)
        (points, products), alarm = map(scratch, self._bytes), np.zeros(1, np.float32)
        multiply = bind(self._product, points, ctx.derived("filter", self._pack), products)
        results = out, bias, alarm, products, *operands[: self._inlined]
        steps: list[Call] = []
        for before, after in self._rounds:
            steps += bind(before, x, points), multiply, bind(after, *results)
        if self._afterwards:
            steps.append(self._afterwards.bound(out, out, *operands))

        def check() -> None:
            if alarm[0]:
                alarm[:] = 0
                np.copyto(out, self._direct()(ctx, *arrays))

        return [*steps, check]
