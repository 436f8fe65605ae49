"""Transposed convolution, for inference."""

from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, bfloat16, define_op
from opreg.dtypes import FLOATS
from opreg.op import Attrs, Choice
from opreg.ops import checks, convolution, windows
from opreg.ops.checks import Ints
from opreg.ops.sampling import DType, Rng, geometries, pick, values
from opreg.tensors import TensorLike


def _normalize(x: Spec, filter: Spec, bias: Spec | None, **attrs: Any) -> Attrs:
    """As for conv2d. `output_size` becomes `output_padding`, and a bfloat16 `x` sets the mode."""
    normal = convolution.normalize(x, filter, **attrs)
    base = _base_size(x, filter, normal)
    checks.expect(min(base) >= 1, "paddings that leave an output", f"one of size {base}")
    extra = checks.integers("output_padding", attrs["output_padding"], [0, 2], 0) or (0, 0)
    if size := checks.integers("output_size", attrs["output_size"], [0, 2], 1):
        checks.expect(not any(extra), "output_size or output_padding", "both")
        extra = tuple(wanted - least for wanted, least in zip(size, base, strict=True))
    checks.expect(
        all(0 <= more < stride for more, stride in zip(extra, normal["strides"], strict=True)),
        f"an output larger than {base} by less than the strides {normal['strides']}",
        f"output_size {size}" if size else f"output_padding {extra}",
    )
    mode = checks.choice("mkldnn_data_type", attrs["mkldnn_data_type"], ("float32", "bfloat16"))
    return normal | {
        "output_padding": extra,
        "output_size": (),
        "mkldnn_data_type": "bfloat16" if x.dtype == bfloat16 else mode,
        "force_fp32_output": checks.flag("force_fp32_output", attrs["force_fp32_output"]),
    }


def _base_size(x: Any, filter: Any, attrs: Attrs) -> tuple[int, ...]:
    return tuple(
        (axis.size - 1) * axis.stride + axis.span - axis.before - axis.after
        for axis in convolution.window_axes(x.shape[2:], filter, attrs)
    )


def _specs(x: Any, filter: Any, bias: Any, **attrs: Any) -> Spec:
    (batch, channels, *_), groups = x.shape, attrs["groups"]
    checks.expect(filter.shape[0] == channels, f"a filter [{channels}, M, kh, kw]", filter.shape)
    checks.expect(channels % groups == 0, f"channels that {groups} groups divide", channels)
    checks.shape("bias", bias, (filter.shape[1] * groups,))
    rounds = attrs["mkldnn_data_type"] == "bfloat16"
    for name, spec in (("x", x), ("filter", filter), ("bias", bias)):
        checks.dtype(name, spec, *((np.float32, bfloat16) if rounds else (x.dtype,)))
    size = map(sum, zip(_base_size(x, filter, attrs), attrs["output_padding"], strict=True))
    dtype = np.float32 if attrs["force_fp32_output"] else bfloat16 if rounds else x.dtype
    return checks.output((batch, filter.shape[1] * groups, *size), dtype)


@np.errstate(all="ignore")
def _reference(x: np.ndarray, filter: np.ndarray, bias: Any, **attrs: Any) -> np.ndarray:
    def operand(array: np.ndarray) -> np.ndarray:
        rounds = attrs["mkldnn_data_type"] == "bfloat16"
        return (array.astype(bfloat16) if rounds else array).astype(np.float64)

    spec, groups = _specs(x, filter, bias, **attrs), attrs["groups"]
    weights = operand(filter).reshape(groups, -1, *filter.shape[1:])
    images = operand(x).reshape(len(x), *weights.shape[:2], *x.shape[2:])
    out = np.zeros((len(x), groups, filter.shape[1], *spec.shape[2:]))
    axes = convolution.window_axes(spec.shape[2:], filter, attrs)
    for i, j, sources, targets in windows.taps(axes, x.shape[2:]):
        out[targets] += np.einsum(
            "ngchw,gcm->ngmhw", images[sources], weights[..., i, j], optimize=True
        )
    result = out.reshape(spec.shape)
    if bias is not None:
        result += operand(bias)[:, None, None]
    return result.astype(spec.dtype)


def _samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    def sample(x: tuple[int, ...], filter: tuple[int, ...], biased: bool, **attrs: Any) -> Sample:
        bias = values(rng, dtype, filter[1] * attrs.get("groups", 1)) if biased else None
        return Sample(values(rng, dtype, *x), values(rng, dtype, *filter), bias, **attrs)

    yield sample((1, 1, 1, 1), (1, 1, 3, 3), False)
    yield sample((0, 3, 2, 2), (3, 2, 3, 3), True)
    yield sample((2, 16, 4, 5), (16, 32, 4, 4), True, strides=2, paddings=1)
    yield sample((2, 17, 3, 4), (17, 9, 2, 2), True, strides=2)
    yield sample((2, 19, 1, 1), (19, 17, 4, 4), False)
    yield sample((1, 17, 5, 4), (17, 3, 4, 4), True, strides=2, paddings=1)
    yield sample((1, 3, 3, 3), (3, 2, 3, 3), False, strides=2, paddings=2, dilations=2)
    yield sample((1, 5, 4, 3), (5, 3, 3, 3), True, strides=2, paddings=1, output_padding=1)
    yield sample((1, 3, 3, 4), (3, 2, 1, 2), True, strides=(3, 2), output_size=(9, 8))
    yield sample((2, 17, 4, 3), (17, 1, 4, 4), True, groups=17, strides=2, paddings=1)
    yield sample((2, 6, 3, 4), (6, 3, 3, 2), True, groups=3, strides=2, padding_algorithm="SAME")
    yield sample((1, 3, 4, 5), (5, 7, 3, 3), True, force_fp32_output=True, data_format="NHWC")
    if dtype in (np.float32, bfloat16):
        yield sample((1, 9, 4, 3), (9, 5, 3, 3), True, strides=2, mkldnn_data_type="bfloat16")
    for channels, size, kernel, window in geometries(rng):
        x = (2, channels, size[0] + 4, size[1] + 4)
        extra = tuple(int(rng.integers(stride)) for stride in window["strides"])
        filter = (channels, *pick(rng, 1, 20, 1), *kernel)
        yield sample(x, filter, bool(channels % 3), output_padding=extra, **window)


@define_op(
    inputs=["x", "filter", "bias"],
    images=["x", "out"],
    dtypes=FLOATS,
    normalize=_normalize,
    infer=_specs,
    reference=_reference,
    samples=_samples,
)
def conv2d_transpose(
    x: TensorLike,
    filter: TensorLike,
    bias: TensorLike | None = None,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    output_padding: Ints = (),
    output_size: Ints = (),
    padding_algorithm: str = "EXPLICIT",
    groups: int = 1,
    dilations: Ints = (1, 1),
    data_format: str = "NCHW",
    mkldnn_data_type: str = "float32",
    force_fp32_output: bool = False,
    **choice: Unpack[Choice],
) -> Tensor:
    """The adjoint of `conv2d`, plus a bias. `filter` is `[C, OC/groups, kh, kw]`.

    `output_padding` or `output_size` adds fewer rows and columns than the stride, at the bottom and
    right. With `mkldnn_data_type="bfloat16"`, or a bfloat16 `x`, the inputs are rounded to
    bfloat16, summed in float32, and give a bfloat16 result unless `force_fp32_output`.
    """
