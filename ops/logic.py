"""Comparisons, and what is done with their results. Inputs broadcast and promote."""

from collections.abc import Iterator
from typing import Unpack

import numpy as np

from opreg import Sample, Tensor, define_elementwise
from opreg.dtypes import INTEGERS, REAL
from opreg.op import Choice
from opreg.ops.sampling import DType, Rng, values
from opreg.tensors import TensorLike

_BITS = ("bool", *INTEGERS)


def _where_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    image = (2, 17, 3, 5)
    for mask, x, y in ((image, image, image), ((3, 5), image, ()), ((3, 1), (5,), (2, 1, 1))):
        yield Sample(
            np.asarray(rng.random(mask) < 0.5), values(rng, dtype, *x), values(rng, dtype, *y)
        )


@define_elementwise(
    formula=lambda condition, x, y: np.where(condition, x, y),
    dtypes=REAL,
    dtype_from="x",
    samples=_where_samples,
)
def where(condition: TensorLike, x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x` where the bool `condition` holds, else `y`."""


@define_elementwise(formula=np.equal, dtypes=REAL)
def equal(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x == y`."""


@define_elementwise(formula=np.not_equal, dtypes=REAL)
def not_equal(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x != y`."""


@define_elementwise(formula=np.less, dtypes=REAL)
def less(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x < y`."""


@define_elementwise(formula=np.less_equal, dtypes=REAL)
def less_equal(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x <= y`."""


@define_elementwise(formula=np.greater, dtypes=REAL)
def greater(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x > y`."""


@define_elementwise(formula=np.greater_equal, dtypes=REAL)
def greater_equal(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x >= y`."""


@define_elementwise(formula=np.logical_and, dtypes=REAL)
def logical_and(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """Whether both are other than 0."""


@define_elementwise(formula=np.logical_or, dtypes=REAL)
def logical_or(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """Whether either is other than 0."""


@define_elementwise(formula=np.logical_xor, dtypes=REAL)
def logical_xor(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """Whether exactly one is other than 0."""


@define_elementwise(formula=np.logical_not, dtypes=REAL)
def logical_not(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x == 0`."""


@define_elementwise(formula=np.bitwise_and, dtypes=_BITS)
def bitwise_and(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x & y`."""


@define_elementwise(formula=np.bitwise_or, dtypes=_BITS)
def bitwise_or(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x | y`."""


@define_elementwise(formula=np.bitwise_xor, dtypes=_BITS)
def bitwise_xor(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x ^ y`."""


@define_elementwise(formula=np.invert, dtypes=_BITS)
def bitwise_not(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`~x`."""


@define_elementwise(formula=np.isnan, dtypes=REAL, edges=[np.nan])
def isnan(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """Whether `x` is NaN."""


@define_elementwise(formula=np.isinf, dtypes=REAL, edges=[-np.inf, np.inf])
def isinf(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """Whether `x` is either infinity."""
