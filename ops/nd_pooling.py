"""Pooling over one to three axes, with dilation. A window is reduced one axis at a time."""

from collections.abc import Iterator
from functools import reduce
from math import prod
from typing import Any, Unpack

import numpy as np

from opreg import KernelNotFoundError, Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS, as_dtype, is_inexact
from opreg.op import Attrs, Choice
from opreg.ops import checks, nd_windows
from opreg.ops.checks import Ints
from opreg.ops.composing import Call, rounded, zeros
from opreg.ops.nd_convolution import as_rows, as_sequence
from opreg.ops.precision import in_float64
from opreg.ops.reduction import lowest_and_highest
from opreg.ops.sampling import DType, Rng, contested, values
from opreg.ops.windows import WindowAxis
from opreg.tensors import TensorLike

_POOLED = (*FLOATS, "int8", "uint8")


def _normalize(x: Spec, **attrs: Any) -> Attrs:
    kernel = checks.per_axis("kernel_size", attrs["kernel_size"], nd_windows.spatial_rank("x", x))
    flags = {
        name: checks.flag(name, attrs[name]) for name in ("ceil_mode", "exclusive") if name in attrs
    }
    if "pooling_type" in attrs:
        checks.choice(
            "pooling_type",
            attrs["pooling_type"],
            ("max", "avg") if is_inexact(x.dtype) else ("max",),
        )
    return nd_windows.explicit(x.shape[2:], kernel, attrs) | flags | {"kernel_size": kernel}


def _windows(x: Any, attrs: Attrs) -> list[tuple[WindowAxis, int]]:
    """Each axis, and the number of its windows. `ceil_mode` adds none that starts past the end."""
    found = []
    for axis in nd_windows.window_axes(x.shape[2:], attrs["kernel_size"], attrs):
        count = axis.count(attrs["ceil_mode"])
        starts_outside = (count - 1) * axis.stride >= axis.size + axis.before
        found.append((axis, count - (attrs["ceil_mode"] and starts_outside)))
    return found


def _specs(x: Spec, **attrs: Any) -> Spec:
    return checks.output((*x.shape[:2], *(count for _, count in _windows(x, attrs))), x.dtype)


def _indexed_specs(x: Spec, **attrs: Any) -> tuple[Spec, Spec]:
    out = _specs(x, **attrs)
    return out, Spec(out.shape, np.dtype(np.int64))


def _filled(x: np.ndarray, at: int, count: int, value: Any) -> np.ndarray:
    return np.full((*x.shape[:at], count, *x.shape[at + 1 :]), value, x.dtype)


def _taps(at: int, axis: WindowAxis, count: int) -> Iterator[tuple[Any, Any]]:
    before = (slice(None),) * at
    return (((*before, holding), (*before, pixels)) for _, holding, pixels in axis.taps(count))


def _loser(dtype: DType) -> Any:
    return np.nan if is_inexact(dtype) else lowest_and_highest(dtype)[0]


def _divisors(axis: WindowAxis, count: int, exclusive: bool) -> np.ndarray:
    if not exclusive:  # padding counts as pixels, but not what `ceil_mode` lets hang over it
        axis = WindowAxis(
            axis.size + axis.before + axis.after, axis.kernel, axis.stride, axis.dilation, 0, 0
        )
    divisors = np.zeros(count, np.float32)
    for _, holding, _ in axis.taps(count):
        divisors[holding] += 1
    return divisors


def pooled(x: np.ndarray, *, pooling_type: str, exclusive: bool, **attrs: Any) -> np.ndarray:
    combine, start = (np.fmax, _loser(x.dtype)) if pooling_type == "max" else (np.add, 0)
    for at, (axis, count) in enumerate(_windows(x, attrs), 2):
        out = _filled(x, at, count, start)
        for holding, pixels in _taps(at, axis, count):
            combine(out[holding], x[pixels], out[holding])
        if pooling_type == "avg":
            np.moveaxis(out, at, -1)[...] /= _divisors(axis, count, exclusive)
        x = out
    return x


def maxima(x: np.ndarray, **attrs: Any) -> tuple[np.ndarray, np.ndarray]:
    places = np.broadcast_to(np.arange(prod(x.shape[2:])).reshape(x.shape[2:]), x.shape)
    # From the last axis, so that among equals the first in row-major order wins.
    for at, (axis, count) in reversed(list(enumerate(_windows(x, attrs), 2))):
        out, found = _filled(x, at, count, _loser(x.dtype)), _filled(places, at, count, -1)
        for holding, pixels in _taps(at, axis, count):
            best, rival = out[holding], x[pixels]
            wins = (found[holding] < 0) | (rival > best) | (np.isnan(best) & ~np.isnan(rival))
            np.copyto(best, rival, where=wins)
            np.copyto(found[holding], places[pixels], where=wins)
        x, places = out, found
    return x, places


