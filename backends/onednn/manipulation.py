"""Joining tensors, and the ops that are a reorder."""

import numpy as np

from opreg import Context, Spec
from opreg.backends.onednn.kernel import EVERY_LAYOUT, Run, kernel
from opreg.backends.onednn.library import Refused, Slot
from opreg.backends.onednn.memory import Memory, flat
from opreg.backends.onednn.primitive import Primitive, reorder

_MAX_PARTS = 1024


@kernel("concat", EVERY_LAYOUT)
def concat(ctx: Context, x: list[Spec], *, axis: int) -> Run:
    filled = [at for at, part in enumerate(x) if part.size]
    if len(filled) > _MAX_PARTS:
        raise Refused(f"joins up to {_MAX_PARTS} tensors")
    slots = [*range(Slot.FIRST_OF_MANY, Slot.FIRST_OF_MANY + len(filled)), Slot.DST]
    parts = [Memory.for_moving(x[at]) for at in filled]
    join = Primitive("concat", slots, Memory.for_moving(ctx.outputs[0]), len(parts), axis, parts)

    def run(ctx: Context, x: list[np.ndarray]) -> np.ndarray:
        join(*(x[at] for at in filled), out := ctx.output())
        return out

    return run


def _reordering(source: Memory, target: Memory) -> Run:
    copy = reorder(source, target).into

    def run(ctx: Context, x: np.ndarray) -> np.ndarray:
        copy(x, out := ctx.output())
        return out

    return run


@kernel("reshape", ["PLAIN"])
def reshape(ctx: Context, x: Spec, *, shape: tuple[int, ...]) -> Run:
    return _reordering(Memory.for_moving(flat(x)), Memory.for_moving(flat(x)))


@kernel("transpose", ["PLAIN"])
def transpose(ctx: Context, x: Spec, *, perm: tuple[int, ...]) -> Run:
    return _reordering(Memory.for_moving(x.transposed(perm)), Memory.for_moving(ctx.outputs[0]))
