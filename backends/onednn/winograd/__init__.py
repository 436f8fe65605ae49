"""Convolutions with up to a quarter of the multiplications, by Winograd's minimal filtering."""

from collections.abc import Callable
from typing import Any

from opreg import Arg, Context, Spec
from opreg.backends.onednn.activation import activation_of
from opreg.backends.onednn.convolution import convolution, convolution_kernel
from opreg.backends.onednn.kernel import Run
from opreg.backends.onednn.library import Refused, dnnl
from opreg.backends.onednn.transposed_convolution import ByOffset, deconvolution
from opreg.backends.onednn.winograd.tiling import Problem, Tiling, lanes_of

# Of the direct kernel's estimated time. The margin is for CPUs on which the estimate is off.
MOST_COST = 0.8
LEAST_DIRECT_COST = 3e7  # below it, three steps take longer to start than they save


def winograd_kernel(op: str) -> Callable[..., Any]:
    """It outranks the direct kernel, but no kernel that a user has ranked above that."""
    plain = {"filter": Arg(layout="PLAIN")}
    return convolution_kernel(op, 0.5, dtypes=["float32"], name="minimal_filtering", args=plain)


@winograd_kernel("conv2d")
@winograd_kernel("fused_conv2d")
def winograd(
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
    out = ctx.outputs[0]
    tiling = _best_tiling(ctx, Problem(input, out, 3, attrs["paddings"][::2]), filter, attrs)
    convolve = tiling.prepare(residual is not None, activation == "relu")
    activate = activation and activation != "relu" and activation_of(activation, out)
    direct = convolution(ctx, input, filter, bias, residual, activation=activation, **attrs)

    def run(ctx: Context, x: Any, filter: Any, bias: Any = None, residual: Any = None) -> Any:
        if not convolve(result := ctx.output(), ctx, x, filter, bias, residual):
            return direct(ctx, x, filter, bias, residual)  # a NaN must not spread over its tile
        return activate.into(result, ctx, [result]) if activate else result

    return run


@winograd_kernel("conv2d_transpose")
def transposed_winograd(
    ctx: Context, x: Spec, filter: Spec, bias: Spec | None, **attrs: Any
) -> Run:
    """The output pixels at one offset within the stride are a convolution with stride 1."""
    strides = down, across = attrs["strides"]
    top, left = attrs["paddings"][::2]
    taps = filter.shape[2] // down
    if taps not in (2, 3) or filter.shape[2:] != (taps * down, taps * across):
        raise Refused("is for filters of two or three times the stride")
    if attrs["mkldnn_data_type"] != "float32":
        raise Refused("has no bfloat16 mode")
    padding, crop = (taps - 1 - top // down, taps - 1 - left // across), (top % down, left % across)
    problem = Problem(x, ctx.outputs[0], taps, padding, strides, crop, ByOffset(strides))
    convolve = _best_tiling(ctx, problem, filter, attrs).prepare(False, False)
    direct = deconvolution(ctx, x, filter, bias, **attrs)

    def run(ctx: Context, *arrays: Any) -> Any:
        is_finite = convolve(result := ctx.output(), ctx, *arrays, None)
        return result if is_finite else direct(ctx, *arrays)

    return run


def _best_tiling(ctx: Context, problem: Problem, filter: Spec, attrs: dict[str, Any]) -> Tiling:
    if ctx.options.winograd == "never":
        raise Refused("is passed over, since the option `winograd` is never")
    if attrs["groups"] > 1 or attrs["dilations"] != (1, 1):
        raise Refused("takes no groups and no dilations")
    if any(images.shape[1] % lanes_of(images) for images in (problem.x, problem.out)):
        raise Refused(f"takes channels in multiples of {lanes_of(problem.out)}")
    if not dnnl.has_openmp:
        raise Refused("needs a build of oneDNN that uses OpenMP")
    tiling = min(problem.tilings(), key=lambda each: (not each.is_modest, each.cost))
    if ctx.options.winograd == "always":
        return tiling
    if not filter.constant:
        raise Refused("pays only for a filter that is a constant")
    if problem.direct_cost < max(LEAST_DIRECT_COST, tiling.cost / MOST_COST):
        raise Refused("would save too little at these sizes")
    if not tiling.is_modest:
        raise Refused("would keep too large a form of this filter")
    return tiling
