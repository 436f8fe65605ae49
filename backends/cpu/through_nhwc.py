"""A convolution of NCHW images by a kernel for NHWC, which more than repays the copies."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from opreg import Context, Declined, Spec
from opreg.backends.cpu.device import CPU
from opreg.backends.host.reorder import Reorder
from opreg.layouts import NHWC
from opreg.ops.fused import operands_of

_LEAST_CHANNELS = 16  # of groups that lie side by side in a vector
_FEW_TAPS, _WIDE = 9, 32  # with which a depthwise filter does better on rows of planes

Prepare = Callable[..., Callable[..., np.ndarray]]


class _InNhwc:
    """A context whose output is a new array in NHWC."""

    def __init__(self, ctx: Context) -> None:
        self._ctx, self.outputs = ctx, (_as_pixels(ctx.outputs[0]),)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def output(self) -> np.ndarray:
        return self._ctx.empty(self.outputs[0].physical_shape, self.outputs[0].dtype)


def through_nhwc(prepare: Prepare) -> Prepare:
    def prepare_planes(
        ctx: Context, input: Spec, filter: Spec, bias: Any = None, more: Any = None, **attrs: Any
    ) -> Callable[..., np.ndarray]:
        if attrs["groups"] > 1 and input.shape[1] < _LEAST_CHANNELS:
            raise Declined(f"takes groups only with {_LEAST_CHANNELS} channels or more")
        is_light = filter.shape[:2] == (attrs["groups"], 1) and prod(filter.shape[2:]) <= _FEW_TAPS
        if is_light and input.shape[3] >= _WIDE:
            raise Declined("would take longer to copy these images than to filter them")
        inner, given = _InNhwc(ctx), [input, *operands_of(more)]
        x, *operands = map(_as_pixels, given)
        convolve = prepare(inner, x, filter, bias, operands, **attrs)
        copies = [Reorder(CPU, each, _as_pixels(each).layout) for each in given]
        back = Reorder(CPU, inner.outputs[0], ctx.outputs[0].layout)

        def run(ctx: Context, x: Any, filter: Any, bias: Any = None, more: Any = None) -> Any:
            pairs = zip(copies, (x, *operands_of(more)), strict=True)
            x, *operands = (copy(array) for copy, array in pairs)
            back.into(convolve(_InNhwc(ctx), x, filter, bias, operands), out := ctx.output())
            return out

        return run

    # Functions of one name would be taken for redefinitions, and replace each other.
    prepare_planes.__qualname__ = f"{prepare.__qualname__}_through_nhwc"
    return prepare_planes


def _as_pixels(spec: Spec) -> Spec:
    return spec.in_layout(NHWC) if spec.ndim == 4 else spec
