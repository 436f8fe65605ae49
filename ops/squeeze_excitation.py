"""Weighting the channels of an image by what they hold on average."""

from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS
from opreg.op import Choice
from opreg.ops import checks
from opreg.ops.activation import ACTIVATIONS, activated
from opreg.ops.composing import Call
from opreg.ops.precision import in_float64
from opreg.ops.sampling import DType, Rng, values
from opreg.tensors import TensorLike


def _specs(
    x: Spec, squeeze: Spec, excite: Spec, squeeze_bias: Any, excite_bias: Any, **attrs: str
) -> Spec:
    checks.rank("x", x, 4)
    checks.rank("squeeze", squeeze, 4)
    channels, hidden = x.shape[1], squeeze.shape[0]
    checks.expect(hidden and all(x.shape[1:]), "channels and pixels", (x.shape, squeeze.shape))
    for name, filter, bias, shape in (
        ("squeeze", squeeze, squeeze_bias, (hidden, channels, 1, 1)),
        ("excite", excite, excite_bias, (channels, hidden, 1, 1)),
    ):
        checks.shape(name, filter, shape)
        checks.dtype(name, filter, x.dtype)
        checks.shape(f"{name}_bias", bias, shape[:1])
        checks.dtype(f"{name}_bias", bias, x.dtype, np.float32)
    for name, value in attrs.items():
        checks.choice(name, value, ACTIVATIONS)
    return Spec(x.shape, x.dtype)


@in_float64
def _reference(
    x: np.ndarray,
    squeeze: np.ndarray,
    excite: np.ndarray,
    squeeze_bias: Any,
    excite_bias: Any,
    *,
    activation: str,
    gate: str,
) -> np.ndarray:
    weights = x.mean((2, 3))
    for filter, bias, name in ((squeeze, squeeze_bias, activation), (excite, excite_bias, gate)):
        weights = activated(name, weights @ filter[..., 0, 0].T + (0 if bias is None else bias))
    return x * weights[..., None, None]


def _parts(
    call: Call,
    x: Any,
    squeeze: Any,
    excite: Any,
    squeeze_bias: Any,
    excite_bias: Any,
    *,
    activation: str,
    gate: str,
) -> Any:
    means = call("pool2d", x, x.shape[2:], pooling_type="avg")
    hidden = call("fused_conv2d", means, squeeze, squeeze_bias, activation=activation)
    return call("multiply", x, call("fused_conv2d", hidden, excite, excite_bias, activation=gate))


def _samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    def inputs(channels: int, hidden: int, *pixels: int) -> list[np.ndarray]:
        shapes = (2, channels, *pixels), (hidden, channels, 1, 1), (channels, hidden, 1, 1)
        return [values(rng, dtype, *shape) for shape in (*shapes, (hidden,), (channels,))]

    yield Sample(*inputs(1, 1, 1, 1)[:3])
    yield Sample(*inputs(8, 2, 5, 7))
    yield Sample(*inputs(19, 5, 3, 4), activation="swish", gate="hard_sigmoid")


@define_op(
    inputs=["x", "squeeze", "excite", "squeeze_bias", "excite_bias"],
    dtypes=FLOATS,
    infer=_specs,
    reference=_reference,
    decompose=_parts,
    samples=_samples,
)
def squeeze_excite(
    x: TensorLike,
    squeeze: TensorLike,
    excite: TensorLike,
    squeeze_bias: TensorLike | None = None,
    excite_bias: TensorLike | None = None,
    activation: str = "relu",
    gate: str = "sigmoid",
    **choice: Unpack[Choice],
) -> Tensor:
    """`x * gate(conv2d(activation(conv2d(means, squeeze)), excite))`, with biases and 1x1 filters.

    `means` has the average of each channel of each image. Both functions are as in `fused_conv2d`.
    """
