"""Matrix products."""

from collections.abc import Callable, Iterator
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS
from opreg.op import Attrs, Choice
from opreg.ops import checks
from opreg.ops.sampling import DType, Rng, pick, values
from opreg.tensors import TensorLike


def _normalize(x: Spec, y: Spec, *, transpose_x: Any, transpose_y: Any) -> Attrs:
    """The flag of a vector is cleared."""
    return {
        "transpose_x": checks.flag("transpose_x", transpose_x) and x.ndim > 1,
        "transpose_y": checks.flag("transpose_y", transpose_y) and y.ndim > 1,
    }


def matmul_specs(x: Spec, y: Spec, transpose_x: bool = False, transpose_y: bool = False) -> Spec:
    if not (x.shape and y.shape):
        checks.refuse("inputs of rank 1 or more", f"shapes {x.shape} and {y.shape}")
    *rows, x_depth = x.shape[-2:][:: -1 if transpose_x else 1]
    y_depth, *columns = y.shape[-2:][:: -1 if transpose_y else 1]
    if x_depth != y_depth:
        got = f"{x_depth} and {y_depth} in shapes {x.shape} and {y.shape}"
        checks.refuse("equal inner sizes", got)
    batch = x.shape[:-2]
    if y.shape[:-2] not in ((), batch):
        try:
            batch = np.broadcast_shapes(batch, y.shape[:-2])
        except ValueError:
            checks.refuse("batch axes that broadcast", f"shapes {x.shape} and {y.shape}")
    checks.dtype("the second factor", y, x.dtype)
    return Spec((*batch, *rows, *columns), x.dtype)


def linear_specs(x: Spec, weight: Spec, bias: Spec | None) -> Spec:
    checks.rank("weight", weight, 2)
    checks.shape("bias", bias, weight.shape[1:])
    out = matmul_specs(x, weight)
    checks.dtype("bias", bias, x.dtype, np.float32)
    return out


@np.errstate(all="ignore")
def _reference(
    x: np.ndarray,
    y: np.ndarray,
    bias: np.ndarray | None = None,
    transpose_x: bool = False,
    transpose_y: bool = False,
) -> np.ndarray:
    left, right = x.mT if transpose_x else x, y.mT if transpose_y else y
    out = left.astype(np.float64) @ right.astype(np.float64)
    return np.asarray(out if bias is None else out + bias.astype(np.float64), x.dtype)


def _linear_as_matmul(call: Callable[..., Any], x: Any, weight: Any, bias: Any) -> Any:
    out = call("matmul", x, weight)
    if bias is not None:
        out = call("add", out, bias)
    return out if out.dtype == x.dtype else call("cast", out, x.dtype)


def _matmul_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    m, k, n = pick(rng, 1, 70, 3)
    shapes: list[Any] = [
        ((k,), (k,)),
        ((k,), (2, k, n)),
        ((2, m, k), (k,)),
        ((0, 3), (3, 2)),
        ((2, 0), (0, 3)),
        ((m, k), (k, n)),
        ((3, m, k), (k, n)),
        ((2, 1, 5, k), (3, k, 7)),
    ]
    for x, y in shapes:
        yield Sample(values(rng, dtype, *x), values(rng, dtype, *y))
    yield Sample(values(rng, dtype, k, m), values(rng, dtype, k, n), transpose_x=True)
    yield Sample(values(rng, dtype, 2, m, k), values(rng, dtype, n, k), transpose_y=True)
    both = {"transpose_x": True, "transpose_y": True}
    yield Sample(values(rng, dtype, 2, k, m), values(rng, dtype, 2, n, k), **both)
    yield Sample(values(rng, dtype, k), values(rng, dtype, n, k), **both)


def linear_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    k, n = pick(rng, 1, 70)
    for batch in ((), (0,), (1,), (17,), (2, 3), (2, 17, 3)):
        x, weight = values(rng, dtype, *batch, k), values(rng, dtype, k, n)
        yield Sample(x, weight)
        yield Sample(x, weight, values(rng, dtype if len(batch) == 1 else np.float32, n))
    yield Sample(values(rng, dtype, 2, 0), values(rng, dtype, 0, 3), values(rng, dtype, 3))


@define_op(
    inputs=["x", "y"],
    dtypes=FLOATS,
    normalize=_normalize,
    infer=matmul_specs,
    reference=_reference,
    samples=_matmul_samples,
)
def matmul(
    x: TensorLike,
    y: TensorLike,
    transpose_x: bool = False,
    transpose_y: bool = False,
    **choice: Unpack[Choice],
) -> Tensor:
    """As `np.matmul`. A flag swaps the last two axes of its input, unless that is a vector."""


@define_op(
    inputs=["x", "weight", "bias"],
    dtypes=FLOATS,
    infer=linear_specs,
    reference=_reference,
    decompose=_linear_as_matmul,
    samples=linear_samples,
)
def linear(
    x: TensorLike, weight: TensorLike, bias: TensorLike | None = None, **choice: Unpack[Choice]
) -> Tensor:
    """`x @ weight + bias`. `weight` is `[in, out]`; `bias` is `[out]`, in float32 or x's dtype."""
