"""Arithmetic, with NumPy's broadcasting and promotion. Kernels get both inputs in one dtype."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Unpack

import numpy as np

from opreg import InvalidArgumentError, Sample, Spec, Tensor, bfloat16, define_op
from opreg.dtypes import FLOATS
from opreg.op import Choice, F
from opreg.ops.sampling import AWKWARD_CHANNELS, DType, Rng, values
from opreg.tensors import TensorLike

_WITH_INTEGERS = (*FLOATS, "int32", "int64")


def promoted(*dtypes: DType) -> DType:
    """NumPy's promotion. `np.result_type` does not know bfloat16, but the ufuncs do."""
    if bfloat16 not in dtypes:
        return np.result_type(*dtypes)
    result = bfloat16
    for dtype in dtypes:
        result = np.add.resolve_dtypes((result, dtype, None))[-1]
    return result


def _specs(x: Spec, y: Spec) -> Spec:
    try:
        shape = np.broadcast_shapes(x.shape, y.shape)
    except ValueError:
        raise InvalidArgumentError(
            f"expected shapes that broadcast, got {x.shape} and {y.shape}"
        ) from None
    return Spec(shape, promoted(x.dtype, y.dtype))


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


def _binary(ufunc: np.ufunc, dtypes: Sequence[str]) -> Callable[[F], F]:
    return define_op(
        inputs=["x", "y"],
        dtypes=dtypes,
        dtype_from="out",
        infer=_specs,
        reference=np.errstate(all="ignore")(ufunc),
        samples=_samples,
    )


@_binary(np.add, _WITH_INTEGERS)
def add(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x + y`. A Python scalar takes the tensor's dtype."""


@_binary(np.subtract, _WITH_INTEGERS)
def subtract(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x - y`. A Python scalar takes the tensor's dtype."""


@_binary(np.multiply, _WITH_INTEGERS)
def multiply(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x * y`. A Python scalar takes the tensor's dtype."""


@_binary(np.divide, FLOATS)
def divide(x: TensorLike, y: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x / y`, for floats. A Python scalar takes the tensor's dtype."""
