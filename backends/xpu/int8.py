"""The layers of a model that `opreg.quantize` made, or of a quantised file."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from opreg import Declined, Spec, register_kernel
from opreg.backends.xpu.device import FLOATS, XpuArray, XpuContext, on_chip
from opreg.backends.xpu.pipeline import POINTWISE, Operand, Pipeline
from opreg.codegen import Elementwise
from opreg.op import Expr
from opreg.ops.quantization import quantized
from opreg.ops.quantized_convolution import levels

Run = Callable[..., XpuArray]

_SIGNED_ONLY = "the chip has only int8 without zero points: quantise with symmetric=True"


def _to_int8(ctx: XpuContext, *inputs: Any, dtype: np.dtype[Any], **attrs: Any) -> str | None:
    return None if dtype == np.int8 else _SIGNED_ONLY


@register_kernel("quantize_linear", "xpu", dtypes=FLOATS, supports=_to_int8)
def quantize_linear(ctx: XpuContext, *inputs: Any, **attrs: Any) -> XpuArray:
    return ctx.device.store(quantized(*map(on_chip, inputs), **attrs))


@register_kernel("conv2d_int8", "xpu", dtypes=["int8"], prepares=True)
def conv2d_int8(ctx: XpuContext, *specs: Any, epilogue: Expr, **geometry: Any) -> Run:
    loop, shape = _epilogue(ctx, epilogue, *specs), ctx.outputs[0].shape

    def run(ctx: XpuContext, *inputs: Any) -> XpuArray:
        x, filter, scale, _, _, bias, operands = inputs
        reals = np.empty(shape, np.float32)
        _convolve(ctx, geometry, on_chip(x), on_chip(filter), scale, bias, reals)
        return _finished(ctx, loop, reals, operands)

    return run


@register_kernel("linear_int8", "xpu", dtypes=["int8"], prepares=True)
def linear_int8(ctx: XpuContext, *specs: Any, epilogue: Expr) -> Run:
    """As `linear`, a 1x1 convolution over one image whose pixels are the rows of x."""
    loop = _epilogue(ctx, epilogue, *specs)

    def run(ctx: XpuContext, *inputs: Any) -> XpuArray:
        x, weight, scale, _, _, bias, operands = inputs
        rows, (depth, columns) = prod(x.shape[:-1]), weight.shape
        image = on_chip(x).reshape(rows, depth).T[None, :, None]
        filter, reals = on_chip(weight).T[:, :, None, None], np.empty((columns, rows), np.float32)
        _convolve(ctx, POINTWISE, image, filter, scale, bias, reals[None, :, None])
        return _finished(ctx, loop, np.ascontiguousarray(reals.T), operands)

    return run


def _epilogue(ctx: XpuContext, epilogue: Expr, *specs: Any) -> Elementwise:
    _, weight, _, x_zero_point, weight_zero_point, _, operands = specs
    if x_zero_point or weight_zero_point or weight.dtype != np.int8:
        raise Declined(_SIGNED_ONLY)
    out: Spec = ctx.outputs[0]
    reals = out._replace(dtype=np.dtype(np.float32))
    return Elementwise(epilogue, [reals, *operands], out, in_float64=True)


def _convolve(
    ctx: XpuContext,
    geometry: dict[str, Any],
    x: np.ndarray,
    filter: np.ndarray,
    scale: XpuArray,
    bias: XpuArray | None,
    out: np.ndarray,
) -> None:
    top = levels(np.int8)
    Pipeline("conv2d_int8", ctx.device, geometry).run(
        x=Operand(x, top),
        filter=Operand(filter, top * on_chip(scale).astype(np.float64)),
        bias=on_chip(bias),
        out=Operand(out),
    )


def _finished(
    ctx: XpuContext, loop: Elementwise, reals: np.ndarray, operands: list[XpuArray]
) -> XpuArray:
    loop.into(on_chip(out := ctx.output()), reals, *map(on_chip, operands))
    return out
