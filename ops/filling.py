"""Tensors filled by a rule: copies of another, an even sequence, or a triangle."""

from collections.abc import Iterator
from math import prod
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS, INTEGERS, promoted
from opreg.op import Attrs, Choice
from opreg.ops import checks
from opreg.ops.checks import Ints
from opreg.ops.composing import Call, counting, moved_back, summed_to
from opreg.ops.precision import in_float64
from opreg.ops.sampling import DType, Rng, values
from opreg.tensors import TensorLike

Shape = tuple[int, ...]


def _aligned(first: Shape, second: Shape) -> list[tuple[int, int]]:
    """Sizes side by side, with ones before the shorter shape."""
    extra = len(first) - len(second)
    return list(zip((1,) * -extra + tuple(first), (1,) * extra + tuple(second), strict=True))


def _expand_attrs(x: Spec, *, shape: Any) -> Attrs:
    """The shape is that of the result."""
    pairs = _aligned(x.shape, tuple(checks.integer("shape", n, -1) for n in checks.items(shape)))
    sizes = tuple(own if wanted in (1, -1) else wanted for own, wanted in pairs)
    checks.broadcasts("x", x, sizes)
    return {"shape": sizes}


def _expand_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    yield Sample(values(rng, dtype), shape=(2, 17))
    yield Sample(values(rng, dtype, 1, 3), shape=(0, 3))
    yield Sample(values(rng, dtype, 3, 1, 5), shape=(2, 1, 4, -1))
    yield Sample(values(rng, dtype, 3, 1), shape=4)


def _tile_attrs(x: Spec, *, repeats: Any) -> Attrs:
    counts = tuple(checks.integer("repeats", count, 0) for count in checks.items(repeats))
    return {"repeats": (1,) * (x.ndim - len(counts)) + counts}


def _tile_specs(x: Spec, *, repeats: Shape) -> Spec:
    return checks.output([prod(pair) for pair in _aligned(repeats, x.shape)], x.dtype)


def _tile_parts(call: Call, x: Any, *, repeats: Shape) -> Any:
    pairs = _aligned(repeats, x.shape)
    single = call("reshape", x, [n for _, size in pairs for n in (1, size)])
    copies = call("expand", single, [n for pair in pairs for n in pair])
    return call("reshape", copies, [prod(pair) for pair in pairs])


def _tile_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    for repeats in (3, (0, 1), (2, 3, 1)):
        yield Sample(values(rng, dtype, 2, 5), repeats=repeats)


def _arange_specs(start: Spec, step: Spec, *, count: int) -> Spec:
    checks.shape("start", start, ())
    checks.shape("step", step, ())
    return Spec((count,), promoted(start.dtype, step.dtype))


@in_float64
def sequence(start: np.ndarray, step: np.ndarray, *, count: int) -> np.ndarray:
    return start + step * np.arange(count).astype(start.dtype)


def _arange_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    for count in (0, 1, 11):
        yield Sample(values(rng, dtype), values(rng, dtype), count=count)


def _trilu_attrs(x: Spec, *, diagonal: Any, upper: Any) -> Attrs:
    """A diagonal far outside the matrix is moved to its edge."""
    checks.expect(x.ndim >= 2, "x of rank 2 or more", f"shape {x.shape}")
    diagonal = checks.integer("diagonal", diagonal, -(2**63), 2**63 - 1)
    return {
        "diagonal": min(max(diagonal, -x.shape[-2]), x.shape[-1]),
        "upper": checks.flag("upper", upper),
    }


def _trilu_parts(call: Call, x: Any, *, diagonal: int, upper: bool) -> Any:
    edge, columns = (
        call("add", counting(call, x.shape[-2], 1), diagonal),
        counting(call, x.shape[-1]),
    )
    kept = call("less_equal", *((edge, columns) if upper else (columns, edge)))
    return call("where", kept, x, np.zeros((), x.dtype))


def _trilu_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    yield Sample(values(rng, dtype, 0, 3))
    for diagonal, upper in ((0, False), (-1, True), (2, False), (99, True)):
        yield Sample(values(rng, dtype, 2, 3, 5), diagonal=diagonal, upper=upper)


@define_op(
    inputs=["x"],
    normalize=_expand_attrs,
    infer=lambda x, *, shape: checks.output(shape, x.dtype),
    reference=lambda x, *, shape: np.broadcast_to(x, shape).copy(),
    gradient=lambda call, x, out_grad: summed_to(call, out_grad, x.shape),
    samples=_expand_samples,
)
def expand(x: TensorLike, shape: Ints, **choice: Unpack[Choice]) -> Tensor:
    """Broadcast `x` and `shape` against each other. A size of 1 or -1 keeps that of `x`."""


@define_op(
    inputs=["x"],
    normalize=_tile_attrs,
    infer=_tile_specs,
    reference=lambda x, *, repeats: np.tile(x, repeats),
    decompose=_tile_parts,
    gradient=lambda call, x, out_grad, repeats: moved_back(call, x, out_grad, "tile", repeats),
    samples=_tile_samples,
)
def tile(x: TensorLike, repeats: Ints, **choice: Unpack[Choice]) -> Tensor:
    """As `np.tile`: `x` side by side with itself, `repeats` times along each axis."""


@define_op(
    inputs=["start", "step"],
    dtypes=(*INTEGERS, *FLOATS),
    dtype_from="out",
    normalize=lambda *specs, count: {"count": checks.integer("count", count, 0)},
    infer=_arange_specs,
    reference=sequence,
    samples=_arange_samples,
)
def arange(start: TensorLike, step: TensorLike, count: int, **choice: Unpack[Choice]) -> Tensor:
    """`start + step * i` for each `i` below `count`. `start` and `step` have rank 0."""


@define_op(
    inputs=["x"],
    dtypes=("bool", *INTEGERS, *FLOATS),
    normalize=_trilu_attrs,
    infer=lambda x, **attrs: x,
    reference=lambda x, *, diagonal, upper: (np.triu if upper else np.tril)(x, diagonal),
    decompose=_trilu_parts,
    gradient=lambda call, out_grad, **attrs: call("trilu", out_grad, **attrs),
    samples=_trilu_samples,
)
def trilu(x: TensorLike, diagonal: int = 0, upper: bool = True, **choice: Unpack[Choice]) -> Tensor:
    """As `np.triu`, or as `np.tril` unless `upper`."""
