"""Convolution of sequences and volumes, and its adjoint in one to three dimensions."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np

from opreg import KernelNotFoundError, Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS
from opreg.op import Attrs, Choice, F
from opreg.ops import checks, nd_windows
from opreg.ops.checks import Ints
from opreg.ops.composing import Call
from opreg.ops.precision import in_float64
from opreg.ops.sampling import DType, Rng, values
from opreg.tensors import TensorLike


def _check_factors(x: Spec, filter: Spec, groups: Any, ranks: Sequence[int]) -> None:
    nd_windows.spatial_rank("an input", x, ranks)
    checks.rank("filter", filter, x.ndim)
    checks.expect(all(filter.shape), "a filter with no axis of size 0", filter.shape)
    checks.integer("groups", groups)
    checks.expect(
        filter.shape[0] % groups == 0, f"a filter that {groups} groups divide", filter.shape
    )
    checks.dtype("filter", filter, x.dtype)


def _output(x: Spec, bias: Spec | None, channels: int, size: Sequence[int]) -> Spec:
    checks.shape("bias", bias, (channels,))
    checks.dtype("bias", bias, x.dtype)
    return checks.output((x.shape[0], channels, *size), x.dtype)


def _normalize(rank: int, input: Spec, filter: Spec, bias: Spec | None, **attrs: Any) -> Attrs:
    _check_factors(input, filter, attrs["groups"], [rank])
    return nd_windows.explicit(input.shape[2:], filter.shape[2:], attrs)


def _specs(input: Any, filter: Any, bias: Any, **attrs: Any) -> Spec:
    channels = filter.shape[1] * attrs["groups"]
    checks.expect(input.shape[1] == channels, f"{channels} input channels", input.shape[1])
    axes = nd_windows.window_axes(input.shape[2:], filter.shape[2:], attrs)
    return _output(input, bias, filter.shape[0], [axis.count() for axis in axes])


def _start(spec: Spec, bias: np.ndarray | None) -> np.ndarray:
    out = np.zeros(spec.shape, spec.dtype)
    if bias is not None:
        np.moveaxis(out, 1, -1)[...] = bias
    return out


def _in_groups(array: np.ndarray, groups: int) -> np.ndarray:
    return array.reshape(groups, -1, *array.shape[1:])


@in_float64
def _reference(input: np.ndarray, filter: np.ndarray, bias: Any, **attrs: Any) -> np.ndarray:
    out, groups = _start(_specs(input, filter, bias, **attrs), bias), attrs["groups"]
    axes, weights = (
        nd_windows.window_axes(input.shape[2:], filter.shape[2:], attrs),
        _in_groups(filter, groups),
    )
    for tap, holding, pixels in nd_windows.taps(axes, out.shape[2:]):
        for image, sums in zip(input, out, strict=True):
            read = _in_groups(image, groups)[pixels]
            _in_groups(sums, groups)[holding] += np.einsum("gmc,gc...->gm...", weights[tap], read)
    return out


def as_rows(call: Call, *sequences: Any) -> list[Any]:
    """Sequences as images that are one pixel high."""
    return [call("reshape", x, (*x.shape[:2], 1, x.shape[2])) for x in sequences]


def as_sequence(call: Call, row: Any) -> Any:
    return call("reshape", row, (*row.shape[:2], row.shape[3]))


def _steps_along_a_row(attrs: Attrs) -> Attrs:
    steps = {name: (1, *attrs[name]) for name in ("strides", "dilations")}
    return attrs | steps | {"paddings": (0, 0, *attrs["paddings"])}


def _as_conv2d(call: Call, input: Any, filter: Any, bias: Any, **attrs: Any) -> Any:
    op, terms = ("conv2d", []) if bias is None else ("fused_conv2d", [bias])
    return as_sequence(
        call, call(op, *as_rows(call, input, filter), *terms, **_steps_along_a_row(attrs))
    )


def _transpose_attrs(x: Spec, filter: Spec, bias: Spec | None, **attrs: Any) -> Attrs:
    _check_factors(x, filter, attrs["groups"], (3, 4, 5))
    extra = checks.per_axis("output_padding", attrs["output_padding"], x.ndim - 2, least=0)
    return nd_windows.steps(x.ndim - 2, attrs, -checks.MAX_EXTENT) | {"output_padding": extra}


def _transposed_size(x: Any, filter: Any, attrs: Attrs) -> list[int]:
    axes = nd_windows.window_axes(x.shape[2:], filter.shape[2:], attrs)
    return [
        (axis.size - 1) * axis.stride + axis.span - axis.before - axis.after + extra
        for axis, extra in zip(axes, attrs["output_padding"], strict=True)
    ]


def _transpose_specs(x: Any, filter: Any, bias: Any, **attrs: Any) -> Spec:
    checks.expect(x.shape[1] == filter.shape[0], f"{filter.shape[0]} input channels", x.shape[1])
    size = _transposed_size(x, filter, attrs)
    checks.expect(min(size) >= 1, "paddings that leave an output", f"one of size {size}")
    return _output(x, bias, filter.shape[1] * attrs["groups"], size)


def spread(x: np.ndarray, filter: np.ndarray, bias: Any, **attrs: Any) -> np.ndarray:
    """The transposed convolution, as one product for each image and tap."""
    out, groups = _start(_transpose_specs(x, filter, bias, **attrs), bias), attrs["groups"]
    axes = nd_windows.window_axes(out.shape[2:], filter.shape[2:], attrs)
    for tap, sources, targets in nd_windows.taps(axes, x.shape[2:]):
        weights = np.ascontiguousarray(_in_groups(filter, groups)[tap].mT)
        for image, sums in zip(x, out, strict=True):
            terms = weights @ image.reshape(groups, len(image) // groups, -1)
            sums[targets] += terms.reshape(-1, *x.shape[2:])[sources]
    return out


def is_conv2d_transpose(x: Any, filter: Any, attrs: Attrs) -> bool:
    limits = zip(
        attrs["output_padding"], attrs["strides"], _transposed_size(x, filter, attrs), strict=True
    )
    within = all(extra < min(stride, size) for extra, stride, size in limits)
    return x.ndim < 5 and min(attrs["paddings"]) >= 0 and within


def _as_conv2d_transpose(call: Call, x: Any, filter: Any, bias: Any, **attrs: Any) -> Any:
    if not is_conv2d_transpose(x, filter, attrs):
        raise KernelNotFoundError("conv2d_transpose does not have this rank or these paddings")
    if x.ndim == 4:
        return call("conv2d_transpose", x, filter, bias, **attrs)
    attrs = _steps_along_a_row(attrs) | {"output_padding": (0, *attrs["output_padding"])}
    return as_sequence(call, call("conv2d_transpose", *as_rows(call, x, filter), bias, **attrs))


def _filter_gradient(call: Call, images: Any, patches: Any, filter: Any) -> Any:
    """`images` has a pixel for each of `patches`, and a channel for each row of the filter."""
    batch, groups, _, windows = patches.shape
    rows = call("reshape", images, (batch, groups, filter.shape[0] // groups, windows))
    products = call("matmul", rows, patches, transpose_y=True)
    return call("reshape", call("reduce_sum", products, 0), filter.shape)


def _bias_gradient(call: Call, bias: Any, out_grad: Any) -> Any:
    return None if bias is None else call("reduce_sum", out_grad, (0, *range(2, out_grad.ndim)))


def _gradients(call: Call, input: Any, filter: Any, bias: Any, out_grad: Any, **attrs: Any) -> Any:
    shapes, groups = (input.shape[2:], filter.shape[2:]), attrs["groups"]
    axes = nd_windows.window_axes(*shapes, nd_windows.explicit(*shapes, attrs))
    patches = nd_windows.patches(call, input, axes, out_grad.shape[2:], groups)
    return (
        nd_windows.spread_back(call, out_grad, filter, axes, groups),
        _filter_gradient(call, out_grad, patches, filter),
        _bias_gradient(call, bias, out_grad),
    )


def _transpose_gradients(
    call: Call, x: Any, filter: Any, bias: Any, out_grad: Any, **attrs: Any
) -> Any:
    steps, groups = nd_windows.steps(x.ndim - 2, attrs, -checks.MAX_EXTENT), attrs["groups"]
    axes = nd_windows.window_axes(out_grad.shape[2:], filter.shape[2:], steps)
    patches = nd_windows.patches(call, out_grad, axes, x.shape[2:], groups)
    weights = call("reshape", filter, (groups, -1, patches.shape[2]))
    return (
        call("reshape", call("matmul", weights, patches), x.shape),
        _filter_gradient(call, x, patches, filter),
        _bias_gradient(call, bias, out_grad),
    )


def _samples(count: int, rng: Rng, dtype: DType) -> Iterator[Sample]:
    x = values(rng, dtype, 2, 6, *(7, 5, 6)[:count])
    filter, bias = values(rng, dtype, 4, 6, *(3, 1, 2)[:count]), values(rng, dtype, 4)
    yield Sample(x[:0], filter)
    yield Sample(x, filter, bias, paddings=1)
    yield Sample(
        x,
        filter[:, :3],
        groups=2,
        strides=(2, 3, 1)[:count],
        paddings=(0, 4, 1, 0, 2, 1)[: 2 * count],
    )
    yield Sample(x, filter, bias, strides=3, dilations=3, padding_algorithm="SAME_LOWER")


def _transpose_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    for count in (1, 2, 3):
        x = values(rng, dtype, 2, 4, *(4, 3, 2)[:count])
        filter, bias = values(rng, dtype, 4, 3, *(3, 1, 2)[:count]), values(rng, dtype, 6)
        yield Sample(x, filter, bias, strides=2, paddings=1, output_padding=1, groups=2)
        yield Sample(x, filter, paddings=(-1, 1) * count, output_padding=2, dilations=2)


def _convolution(count: int, **definition: Any) -> Callable[[F], F]:
    return define_op(
        inputs=["input", "filter", "bias"],
        dtypes=FLOATS,
        normalize=partial(_normalize, count + 2),
        infer=_specs,
        reference=_reference,
        gradient=_gradients,
        samples=partial(_samples, count),
        **definition,
    )


@_convolution(1, decompose=_as_conv2d)
def conv1d(
    input: TensorLike,
    filter: TensorLike,
    bias: TensorLike | None = None,
    strides: Ints = 1,
    paddings: Ints = 0,
    padding_algorithm: str = "EXPLICIT",
    dilations: Ints = 1,
    groups: int = 1,
    **choice: Unpack[Choice],
) -> Tensor:
    """As `conv3d`, for sequences `[N, C, L]` and a filter `[OC, C/groups, k]`."""


@_convolution(3)
def conv3d(
    input: TensorLike,
    filter: TensorLike,
    bias: TensorLike | None = None,
    strides: Ints = 1,
    paddings: Ints = 0,
    padding_algorithm: str = "EXPLICIT",
    dilations: Ints = 1,
    groups: int = 1,
    **choice: Unpack[Choice],
) -> Tensor:
    """Cross-correlate `[N, C, D, H, W]` with a filter `[OC, C/groups, kd, kh, kw]`, plus a bias.

    `paddings` has one value for each axis, or (before, after) for each. `padding_algorithm` "VALID"
    pads nothing. "SAME_UPPER" and "SAME_LOWER" pad for an output of `ceil(size / stride)`, with an
    odd pixel after or before.
    """


@define_op(
    inputs=["x", "filter", "bias"],
    dtypes=FLOATS,
    normalize=_transpose_attrs,
    infer=_transpose_specs,
    reference=in_float64(spread),
    decompose=_as_conv2d_transpose,
    gradient=_transpose_gradients,
    samples=_transpose_samples,
)
def conv_transpose(
    x: TensorLike,
    filter: TensorLike,
    bias: TensorLike | None = None,
    strides: Ints = 1,
    paddings: Ints = 0,
    output_padding: Ints = 0,
    dilations: Ints = 1,
    groups: int = 1,
    **choice: Unpack[Choice],
) -> Tensor:
    """The adjoint of a convolution over one to three axes. `filter` is `[C, OC/groups, *kernel]`.

    `paddings`, as in `conv3d`, crop the result, or if negative extend it. So does `output_padding`,
    at the end of each axis.
    """
