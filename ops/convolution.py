"""Convolution, alone and fused with what usually follows it."""

from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS
from opreg.op import Attrs, Choice
from opreg.ops import checks, windows
from opreg.ops.activation import ACTIVATIONS, activated
from opreg.ops.checks import Ints
from opreg.ops.sampling import DType, Rng, channels_last, geometries, pick, values
from opreg.ops.windows import WindowAxis
from opreg.tensors import TensorLike

_WINDOW = itemgetter("strides", "dilations", "paddings", "padding_algorithm")


def normalize(input: Spec, filter: Spec, *_: Spec | None, **attrs: Any) -> Attrs:
    """Pairs, four explicit pads (top, bottom, left, right) and a number of groups."""
    checks.image("input", input)
    checks.rank("filter", filter, 4)
    checks.expect(all(filter.shape), "a filter with no axis of size 0", filter.shape)
    strides, dilations, paddings = windows.explicit(
        input.shape[2:],
        filter.shape[2:],
        *_WINDOW(attrs),
    )
    return {
        "strides": strides,
        "paddings": paddings,
        "padding_algorithm": "EXPLICIT",
        "dilations": dilations,
        "groups": checks.integer("groups", attrs["groups"]),
    }


def window_axes(size: windows.Pair, filter: Any, attrs: Attrs) -> list[WindowAxis]:
    """How a filter moves over an image of `size`, given normalised attributes."""
    return windows.window_axes(
        size, filter.shape[2:], attrs["strides"], attrs["dilations"], attrs["paddings"]
    )


sweeps = window_axes  # the name in plug-ins that were copied from the released example


def output_shape(input: Spec, filter: Spec, attrs: Attrs) -> tuple[int, ...]:
    (batch, channels, *size), groups = input.shape, attrs["groups"]
    if channels != (wanted := filter.shape[1] * groups):
        expected = f"{wanted} input channels for filter {filter.shape} in {groups} group(s)"
        checks.refuse(expected, channels)
    if filter.shape[0] % groups:
        checks.refuse(f"output channels that {groups} groups divide", filter.shape[0])
    return batch, filter.shape[0], *map(WindowAxis.count, window_axes(tuple(size), filter, attrs))


def _conv2d_specs(input: Spec, filter: Spec, **attrs: Any) -> Spec:
    out = checks.output(output_shape(input, filter, attrs), input.dtype)
    checks.dtype("filter", filter, input.dtype)
    return out


def fused_conv2d_specs(
    input: Spec, filter: Spec, bias: Spec | None, residual: Spec | None, **attrs: Any
) -> Spec:
    out = _conv2d_specs(input, filter, **attrs)
    checks.shape("bias", bias, out.shape[1:2])
    checks.shape("residual", residual, out.shape)
    if attrs["activation"] is not None:
        checks.choice("activation", attrs["activation"], ACTIVATIONS)
    checks.dtype("bias", bias, input.dtype, np.float32)
    checks.dtype("residual", residual, input.dtype)
    return out


def correlate(input: np.ndarray, filter: np.ndarray, attrs: Attrs) -> np.ndarray:
    """The convolution of two arrays of one dtype, summed in that dtype."""
    (batch, _, *size), groups = input.shape, attrs["groups"]
    axes = window_axes(tuple(size), filter, attrs)
    counts = tuple(axis.count() for axis in axes)
    images = input.reshape(batch, groups, filter.shape[1], *size)
    weights = filter.reshape(groups, -1, *filter.shape[1:])
    out = np.zeros((batch, *weights.shape[:2], *counts), input.dtype)
    for i, j, holding, pixels in windows.taps(axes, counts):
        out[holding] += np.einsum(
            "ngchw,gmc->ngmhw", images[pixels], weights[..., i, j], optimize=True
        )
    return out.reshape(batch, len(filter), *counts)


@np.errstate(all="ignore")
def _reference(
    input: np.ndarray,
    filter: np.ndarray,
    bias: np.ndarray | None = None,
    residual: np.ndarray | None = None,
    activation: str | None = None,
    **attrs: Any,
) -> np.ndarray:
    out = correlate(input.astype(np.float64), filter.astype(np.float64), attrs)
    if bias is not None:
        out += bias.astype(np.float64)[:, None, None]
    if residual is not None:
        out += residual.astype(np.float64)
    return activated(activation, out).astype(input.dtype)


def _unfused(
    call: Callable[..., Any],
    input: Any,
    filter: Any,
    bias: Any,
    residual: Any,
    *,
    activation: str | None,
    **attrs: Any,
) -> Any:
    out = call("conv2d", input, filter, **attrs)
    if bias is not None:
        out = call("add", out, call("reshape", bias, (-1, 1, 1)))
    if residual is not None:
        out = call("add", out, residual)
    if activation:
        out = call(activation, out)
    return out if out.dtype == input.dtype else call("cast", out, input.dtype)


