"""Resize, and Upsample before it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg.graph import Builder, Value
from opreg.graph.idioms import Ints, Listed, decided, listed
from opreg.onnx.table import register_lowering as lowers


@lowers("Upsample", "Resize")
def upsample(call: Builder, x: Value, scales: Listed, *, mode: str = "nearest") -> Any:
    """Before opset 11 the nearest pixel is the one before, but on an axis that shrinks, after."""
    given = decided(call, scales)
    for bound, rounding in ((min, "ceil"), (max, "floor")):
        part = tuple(bound(scale, 1.0) for scale in given)
        if set(part) != {1}:
            sizes = call.on_host(_scaled, x.sizes, part)
            x = call("resize", x, sizes, part, None, mode, "asymmetric", rounding)
    return x


@lowers("Resize", since=11)
def resize(
    call: Builder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Any:
    axes, coordinates = axes or tuple(range(x.ndim)), coordinate_transformation_mode
    old, factors = tuple(x.sizes[axis] for axis in axes), None
    if not (sizes and sizes.spec.size):
        factors = listed(call, scales)
        new = call.on_host(_scaled, old, factors)
    elif keep_aspect_ratio_policy == "stretch":
        new = listed(call, sizes)
    else:
        fitted = call.on_host(_in_proportion, old, listed(call, sizes), keep_aspect_ratio_policy)
        new, factors = fitted[0], fitted[1]
    if (coordinates, mode, nearest_mode) == ("tf_half_pixel_for_nn", "nearest", "floor"):
        coordinates, nearest_mode = "half_pixel", "round_prefer_ceil"
    return call(
        "resize",
        x,
        new,
        factors,
        axes,
        mode,
        coordinates,
        nearest_mode,
        cubic_coefficient=cubic_coeff_a,
        antialias=bool(antialias),
        exclude_outside=bool(exclude_outside),
        roi=listed(call, roi) if coordinates == "tf_crop_and_resize" else None,
        extrapolation=extrapolation_value,
    )


def _scaled(old: Ints, scales: Sequence[float]) -> Ints:
    """In float32, where 10 times 0.7 is 7."""
    return tuple(int(np.float32(n) * np.float32(s)) for n, s in zip(old, scales, strict=True))


def _in_proportion(old: Ints, bounds: Ints, policy: str) -> tuple[Ints, Sequence[float]]:
    ratios = [bound / size for size, bound in zip(old, bounds, strict=True)]
    scale = {"not_larger": min(ratios), "not_smaller": max(ratios)}[policy]
    return tuple(int(size * scale + 0.5) for size in old), (scale,) * len(old)
