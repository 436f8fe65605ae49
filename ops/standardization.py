"""Norms that take their statistics from the input: layer, RMS, group and instance norm."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS
from opreg.op import Attrs, Choice, F
from opreg.ops import checks
from opreg.ops.composing import Call, rounded, summed_to, widened
from opreg.ops.precision import in_float64
from opreg.ops.sampling import DType, Rng, values
from opreg.tensors import TensorLike

Shape = tuple[int, ...]


class Grouping(NamedTuple):
    """Each norm is this: view `x` as `shape`, standardise over `axes`, then apply a scale and a
    bias that are viewed as `affine`."""

    shape: Shape
    axes: Shape
    affine: Shape
    centered: bool = True


def trailing(x: Any, axis: int, centered: bool = True) -> Grouping:
    width = prod(x.shape[axis:])
    return Grouping((prod(x.shape[:axis]), width), (1,), (width,), centered)


def grouped(x: Any, groups: int, data_format: str = "NCHW") -> Grouping:
    if data_format == "NHWC":
        batch, *size, channels = x.shape
        affine = (groups, channels // groups)
        return Grouping((batch, prod(size), *affine), (1, 3), affine)
    batch, channels, *size = x.shape
    affine = (groups, channels // groups)
    return Grouping((batch, *affine, prod(size)), (2, 3), (*affine, 1))


@in_float64
def _reference(x: np.ndarray, scale: Any, bias: Any, *, how: Grouping, epsilon: float) -> Any:
    out = x.reshape(how.shape)
    if how.centered:
        out = out - out.mean(how.axes, keepdims=True)
    out = out / np.sqrt((out * out).mean(how.axes, keepdims=True) + epsilon)
    if scale is not None:
        out = out * scale.reshape(how.affine)
    if bias is not None:
        out = out + bias.reshape(how.affine)
    return out.reshape(x.shape)


def _standardized(call: Call, x: Any, how: Grouping, epsilon: float) -> tuple[Any, Any]:
    """With the deviation by which it was divided."""
    x = call("reshape", widened(call, x), how.shape)
    if how.centered:
        x = call("subtract", x, call("reduce_mean", x, how.axes, True))
    variance = call("reduce_mean", call("multiply", x, x), how.axes, True)
    deviation = call("sqrt", call("add", variance, epsilon))
    return call("divide", x, deviation), deviation


def _parts(call: Call, x: Any, scale: Any, bias: Any, *, how: Grouping, epsilon: float) -> Any:
    out, _ = _standardized(call, x, how, epsilon)
    for op, term in (("multiply", scale), ("add", bias)):
        if term is not None:
            out = call(op, out, call("reshape", term, how.affine))
    return rounded(call, call("reshape", out, x.shape), x)


def _gradients(
    call: Call, x: Any, scale: Any, bias: Any, out_grad: Any, how: Grouping, epsilon: float
) -> tuple[Any, ...]:
    def gradient_of(term: Any, grad: Any) -> Any:
        if term is None:
            return None
        return rounded(call, call("reshape", summed_to(call, grad, how.affine), term.shape), term)

    unit, deviation = _standardized(call, x, how, epsilon)
    grad = call("reshape", widened(call, out_grad), how.shape)
    affine = gradient_of(scale, call("multiply", grad, unit)), gradient_of(bias, grad)
    if scale is not None:
        grad = call("multiply", grad, call("reshape", scale, how.affine))
    along = call("reduce_mean", call("multiply", grad, unit), how.axes, True)
    if how.centered:
        grad = call("subtract", grad, call("reduce_mean", grad, how.axes, True))
    grad = call("divide", call("subtract", grad, call("multiply", unit, along)), deviation)
    return rounded(call, call("reshape", grad, x.shape), x), *affine


def _normalize(x: Spec, *affine: Spec | None, epsilon: Any, **attrs: Any) -> Attrs:
    normal: Attrs = {"epsilon": checks.number("epsilon", epsilon)}
    checks.expect(epsilon >= 0, "an epsilon of 0 or more", epsilon)
    if "axis" in attrs:
        return normal | {"axis": checks.axis("axis", attrs["axis"], x.ndim)}
    checks.expect(x.ndim >= 3 and x.shape[1], "x of rank 3 or more, with channels", x.shape)
    if "groups" in attrs:
        normal["groups"] = groups = checks.integer("groups", attrs["groups"])
        checks.expect(x.shape[1] % groups == 0, f"channels that {groups} groups divide", x.shape[1])
    return normal


def _specs(x: Spec, *affine: Spec | None, axis: int | None = None, **attrs: Any) -> Spec:
    for name, spec in zip(("scale", "bias"), affine, strict=False):
        checks.shape(name, spec, x.shape[1:2] if axis is None else x.shape[axis:])
        checks.dtype(name, spec, x.dtype, np.float32)
    return x


def _layer_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    yield Sample(values(rng, dtype, 1))
    yield Sample(values(rng, dtype, 0, 4))
    yield Sample(values(rng, dtype, 3, 67), *values(rng, dtype, 2, 67))
    yield Sample(values(rng, dtype, 2, 3, 5), *values(rng, np.float32, 2, 3, 5), 0.5, axis=1)
    yield Sample(values(rng, dtype, 2, 3, 2, 16), None, values(rng, dtype, 16))
    yield Sample((300 * values(rng, dtype, 2, 515) + 3000).astype(dtype))


def _rms_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    for sample in _layer_samples(rng, dtype):
        yield Sample(*sample.inputs[:2], **sample.attrs)


def _instance_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    scale, bias = values(rng, dtype, 2, 6)
    yield Sample(values(rng, dtype, 0, 6, 2))
    yield Sample(values(rng, dtype, 2, 6, 17), scale, epsilon=0.5)
    yield Sample(values(rng, dtype, 2, 6, 3, 5), *values(rng, np.float32, 2, 6))
    yield Sample(values(rng, dtype, 2, 3, 5, 6), scale, bias, data_format="NHWC")
    yield Sample(values(rng, dtype, 1, 6, 2, 3, 4), None, bias)


def _group_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    for sample, groups in zip(_instance_samples(rng, dtype), (2, 6, 3, 2, 1), strict=True):
        yield Sample(*sample.inputs, groups=groups, **sample.attrs)


def _norm(
    grouping: Callable[..., Grouping], inputs: Sequence[str], **definition: Any
) -> Callable[[F], F]:
    """`grouping(x, **attrs)` gets the attributes other than epsilon."""

    def reference(x: Any, scale: Any, bias: Any = None, *, epsilon: float, **attrs: Any) -> Any:
        return _reference(x, scale, bias, how=grouping(x, **attrs), epsilon=epsilon)

    def parts(
        call: Call, x: Any, scale: Any, bias: Any = None, *, epsilon: float, **attrs: Any
    ) -> Any:
        return _parts(call, x, scale, bias, how=grouping(x, **attrs), epsilon=epsilon)

    def gradient(
        call: Call,
        x: Any,
        scale: Any,
        out_grad: Any,
        epsilon: float,
        bias: Any = None,
        **attrs: Any,
    ) -> Any:
        return _gradients(call, x, scale, bias, out_grad, grouping(x, **attrs), epsilon)

    definition.setdefault("decompose", parts)
    return define_op(
        inputs=inputs,
        dtypes=FLOATS,
        normalize=_normalize,
        infer=_specs,
        reference=reference,
        gradient=gradient,
        **definition,
    )


def _per_channel(x: Any, data_format: str = "NCHW") -> Grouping:
    return grouped(x, x.shape[-1 if data_format == "NHWC" else 1], data_format)


@_norm(trailing, ["x", "scale", "bias"], samples=_layer_samples)
def layer_norm(
    x: TensorLike,
    scale: TensorLike | None = None,
    bias: TensorLike | None = None,
    epsilon: float = 1e-5,
    axis: int = -1,
    **choice: Unpack[Choice],
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, over the axes from `axis` on.

    `scale` and `bias` have the shape of those axes, in float32 or the dtype of `x`.
    """


