"""Products and convolutions in float32 whose code is generated once for all sizes.

The library compiles a primitive for each shape, which takes longer than a small layer runs.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from opreg import Context, Declined, Spec
from opreg.backends.host.epilogue import epilogue_of
from opreg.backends.onednn.kernel import Chain
from opreg.backends.onednn.library import dnnl
from opreg.backends.onednn.primitive import Call, Scratch
from opreg.backends.onednn.tiled import depthwise, dots, product
from opreg.backends.onednn.tiled.product import MAX_DEPTH, PackColumns, Window, panels_of
from opreg.codegen import Launch
from opreg.op import Attrs, Expr
from opreg.ops.fused import operands_of

_LEAST_CHANNELS = 24  # in a run of a window, to repay finding it
_ZEROS = np.zeros(MAX_DEPTH, np.float32)


class Tiled:
    """A kernel's `run`, whose second input, `name`, may be packed. `extras` are passed after it."""

    def __init__(
        self,
        launch: Launch,
        name: str = "",
        pack: Callable[[Any], Any] | None = None,
        *extras: np.ndarray,
    ) -> None:
        self._launch, self._name, self._pack, self._extras = launch, name, pack, extras

    def __call__(self, ctx: Context, *inputs: Any) -> np.ndarray:
        self._launch(*self._arrays(ctx, *inputs), out := ctx.output())
        return out

    def for_replay(self, ctx: Context, scratch: Scratch, *inputs: Any) -> Call:
        return self._launch.bound(*self._arrays(ctx, *inputs), ctx.output())

    def _arrays(
        self, ctx: Context, x: Any, weights: Any = None, bias: Any = None, more: Any = None
    ) -> list[np.ndarray]:
        weights = ctx.derived(self._name, self._pack) if self._pack else weights
        arrays = x, weights, *self._extras, bias, *operands_of(more)
        return [each for each in arrays if each is not None]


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
    if weight.constant:
        panels = panels_of(1, depth, columns)
        launch = product.prepare(panels, rows, depth, None, *epilogue)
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
    """Of images in NHWC."""
    _require_threads()
    if not filter.constant:
        raise Declined("pays only for a filter that is a constant")
    out, groups, pads = ctx.outputs[0], attrs["groups"], attrs["paddings"]
    (filters, channels), kernel = filter.shape[:2], filter.shape[2:]
    steps = attrs["strides"], attrs["dilations"]
    window = Window(x.shape[2:], out.shape[2:], kernel, *steps, pads[::2])
    epilogue = epilogue_of(out, bias, operands, expression, axis=1)
    if channels == 1 and 1 < groups == filters and kernel[1] <= depthwise.MAX_TAPS_ACROSS:
        launch = depthwise.prepare(out, window, *epilogue)
        return Tiled(launch, "filter", depthwise.by_tap, _ZEROS)
    is_pointwise = kernel == attrs["strides"] == (1, 1) and not any(pads)
    if channels < _LEAST_CHANNELS and (groups > 1 or not is_pointwise):
        raise Declined(f"is for {_LEAST_CHANNELS} channels or more in a group")
    panels, rows = (
        panels_of(groups, channels * prod(kernel), filters // groups),
        out.size // filters,
    )
    launch = product.prepare(panels, rows, channels, None if is_pointwise else window, *epilogue)
    pack = Chain((_channels_last, PackColumns(panels)))
    return Tiled(launch, "filter", pack) if is_pointwise else Tiled(launch, "filter", pack, _ZEROS)


def _require_threads() -> None:
    if not dnnl.has_openmp:
        raise Declined("needs a build of oneDNN that uses OpenMP")
