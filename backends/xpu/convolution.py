"""Float convolutions, quantised on the way in as the option `precision` says."""

from typing import Any

from opreg import register_kernel
from opreg.backends.xpu.device import FLOATS, XpuArray, XpuContext, on_chip
from opreg.backends.xpu.pipeline import Operand, Pipeline
from opreg.backends.xpu.weights import prepared_weights
from opreg.ops.fused import epilogue_of


@register_kernel("conv2d", backend="xpu", dtypes=FLOATS)
def conv2d(ctx: XpuContext, input: XpuArray, filter: XpuArray, **geometry: Any) -> XpuArray:
    out = ctx.output()
    Pipeline("conv2d", ctx.device, geometry).run(
        x=Operand(on_chip(input)),
        filter=prepared_weights(ctx, "conv2d", "filter", filter),
        out=Operand(on_chip(out)),
    )
    return out


@register_kernel("fused_conv2d", backend="xpu", dtypes=FLOATS)
def fused_conv2d(
    ctx: XpuContext,
    input: XpuArray,
    filter: XpuArray,
    bias: XpuArray | None,
    residual: XpuArray | None,
    *,
    activation: str | None,
    **geometry: Any,
) -> XpuArray:
    out = ctx.output()
    Pipeline("fused_conv2d", ctx.device, geometry, epilogue_of({"activation": activation})).run(
        x=Operand(on_chip(input)),
        filter=prepared_weights(ctx, "fused_conv2d", "filter", filter),
        bias=on_chip(bias),
        branch=None if residual is None else Operand(on_chip(residual)),
        out=Operand(on_chip(out)),
    )
    return out
