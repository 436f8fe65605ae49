"""Reading and writing at positions that are data. A negative index counts from the end."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS, INTEGERS
from opreg.op import Attrs, Choice
from opreg.ops import checks
from opreg.ops.composing import Call, moved_back, zeros
from opreg.ops.precision import in_float64
from opreg.ops.sampling import DType, Rng, values
from opreg.tensors import TensorLike

Index = tuple[np.ndarray, ...]

_SCATTERED = ("bool", *INTEGERS, *FLOATS)
_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _normalize(x: Spec, indices: Spec, *_: Spec, **attrs: Any) -> Attrs:
    checks.index("indices", indices)
    if "reduction" in attrs:
        checks.choice("reduction", attrs["reduction"], ("none", *_REDUCTIONS))
    return {"axis": checks.axis("axis", attrs["axis"], x.ndim)} if "axis" in attrs else {}


def _gather_specs(x: Spec, indices: Spec, *, axis: int) -> Spec:
    return checks.output((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


def _embedding_specs(indices: Spec, weight: Spec) -> Spec:
    checks.rank("weight", weight, 2)
    checks.index("indices", indices)
    return _gather_specs(weight, indices, axis=0)


def _elements_specs(x: Spec, indices: Spec, *, axis: int) -> Spec:
    checks.rank("indices", indices, x.ndim)
    fits = all(at == axis or size <= x.shape[at] for at, size in enumerate(indices.shape))
    checks.expect(fits, f"indices within {x.shape} on every axis but {axis}", indices.shape)
    return Spec(indices.shape, x.dtype)


def _nd_specs(x: Spec, indices: Spec, *, batch_dims: int = 0) -> Spec:
    checks.expect(indices.ndim, "indices of rank 1 or more", "a scalar")
    checks.integer("batch_dims", batch_dims, 0, indices.ndim - 1)
    *places, depth = indices.shape
    checks.integer("the last size of indices", depth, 1, x.ndim - batch_dims)
    batch = x.shape[:batch_dims]
    checks.expect(indices.shape[:batch_dims] == batch, f"indices that begin {batch}", indices.shape)
    return checks.output((*places, *x.shape[batch_dims + depth :]), x.dtype)


def _scatter_specs(
    read: Callable[..., Spec],
    x: Spec,
    indices: Spec,
    updates: Spec,
    *,
    reduction: str,
    **attrs: Any,
) -> Spec:
    checks.shape("updates", updates, read(x, indices, **attrs).shape)
    checks.dtype("updates", updates, x.dtype)
    return x


def checked(op: str, indices: np.ndarray, size: int, wraps: bool = True) -> np.ndarray:
    checks.within(op, "indices", indices, -size if wraps else 0, size - 1)
    return indices


def elements_index(op: str, x: np.ndarray, indices: np.ndarray, axis: int) -> Index:
    grid = np.indices(indices.shape, sparse=True)
    return *grid[:axis], checked(op, indices, x.shape[axis]), *grid[axis + 1 :]


def nd_index(op: str, x: np.ndarray, indices: np.ndarray, batch_dims: int = 0) -> Index:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    sizes = x.shape[batch_dims : batch_dims + indices.shape[-1]]
    return *batch, *(checked(op, indices[..., at], size) for at, size in enumerate(sizes))


def _scattered(x: np.ndarray, index: Index, updates: np.ndarray, reduction: str) -> np.ndarray:
    out = x.copy()
    if reduction == "none":
        out[index] = updates
    else:
        _REDUCTIONS[reduction].at(out, index, updates)
    return out


def scattered_elements(
    x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, axis: int, reduction: str
) -> np.ndarray:
    return _scattered(x, elements_index("scatter_elements", x, indices, axis), updates, reduction)


def scattered_nd(
    x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, reduction: str
) -> np.ndarray:
    return _scattered(x, nd_index("scatter_nd", x, indices), updates, reduction)


def _embedding_parts(call: Call, indices: Any, weight: Any) -> Any:
    rows = weight.shape[0]  # a negative index is moved to where gather refuses it too
    return call("gather", weight, call("where", call("less", indices, 0), np.int64(rows), indices))


def _embedding_gradients(call: Call, indices: Any, weight: Any, out_grad: Any) -> tuple[Any, Any]:
    rows = call("reshape", indices, (*indices.shape, 1))
    return None, call("scatter_nd", zeros(call, weight.shape, weight.dtype), rows, out_grad, "add")


def _gather_gradient(op: str) -> Callable[..., Any]:
    return lambda call, x, indices, out_grad, **attrs: moved_back(
        call, x, out_grad, op, indices, **attrs
    )


def _scatter_gradients(scatter: str, gather: str) -> Callable[..., Any]:
    def gradients(call: Call, indices: Any, out_grad: Any, reduction: str, **attrs: Any) -> Any:
        checks.choice(f"the reduction of a {scatter} with a gradient", reduction, ("none", "add"))
        read = call(gather, out_grad, indices, **attrs)
        if reduction == "none":
            out_grad = call(
                scatter, out_grad, indices, zeros(call, read.shape, read.dtype), **attrs
            )
        return out_grad, None, read

    return gradients


def _gather_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    x = values(rng, dtype, 3, 5, 17)
    yield Sample(x[0, 0], np.array(-1))
    yield Sample(x, np.zeros((2, 0), np.int64))
    yield Sample(x, rng.integers(-5, 5, (2, 4)), axis=1)
    yield Sample(x, rng.integers(-17, 17, 19, np.int32), axis=-1)


def _embedding_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    weight = values(rng, dtype, 5, 17)
    for indices in (np.array(4), np.zeros(0, np.int64), rng.integers(0, 5, (2, 7), np.int32)):
        yield Sample(indices, weight)


def _elements_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    x = values(rng, dtype, 3, 5, 4)
    yield Sample(x, np.zeros((0, 5, 4), np.int64))
    yield Sample(x, rng.integers(-5, 5, (2, 7, 3)), axis=1)
    yield Sample(x, rng.integers(-4, 4, (3, 5, 1), np.int32), axis=-1)


def _nd_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    x = values(rng, dtype, 3, 5, 4)
    yield Sample(x, np.array([2, -1, 0]))
    yield Sample(x, rng.integers(-3, 3, (2, 4, 2), np.int32))
    yield Sample(x, rng.integers(-5, 5, (3, 2, 1)), batch_dims=1)


def _scatter_samples(
    indices: np.ndarray, shape: tuple[int, ...], rng: Rng, dtype: DType
) -> Iterator[Sample]:
    """The first two rows of `indices` name no place twice, and the later ones do."""
    x, updates = values(rng, dtype, 3, 5), values(rng, dtype, *shape)
    yield Sample(x, indices[:0], updates[:0])
    yield Sample(x, indices[:2].astype(np.int32), updates[:2])
    yield Sample(x, indices, updates, reduction="add")
    tied = values(rng, np.uint8, *shape).astype(dtype)
    for reduction in ("none", "mul", "max", "min"):
        yield Sample(x, indices, tied, reduction=reduction)


@define_op(
    inputs=["x", "indices"],
    normalize=_normalize,
    infer=_gather_specs,
    reference=lambda x, indices, *, axis: x.take(checked("gather", indices, x.shape[axis]), axis),
    gradient=_gather_gradient("gather"),
    samples=_gather_samples,
)
def gather(x: TensorLike, indices: TensorLike, axis: int = 0, **choice: Unpack[Choice]) -> Tensor:
    """As `np.take`: the axes of `indices` take the place of `axis`."""


@define_op(
    inputs=["indices", "weight"],
    dtype_from="weight",
    infer=_embedding_specs,
    reference=lambda indices, weight: weight[checked("embedding", indices, len(weight), False)],
    decompose=_embedding_parts,
    gradient=_embedding_gradients,
    samples=_embedding_samples,
)
def embedding(indices: TensorLike, weight: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """The row of the matrix `weight` for each index. Unlike `gather`, it refuses a negative one."""


@define_op(
    inputs=["x", "indices"],
    normalize=_normalize,
    infer=_elements_specs,
    reference=lambda x, indices, *, axis: x[elements_index("gather_elements", x, indices, axis)],
    gradient=_gather_gradient("gather_elements"),
    samples=_elements_samples,
)
def gather_elements(
    x: TensorLike, indices: TensorLike, axis: int = 0, **choice: Unpack[Choice]
) -> Tensor:
    """`out[i, j] = x[indices[i, j], j]` for axis 0, and likewise for any axis and rank."""


@define_op(
    inputs=["x", "indices"],
    normalize=_normalize,
    infer=_nd_specs,
    reference=lambda x, indices, *, batch_dims: x[nd_index("gather_nd", x, indices, batch_dims)],
    gradient=_gather_gradient("gather_nd"),
    samples=_nd_samples,
)
def gather_nd(
    x: TensorLike, indices: TensorLike, batch_dims: int = 0, **choice: Unpack[Choice]
) -> Tensor:
    """`out[i] = x[*indices[i]]`: the last axis of `indices` holds a place in the first axes of `x`.

    The first `batch_dims` axes are common to both, and are not indexed.
    """


@define_op(
    inputs=["x", "indices", "updates"],
    dtypes=_SCATTERED,
    normalize=_normalize,
    infer=partial(_scatter_specs, _elements_specs),
    reference=in_float64(scattered_elements),
    gradient=_scatter_gradients("scatter_elements", "gather_elements"),
    samples=partial(
        _scatter_samples, np.array([[0, -1, 1], [2, 0, -3], [0, 2, 1], [0, 1, 2]]), (4, 3)
    ),
)
def scatter_elements(
    x: TensorLike,
    indices: TensorLike,
    updates: TensorLike,
    axis: int = 0,
    reduction: str = "none",
    **choice: Unpack[Choice],
) -> Tensor:
    """A copy of `x`, with `updates` at the places that `gather_elements` would read.

    With `reduction` "none" the last update of a place stays. "add", "mul", "max" and "min" combine
    them all with what was there.
    """


@define_op(
    inputs=["x", "indices", "updates"],
    dtypes=_SCATTERED,
    normalize=_normalize,
    infer=partial(_scatter_specs, _nd_specs),
    reference=in_float64(scattered_nd),
    gradient=_scatter_gradients("scatter_nd", "gather_nd"),
    samples=partial(_scatter_samples, np.array([[-1], [0], [2], [2]]), (4, 5)),
)
def scatter_nd(
    x: TensorLike,
    indices: TensorLike,
    updates: TensorLike,
    reduction: str = "none",
    **choice: Unpack[Choice],
) -> Tensor:
    """As `scatter_elements`, at the places that `gather_nd` would read."""
