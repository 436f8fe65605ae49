"""conv2d_xpu: the pipeline, with every range in the caller's hands."""

from typing import Any

import numpy as np

from opreg import register_kernel
from opreg.backends.xpu.device import XpuArray, XpuContext, on_chip
from opreg.backends.xpu.pipeline import Operand, Pipeline
from opreg.backends.xpu.vector_unit import magnitude
from opreg.ops.quantized_convolution import activation_of, require_magnitudes


@register_kernel("conv2d_xpu", backend="xpu", dtypes=["float32", "float16", "int8"])
def conv2d_xpu(
    ctx: XpuContext,
    x: XpuArray,
    x_max: XpuArray | None,
    filter: XpuArray,
    filter_max: XpuArray | None,
    bias: XpuArray | None,
    branch: XpuArray | None,
    branch_max: XpuArray | None,
    scale_max: XpuArray | None,
    out_max_in: XpuArray | None,
    *,
    act_type: int,
    act_param: float,
    out_dtype: np.dtype[Any],
    **geometry: Any,
) -> tuple[XpuArray, XpuArray]:
    weights = Operand(on_chip(filter), _largest("filter_max", filter_max))
    if scale_max is not None:
        require_magnitudes("conv2d_xpu", "scale_max", on_chip(scale_max))
        weights = Operand(weights.values, weights.largest * on_chip(scale_max).astype(np.float64))
    added, branch_range = None, _largest("branch_max", branch_max)
    if branch is not None:
        added = Operand(on_chip(branch), branch_range if branch.dtype == np.int8 else None)

    out, out_max = ctx.output(0), ctx.output(1)
    largest = Pipeline("conv2d_xpu", ctx.device, geometry, activation_of(act_type, act_param)).run(
        x=Operand(on_chip(x), _largest("x_max", x_max)),
        filter=weights,
        bias=on_chip(bias),
        branch=added,
        out=Operand(on_chip(out), _largest("out_max_in", out_max_in)),
    )
    on_chip(out_max)[:] = magnitude(on_chip(out)) if largest is None else largest
    return out, out_max


def _largest(name: str, maxima: XpuArray | None) -> float | None:
    """The magnitude that a max tensor stands for."""
    if maxima is None:
        return None
    require_magnitudes("conv2d_xpu", name, on_chip(maxima))
    return float(on_chip(maxima).max())
