"""Pooling over windows."""

from typing import Any

import numpy as np

from opreg import Context, Spec
from opreg.backends.onednn.batching import fit_images
from opreg.backends.onednn.kernel import (
    ARRANGED,
    DETOURS,
    Fitted,
    Operand,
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


@kernel("pool2d", ARRANGED, follows_option=True)
def pooling(ctx: Context, x: Spec, **attrs: Any) -> Run:
    if attrs["adaptive"]:
        raise Refused("has no adaptive pooling with cells of unequal size")
    out, window, strides = ctx.outputs[0], attrs["kernel_size"], attrs["strides"]
    require_modest([x, out], window, strides, attrs["paddings"])
    before = attrs["paddings"][::2]
    # The library knows no ceil mode: pad by as much as the last window overhangs.
    after = tuple(
        max((out.shape[2 + axis] - 1) * strides[axis] + window[axis] - x.shape[2 + axis] - pad, 0)
        for axis, pad in enumerate(before)
    )
    algorithm = _algorithm(attrs)
    gains = _clipping_gains(x, attrs) if algorithm is Algorithm.MEAN_WITH_PADDING else None

    def describe(slots: list[int], memory: dict[int, Memory]) -> Primitive:
        gain = memory.get(Slot.FIRST_POST_OP)
        images = memory[Slot.SRC], memory[Slot.DST]
        arguments = INFERENCE, algorithm, *images, strides, window, (0, 0), before, after
        post_ops = [Binary(Algorithm.MULTIPLY, gain)] if gain else []
        return Primitive("pooling_forward", slots, *arguments, post_ops=post_ops)

    inputs = [Operand(Slot.SRC, "x", x)]
    if gains is None:
        return fit_images(describe, inputs, out)
    # With one channel there is no broadcast, and the library then assumes the output's layout.
    role, layout = (Role.DATA, out.layout) if out.shape[1] == 1 else (Role.FLOAT32, PLAIN)
    factor, packed = Spec(gains.shape, gains.dtype, layout), layout.pack(gains)
    fitted = Fitted(
        describe, [*inputs, Operand(Slot.FIRST_POST_OP, "", factor, role)], out, DETOURS
    )
    return lambda ctx, x: fitted(ctx, x, packed)


def _algorithm(attrs: Attrs) -> Algorithm:
    if attrs["pooling_type"] == "max":
        return Algorithm.MAX_POOL
    return Algorithm.MEAN_WITHOUT_PADDING if attrs["exclusive"] else Algorithm.MEAN_WITH_PADDING


def _clipping_gains(x: Spec, attrs: Attrs) -> np.ndarray | None:
    """The library divides by the whole window, even where ceil mode takes it past the padding."""
    rows, columns = (bounds[:, 2] for bounds in window_bounds(x.shape[2:], attrs))
    gains = np.prod(attrs["kernel_size"]) / np.outer(rows, columns)
    return None if (gains == 1).all() else gains.astype(np.float32)[None, None]
