"""Choosing the way for a convolution. The result is in NHWC."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product as each_of
from math import prod
from typing import Any

import numpy as np

from opreg import Arg, Context, Declined, Key, Spec
from opreg.backends.host.copying import Box, Copy
from opreg.backends.host.epilogue import epilogue_of
from opreg.backends.host.kernel import PLAIN, Chain, Step, threads_of
from opreg.backends.host.tiled import depthwise, product
from opreg.backends.host.tiled.product import SLICE_BYTES, PackColumns, Panels, panels_of
from opreg.backends.host.tiled.rows import Listed, Taps
from opreg.backends.host.tiled.running import Staging, Tiled
from opreg.backends.host.tiled.windows import Window, offsets_of, prepare_padding
from opreg.codegen import Threads, vector_bytes
from opreg.op import Attrs
from opreg.ops import fused

MOST_COLOURS = 3
_LEAST_CHANNELS = 16  # in a tap, to repay finding it
_ZEROS = np.zeros(SLICE_BYTES // 16, np.float32)  # as deep as a slice of the narrowest panel
_LARGEST_IMAGE = 2**31 - 1  # offsets in a window are kept in int32
_MOST_PADDING = 16  # times the size of the input and the windows
_MOST_IDLE_LANES = 4  # for each that a group fills
_MOST_PHASES = 64
_MOST_PLACES = 1.3  # of a transposed filter, for each pixel of its input


def as_colours_lie(name: str, spec: Spec, attrs: Attrs, key: Key) -> Arg | None:
    """The `args` of `convolution`. A network's first layer reads plain colour planes in place."""
    is_first = name == "input" and spec.shape[1] <= MOST_COLOURS and attrs["groups"] == 1
    return PLAIN if name == "filter" or (is_first and spec.layout.is_plain) else None


def convolution(
    ctx: Context, input: Spec, filter: Spec, bias: Any = None, more: Any = None, **attrs: Any
) -> Tiled:
    """`more` is a residual, or the operands of an epilogue."""
    _require_constant(input, filter)
    return direct(ctx, input, filter, bias, more, **attrs)


