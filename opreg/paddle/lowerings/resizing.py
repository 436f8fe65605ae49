"""Interpolation, and sampling at the points of a grid."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from operator import contains
from typing import Any

import numpy as np

from opreg.errors import Declined
from opreg.graph import Builder, Value
from opreg.graph.idioms import Ints, Listed, along, counting, decided, filled, listed
from opreg.paddle.lowerings.common import channels_first
from opreg.paddle.lowerings.shapes import stack, unbind
from opreg.paddle.table import register_lowering as lowers

_MODES = {"nearest": "nearest", "bicubic": "cubic"}


@lowers(*(f"{mode}_interp" for mode in ("nearest", "linear", "bilinear", "trilinear", "bicubic")))
def interpolate(
    call: Builder,
    x: Value,
    out_size: Value | None = None,
    size_tensor: list[Value] | None = None,
    scale_tensor: Value | None = None,
    *,
    interp_method: str,
    data_format: str = "NCHW",
    out_d: int = 0,
    out_h: int = 0,
    out_w: int = 0,
    scale: Sequence[float] = (),
    old_scale: float = 0,
    align_corners: bool = True,
    align_mode: int = 1,
) -> Any:
    """The first version of the op has `old_scale`, which gives the size but places no pixels."""
    rank, mode = x.ndim - 2, _MODES.get(interp_method, "linear")
    factors = decided(call, scale_tensor) or scale or (old_scale,)
    factors = (tuple(factors) * rank)[:rank] if min(factors) > 0 and not size_tensor else None

    def resize(x: Value) -> Any:
        if size_tensor or out_size:
            sizes = listed(call, size_tensor or out_size)
        elif factors:
            sizes = call.on_host(_scaled, x.sizes[2:], factors)
        else:
            sizes = (out_d, out_h, out_w)[-rank:]
        scales = None if old_scale or align_corners else factors
        is_by_sizes = not scales or (not out_size and all(each % 1 == 0 for each in scales))
        is_centred = mode == "cubic" or (mode == "linear" and align_mode == 0)
        if is_centred and not align_corners and call.decide(contains, sizes, 1):
            x, scales = _for_lone_pixels(call, x, sizes, scales)
        if rank == 2 and is_by_sizes and mode == "nearest" and not align_corners:
            return call("nearest_interp", x, sizes)
        if rank == 2 and is_by_sizes and mode == "linear" and (align_corners or is_centred):
            return call("bilinear_interp", x, sizes, align_corners)
        unaligned = "half_pixel" if is_centred else "asymmetric"
        coordinates = "align_corners" if align_corners else unaligned
        rounding = "round_prefer_ceil" if align_corners else "floor"
        how = mode, coordinates, rounding
        return call("resize", x, sizes, scales, None, *how, float32_coordinates=True)

    return channels_first(call, x, data_format, resize)


def _scaled(old: Ints, scales: Sequence[float]) -> Ints:
    return tuple(int(np.float32(n) * np.float32(s)) for n, s in zip(old, scales, strict=True))


def _for_lone_pixels(call: Builder, x: Value, sizes: Any, scales: Any) -> tuple[Value, Any]:
    """Paddle reads a lone pixel at the edge. So that axis becomes the four pixels around it."""
    for axis, size in enumerate(sizes, 2):
        if size == 1:
            x = call("gather", x, call.tensor((0, 0, 0, 1 if x.sizes[axis] > 1 else 0)), axis)
    return x, scales and [1 / 4 if n == 1 else s for n, s in zip(sizes, scales, strict=True)]


@lowers("affine_grid")
def affine_grid(call: Builder, theta: Value, shape: Listed, *, align_corners: bool = True) -> Any:
    batch, _, *image = listed(call, shape)

    def coordinates(axis: int, size: Any) -> Value:
        span = call.on_host(max, size - align_corners, 1)
        centred = call("subtract", counting(call, size, theta.dtype), (size - 1) / 2)
        line = call("multiply", centred, 2 / span)
        return call("expand", along(call, line, axis, len(image)), image)

    points = [coordinates(*each) for each in enumerate(image)][::-1]
    points.append(filled(call, image, 1, theta.dtype))
    rows = call("reshape", stack(call, points, axis=-1), (-1, len(points)))
    return call("reshape", call("matmul", rows, theta, False, True), (batch, *image, len(image)))


@lowers("grid_sample")
def grid_sample(
    call: Builder,
    x: Value,
    grid: Value,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> Any:
    if mode not in ("bilinear", "nearest") or padding_mode not in ("zeros", "border", "reflection"):
        raise Declined(f"it has the mode {mode!r} and the padding {padding_mode!r}")

    def taps(coordinate: Value, size: Any) -> list[tuple[Value, Value]]:
        """The pixels along one axis that a point reads, and their weights."""
        if padding_mode == "reflection":  # a triangle wave between -1 and 1
            phase = call("remainder", call("subtract", coordinate, 1), 4)
            coordinate = call("subtract", call("abs", call("subtract", phase, 2)), 1)
        place = call("multiply", coordinate, (size - align_corners) / 2)
        place = call("add", place, (size - 1) / 2)
        if padding_mode != "zeros":
            place = call("clip", place, 0, size - 1)
        if mode == "nearest":
            found = [(call("round", place), 1)]
        else:
            share = call("subtract", place, low := call("floor", place))
            found = [(low, call("subtract", 1, share)), (call("add", low, 1), share)]
        inside = [call("clip", pixel, 0, size - 1) for pixel, _ in found]
        return [
            (call("cast", near, np.int64), call("where", call("equal", near, pixel), weight, zero))
            for near, (pixel, weight) in zip(inside, found, strict=True)
        ]

    def weighted(corner: Sequence[tuple[Value, Value]]) -> Value:
        pixels, weights = zip(*corner, strict=True)
        read = call("gather_nd", channels_last, stack(call, list(pixels), axis=-1), 1)
        weight = reduce(partial(call, "multiply"), weights)
        return call("multiply", read, call("reshape", weight, (*weight.sizes, 1)))

    zero, last = call.constant(0, x.dtype), x.ndim - 1
    channels_last = call("transpose", x, (0, *range(2, x.ndim), 1))
    corners = product(*map(taps, unbind(call, grid, axis=-1)[::-1], x.sizes[2:]))
    out = reduce(partial(call, "add"), map(weighted, corners))
    return call("transpose", out, (0, last, *range(1, last)))
