"""Matrix products."""

from math import prod

import numpy as np

from opreg import Context, Spec
from opreg.backends.onednn.kernel import Fitted, Operand, Role, Run, kernel
from opreg.backends.onednn.library import Slot
from opreg.backends.onednn.memory import Memory
from opreg.backends.onednn.primitive import Primitive, reorder

_SHARED_DEPTH = 2048


def _describe(slots: list[int], memory: dict[int, Memory]) -> Primitive:
    operands = map(memory.get, (Slot.SRC, Slot.WEIGHTS, Slot.BIAS, Slot.DST))
    return Primitive("matmul", slots, *operands)


def _as_rows(spec: Spec) -> Spec:
    return Spec((prod(spec.shape[:-1]), spec.shape[-1]), spec.dtype)


def _as_matrices(spec: Spec, rank: int, transposed: bool) -> Spec:
    padded = Spec((1,) * (rank - spec.ndim) + spec.shape, spec.dtype)
    return padded.transposed((*range(rank - 2), rank - 1, rank - 2)) if transposed else padded


def _weight_role(spec: Spec) -> Role:
    """Packing pays only if it is done once."""
    return Role.WEIGHTS if spec.constant else Role.DATA


def _left_operand(x: Spec) -> Operand:
    """oneDNN 3.2 shares a long transposed depth among threads, and mixes up a batch's sums."""
    if x.layout.is_plain or x.shape[-1] < _SHARED_DEPTH or x.ndim == 2:
        return Operand(Slot.SRC, "x", x)
    plain = Spec(x.shape, x.dtype)
    return Operand(Slot.SRC, "x", plain, rearrange=reorder(Memory.of(x), Memory.of(plain)))


@kernel("linear", ["PLAIN"])
def linear(ctx: Context, x: Spec, weight: Spec, bias: Spec | None) -> Run:
    inputs = [
        Operand(Slot.SRC, "x", _as_rows(x)),
        Operand(Slot.WEIGHTS, "weight", weight, _weight_role(weight)),
        bias and Operand(Slot.BIAS, "bias", _as_rows(bias), Role.FLOAT32),
    ]
    return Fitted(_describe, inputs, _as_rows(ctx.outputs[0]))


@kernel("matmul", ["PLAIN"])
def matmul(ctx: Context, x: Spec, y: Spec, *, transpose_x: bool, transpose_y: bool) -> Run:
    if y.ndim <= 2 and not transpose_x:
        x = _as_rows(x)
    rank = max(x.ndim, y.ndim, 2)
    left = _as_matrices(x, rank, transpose_x)
    right = _as_matrices(y, rank, transpose_y or y.ndim == 1)
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    inputs = [_left_operand(left), Operand(Slot.WEIGHTS, "y", right, _weight_role(y))]
    return Fitted(_describe, inputs, Spec((*batch, left.shape[-2], right.shape[-1]), x.dtype))
