"""Sliding windows over any number of axes, which follow the batch and the channels."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from opreg import Spec
from opreg.op import Attrs
from opreg.ops import checks, windows
from opreg.ops.composing import Call
from opreg.ops.windows import WindowAxis

Shape = tuple[int, ...]


def spatial_rank(name: str, x: Spec, ranks: Sequence[int] = (3, 4, 5)) -> int:
    checks.expect(
        x.ndim in ranks, f"{name} of rank {' or '.join(map(str, ranks))}", f"shape {x.shape}"
    )
    checks.expect(all(x.shape[1:]), f"{name} with no empty axis but the batch", f"shape {x.shape}")
    return x.ndim - 2


def steps(count: int, attrs: Attrs, least_padding: int = 0) -> Attrs:
    """Strides and dilations for `count` axes, and a padding before and after each."""
    pads = tuple(
        checks.integer("paddings", pad, least_padding) for pad in checks.items(attrs["paddings"])
    )
    checks.expect(
        len(pads) in (1, count, 2 * count), f"one or two paddings for each of {count} axes", pads
    )
    normal = {name: checks.per_axis(name, attrs[name], count) for name in ("strides", "dilations")}
    return normal | {"paddings": tuple(pad for pad in pads for _ in range(2 * count // len(pads)))}


def explicit(size: Shape, kernel: Shape, attrs: Attrs) -> Attrs:
    """`steps`, with `padding_algorithm` worked into the paddings."""
    algorithms = ("EXPLICIT", "VALID", "SAME_UPPER", "SAME_LOWER")
    algorithm = checks.choice("padding_algorithm", attrs["padding_algorithm"], algorithms)
    normal = steps(len(size), attrs) | {"padding_algorithm": "EXPLICIT"}
    if algorithm == "EXPLICIT":
        return normal
    pads: list[int] = []
    for axis in window_axes(size, kernel, normal):
        covered = (axis.size - 1) // axis.stride * axis.stride + axis.span
        total = 0 if algorithm == "VALID" else max(covered - axis.size, 0)
        before = (total + (algorithm == "SAME_LOWER")) // 2
        pads += before, total - before
    return normal | {"paddings": tuple(pads)}


def window_axes(size: Shape, kernel: Shape, attrs: Attrs) -> list[WindowAxis]:
    return windows.window_axes(
        size, kernel, attrs["strides"], attrs["dilations"], attrs["paddings"]
    )


def taps(axes: Sequence[WindowAxis], counts: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """For each tap, three NumPy indices of the last axes: of the tap in a filter, of the windows in
    which it is no padding, and of the pixels that it reads."""
    for found in product(*map(WindowAxis.taps, axes, counts)):
        yield tuple((..., *index) for index in zip(*found, strict=True))


def patches(call: Call, x: Any, axes: Sequence[WindowAxis], counts: Shape, groups: int) -> Any:
    """The windows of `x` as columns: `[batch, groups, channels of a group * taps, windows]`."""
    (batch, channels, *size), kernel = x.shape, [axis.kernel for axis in axes]
    pixels = np.arange(prod(size)).reshape(size)
    places = np.full((*kernel, *counts), pixels.size)  # that of a zero, which stands for padding
    for tap, holding, read in taps(axes, counts):
        places[tap[1:]][holding] = pixels[read]
    flat = call("pad", call("reshape", x, (batch, channels, pixels.size)), (0, 1))
    shape = batch, groups, channels // groups * prod(kernel), prod(counts)
    return call("reshape", call("gather", flat, places, 2), shape)


def spread_back(call: Call, sums: Any, filter: Any, axes: Sequence[WindowAxis], groups: int) -> Any:
    """The adjoint of a convolution whose windows moved along `axes`."""
    paddings: list[int] = []
    for axis, count in zip(axes, sums.shape[2:], strict=True):
        paddings += axis.before, (count - 1) * axis.stride + axis.span - axis.before - axis.size
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    return call("conv_transpose", sums, filter, None, strides, paddings, 0, dilations, groups)
