"""Resizing along any axes. Each axis is a table of taps, which every kernel can share."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import ceil, inf, prod
from typing import Any, NamedTuple, Unpack

import numpy as np

from opreg import KernelNotFoundError, Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS, INTEGERS, as_dtype, is_inexact
from opreg.op import Attrs, Choice
from opreg.ops import checks
from opreg.ops.checks import Ints
from opreg.ops.composing import Call
from opreg.ops.interpolation import nearest_sources
from opreg.ops.precision import in_float64
from opreg.ops.reduction import lowest_and_highest
from opreg.ops.sampling import DType, Rng, values
from opreg.tensors import TensorLike

_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
)
_ROUNDINGS: dict[str, Callable[..., Any]] = {
    "round_prefer_floor": lambda source: np.ceil(source - 0.5),
    "round_prefer_ceil": lambda source: np.floor(source + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class Taps(NamedTuple):
    """Pixel `i` is `sum(x[sources[i]] * weights[i])`, unless it is among those `outside`."""

    sources: np.ndarray
    weights: np.ndarray
    outside: np.ndarray


class Stretch(NamedTuple):
    """All that decides how one axis goes from `old` to `new` pixels."""

    old: int
    new: int
    scale: float | None
    roi: tuple[float, ...]
    mode: str
    coordinates: str
    rounding: str
    cubic_coefficient: float
    antialias: bool
    exclude_outside: bool
    float32_coordinates: bool


def stretches(x: Any, attrs: Attrs) -> dict[int, Stretch]:
    """By axis, given normalised attributes."""
    axes, scales, roi = attrs["axes"], attrs["scales"], attrs["roi"] or ()
    shared = [attrs[name] for name in Stretch._fields[4:]]
    return {
        axis: Stretch(
            x.shape[axis], attrs["sizes"][at], scales and scales[at], roi[at :: len(axes)], *shared
        )
        for at, axis in enumerate(axes)
    }


def _centres(axis: Stretch) -> np.ndarray:
    """Where each new pixel lies among the old ones."""
    old, new, scale = axis[:3]
    target = np.arange(new, dtype=np.float64)

    def scaled(places: np.ndarray) -> np.ndarray:
        if axis.float32_coordinates:
            step = np.float32(1 / scale if scale else old / new)
            return (places.astype(np.float32) * step).astype(np.float64)
        return places / scale if scale else places * old / new

    match axis.coordinates:
        case "asymmetric":
            return scaled(target)
        case "align_corners":
            return target * (old - 1) / max(new - 1, 1)
        case "tf_crop_and_resize":
            return (old - 1) * (
                np.linspace(axis.roi[0], axis.roi[1], new) if new > 1 else np.mean([axis.roi], 1)
            )
        case "pytorch_half_pixel" if new == 1:
            return target
        case "half_pixel_symmetric" if scale:
            return scaled(target + 0.5) - 0.5 + (old - new / scale) / 2
    return scaled(target + 0.5) - 0.5


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


@lru_cache(64)
def taps(axis: Stretch) -> Taps:
    """The arrays are shared, so they must not be written to."""
    old, new, scale = axis[:3]
    centres = _centres(axis)
    outside = np.flatnonzero(((centres < 0) | (centres > old - 1)) & bool(axis.roi))
    centres[outside] = 0
    if axis.mode == "nearest":
        sources, weights = _ROUNDINGS[axis.rounding](centres)[:, None], np.ones((new, 1))
    elif axis.mode == "area":
        cell = np.arange(new)[:, None]
        first, stop = cell * old // new, -(-(cell + 1) * old // new)
        sources = first + np.arange((stop - first).max())
        weights = np.where(sources < stop, 1.0, 0.0)
    else:
        shrink = min(scale or new / old, 1) if axis.antialias else 1
        reach = ceil((1 if axis.mode == "linear" else 2) / shrink)
        sources = np.floor(centres)[:, None] + np.arange(1 - reach, reach + 1)
        distance = np.abs(sources - centres[:, None]) * shrink
        weights = (
            np.maximum(1 - distance, 0)
            if axis.mode == "linear"
            else _cubic(distance, axis.cubic_coefficient)
        )
        if axis.exclude_outside:
            weights *= (sources >= 0) & (sources < old)
    return Taps(
        sources.clip(0, old - 1).astype(np.intp), weights / weights.sum(1, keepdims=True), outside
    )


def _numbers(name: str, given: Any, count: int, above: float) -> tuple[float, ...]:
    found = tuple(checks.number(name, member) for member in checks.items(given))
    fits = len(found) == count and all(above < member < inf for member in found)
    checks.expect(fits, f"{count} finite {name} values above {above}", given)
    return found


def _normalize(x: Spec, *, sizes: Any, scales: Any, axes: Any, roi: Any, **attrs: Any) -> Attrs:
    """The sizes are worked out, and axes that do not change are dropped."""
    checks.expect(sizes is not None or scales is not None, "sizes or scales", "neither")
    count = len(checks.items(scales if sizes is None else sizes))
    axes = checks.axes(range(-count, 0) if axes is None else axes, x.ndim)
    checks.expect(len(axes) == count, f"a size or a scale for each of the axes {axes}", count)
    olds = [x.shape[axis] for axis in axes]
    scales = None if scales is None else _numbers("scales", scales, count, 0)
    if sizes is None:
        sizes = [int(min(old * scale, 2**62)) for old, scale in zip(olds, scales, strict=True)]
    sizes = [checks.integer("sizes", size, 0) for size in checks.items(sizes)]
    for old, new, scale in zip(olds, sizes, scales or [None] * count, strict=True):
        checks.expect(old or not new, "pixels to resize", f"shape {x.shape}")
        near = not (scale and new) or 0.5 <= old * scale / new <= 2
        checks.expect(near, f"a scale near {new} / {old}", scale)
    checks.choice("mode", attrs["mode"], ("nearest", "linear", "cubic", "area"))
    checks.choice("rounding", attrs["rounding"], _ROUNDINGS)
    crops = checks.choice("coordinates", attrs["coordinates"], _COORDINATES) == "tf_crop_and_resize"
    kept = [
        at for at in range(count) if crops or sizes[at] != olds[at] or (scales and scales[at] != 1)
    ]
    return {
        "sizes": tuple(sizes[at] for at in kept),
        "scales": scales and tuple(scales[at] for at in kept),
        "axes": tuple(axes[at] for at in kept),
        "roi": _numbers("roi", roi, 2 * count, -inf) if crops else None,
        **{
            name: checks.number(name, attrs[name])
            for name in ("cubic_coefficient", "extrapolation")
        },
        **{
            name: checks.flag(name, attrs[name])
            for name in ("antialias", "exclude_outside", "float32_coordinates")
        },
    }


def _specs(x: Spec, *, sizes: Sequence[int], axes: Sequence[int], **_: Any) -> Spec:
    changed = dict(zip(axes, sizes, strict=True))
    return checks.output([changed.get(at, size) for at, size in enumerate(x.shape)], x.dtype)


def resized(x: np.ndarray, **attrs: Any) -> np.ndarray:
    blends_integers = attrs["mode"] != "nearest" and not is_inexact(x.dtype)
    out = x.astype(np.float64) if blends_integers else x
    # The axes that shrink most go first, so that no step is larger than both ends.
    order = sorted(stretches(x, attrs).items(), key=lambda item: item[1].new / item[1].old)
    for at, axis in order:
        sources, weights, _ = taps(axis)
        before, out = out, out.take(sources[:, 0], at)
        if attrs["mode"] != "nearest":
            factors = weights.T.astype(out.dtype).reshape(-1, axis.new, *[1] * (x.ndim - 1 - at))
            out *= factors[0]
            for column, factor in zip(sources.T[1:], factors[1:], strict=True):
                out += before.take(column, at) * factor
    for at, axis in order:
        np.moveaxis(out, at, 0)[taps(axis).outside] = np.array(attrs["extrapolation"]).astype(
            out.dtype
        )
    return (
        np.rint(out).clip(*lowest_and_highest(x.dtype)).astype(x.dtype) if blends_integers else out
    )


def _is_bilinear(axis: Stretch) -> bool:
    if axis.antialias and (axis.scale or axis.new / axis.old) < 1:
        return False
    centred = "half_pixel" in axis.coordinates and axis.new > 1
    return axis.coordinates == "align_corners" or (
        centred and axis.scale in (None, axis.new / axis.old)
    )


def _is_nearest(axis: Stretch) -> bool:
    return np.array_equal(taps(axis).sources[:, 0], nearest_sources(axis.old, axis.new))


def interpolation_op(x: Any, attrs: Attrs) -> tuple[str, Attrs] | None:
    """The op for images that gives the same result, if there is one, and its attributes."""
    axes, shape = stretches(x, attrs), _specs(x, **attrs).shape
    if (
        x.ndim != 4
        or not is_inexact(x.dtype)
        or attrs["roi"]
        or axes.keys() - {2, 3}
        or not all(shape)
    ):
        return None
    if attrs["mode"] == "nearest" and all(map(_is_nearest, axes.values())):
        return "nearest_interp", {"size": shape[2:]}
    if attrs["mode"] == "linear" and all(map(_is_bilinear, axes.values())):
        return "bilinear_interp", {
            "size": shape[2:],
            "align_corners": attrs["coordinates"] == "align_corners",
        }
    return None


def _as_interpolation(call: Call, x: Any, **attrs: Any) -> Any:
    if (found := interpolation_op(x, attrs)) is None:
        raise KernelNotFoundError("neither nearest_interp nor bilinear_interp gives this result")
    return call(found[0], x, **found[1])


def _gradient(call: Call, x: Any, out_grad: Any, **attrs: Any) -> Any:
    for at, axis in stretches(x, attrs | _normalize(x, **attrs)).items():
        sources, weights, outside = taps(axis)
        matrix = np.zeros((axis.new, axis.old))
        np.add.at(matrix, (np.arange(axis.new)[:, None], sources), weights)
        matrix[outside] = 0
        before, after = out_grad.shape[:at], out_grad.shape[at + 1 :]
        columns = call("reshape", out_grad, (prod(before), axis.new, prod(after)))
        sums = call("matmul", matrix.astype(as_dtype(x.dtype)), columns, transpose_x=True)
        out_grad = call("reshape", sums, (*before, axis.old, *after))
    return out_grad


def _samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    x = values(rng, dtype, 2, 3, 7, 5)
    yield Sample(x, scales=(1, 1, 2, 3))
    yield Sample(x, sizes=(4, 9), axes=(2, 1), rounding="ceil")
    yield Sample(x[0], sizes=(3, 8), mode="area")
    if is_inexact(dtype):
        yield Sample(x, sizes=(14, 10), mode="linear")
        yield Sample(x, scales=(0.6, 1.7), mode="linear", coordinates="half_pixel_symmetric")
        yield Sample(x, sizes=(3, 2), mode="cubic", antialias=True, exclude_outside=True)
        yield Sample(
            x,
            sizes=(4, 6),
            mode="cubic",
            coordinates="tf_crop_and_resize",
            roi=(0.2, -0.3, 1.4, 0.9),
            extrapolation=7,
        )


@define_op(
    inputs=["x"],
    dtypes=(*INTEGERS, *FLOATS),
    normalize=_normalize,
    infer=_specs,
    reference=in_float64(resized),
    decompose=_as_interpolation,
    gradient=_gradient,
    samples=_samples,
)
def resize(
    x: TensorLike,
    sizes: Ints | None = None,
    scales: float | Sequence[float] | None = None,
    axes: Ints | None = None,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    cubic_coefficient: float = -0.75,
    antialias: bool = False,
    exclude_outside: bool = False,
    roi: Sequence[float] | None = None,
    extrapolation: float = 0.0,
    float32_coordinates: bool = False,
    **choice: Unpack[Choice],
) -> Tensor:
    """ONNX's Resize on `axes`, by default the last ones. Blends of integers are rounded.

    Sizes default to `floor(old * scale)`, and scales to `new / old`. `mode` is "nearest", "linear",
    "cubic", or "area" for the mean of adaptive pooling. `coordinates` and `rounding` take the names
    of ONNX's `coordinate_transformation_mode` and `nearest_mode`. `roi` lists all starts and then
    all ends. `float32_coordinates` scales positions as torch does, which can move a nearest pixel.
    """
