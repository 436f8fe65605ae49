"""Joining, reshaping and casting, as in NumPy and for every dtype. The result is always a copy."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import ALL, as_dtype, promoted
from opreg.layouts import Shape
from opreg.op import Attrs, Choice
from opreg.ops import checks
from opreg.ops.checks import Ints
from opreg.ops.sampling import DType, Rng, values
from opreg.tensors import TensorLike


def _concat_attrs(x: list[Spec], *, axis: Any) -> Attrs:
    return {"axis": checks.axis("axis", axis, x[0].ndim)}


def _concat_specs(x: list[Spec], *, axis: int) -> Spec:
    rest = {(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in x}
    if len(rest) > 1:
        checks.refuse(f"shapes that differ on axis {axis} alone", [part.shape for part in x])
    _, before, after = rest.pop()
    joined = sum(part.shape[axis] for part in x)
    return Spec((*before, joined, *after), promoted(*(part.dtype for part in x)))


def _concat_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    yield Sample([values(rng, dtype, 3)])
    yield Sample([values(rng, dtype, 2, size) for size in (3, 0, 1)], axis=-1)
    yield Sample([values(rng, dtype, 0, size, 2, 2) for size in (3, 16)], axis=1)
    for channels in ((16, 32), (17, 1, 15), (8, 3)):
        yield Sample([values(rng, dtype, 2, size, 3, 5) for size in channels], axis=1)
    for axis in (0, 2, 3):
        yield Sample([values(rng, dtype, 2, 17, 3, 5) for _ in range(2)], axis=axis)


def _reshape_attrs(x: Spec, *, shape: Any) -> Attrs:
    """A size of -1 is worked out."""
    sizes = [checks.integer("shape", size, -1, checks.MAX_ELEMENTS) for size in checks.items(shape)]
    if sizes.count(-1) == 1 and all(sizes):
        sizes[sizes.index(-1)] = x.size // -prod(sizes)
    if -1 in sizes or prod(sizes) != x.size:
        checks.refuse(f"a shape that holds {x.shape}", shape)
    return {"shape": tuple(sizes)}


def reshaped(x: Spec, *, shape: Shape) -> tuple[Spec, Spec]:
    taken, left = x.layout.reshaped(x.shape, shape)
    return x.in_layout(taken), x._replace(shape=shape).in_layout(left)


def _reshape_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    yield Sample(values(rng, dtype, 1, 1), shape=())
    yield Sample(values(rng, dtype, 0, 16, 8, 8), shape=(0, 1024))
    yield Sample(values(rng, dtype, 2, 17, 3, 5), shape=(2, -1))
    yield Sample(values(rng, dtype, 2, 17, 3, 5), shape=(5, 3, 2, 17))


def _transpose_attrs(x: Spec, *, perm: Any) -> Attrs:
    axes = tuple(checks.axis("axis in perm", axis, x.ndim) for axis in checks.items(perm))
    checks.expect(sorted(axes) == list(range(x.ndim)), f"each of {x.ndim} axes once in perm", perm)
    return {"perm": axes}


def _transpose_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    yield Sample(values(rng, dtype), perm=())
    yield Sample(values(rng, dtype, 0, 3), perm=(1, 0))
    yield Sample(values(rng, dtype, 37, 70), perm=(-1, 0))
    for perm in ((0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0)):
        yield Sample(values(rng, dtype, 2, 17, 3, 5), perm=perm)
    yield Sample(values(rng, dtype, 2, 3, 1, 4, 5), perm=rng.permutation(5).tolist())


def _cast_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    x = np.abs(values(rng, dtype, 2, 17, 3, 5)).astype(dtype)  # negative to unsigned is undefined
    for target in ALL:
        if dtype.kind != "c" or target.startswith("complex"):
            yield Sample(x, dtype=target)
    yield Sample(values(rng, dtype, 67), dtype="complex64" if dtype.kind == "c" else "int32")


@define_op(
    inputs=["*x"],
    dtype_from="out",
    normalize=_concat_attrs,
    infer=_concat_specs,
    reference=lambda x, *, axis: np.concatenate(x, axis),
    samples=_concat_samples,
)
def concat(x: Sequence[TensorLike], axis: int = 0, **choice: Unpack[Choice]) -> Tensor:
    """Join tensors along an axis, promoting their dtypes."""


@define_op(
    inputs=["x"],
    normalize=_reshape_attrs,
    infer=lambda x, *, shape: Spec(shape, x.dtype),
    reference=lambda x, *, shape: x.reshape(shape),
    samples=_reshape_samples,
    view=reshaped,
)
def reshape(x: TensorLike, shape: Ints, **choice: Unpack[Choice]) -> Tensor:
    """The same elements in row-major order, whatever the layout. One size may be -1."""


@define_op(
    inputs=["x"],
    normalize=_transpose_attrs,
    infer=lambda x, *, perm: x.transposed(perm),
    reference=lambda x, *, perm: x.transpose(perm),
    samples=_transpose_samples,
    view=lambda x, *, perm: (x, x.transposed(perm)),
)
def transpose(x: TensorLike, perm: Sequence[int], **choice: Unpack[Choice]) -> Tensor:
    """Permute the axes: axis `i` of the result is axis `perm[i]` of `x`."""


@define_op(
    inputs=["x"],
    normalize=lambda x, *, dtype: {"dtype": as_dtype(dtype)},
    infer=lambda x, *, dtype: Spec(x.shape, dtype),
    reference=lambda x, *, dtype: x.astype(dtype),
    samples=_cast_samples,
)
def cast(x: TensorLike, dtype: Any, **choice: Unpack[Choice]) -> Tensor:
    """Convert each element, as `ndarray.astype` does."""


cast.op.formula = cast.op.reference  # type: ignore[attr-defined]  # so that it fuses
