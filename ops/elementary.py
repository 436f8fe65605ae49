"""The elementary functions of one number."""

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from opreg import Tensor, define_elementwise, op
from opreg.dtypes import NUMBERS, is_inexact
from opreg.op import Choice
from opreg.tensors import TensorLike


def _rounding(ufunc: np.ufunc) -> Callable[[Any], Any]:
    return lambda x: ufunc(x) if is_inexact(x.dtype) else x


@define_elementwise(formula=np.absolute, dtypes=NUMBERS)
def abs(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """The magnitude."""


@define_elementwise(formula=np.negative, dtypes=NUMBERS)
def negative(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`-x`."""


@define_elementwise(formula=np.sign, dtypes=NUMBERS)
def sign(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """-1, 0 or 1, or NaN for NaN."""


@define_elementwise(formula=np.square, dtypes=NUMBERS)
def square(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x * x`."""


@define_elementwise(formula=_rounding(np.floor), dtypes=NUMBERS)
def floor(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """Round down."""


@define_elementwise(formula=_rounding(np.ceil), dtypes=NUMBERS)
def ceil(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """Round up."""


@define_elementwise(formula=_rounding(np.rint), dtypes=NUMBERS, edges=[-0.5, 1.5, 2.5])
def round(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """Round to the nearest integer, and halves to the even one."""


@define_elementwise(formula=_rounding(np.trunc), dtypes=NUMBERS)
def trunc(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """Round towards zero."""


@define_elementwise(formula=np.reciprocal)
def reciprocal(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`1 / x`."""


@define_elementwise(formula=np.sqrt)
def sqrt(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """The square root."""


@define_elementwise(formula=lambda x: 1 / np.sqrt(x))
def rsqrt(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`1 / sqrt(x)`."""


@define_elementwise(formula=np.exp)
def exp(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`e ** x`."""


@define_elementwise(formula=np.expm1)
def expm1(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""


@define_elementwise(formula=np.log)
def log(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """The natural logarithm."""


@define_elementwise(formula=np.log1p)
def log1p(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`log(1 + x)`, accurate near 0."""


@define_elementwise(formula=op.erf)
def erf(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """The error function."""


@define_elementwise(formula=np.sin)
def sin(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """The sine of radians."""


@define_elementwise(formula=np.cos)
def cos(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """The cosine of radians."""


@define_elementwise(formula=np.tan)
def tan(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """The tangent of radians."""


@define_elementwise(formula=np.arctan)
def atan(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """The inverse tangent."""
