"""Products and convolutions in float32 whose code is generated once for all sizes.

The library compiles a primitive for each shape, which takes longer than a small layer runs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opreg import Context, Declined, Spec
from opreg.backends.host.epilogue import epilogue_of
from opreg.backends.host.kernel import Scratch, Stage, Stages
from opreg.backends.onednn.kernel import Chain
from opreg.backends.onednn.library import dnnl
from opreg.backends.onednn.tiled import depthwise, dots, product
from opreg.backends.onednn.tiled.product import SLICE_BYTES, PackColumns, panels_of
from opreg.backends.onednn.tiled.rows import Listed, Taps
from opreg.backends.onednn.tiled.windows import Window, offsets_of, prepare_padding
from opreg.codegen import Launch
from opreg.op import Attrs, Expr
from opreg.ops.fused import operands_of

_LEAST_CHANNELS = 16  # in a tap, to repay finding it
_ZEROS = np.zeros(SLICE_BYTES // 16, np.float32)  # as deep as a slice of the narrowest panel
_LARGEST_IMAGE = 2**31 - 1  # offsets in a window are kept in int32
_MOST_PADDING = 16  # times the size of the input and the result
_MOST_IDLE_LANES = 4  # for each that a group fills


class Tiled(Stages):
    """A kernel's `run`, whose second input, `name`, may be packed. `extras` are passed after it."""

    padding: tuple[Launch, int] | None = None  # what pads the first input, and into how many bytes

    def __init__(
        self,
        launch: Launch,
        name: str = "",
        pack: Callable[[Any], Any] | None = None,
        *extras: np.ndarray,
    ) -> None:
        self._launch, self._name, self._pack, self._extras = launch, name, pack, extras

    def stages(self, ctx: Context, scratch: Scratch, out: np.ndarray, *inputs: Any) -> list[Stage]:
        x, weights, bias, more, *_ = *inputs, None, None
        weights = ctx.derived(self._name, self._pack) if self._pack else weights
        stages: list[Stage] = []
        if self.padding:
            stages.append((self.padding[0], x, x := scratch(self.padding[1])))
        given = [] if bias is None else [bias]
        return [*stages, (self._launch, x, weights, *self._extras, *given, *operands_of(more), out)]


def _channels_last(filter: np.ndarray) -> np.ndarray:
    return filter.transpose(0, 2, 3, 1)


def tiled_product(
    ctx: Context,
    name: str,
    weight: Spec,
    bias: Spec | None,
    operands: Sequence[Spec],
    expression: Expr,
) -> Tiled:
    """The first input's rows times `weight`, which is a matrix and the input `name`."""
    _require_threads()
    out, (depth, columns) = ctx.outputs[0], weight.shape
    rows, is_transposed = out.size // columns, not weight.layout.is_plain
    epilogue = epilogue_of(out, bias, operands, expression)
    if not depth:
        raise Declined("needs something to sum")
    if weight.constant:
        panels = panels_of(1, columns)
        launch = product.prepare(panels, rows, depth, *epilogue)
        return Tiled(launch, name, PackColumns(panels) if is_transposed else panels)
    if not is_transposed or rows > dots.MAX_ROWS:
        raise Declined(f"is for constant weights, or transposed ones and {dots.MAX_ROWS} rows")
    return Tiled(dots.prepare(rows, depth, columns, *epilogue))


def tiled_convolution(
    ctx: Context,
    x: Spec,
    filter: Spec,
    bias: Spec | None,
    operands: Sequence[Spec],
    expression: Expr,
    attrs: Attrs,
) -> Tiled:
    """Of images in NHWC, or of plain ones without groups. The result is in NHWC."""
    _require_threads()
    if not filter.constant:
        raise Declined("pays only for a filter that is a constant")
    out, groups, pads = ctx.outputs[0], attrs["groups"], attrs["paddings"]
    (filters, channels), kernel = filter.shape[:2], filter.shape[2:]
    steps = attrs["strides"], attrs["dilations"]
    window = Window(x.shape[2:], out.shape[2:], kernel, *steps, pads[::2])
    epilogue = epilogue_of(out, bias, operands, expression, axis=1)
    if depthwise.suits(filter, groups):
        return Tiled(
            depthwise.prepare(out, channels, window, *epilogue), "filter", depthwise.by_tap
        )
    panels, rows = panels_of(groups, filters // groups), out.size // filters
    if not x.size or (groups > 1 and panels.columns * _MOST_IDLE_LANES < panels.lanes):
        raise Declined("is for more channels in a group")
    prepare = partial(product.prepare, panels, rows, channels * prod(kernel), *epilogue)
    pack, pixel = Chain((_channels_last, PackColumns(panels))), x.shape[1]
    if not x.layout.is_plain and kernel == attrs["strides"] == (1, 1) and not any(pads):
        return Tiled(prepare(), "filter", pack)
    if not x.layout.is_plain and channels >= _LEAST_CHANNELS:
        geometry = channels, pixel, x.size // x.shape[0], *window.numbers, channels
        return Tiled(prepare(Taps, geometry), "filter", pack, _ZEROS)
    padded = window._replace(size=window.reach, before=(0, 0)) if window.overhangs else window
    (height, width), (down, across) = padded.size, window.dilations
    image, (pitch, deep) = (
        height * width * pixel,
        (1, height * width) if x.layout.is_plain else (pixel, 1),
    )
    if image > _LARGEST_IMAGE or image * x.shape[0] > _MOST_PADDING * (x.size + out.size) + 2**20:
        raise Declined("is for smaller images, or less padding")
    offsets = offsets_of((*kernel, channels), (down * width * pitch, across * pitch, deep))
    run = Tiled(prepare(Listed, (channels, pitch, image, *padded.numbers)), "filter", pack, offsets)
    if window.overhangs:
        run.padding = prepare_padding(x, window), image * x.shape[0] * x.dtype.itemsize
    return run


def _require_threads() -> None:
    if not dnnl.has_openmp:
        raise Declined("needs a build of oneDNN that uses OpenMP")
