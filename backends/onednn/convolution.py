"""Convolution, with the bias, the residual and the activation as post-ops."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from opreg import Arg, Context, Key, Spec
from opreg.backends.onednn.batching import fit_images
from opreg.backends.onednn.convolving import convolution_kernel, describer, grouped
from opreg.backends.onednn.kernel import (
    Operand,
    Role,
    Run,
    require_modest,
)
from opreg.backends.onednn.library import Refused, Slot
from opreg.backends.onednn.tiled import tiled_convolution
from opreg.backends.onednn.tiled.epilogue import expression_of
from opreg.backends.onednn.winograd import PROPERTIES, Problem, best_tiling
from opreg.backends.onednn.winograd.filtering import Filtering
from opreg.op import Attrs, Expr

_MAX_COLOUR_CHANNELS = 3
_TILED: Attrs = {
    "layouts": ["NHWC"],
    "dtypes": ["float32"],
    "args": {"filter": Arg(layout="PLAIN")},
}


def _arguments(name: str, spec: Spec, attrs: Attrs, key: Key) -> Arg | None:
    # A network's first layer reads plain colour planes, and not a block that is mostly padding.
    is_first = name == "input" and spec.shape[1] <= _MAX_COLOUR_CHANNELS and attrs["groups"] == 1
    return Arg(layout="PLAIN") if name == "filter" or (is_first and key.layout.blocks) else None


# It comes first, and so wins where it accepts. A higher priority would hide users' kernels too.
@convolution_kernel("conv2d", **PROPERTIES)
@convolution_kernel("fused_conv2d", **PROPERTIES)
def minimal_filtering(
    ctx: Context,
    input: Spec,
    filter: Spec,
    bias: Spec | None = None,
    residual: Spec | None = None,
    *,
    activation: str | None = None,
    **attrs: Any,
) -> Run:
    if (filter.shape[2:], attrs["strides"]) != ((3, 3), (1, 1)):
        raise Refused("is for 3x3 filters with stride 1")
    problem = Problem(input, ctx.outputs[0], 3, attrs["paddings"][::2])
    tiling = best_tiling(ctx, problem, filter, attrs)
    direct = partial(
        convolution, ctx, input, filter, bias, residual, activation=activation, **attrs
    )
    return Filtering(tiling, direct, activation)


@convolution_kernel("conv2d", **_TILED)
@convolution_kernel("fused_conv2d", **_TILED)
def tiled(
    ctx: Context,
    input: Spec,
    filter: Spec,
    bias: Spec | None = None,
    residual: Spec | None = None,
    *,
    activation: str | None = None,
    **attrs: Any,
) -> Run:
    operands, epilogue = [residual] if residual else [], expression_of(bool(residual), activation)
    return tiled_convolution(ctx, input, filter, bias, operands, epilogue, attrs)


@convolution_kernel("conv2d_with_epilogue", name="tiled", **_TILED)
def tiled_with_epilogue(
    ctx: Context,
    input: Spec,
    filter: Spec,
    bias: Spec | None,
    operands: Sequence[Spec],
    *,
    epilogue: Expr,
    **attrs: Any,
) -> Run:
    return tiled_convolution(ctx, input, filter, bias, operands, epilogue, attrs)


@convolution_kernel("conv2d", args=_arguments)
@convolution_kernel("fused_conv2d", args=_arguments)
def convolution(
    ctx: Context,
    input: Spec,
    filter: Spec,
    bias: Spec | None = None,
    residual: Spec | None = None,
    *,
    activation: str | None = None,
    **attrs: Any,
) -> Run:
    out = ctx.outputs[0]
    require_modest([input, out], attrs["strides"], attrs["paddings"], attrs["dilations"])
    inputs = [
        Operand(Slot.SRC, "input", input),
        Operand(Slot.WEIGHTS, "filter", grouped(filter, attrs["groups"]), Role.WEIGHTS),
        bias and Operand(Slot.BIAS, "bias", bias, Role.FLOAT32),
        residual and Operand(Slot.FIRST_POST_OP, "residual", residual),
    ]
    return fit_images(describer("convolution", attrs, activation), inputs, out)
