"""CornerNet's pools: a running maximum along each row or column, and its gradient.

The first element scanned starts as the winner, and only a strictly greater one replaces it. So a
NaN in first place stays for the whole line, and a later one is skipped.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.op import Choice, F
from opreg.ops import checks
from opreg.ops.pooling import scatter_add
from opreg.ops.sampling import DType, Rng, contested, values
from opreg.tensors import TensorLike

DTYPES = ("float32", "float64")
_SHAPES = ((1, 1, 1, 1), (2, 0, 3, 3), (1, 3, 1, 9), (1, 3, 9, 1), (2, 17, 6, 7), (1, 2, 37, 70))


class Scan(NamedTuple):
    axis: int
    backwards: bool


SCANS = {
    "top_pool": Scan(2, backwards=True),
    "bottom_pool": Scan(2, backwards=False),
    "left_pool": Scan(3, backwards=True),
    "right_pool": Scan(3, backwards=False),
}


def _specs(x: Spec) -> tuple[Spec, Spec]:
    checks.rank("x", x, 4)
    checks.expect(max(x.shape[2:]) <= checks.MAX_EXTENT, "lines that int32 can index", x.shape)
    return x, Spec(x.shape, np.dtype(np.int32))


def _grad_specs(x: Spec, max_map: Spec, out_grad: Spec) -> Spec:
    checks.rank("x", x, 4)
    checks.shape("max_map", max_map, x.shape)
    checks.shape("out_grad", out_grad, x.shape)
    checks.dtype("max_map", max_map, np.int32)
    checks.dtype("out_grad", out_grad, x.dtype)
    return x


def _reference(scan: Scan, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    out, max_map = x.copy(), np.empty(x.shape, np.int32)
    best, winners = np.moveaxis(out, scan.axis, 0), np.moveaxis(max_map, scan.axis, 0)
    order = range(len(best))[:: -1 if scan.backwards else 1]
    winners[...] = order[0] if order else 0
    for previous, at in pairwise(order):
        wins = best[at] > best[previous]
        best[at] = np.where(wins, best[at], best[previous])
        winners[at] = np.where(wins, at, winners[previous])
    return out, max_map


def _grad_reference(
    scan: Scan, x: np.ndarray, max_map: np.ndarray, out_grad: np.ndarray
) -> np.ndarray:
    index, grad = max_map.swapaxes(scan.axis, 3), out_grad.swapaxes(scan.axis, 3)
    return scatter_add(grad.shape, index, grad, "max_map").swapaxes(scan.axis, 3)


def _samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    for shape in _SHAPES:
        yield Sample(values(rng, dtype, *shape))
        yield Sample(contested(rng, dtype, *shape))


def _grad_samples(scan: Scan, rng: Rng, dtype: DType) -> Iterator[Sample]:
    for shape in _SHAPES:
        x, out_grad = values(rng, dtype, *shape), values(rng, dtype, *shape)
        yield Sample(x, _reference(scan, x)[1], out_grad)
        yield Sample(x, rng.integers(0, shape[scan.axis], shape, np.int32), out_grad)


def _corner_pool(function: F) -> F:
    return define_op(
        inputs=["x"],
        outputs=["out", "max_map"],
        dtypes=DTYPES,
        infer=_specs,
        reference=partial(_reference, SCANS[function.__name__]),
        samples=_samples,
        gradient=f"{function.__name__}_grad",
    )(function)


def _corner_pool_grad(function: F) -> F:
    scan = SCANS[function.__name__.removesuffix("_grad")]
    return define_op(
        inputs=["x", "max_map", "out_grad"],
        outputs=["x_grad"],
        dtypes=DTYPES,
        infer=_grad_specs,
        reference=partial(_grad_reference, scan),
        samples=partial(_grad_samples, scan),
    )(function)


@_corner_pool
def top_pool(x: TensorLike, **choice: Unpack[Choice]) -> tuple[Tensor, Tensor]:
    """The maximum of `x[..., h:, w]`, and its row in int32: on a tie, the largest."""


@_corner_pool
def bottom_pool(x: TensorLike, **choice: Unpack[Choice]) -> tuple[Tensor, Tensor]:
    """The maximum of `x[..., :h+1, w]`, and its row in int32: on a tie, the smallest."""


@_corner_pool
def left_pool(x: TensorLike, **choice: Unpack[Choice]) -> tuple[Tensor, Tensor]:
    """The maximum of `x[..., h, w:]`, and its column in int32: on a tie, the largest."""


@_corner_pool
def right_pool(x: TensorLike, **choice: Unpack[Choice]) -> tuple[Tensor, Tensor]:
    """The maximum of `x[..., h, :w+1]`, and its column in int32: on a tie, the smallest."""


@_corner_pool_grad
def top_pool_grad(
    x: TensorLike, max_map: TensorLike, out_grad: TensorLike, **choice: Unpack[Choice]
) -> Tensor:
    """Sum each element of `out_grad` into the row that `max_map` names. `x` gives the shape."""


@_corner_pool_grad
def bottom_pool_grad(
    x: TensorLike, max_map: TensorLike, out_grad: TensorLike, **choice: Unpack[Choice]
) -> Tensor:
    """Sum each element of `out_grad` into the row that `max_map` names. `x` gives the shape."""


@_corner_pool_grad
def left_pool_grad(
    x: TensorLike, max_map: TensorLike, out_grad: TensorLike, **choice: Unpack[Choice]
) -> Tensor:
    """Sum each element of `out_grad` into the column that `max_map` names. `x` gives the shape."""


@_corner_pool_grad
def right_pool_grad(
    x: TensorLike, max_map: TensorLike, out_grad: TensorLike, **choice: Unpack[Choice]
) -> Tensor:
    """Sum each element of `out_grad` into the column that `max_map` names. `x` gives the shape."""
