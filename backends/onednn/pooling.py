"""Pooling over windows."""

from collections.abc import Iterator
from math import isqrt, prod
from typing import Any, NamedTuple

import numpy as np

from opreg import Context, Spec
from opreg.backends.host.tiled.pooling import pool
from opreg.backends.onednn.batching import BatchedPrimitive
from opreg.backends.onednn.kernel import (
    ARRANGED,
    FAST_LAYOUTS,
    Describe,
    Operand,
    PreparedPrimitive,
    Role,
    Run,
    kernel,
    require_modest,
)
from opreg.backends.onednn.library import INFERENCE, Algorithm, Refused, Slot
from opreg.backends.onednn.memory import Memory
from opreg.backends.onednn.primitive import Binary, Primitive
from opreg.layouts import PLAIN
from opreg.op import Attrs
from opreg.ops.pooling import window_bounds

# The library sums a window pixel by pixel in float32, and a longer sum than this would drift.
_LONGEST_SUM = 2**12


class _Axis(NamedTuple):
    """How windows move along the height or the width."""

    size: int
    windows: int
    kernel: int = 1
    stride: int = 1
    before: int = 0

    @property
    def after(self) -> int:
        """The library knows no ceil mode: pad by as much as the last window overhangs."""
        return max((self.windows - 1) * self.stride + self.kernel - self.size - self.before, 0)

    def in_stages(self) -> Iterator["_Axis"]:
        """One long window over the whole axis goes as many short ones, and one over those."""
        if self.kernel == self.size > _LONGEST_SUM and (self.windows, self.before) == (1, 0):
            runs = -(-self.size // (run := isqrt(self.size)))
            yield from (_Axis(self.size, runs, run, run), _Axis(runs, 1, runs))
        elif self.kernel > 1 or self.stride > 1:
            yield self


# It comes first, to win where it accepts.
kernel("pool2d", ["NHWC"], ["float32"], follows_option=True, name="tiled")(pool)


@kernel("pool2d", ARRANGED, follows_option=True)
def pooling(ctx: Context, x: Spec, **attrs: Any) -> Run:
    if attrs["adaptive"]:
        raise Refused("has no adaptive pooling with cells of unequal size")
    out, window, strides = ctx.outputs[0], attrs["kernel_size"], attrs["strides"]
    require_modest([x, out], window, strides, attrs["paddings"])
    axes = list(map(_Axis, x.shape[2:], out.shape[2:], window, strides, attrs["paddings"][::2]))
    if attrs["pooling_type"] == "max":
        return _pool(Algorithm.MAX_POOL, x, out, axes)
    if prod(window) > _LONGEST_SUM:
        return _mean_in_stages(x, out, axes, attrs)
    if attrs["exclusive"]:
        return _pool(Algorithm.MEAN_WITHOUT_PADDING, x, out, axes)
    return _pool(Algorithm.MEAN_WITH_PADDING, x, out, axes, _gains(prod(window), x, attrs))


def _mean_in_stages(x: Spec, out: Spec, axes: list[_Axis], attrs: Attrs) -> Run:
    """Along the width and then the height, with float32 in between."""
    rows, columns = axes
    *early, last = stages = [
        *([_Axis(rows.size, rows.size), each] for each in columns.in_stages()),
        *([each, _Axis(columns.windows, columns.windows)] for each in rows.in_stages()),
    ]
    gains = _gains(prod(axis.kernel for stage in stages for axis in stage), x, attrs)
    steps, name = [], "x"
    for stage in early:
        shape = (*x.shape[:2], *(axis.windows for axis in stage))
        means = out._replace(shape=shape, dtype=np.dtype(np.float32))
        describe = _describer(Algorithm.MEAN_WITH_PADDING, stage)
        inputs = [Operand(Slot.SRC, name, x)]
        steps.append(
            (PreparedPrimitive(describe, inputs, means, FAST_LAYOUTS, in_float32=True), means)
        )
        x, name = means, ""
    finish = _pool(Algorithm.MEAN_WITH_PADDING, x, out, last, gains, name)

    def run(ctx: Context, x: np.ndarray) -> np.ndarray:
        for step, means in steps:
            x = step.into(ctx.empty(means.physical_shape, means.dtype), ctx, [x])
        return finish(ctx, x)

    return run


def _pool(
    algorithm: Algorithm,
    x: Spec,
    out: Spec,
    axes: list[_Axis],
    gains: np.ndarray | None = None,
    name: str = "x",
) -> Run:
    describe, inputs = _describer(algorithm, axes), [Operand(Slot.SRC, name, x)]
    if gains is None and x.dtype == out.dtype:
        return BatchedPrimitive(describe, inputs, out)
    factors = []
    if gains is not None:
        # With one channel there is no broadcast, and the library then assumes the output's layout.
        role, layout = (Role.DATA, out.layout) if out.shape[1] == 1 else (Role.FLOAT32, PLAIN)
        inputs.append(Operand(Slot.FIRST_POST_OP, "", Spec(gains.shape, gains.dtype, layout), role))
        factors.append(layout.pack(gains))
    fitted = PreparedPrimitive(describe, inputs, out, FAST_LAYOUTS, in_float32=x.dtype != out.dtype)
    return lambda ctx, x: fitted(ctx, x, *factors)


def _describer(algorithm: Algorithm, axes: list[_Axis]) -> Describe:
    numbers = ((axis.stride, axis.kernel, 0, axis.before, axis.after) for axis in axes)
    window = list(zip(*numbers, strict=True))

    def describe(slots: list[int], memory: dict[int, Memory]) -> Primitive:
        gain = memory.get(Slot.FIRST_POST_OP)
        arguments = INFERENCE, algorithm, memory[Slot.SRC], memory[Slot.DST], *window
        post_ops = [Binary(Algorithm.MULTIPLY, gain)] if gain else []
        return Primitive("pooling_forward", slots, *arguments, post_ops=post_ops)

    return describe


def _gains(divisor: int, x: Spec, attrs: Attrs) -> np.ndarray | None:
    """The library divides by whole windows, even where ceil mode takes one past the padding."""
    rows, columns = (bounds[:, 2] for bounds in window_bounds(x.shape[2:], attrs))
    gains = divisor / np.outer(rows, columns)
    return None if (gains == 1).all() else gains.astype(np.float32)[None, None]
