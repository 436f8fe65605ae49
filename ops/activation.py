"""Activations: functions of one element."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS
from opreg.op import Choice, F
from opreg.ops import checks
from opreg.ops.sampling import AWKWARD_CHANNELS, DType, Rng, values
from opreg.tensors import TensorLike

_erfc = np.vectorize(math.erfc, otypes=[np.float64])

# Each takes float64, and has the op's defaults: `fused_conv2d` applies them by name.
FORMULAS: dict[str, Callable[..., np.ndarray]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "swish": lambda x: x / (1 + np.exp(-x)),
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "leaky_relu": lambda x, negative_slope=0.01: np.where(x >= 0, x, negative_slope * x),
    "hard_sigmoid": lambda x, slope=1 / 6, offset=0.5: np.clip(slope * x + offset, 0, 1),
}


def _activation(**sample_attrs: float) -> Callable[[F], F]:
    def samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
        yield Sample(values(rng, dtype))
        yield Sample(np.array([-90, -6, -3, -0.0, 0, 1e-4, 3, 6, 90], dtype))
        yield Sample(values(rng, dtype, 0, 16, 2, 2))
        yield Sample(values(rng, dtype, 3, 67), **sample_attrs)
        for channels in AWKWARD_CHANNELS:
            yield Sample((4 * values(rng, dtype, 2, channels, 3, 5)).astype(dtype))

    def define(function: F) -> F:
        @np.errstate(all="ignore")
        def reference(x: np.ndarray, **attrs: float) -> np.ndarray:
            return np.asarray(FORMULAS[function.__name__](x.astype(np.float64), **attrs), x.dtype)

        return define_op(
            inputs=["x"],
            dtypes=FLOATS,
            normalize=_numbers,
            infer=_like_input,
            reference=reference,
            samples=samples,
        )(function)

    return define


def _numbers(x: Spec, **attrs: Any) -> dict[str, float]:
    return {name: checks.number(name, value) for name, value in attrs.items()}


def _like_input(x: Spec, **attrs: float) -> Spec:
    return x


@_activation()
def relu(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`max(x, 0)`."""


@_activation()
def relu6(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`clip(x, 0, 6)`."""


@_activation()
def sigmoid(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`1 / (1 + exp(-x))`."""


@_activation()
def tanh(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """The hyperbolic tangent."""


@_activation()
def gelu(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x * (1 + erf(x / sqrt(2))) / 2`, not the tanh approximation."""


@_activation()
def swish(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x * sigmoid(x)`, also known as SiLU."""


@_activation()
def hard_swish(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """`x * clip(x + 3, 0, 6) / 6`."""


@_activation(negative_slope=1.5)
def leaky_relu(x: TensorLike, negative_slope: float = 0.01, **choice: Unpack[Choice]) -> Tensor:
    """`x` where it is not negative, else `negative_slope * x`."""


@_activation(slope=0.4, offset=0.25)
def hard_sigmoid(
    x: TensorLike, slope: float = 1 / 6, offset: float = 0.5, **choice: Unpack[Choice]
) -> Tensor:
    """`clip(slope * x + offset, 0, 1)`."""
