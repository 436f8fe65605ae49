"""Batch normalisation and softmax."""

from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS
from opreg.op import Attrs, Choice
from opreg.ops import checks
from opreg.ops.composing import Call, rounded, widened
from opreg.ops.precision import in_float64
from opreg.ops.sampling import AWKWARD_CHANNELS, DType, Rng, values
from opreg.tensors import TensorLike

_STATISTICS = ("mean", "variance", "scale", "bias")


def _batch_norm_attrs(*specs: Spec | None, epsilon: Any) -> Attrs:
    return {"epsilon": checks.number("epsilon", epsilon)}


def _batch_norm_specs(x: Spec, *statistics: Spec | None, epsilon: float) -> Spec:
    checks.expect(2 <= x.ndim <= 4, "x of rank 2 to 4", f"shape {x.shape}")
    checks.expect(all(x.shape[1:]), "x with no empty axis but the batch", f"shape {x.shape}")
    checks.expect(epsilon >= 0, "an epsilon of 0 or more", epsilon)
    for name, spec in zip(_STATISTICS, statistics, strict=True):
        checks.shape(name, spec, x.shape[1:2])
        checks.dtype(name, spec, x.dtype, np.float32)
    return x


@np.errstate(all="ignore")
def _batch_norm_reference(x: np.ndarray, *statistics: Any, epsilon: float) -> np.ndarray:
    mean, variance, scale, bias = (
        np.asarray(absent if given is None else given, np.float64).reshape(-1, *[1] * (x.ndim - 2))
        for given, absent in zip(statistics, (0, 1, 1, 0), strict=True)
    )
    out = (x.astype(np.float64) - mean) / np.sqrt(variance + epsilon) * scale + bias
    return out.astype(x.dtype)


def _batch_norm_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    def statistics(channels: int, dtype: Any) -> list[np.ndarray]:
        mean, scale, bias = values(rng, dtype, 3, channels)
        return [mean, rng.uniform(0.1, 2, channels).astype(dtype), scale, bias]

    mean, variance, scale, bias = statistics(5, dtype)
    yield Sample(values(rng, dtype, 3, 5), mean, variance)
    yield Sample(values(rng, dtype, 0, 5, 2, 2), mean, variance)
    yield Sample(values(rng, dtype, 2, 5, 7), mean, variance, scale, epsilon=0.5)
    yield Sample(values(rng, dtype, 2, 7, 5), mean, variance, None, bias, data_format="NHWC")
    yield Sample(values(rng, dtype, 2, 3, 4, 5), mean, variance, scale, bias, data_format="NHWC")
    for channels in AWKWARD_CHANNELS:
        yield Sample(values(rng, dtype, 2, channels, 3, 5), *statistics(channels, np.float32))


def _softmax_attrs(x: Spec, *, axis: Any) -> Attrs:
    return {"axis": checks.axis("axis", axis, x.ndim)}


@np.errstate(all="ignore")
def _softmax_reference(x: np.ndarray, *, axis: int) -> np.ndarray:
    precise = x.astype(np.float64)
    powers = np.exp(precise - precise.max(axis, keepdims=True))
    return (powers / powers.sum(axis, keepdims=True)).astype(x.dtype)


def log_probabilities(x: np.ndarray, *, axis: int) -> np.ndarray:
    """The largest power is 1. It stays out of the sum, where it would swallow tiny ones."""
    shifted = x - x.max(axis, keepdims=True)
    powers, top = np.exp(shifted), x.argmax(axis, keepdims=True)
    np.put_along_axis(powers, top, np.take_along_axis(powers, top, axis) - 1, axis)
    shifted -= np.log1p(powers.sum(axis, np.float64, keepdims=True)).astype(x.dtype)
    return shifted


def _log_softmax_parts(call: Call, x: Any, *, axis: int) -> Any:
    wide = widened(call, x)
    shifted = call("subtract", wide, call("reduce_max", wide, axis, True))
    total = call("reduce_sum", call("exp", shifted), axis, True)
    return rounded(call, call("subtract", shifted, call("log", total)), x)


def _log_softmax_gradient(call: Call, out: Any, out_grad: Any, axis: int) -> Any:
    total = call("reduce_sum", out_grad, axis, True)
    return call("subtract", out_grad, call("multiply", call("exp", out), total))


def _softmax_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    yield Sample(values(rng, dtype, 1))
    yield Sample(values(rng, dtype, 0, 4))
    yield Sample(np.array([[-np.inf, 0, 1], [300, 301, -300]], dtype))
    yield Sample((values(rng, dtype, 2, 3000) - 300).astype(dtype))
    for axis in range(4):
        yield Sample(values(rng, dtype, 2, 17, 3, 5), axis=axis)


@define_op(
    inputs=["x", *_STATISTICS],
    images=["x", "out"],
    dtypes=FLOATS,
    normalize=_batch_norm_attrs,
    infer=_batch_norm_specs,
    reference=_batch_norm_reference,
    samples=_batch_norm_samples,
)
def batch_norm(
    x: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    scale: TensorLike | None = None,
    bias: TensorLike | None = None,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    **choice: Unpack[Choice],
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias` per channel, for `x` of rank 2 to 4.

    The four statistics are `[C]`, each in float32 or the dtype of `x`.
    """


@define_op(
    inputs=["x"],
    dtypes=FLOATS,
    normalize=_softmax_attrs,
    infer=lambda x, *, axis: x,
    reference=_softmax_reference,
    samples=_softmax_samples,
)
def softmax(x: TensorLike, axis: int = -1, **choice: Unpack[Choice]) -> Tensor:
    """`exp(x - max) / sum(exp(x - max))` along `axis`."""


@define_op(
    inputs=["x"],
    dtypes=FLOATS,
    normalize=_softmax_attrs,
    infer=lambda x, *, axis: x,
    reference=in_float64(log_probabilities),
    decompose=_log_softmax_parts,
    gradient=_log_softmax_gradient,
    samples=_softmax_samples,
)
def log_softmax(x: TensorLike, axis: int = -1, **choice: Unpack[Choice]) -> Tensor:
    """`x - max - log(sum(exp(x - max)))` along `axis`."""
