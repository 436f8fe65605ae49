"""Matrix products."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from opreg import Arg, Context, Key, Spec
from opreg.backends.host.tiled.matrices import by_matrices, by_matrix
from opreg.backends.onednn.epilogue import WithEpilogue
from opreg.backends.onednn.kernel import Operand, PreparedPrimitive, Role, Run, kernel
from opreg.backends.onednn.library import Refused, Slot
from opreg.backends.onednn.memory import Memory
from opreg.backends.onednn.primitive import Primitive, reorder
from opreg.op import Attrs, Expr
from opreg.ops.fused import SUMS

_SHARED_DEPTH = 2048


def _describe(slots: list[int], memory: dict[int, Memory]) -> Primitive:
    operands = map(memory.get, (Slot.SRC, Slot.WEIGHTS, Slot.BIAS, Slot.DST))
    return Primitive("matmul", slots, *operands)


def _as_rows(spec: Spec) -> Spec:
    return Spec((prod(spec.shape[:-1]), spec.shape[-1]), spec.dtype)


def _swapped(rank: int) -> tuple[int, ...]:
    return *range(rank - 2), rank - 1, rank - 2


def _as_matrices(spec: Spec, rank: int, transposed: bool) -> Spec:
    padded = Spec((1,) * (rank - spec.ndim) + spec.shape, spec.dtype)
    if spec.layout.is_plain:
        return padded.transposed(_swapped(rank)) if transposed else padded
    stored = padded._replace(shape=(*padded.shape[:-2], *padded.shape[:-3:-1]))
    return stored if transposed else stored.transposed(_swapped(rank))


def _arguments(name: str, spec: Spec, attrs: Attrs, key: Key) -> Arg | None:
    """Weights that are a transposed view are read where they lie."""
    if name not in ("weight", "y") or spec.layout.is_plain or spec.layout.blocks:
        return None
    return Arg(layout="ELEMENTWISE") if spec.layout.order == _swapped(spec.ndim) else None


def _weight_role(spec: Spec) -> Role:
    """Packing pays only if it is done once."""
    return Role.WEIGHTS if spec.constant else Role.DATA


def _left_operand(x: Spec) -> Operand:
    """oneDNN 3.2 shares a long transposed depth among threads, and mixes up a batch's sums."""
    if x.layout.is_plain or x.shape[-1] < _SHARED_DEPTH or x.ndim == 2:
        return Operand(Slot.SRC, "x", x)
    plain = Spec(x.shape, x.dtype)
    return Operand(Slot.SRC, "x", plain, rearrange=reorder(Memory.of(x), Memory.of(plain)))


# These come first, and so win where they accept. A higher priority would hide users' kernels too.
@kernel("linear", ["PLAIN"], ["float32"], args=_arguments, needs_openmp=True)
@kernel("linear_with_epilogue", ["PLAIN"], ["float32"], args=_arguments, needs_openmp=True)
def tiled(
    ctx: Context,
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    operands: Sequence[Spec] = (),
    *,
    epilogue: Expr = SUMS,
) -> Run:
    return by_matrix(ctx, "weight", weight, bias, operands, epilogue)


@kernel("matmul", ["PLAIN"], ["float32"], args=_arguments, needs_openmp=True, name="tiled")
def tiled_matmul(ctx: Context, x: Spec, y: Spec, *, transpose_x: bool, transpose_y: bool) -> Run:
    if transpose_x or (x.ndim < 2 < y.ndim):
        raise Refused("is for rows times matrices")
    if y.ndim > 2:
        return by_matrices(ctx, x, y, transpose_y == y.layout.is_plain)
    weight = y.transposed((1, 0)) if transpose_y and y.ndim == 2 else y
    return by_matrix(ctx, "y", weight, None, (), SUMS)


@kernel("linear", ["PLAIN"], args=_arguments)
@kernel("linear_with_epilogue", ["PLAIN"], args=_arguments)
def linear(
    ctx: Context,
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    operands: Sequence[Spec] = (),
    *,
    epilogue: Expr = SUMS,
) -> Run:
    inputs = [
        Operand(Slot.SRC, "x", _as_rows(x)),
        Operand(Slot.WEIGHTS, "weight", weight, _weight_role(weight)),
        bias and Operand(Slot.BIAS, "bias", _as_rows(bias), Role.FLOAT32),
    ]

    def fit(dtype: Any) -> PreparedPrimitive:
        sums = _as_rows(ctx.outputs[0])._replace(dtype=dtype)
        return PreparedPrimitive(_describe, inputs, sums)

    return WithEpilogue(fit, epilogue, operands, ctx.outputs[0])


@kernel("matmul", ["PLAIN"], args=_arguments)
def matmul(ctx: Context, x: Spec, y: Spec, *, transpose_x: bool, transpose_y: bool) -> Run:
    if y.ndim <= 2 and not transpose_x:
        x = _as_rows(x)
    rank = max(x.ndim, y.ndim, 2)
    left = _as_matrices(x, rank, transpose_x)
    right = _as_matrices(y, rank, transpose_y or y.ndim == 1)
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    inputs = [_left_operand(left), Operand(Slot.WEIGHTS, "y", right, _weight_role(y))]
    return PreparedPrimitive(
        _describe, inputs, Spec((*batch, left.shape[-2], right.shape[-1]), x.dtype)
    )