def direct(ctx: Context, x: Spec, filter: Spec, bias: Any, more: Any, **attrs: Any) -> Tiled:
    """It packs a filter that is no constant in each call."""
    operands, expression = fused.operands_of(more), fused.epilogue_of(attrs, bool(more))
    out, groups, steps = ctx.outputs[0], attrs["groups"], (attrs["strides"], attrs["dilations"])
    window = Window(x.shape[2:], out.shape[2:], filter.shape[2:], *steps, attrs["paddings"][::2])
    epilogue = epilogue_of(out, bias, operands, expression, axis=1)
    if depthwise.suits(filter, groups):
        launch = depthwise.prepare(threads_of(ctx), out, filter.shape[1], window, *epilogue)
        return Tiled(launch, "filter", depthwise.ByTap(vector_bytes() // 4))
    panels = panels_of(groups, out.shape[1] // groups)
    if groups > 1 and panels.columns * _MOST_IDLE_LANES < panels.lanes:
        raise Declined("is for more channels in a group")
    return _as_product(threads_of(ctx), x, window, panels, epilogue, _channels_last)


def transposed_convolution(
    ctx: Context, x: Spec, filter: Spec, bias: Spec | None, attrs: Attrs
) -> Tiled:
    """The pixels at one phase of the stride are a plain convolution.

    All phases are computed at once, as channels, and then interleaved.
    """
    _require_constant(x, filter)
    out, strides, crop = ctx.outputs[0], attrs["strides"], attrs["paddings"][::2]
    taps, rests = zip(*map(divmod, filter.shape[2:], strides), strict=True)
    if any(rests) or attrs["groups"] > 1 or attrs["dilations"] != (1, 1):
        raise Declined("is for strides that divide the filter, without groups or dilations")
    if (phases := prod(strides)) > _MOST_PHASES:
        raise Declined(f"is for up to {_MOST_PHASES} pixels in a stride")
    skipped, crop = zip(*map(divmod, crop, strides), strict=True)
    before = [count - 1 - skip for count, skip in zip(taps, skipped, strict=True)]
    if min(before) < 0:
        raise Declined("is for less padding")
    axes = zip(out.shape[2:], crop, strides, strict=True)
    places = [-(-(size + cut) // stride) for size, cut, stride in axes]
    if prod(places) > _MOST_PLACES * prod(x.shape[2:]):
        raise Declined("would multiply too much padding in so small an image")
    window, panels = (
        Window(x.shape[2:], places, taps, (1, 1), (1, 1), before),
        panels_of(1, phases * out.shape[1]),
    )
    run = _as_product(
        threads_of(ctx),
        x,
        window,
        panels,
        epilogue_of(out, bias, (), fused.SUMS),
        ByPhase(strides, True),
    )
    run.of_result, run.spread_bias = (
        _interleaving(threads_of(ctx), out, places, strides, crop),
        _Repeat(phases),
    )
    return run


@dataclass(frozen=True)
class ByPhase:
    """From a transposed convolution's filter to a plain one's for each phase of the stride."""

    strides: tuple[int, int]
    channels_last: bool = False

    def __call__(self, filter: np.ndarray) -> np.ndarray:
        (sh, sw), (inputs, outputs, kh, kw) = self.strides, filter.shape
        taps = filter.reshape(inputs, outputs, kh // sh, sh, kw // sw, sw)[:, :, ::-1, :, ::-1]
        order = (2, 4, 0) if self.channels_last else (0, 2, 4)
        return np.ascontiguousarray(taps.transpose(3, 5, 1, *order))


@dataclass(frozen=True)
class _Repeat:
    count: int

    def __call__(self, bias: np.ndarray) -> np.ndarray:
        return np.tile(bias, self.count)


def _interleaving(
    threads: Threads, out: Spec, places: Sequence[int], strides: Any, crop: Any
) -> Staging:
    (batch, channels, height, width), (sh, sw) = out.shape, strides
    place, line = sh * sw * channels, width * channels
    images, boxes = (batch, prod(places) * place, height * line), []
    together = sw if not crop[1] and width % sw == 0 else 1  # phases that are one run
    for y, x in each_of(range(min(sh, height)), range(0, min(sw, width), together)):
        (i, down), (j, across) = divmod(y + crop[0], sh), divmod(x + crop[1], sw)
        rows = len(range(y, height, sh)), places[1] * place, sh * line
        columns = len(range(x, width, sw)), place, sw * channels
        source = (i * places[1] + j) * place + (down * sw + across) * channels
        axes = [images, rows, columns, (together * channels, 1, 1)]
        boxes.append(Box(axes, source, y * line + x * channels))
    copy = Copy(threads, out.dtype, 2, boxes)
    return Staging(copy, batch * images[1] * out.dtype.itemsize)


def _require_constant(x: Spec, filter: Spec) -> None:
    if not filter.constant:
        raise Declined("pays only for a filter that is a constant")
    if not x.size:
        raise Declined("needs something to sum")


def _channels_last(filter: np.ndarray) -> np.ndarray:
    return filter.transpose(0, 2, 3, 1)


@lru_cache(1024)  # so that a constant's cache knows it by its identity, which is quick
def _packing(arrange: Step, panels: Panels) -> Chain:
    return Chain((arrange, PackColumns(panels)))


def _as_product(
    threads: Threads, x: Spec, window: Window, panels: Panels, epilogue: Any, arrange: Step
) -> Tiled:
    """`arrange` takes the filter to `[outputs, kh, kw, inputs]`."""
    (batch, pixel), is_plain = x.shape[:2], x.layout.is_plain
    rows, channels = batch * prod(window.windows), pixel // panels.groups
    depth = channels * prod(window.kernel)
    prepare = partial(product.prepare, threads, panels, rows, depth, epilogue[0], epilogue[1])
    pack = _packing(arrange, panels)
    if not is_plain and window.is_pointwise:
        return Tiled(prepare(), "filter", pack)
    if not is_plain and channels >= _LEAST_CHANNELS:
        geometry = channels, pixel, x.size // batch, *window.numbers, channels
        return Tiled(prepare(Taps, geometry), "filter", pack, (_ZEROS,))
    padding, image = None, x.size // batch
    if window.overhangs:
        image = prod(window.reach) * pixel
        if batch * image > _MOST_PADDING * (x.size + rows * pixel) + 2**20:
            raise Declined("is for less padding")
        padding = Staging(prepare_padding(threads, x, window), batch * image * x.dtype.itemsize)
        window = window._replace(size=window.reach, before=(0, 0))
    if image > _LARGEST_IMAGE:
        raise Declined(f"is for images of up to {_LARGEST_IMAGE} elements")
    (height, width), (down, across) = window.size, window.dilations
    pitch, deep = (1, height * width) if is_plain else (pixel, 1)
    offsets = offsets_of((*window.kernel, channels), (down * width * pitch, across * pitch, deep))
    launch = prepare(Listed, (channels, pitch, image, *window.numbers))
    return Tiled(launch, "filter", pack, (offsets,), padding)
