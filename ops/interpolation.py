"""Resizing images, with the coordinates of torch's `interpolate`."""

from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS, sum_dtype
from opreg.op import Attrs, Choice
from opreg.ops import checks
from opreg.ops.checks import Ints
from opreg.ops.sampling import AWKWARD_CHANNELS, DType, Rng, pick, values
from opreg.tensors import TensorLike


def nearest_sources(old: int, new: int) -> np.ndarray:
    """The pixel that each of `new` pixels copies. As in torch, the scale is rounded to float32."""
    scale = np.float32(old) / np.float32(new)
    return np.minimum((np.arange(new, dtype=np.float32) * scale).astype(np.intp), old - 1)


def linear_sources(old: int, new: int, align_corners: bool, dtype: DType) -> list[np.ndarray]:
    """For each of `new` pixels: the two pixels that it blends, and the weight of the second."""
    real = sum_dtype(dtype).type
    target = np.arange(new, dtype=real)
    if align_corners:
        source = target * (real(old - 1) / real(max(new - 1, 1)))
    else:
        source = np.maximum((target + 0.5) * (real(old) / real(new)) - 0.5, 0)
    first = np.minimum(source.astype(np.intp), old - 1)
    # Along an axis that keeps its size, a NaN next door must not come in with a weight of zero.
    second = first if new == old else np.minimum(first + 1, old - 1)
    return [first, second, np.clip(source - first.astype(real), 0, 1)]


def _normalize(x: Spec, *, size: Any, **flags: Any) -> Attrs:
    checked = {name: checks.flag(name, value) for name, value in flags.items()}
    return {"size": checks.pair("size", size), **checked}


def _specs(x: Spec, *, size: tuple[int, int], **flags: bool) -> Spec:
    checks.image("x", x)
    return checks.output((*x.shape[:2], *size), x.dtype)


def _nearest_reference(x: np.ndarray, *, size: tuple[int, int]) -> np.ndarray:
    rows, columns = map(nearest_sources, x.shape[2:], size)
    return x[:, :, rows[:, None], columns]


@np.errstate(all="ignore")
def _bilinear_reference(x: np.ndarray, *, size: tuple[int, int], align_corners: bool) -> np.ndarray:
    out = x.astype(np.float64)
    for new in reversed(size):  # along the last axis, which is the width and then the height
        first, second, weight = linear_sources(out.shape[3], new, align_corners, x.dtype)
        out = (out[..., first] * (1 - weight) + out[..., second] * weight).mT
    return out.astype(x.dtype)


def _nearest_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    yield Sample(values(rng, dtype, 1, 1, 1, 1), size=3)
    yield Sample(values(rng, dtype, 0, 16, 2, 2), size=4)
    yield Sample(values(rng, dtype, 2, 16, 4, 5), size=(8, 10))
    yield Sample(values(rng, dtype, 2, 7, 5, 3), size=(1, 5), data_format="NHWC")
    for channels in AWKWARD_CHANNELS:
        yield Sample(values(rng, dtype, 2, channels, *pick(rng, 1, 14)), size=pick(rng, 1, 23))


def _bilinear_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    for sample in _nearest_samples(rng, dtype):
        yield sample
        yield Sample(*sample.inputs, align_corners=True, **sample.attrs)


@define_op(
    inputs=["x"],
    images=["x", "out"],
    dtypes=FLOATS,
    normalize=_normalize,
    infer=_specs,
    reference=_nearest_reference,
    samples=_nearest_samples,
)
def nearest_interp(
    x: TensorLike, size: Ints, data_format: str = "NCHW", **choice: Unpack[Choice]
) -> Tensor:
    """Resize to `size`: pixel `i` of `new` copies pixel `floor(i * (old / new))`, in float32."""


@define_op(
    inputs=["x"],
    images=["x", "out"],
    dtypes=FLOATS,
    normalize=_normalize,
    infer=_specs,
    reference=_bilinear_reference,
    samples=_bilinear_samples,
)
def bilinear_interp(
    x: TensorLike,
    size: Ints,
    align_corners: bool = False,
    data_format: str = "NCHW",
    **choice: Unpack[Choice],
) -> Tensor:
    """Resize to `size` by blending four pixels. `align_corners` lines up the corners' centres."""
