"""Arithmetic, with NumPy's broadcasting and promotion. Kernels get the inputs in one dtype.

A Python scalar takes the tensor's dtype. Integers wrap around, and dividing one by 0 gives 0.
"""

from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Tensor, define_elementwise
from opreg.dtypes import NUMBERS, REAL, is_inexact
from opreg.op import Choice
from opreg.ops.sampling import AWKWARD_CHANNELS, DType, Rng, values
from opreg.tensors import TensorLike


def _samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    shapes: list[Any] = [
        ((), ()),
        ((67,), (67,)),
        ((0, 3), (3,)),
        ((3, 1), (1, 5)),
        ((5,), (2, 3, 5)),
    ]
    for channels in AWKWARD_CHANNELS:
        image = (2, channels, 3, 5)
        shapes += [(image, image), (image, (channels, 1, 1)), ((2, channels, 1, 1), image)]
    shapes += [((2, 17, 3, 5), (5,)), ((2, 17, 3, 5), (2, 1, 3, 5)), ((2, 1, 3, 1), (1, 17, 1, 5))]
    for x, y in shapes:
        yield Sample(values(rng, dtype, *x), values(rng, dtype, *y))
    yield Sample(values(rng, dtype, 2, 17, 3, 5), 3)
    yield Sample(3, values(rng, dtype, 2, 17, 3, 5))


def _trunc_divide(x: Any, y: Any) -> Any:
    return np.trunc(x / y) if is_inexact(x.dtype) else (x - np.fmod(x, y)) // y


def _pow(x: Any, y: Any) -> Any:
    if is_inexact(x.dtype):
        return x**y
    return np.where((y < 0) & (abs(x) != 1), 0, x ** np.where(y < 0, y & 1, y))


@define_elementwise(formula=np.add, dtypes=NUMBERS, samples=_samples)
def add(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x + y`."""


@define_elementwise(formula=np.subtract, dtypes=NUMBERS, samples=_samples)
def subtract(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x - y`."""


@define_elementwise(formula=np.multiply, dtypes=NUMBERS, samples=_samples)
def multiply(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x * y`."""


@define_elementwise(formula=np.divide, samples=_samples)
def divide(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x / y`, for floats."""


@define_elementwise(formula=np.floor_divide, dtypes=NUMBERS)
def floor_divide(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x // y`."""


@define_elementwise(formula=_trunc_divide, dtypes=NUMBERS)
def trunc_divide(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x / y`, rounded towards zero."""


@define_elementwise(formula=np.remainder, dtypes=NUMBERS)
def remainder(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x % y`, which has the sign of `y`."""


@define_elementwise(formula=np.fmod, dtypes=NUMBERS)
def fmod(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """What `trunc_divide` leaves, which has the sign of `x`."""


@define_elementwise(formula=_pow, dtypes=NUMBERS)
def pow(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x ** y`. An integer to a negative power is rounded towards zero."""


@define_elementwise(formula=np.maximum, dtypes=REAL)
def maximum(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """The greater of the two, or NaN if either is."""


@define_elementwise(formula=np.minimum, dtypes=REAL)
def minimum(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """The lesser of the two, or NaN if either is."""


@define_elementwise(
    formula=lambda x, low, high: np.minimum(np.maximum(x, low), high), dtypes=NUMBERS
)
def clip(x: TensorLike, low: TensorLike, high: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`minimum(maximum(x, low), high)`."""