def pool2d_attrs(x: Any, attrs: Attrs) -> Attrs | None:
    """Those with which `pool2d` gives the same result, if there are any."""
    found = _windows(x, attrs)
    if x.ndim == 5 or not is_inexact(x.dtype) or max(attrs["dilations"]) > 1:
        return None
    if any(
        a.before >= a.kernel or (count - 1) * a.stride >= a.size + a.before for a, count in found
    ):
        return None
    ceil_mode = attrs["ceil_mode"] and all(count == axis.count(True) for axis, count in found)
    if not ceil_mode and any(
        (count - 1) * a.stride + a.span > a.size + a.before + a.after for a, count in found
    ):
        return None
    extra = 4 - x.ndim
    return {
        "kernel_size": (1,) * extra + attrs["kernel_size"],
        "strides": (1,) * extra + attrs["strides"],
        "paddings": (0, 0) * extra + attrs["paddings"],
        "ceil_mode": ceil_mode,
        "exclusive": attrs["exclusive"],
        "pooling_type": attrs["pooling_type"],
    }


def _as_pool2d(call: Call, x: Any, **attrs: Any) -> Any:
    if (planar := pool2d_attrs(x, attrs)) is None:
        raise KernelNotFoundError("pool2d does not have this rank, dtype or window")
    if x.ndim == 4:
        return call("pool2d", x, **planar)
    return as_sequence(call, call("pool2d", *as_rows(call, x), **planar))


def _maxima_gradient(call: Call, x: Any, indices: Any, out_grad: Any) -> Any:
    planes, size, count = prod(x.shape[:2]), prod(x.shape[2:]), prod(indices.shape[2:])
    flat = (call("reshape", each, (planes, count)) for each in (indices, out_grad))
    # The position -1, of a window without a pixel, falls into a last column that is dropped.
    sums = call("scatter_elements", zeros(call, (planes, size + 1), x.dtype), *flat, 1, "add")
    return call("reshape", call("slice", sums, 0, size, axes=1), x.shape)


def _gradient(call: Call, x: Any, out_grad: Any, **attrs: Any) -> Any:
    pooling_type, exclusive = attrs.pop("pooling_type"), attrs.pop("exclusive")
    if pooling_type == "max":
        return _maxima_gradient(call, x, call("max_pool_with_indices", x, **attrs)[1], out_grad)
    found, channels = _windows(x, attrs := _normalize(x, **attrs)), x.shape[1]
    divisors = reduce(np.multiply.outer, (_divisors(*each, exclusive) for each in found))
    shares = rounded(call, call("divide", out_grad, divisors.clip(1)), x)
    ones = np.ones((channels, 1, *attrs["kernel_size"]), as_dtype(x.dtype))
    return nd_windows.spread_back(call, shares, ones, [axis for axis, _ in found], channels)


def _indexed_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    rivals = contested if is_inexact(dtype) else values
    yield Sample(values(rng, dtype, 0, 2, 3), kernel_size=2)
    yield Sample(
        rivals(rng, dtype, 2, 3, 17), kernel_size=3, strides=2, paddings=(1, 0), ceil_mode=True
    )
    yield Sample(
        rivals(rng, dtype, 1, 2, 7, 6),
        kernel_size=(2, 3),
        dilations=2,
        padding_algorithm="SAME_UPPER",
    )
    yield Sample(
        values(rng, dtype, 1, 2, 5, 4, 3),
        kernel_size=2,
        strides=(3, 2, 1),
        paddings=1,
        ceil_mode=True,
    )
    yield Sample(values(rng, dtype, 1, 1, 2, 2), kernel_size=2, paddings=(2, 0))
    yield Sample(rivals(rng, dtype, 2, 3, 7, 6), kernel_size=3, strides=2, paddings=1)


def _samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    for at, sample in enumerate(_indexed_samples(rng, dtype)):
        yield sample
        if is_inexact(dtype):
            x = values(rng, dtype, *sample.inputs[0].shape)
            yield Sample(x, pooling_type="avg", exclusive=at % 2 == 0, **sample.attrs)


@define_op(
    inputs=["x"],
    dtypes=_POOLED,
    normalize=_normalize,
    infer=_specs,
    reference=in_float64(pooled),
    decompose=_as_pool2d,
    gradient=_gradient,
    samples=_samples,
)
def pool(
    x: TensorLike,
    kernel_size: Ints,
    strides: Ints = 1,
    paddings: Ints = 0,
    dilations: Ints = 1,
    ceil_mode: bool = False,
    exclusive: bool = True,
    pooling_type: str = "max",
    padding_algorithm: str = "EXPLICIT",
    **choice: Unpack[Choice],
) -> Tensor:
    """As `pool2d`, for `[N, C, ...]` with one to three more axes, and the paddings of `conv3d`.

    `ceil_mode` adds no window that would start past the last pixel. The maximum or exclusive mean
    of a window without a real pixel is NaN, or the lowest integer.
    """


@define_op(
    inputs=["x"],
    outputs=["out", "indices"],
    dtypes=_POOLED,
    normalize=_normalize,
    infer=_indexed_specs,
    reference=in_float64(maxima),
    gradient=_maxima_gradient,
    samples=_indexed_samples,
)
def max_pool_with_indices(
    x: TensorLike,
    kernel_size: Ints,
    strides: Ints = 1,
    paddings: Ints = 0,
    dilations: Ints = 1,
    ceil_mode: bool = False,
    padding_algorithm: str = "EXPLICIT",
    **choice: Unpack[Choice],
) -> tuple[Tensor, Tensor]:
    """The maxima of `pool`, and in int64 the row-major position of each within its channel.

    Among equals the first wins. A window without a real pixel has the position -1.
    """
