"""Batch normalisation and softmax."""

from math import prod

import numpy as np

from opreg import Context, Layout, Spec
from opreg.backends.onednn.kernel import (
    EVERY_LAYOUT,
    FAST_LAYOUTS,
    Operand,
    PreparedPrimitive,
    Role,
    Run,
    kernel,
)
from opreg.backends.onednn.library import INFERENCE, Algorithm, Slot
from opreg.backends.onednn.memory import Memory
from opreg.backends.onednn.primitive import Primitive

_STATISTICS = {
    "mean": Slot.MEAN,
    "variance": Slot.VARIANCE,
    "scale": Slot.SCALE,
    "bias": Slot.SHIFT,
}
_FLAGS: dict[int, int] = {Slot.MEAN: 0x1, Slot.SCALE: 0x2, Slot.SHIFT: 0x4}
_LONGEST_SUM = 2**15  # beyond it, the library's running sum in float32 drifts


@kernel("batch_norm", EVERY_LAYOUT, follows_option=True)
def batch_normalization(ctx: Context, x: Spec, *statistics: Spec | None, epsilon: float) -> Run:
    def describe(slots: list[int], memory: dict[int, Memory]) -> Primitive:
        flags = sum(_FLAGS.get(slot, 0) for slot in slots)
        arguments = INFERENCE, memory[Slot.SRC], memory[Slot.DST], epsilon, flags
        return Primitive("batch_normalization_forward", slots, *arguments)

    vectors = [
        spec and Operand(slot, name, spec, Role.FLOAT32)
        for (name, slot), spec in zip(_STATISTICS.items(), statistics, strict=True)
    ]
    return PreparedPrimitive(
        describe, [Operand(Slot.SRC, "x", x), *vectors], x, FAST_LAYOUTS * (x.ndim == 4)
    )


@kernel("softmax", EVERY_LAYOUT)
def softmax(ctx: Context, x: Spec, *, axis: int) -> Run:
    if x.layout.is_plain:
        shape = prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :])
        x, axis = Spec(shape, x.dtype), 1
    axis_innermost = Layout(
        "axis innermost", (*(other for other in range(x.ndim) if other != axis), axis)
    )

    def describe(slots: list[int], memory: dict[int, Memory]) -> Primitive:
        src, dst = memory.values()
        return Primitive("softmax_forward", slots, INFERENCE, Algorithm.SOFTMAX, src, dst, axis)

    # The library keeps the powers in its output until it divides, so bfloat16 would round twice.
    fitted = PreparedPrimitive(
        describe, [Operand(Slot.SRC, "x", x)], x, [axis_innermost], in_float32=True
    )
    if x.shape[axis] <= _LONGEST_SUM or x.dtype != np.float32 or not x.layout.is_plain:
        return fitted

    @np.errstate(all="ignore")
    def renormalized(ctx: Context, array: np.ndarray) -> np.ndarray:
        lines = (out := fitted(ctx, array)).reshape(x.shape)
        lines /= lines.sum(axis, np.float64, keepdims=True).astype(np.float32)
        return out

    return renormalized