def _conv2d_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    def sample(input: tuple[int, ...], filter: tuple[int, ...], **attrs: Any) -> Sample:
        return Sample(values(rng, dtype, *input), values(rng, dtype, *filter), **attrs)

    yield sample((1, 1, 3, 3), (1, 1, 3, 3))
    yield sample((0, 3, 5, 5), (2, 3, 3, 3))
    yield sample((2, 16, 6, 7), (32, 16, 3, 3), paddings=1)
    yield sample((2, 17, 5, 4), (19, 17, 3, 3), paddings=1)
    yield sample((2, 17, 5, 7), (9, 17, 1, 1))
    yield sample((1, 16, 7, 6), (24, 16, 1, 1), strides=2)
    yield sample((1, 3, 13, 12), (16, 3, 7, 7), strides=2, paddings=3)
    yield sample((1, 5, 9, 8), (3, 5, 3, 3), dilations=(2, 3), paddings=(1, 2))
    yield sample((1, 2, 4, 5), (3, 2, 3, 3), paddings=4)
    yield sample((2, 17, 6, 5), (17, 1, 3, 3), groups=17, paddings=1, strides=(2, 1))
    yield sample((1, 4, 6, 5), (12, 1, 2, 3), groups=4)
    yield sample((1, 32, 5, 5), (32, 16, 3, 3), groups=2)
    yield sample((2, 6, 7, 5), (9, 2, 3, 2), groups=3, strides=2, padding_algorithm="SAME")
    yield sample((2, 6, 5, 3), (4, 3, 2, 3), paddings=(0, 1, 2, 0), data_format="NHWC")
    for channels, size, kernel, window in geometries(rng):
        yield sample((2, channels, *size), (*pick(rng, 1, 20, 1), channels, *kernel), **window)


def fused_conv2d_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    activations = [None, *ACTIVATIONS]
    for index, sample in enumerate(_conv2d_samples(rng, dtype)):
        input, filter = sample.inputs
        is_last = sample.attrs.get("data_format") == "NHWC"
        attrs = {"strides": 1, "dilations": 1, "paddings": 0, "groups": 1} | sample.attrs
        image = Spec((np.moveaxis(input, -1, 1) if is_last else input).shape, dtype)
        attrs = normalize(image, filter, **{"padding_algorithm": "EXPLICIT"} | attrs)
        residual = values(rng, dtype, *output_shape(image, filter, attrs))
        yield Sample(
            input,
            filter,
            values(rng, np.float32 if index % 2 else dtype, len(filter)) if index % 4 else None,
            (channels_last(residual) if is_last else residual) if index % 3 else None,
            activation=activations[index % len(activations)],
            **sample.attrs,
        )


@define_op(
    inputs=["input", "filter"],
    images=["input", "out"],
    dtypes=FLOATS,
    normalize=normalize,
    infer=_conv2d_specs,
    reference=_reference,
    samples=_conv2d_samples,
)
def conv2d(
    input: TensorLike,
    filter: TensorLike,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    padding_algorithm: str = "EXPLICIT",
    dilations: Ints = (1, 1),
    groups: int = 1,
    data_format: str = "NCHW",
    **choice: Unpack[Choice],
) -> Tensor:
    """Cross-correlate images with a filter `[OC, C/groups, kh, kw]`, padding with zeros.

    `paddings` is (height, width) or (top, bottom, left, right). `padding_algorithm` "VALID" pads
    nothing; "SAME" pads for an output of `ceil(size / stride)` and resets the dilations to 1.
    """


@define_op(
    inputs=["input", "filter", "bias", "residual"],
    images=["input", "residual", "out"],
    dtypes=FLOATS,
    normalize=normalize,
    infer=fused_conv2d_specs,
    reference=_reference,
    decompose=_unfused,
    samples=fused_conv2d_samples,
)
def fused_conv2d(
    input: TensorLike,
    filter: TensorLike,
    bias: TensorLike | None = None,
    residual: TensorLike | None = None,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    padding_algorithm: str = "EXPLICIT",
    dilations: Ints = (1, 1),
    groups: int = 1,
    data_format: str = "NCHW",
    activation: str | None = None,
    **choice: Unpack[Choice],
) -> Tensor:
    """`activation(conv2d(input, filter) + bias + residual)` in one pass.

    `bias` is `[OC]`, in float32 or the input's dtype. `residual` has the output's shape.
    `activation` names an activation op, which runs with its defaults.
    """