@_norm(partial(trailing, centered=False), ["x", "scale"], samples=_rms_samples)
def rms_norm(
    x: TensorLike,
    scale: TensorLike | None = None,
    epsilon: float = 1e-6,
    axis: int = -1,
    **choice: Unpack[Choice],
) -> Tensor:
    """`x / sqrt(mean(x * x) + epsilon) * scale`, with the axes and `scale` of `layer_norm`."""


@_norm(grouped, ["x", "scale", "bias"], images=["x", "out"], samples=_group_samples)
def group_norm(
    x: TensorLike,
    scale: TensorLike | None = None,
    bias: TensorLike | None = None,
    epsilon: float = 1e-5,
    groups: int = 1,
    data_format: str = "NCHW",
    **choice: Unpack[Choice],
) -> Tensor:
    """Standardise each group of channels of each image, for `x` of rank 3 or more.

    `scale` and `bias` are `[C]`, in float32 or the dtype of `x`.
    """


@_norm(
    _per_channel,
    ["x", "scale", "bias"],
    images=["x", "out"],
    decompose=lambda call, x, *affine, epsilon: call("group_norm", x, *affine, epsilon, x.shape[1]),
    samples=_instance_samples,
)
def instance_norm(
    x: TensorLike,
    scale: TensorLike | None = None,
    bias: TensorLike | None = None,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    **choice: Unpack[Choice],
) -> Tensor:
    """`group_norm` with a group for each channel."""
