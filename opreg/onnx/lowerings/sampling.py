"""Reading images between their pixels: GridSample and RoiAlign."""

from functools import partial, reduce
from itertools import product
from math import prod
from typing import Any

import numpy as np

from opreg.errors import Declined, InvalidArgumentError, unknown
from opreg.graph import Builder, Value
from opreg.graph.idioms import along, as_type, counting
from opreg.onnx.table import register_lowering as lowers
from opreg.ops.composing import widened

Tap = tuple[Value, Value]  # a pixel along one axis, as a float, and its weight

_PADDINGS = ("zeros", "border", "reflection")


def _linear_taps(call: Builder, at: Value) -> list[Tap]:
    before = call("floor", at)
    share = call("subtract", at, before)
    return [(before, call("subtract", 1, share)), (call("add", before, 1), share)]


def _index(call: Builder, pixel: Value, size: Any) -> Value:
    """Clipped as an integer too, since NaN stays NaN."""
    return call("clip", call("cast", call("clip", pixel, 0, size), np.int64), 0, size - 1)


def _reflected(call: Builder, at: Value, low: float, span: Any) -> Value:
    phase = call("remainder", call("subtract", at, low), 2 * call.on_host(max, span, 1))
    return call("subtract", span + low, call("abs", call("subtract", phase, span)))


@lowers("GridSample")
def grid_sample(
    call: Builder,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Any:
    if mode not in ("linear", "bilinear", "nearest"):
        raise Declined(f"its mode is {mode!r}")
    if padding_mode not in _PADDINGS:
        raise InvalidArgumentError(unknown("padding_mode", padding_mode, _PADDINGS))
    batch, channels, *sizes = x.sizes
    count = prod(grid.sizes[1:-1])
    points = call("reshape", widened(call, grid), (batch, count, len(sizes)))

    def taps(axis: int, size: Any) -> list[Tap]:
        """Their pixels as offsets among all of an image."""
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        given = call("gather", points, call.constant([~axis], np.int64), 2)
        at = call("add", call("multiply", call("add", given, 1), span / 2), low)
        if padding_mode == "reflection":
            at = _reflected(call, at, low, span)
        if padding_mode != "zeros":
            at = call("clip", at, 0, size - 1)
        nearest = call("round", at), call.constant(1, at.dtype)
        found = []
        for pixel, weight in [nearest] if mode == "nearest" else _linear_taps(call, at):
            is_inside = call("equal", pixel, call("clip", pixel, 0, size - 1))
            offset = call("multiply", _index(call, pixel, size), prod(sizes[axis + 1 :]))
            found.append((offset, call("where", is_inside, weight, 0)))
        return found

    pixels = call("reshape", widened(call, x), (batch, channels, prod(sizes)))
    rows = call("transpose", pixels, (0, 2, 1))
    terms = []
    for corner in product(*map(taps, range(len(sizes)), sizes)):
        offsets, weights = zip(*corner, strict=True)
        read = call("gather_nd", rows, reduce(partial(call, "add"), offsets), 1)
        terms.append(call("multiply", read, reduce(partial(call, "multiply"), weights)))
    out = call("transpose", reduce(partial(call, "add"), terms), (0, 2, 1))
    return as_type(call, call("reshape", out, (batch, channels, *grid.sizes[1:-1])), x.dtype)


def _register_roi_align(since: int, usual_mode: str) -> None:
    @lowers("RoiAlign", since=since)
    def roi_align(
        call: Builder,
        x: Value,
        boxes: Value,
        images: Value,
        *,
        coordinate_transformation_mode: str = usual_mode,
        mode: str = "avg",
        output_height: int = 1,
        output_width: int = 1,
        sampling_ratio: int = 0,
        spatial_scale: float = 1.0,
    ) -> Any:
        """Its mean is separable: two products, with each box's weights for rows and for columns."""
        if mode != "avg":
            raise Declined(f"its mode is {mode!r}")
        is_shifted = coordinate_transformation_mode == "half_pixel"
        edges = call("multiply", widened(call, boxes), spatial_scale)
        edges = call("subtract", edges, 0.5) if is_shifted else edges
        left, top, right, bottom = call("split", call("reshape", edges, (*edges.sizes, 1, 1)), 4, 1)
        count, (batch, channels, height, width) = boxes.sizes[0], x.sizes

        def weights(start: Value, end: Value, bins: int, size: Any) -> Value:
            extent = call("subtract", end, start)
            extent = extent if is_shifted else call("maximum", extent, 1)
            return _bin_weights(
                call, start, call("divide", extent, bins), bins, sampling_ratio, size
            )

        # All images lie one above the other, and a box has weights only for the rows of its own.
        is_own = call("equal", along(call, images, 0, 4), along(call, counting(call, batch), 2, 4))
        down = call("where", is_own, weights(top, bottom, output_height, height), 0)
        down = call("reshape", down, (count * output_height, batch * height))
        pixels = call("transpose", widened(call, x), (0, 2, 1, 3))
        strips = call("matmul", down, call("reshape", pixels, (batch * height, channels * width)))
        strips = call("reshape", strips, (count, output_height * channels, width))
        across = weights(left, right, output_width, width)
        out = call(
            "matmul", strips, call("reshape", across, (count, output_width, width)), False, True
        )
        out = call("reshape", out, (count, output_height, channels, output_width))
        return as_type(call, call("transpose", out, (0, 2, 1, 3)), x.dtype)


def _bin_weights(
    call: Builder, start: Value, step: Value, bins: int, samples: int, size: Any
) -> Value:
    """`[boxes, bins, 1, size]`: each pixel's share in the mean of the samples of a bin."""

    def counted(count: Any, axis: int) -> Value:
        return along(call, counting(call, count, step.dtype), axis, 4)

    taken = call.constant(samples, step.dtype) if samples else call("ceil", step)
    numbers = counted(samples or call.on_host(_most, taken), 2)
    within = call("divide", call("add", numbers, 0.5), taken)
    at = call("add", start, call("multiply", call("add", counted(bins, 1), within), step))
    is_inside = call("equal", at, call("clip", at, -1, size))
    counts = call("logical_and", is_inside, call("less", numbers, taken))
    distance = call("abs", call("subtract", call("clip", at, 0, size - 1), counted(size, 3)))
    shares = call("divide", call("relu", call("subtract", 1, distance)), taken)
    return call("reduce_sum", call("where", counts, shares, 0), 2, True)


def _most(counts: np.ndarray) -> int:
    return int(counts.max(initial=1))


_register_roi_align(10, "output_half_pixel")
_register_roi_align(16, "half_pixel")
