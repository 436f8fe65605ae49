"""Activations. Each has its true limit at the infinities, and gives NaN for NaN."""

import math
from typing import Any, Unpack

import numpy as np

from opreg import Tensor, define_elementwise
from opreg.op import Choice, erfc
from opreg.tensors import TensorLike

# Every gate below is 0 from here down, even in float64.
_CLOSED = -1000.0

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _gated(x: Any, gate: Any) -> Any:
    """`x * gate`, but 0 and not NaN at minus infinity."""
    return np.maximum(x, _CLOSED) * gate


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _softplus(x: Any) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def _elu(x: Any, *, alpha: float) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(x))


def _gelu_tanh(x: Any) -> Any:
    return _gated(x, _sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)))


@define_elementwise(formula=lambda x: np.maximum(x, 0))
def relu(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`max(x, 0)`."""


# The lower bound comes last, since a GPU applies it for nothing as it rounds to 16 bits.
@define_elementwise(formula=lambda x: np.maximum(np.minimum(x, 6), 0), edges=[6])
def relu6(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`clip(x, 0, 6)`."""


@define_elementwise(formula=_sigmoid)
def sigmoid(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`1 / (1 + exp(-x))`."""


@define_elementwise(formula=np.tanh)
def tanh(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """The hyperbolic tangent."""


@define_elementwise(formula=lambda x: _gated(x, erfc(x * -math.sqrt(0.5)) / 2))
def gelu(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x * (1 + erf(x / sqrt(2))) / 2`, not the tanh approximation."""


@define_elementwise(formula=_gelu_tanh)
def gelu_tanh(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`."""


@define_elementwise(formula=lambda x: np.maximum(x, _CLOSED) / (1 + np.exp(-x)))
def swish(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x * sigmoid(x)`, also known as SiLU."""


@define_elementwise(formula=lambda x: _gated(x, np.clip(x + 3, 0, 6) * (1 / 6)), edges=[-3, 3])
def hard_swish(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x * clip(x + 3, 0, 6) / 6`."""


@define_elementwise(formula=lambda x, *, negative_slope: np.where(x < 0, negative_slope * x, x))
def leaky_relu(x: TensorLike, negative_slope: float = 0.01, **choice: Unpack[Choice]) -> Tensor:
    """`x` where it is not negative, else `negative_slope * x`."""


@define_elementwise(formula=lambda x, slope: np.where(x < 0, slope * x, x))
def prelu(x: TensorLike, slope: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x` where it is not negative, else `slope * x`. The two broadcast."""


@define_elementwise(
    formula=lambda x, *, slope, offset: np.clip(slope * x + offset, 0, 1), edges=[-3, 3]
)
def hard_sigmoid(
    x: TensorLike, slope: float = 1 / 6, offset: float = 0.5, **choice: Unpack[Choice]
) -> Tensor:
    """`clip(slope * x + offset, 0, 1)`."""


@define_elementwise(formula=lambda x, *, beta: _softplus(beta * x) / beta)
def softplus(x: TensorLike, beta: float = 1.0, **choice: Unpack[Choice]) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`."""


@define_elementwise(formula=lambda x: np.where(np.isinf(x), np.sign(x), x / (1 + abs(x))))
def softsign(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x / (1 + abs(x))`."""


@define_elementwise(formula=lambda x: _gated(x, np.tanh(_softplus(x))))
def mish(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x * tanh(softplus(x))`."""


@define_elementwise(formula=_elu)
def elu(x: TensorLike, alpha: float = 1.0, **choice: Unpack[Choice]) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""


@define_elementwise(formula=lambda x, *, scale, alpha: scale * _elu(x, alpha=alpha))
def selu(
    x: TensorLike, scale: float = _SELU_SCALE, alpha: float = _SELU_ALPHA, **choice: Unpack[Choice]
) -> Tensor:
    """`scale * elu(x, alpha)`."""


# What `fused_conv2d` takes by name. Users' kernels for it know these alone, so it never grows.
ACTIVATIONS: dict[str, Any] = {
    function.__name__: function
    for function in (relu, relu6, sigmoid, tanh, gelu, swish, hard_swish, leaky_relu, hard_sigmoid)
}


def activated(name: str | None, x: np.ndarray) -> np.ndarray:
    """The reference of one of `ACTIVATIONS`, with its defaults."""
    return ACTIVATIONS[name].op.reference(x) if name else x
