"""Convolutions with as little as a quarter of the multiplications, by Winograd's method."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opreg import Arg, Context, Declined, Spec
from opreg.backends.host.kernel import thread_count_of, threads_of
from opreg.backends.host.winograd.filtering import Filtering
from opreg.backends.host.winograd.tiling import Problem, Tiling, lanes_of
from opreg.op import Attrs
from opreg.ops.fused import epilogue_of, operands_of

PROPERTIES: Attrs = {"dtypes": ["float32"], "args": {"filter": Arg(layout="PLAIN")}}

# Of the direct kernel's estimated time. The margin is for CPUs on which the estimate is off.
MOST_COST = 0.8
LEAST_DIRECT_COST = 1.25e6  # for each of at least four threads, or three steps cost more to start


def convolution(
    direct: Callable[..., Any],
    ctx: Context,
    x: Spec,
    filter: Spec,
    bias: Any,
    more: Any,
    attrs: Attrs,
) -> Filtering:
    """`direct` prepares the backend's plain kernel, from the same arguments."""
    if (filter.shape[2:], attrs["strides"]) != ((3, 3), (1, 1)):
        raise Declined("is for 3x3 filters with stride 1")
    problem = Problem(x, ctx.outputs[0], thread_count_of(ctx), 3, attrs["paddings"][::2])
    tiling = best_tiling(ctx, problem, filter, attrs)
    otherwise = partial(direct, ctx, x, filter, bias, more, **attrs)
    return Filtering(
        threads_of(ctx), tiling, otherwise, epilogue_of(attrs, bool(more)), operands_of(more)
    )


def best_tiling(ctx: Context, problem: Problem, filter: Spec, attrs: Attrs) -> Tiling:
    """Raises `Declined` where the method does not apply, or would not pay."""
    if ctx.options.winograd == "never":
        raise Declined("is passed over, since the option `winograd` is never")
    if attrs["groups"] > 1 or attrs["dilations"] != (1, 1):
        raise Declined("takes no groups and no dilations")
    if any(images.shape[1] % lanes_of(images) for images in (problem.x, problem.out)):
        raise Declined(f"takes channels in multiples of {lanes_of(problem.out)}")
    is_forced = ctx.options.winograd == "always"
    if not is_forced and not filter.constant:
        raise Declined("pays only for a filter that is a constant")
    if not is_forced and problem.direct_cost < LEAST_DIRECT_COST * max(problem.threads, 4):
        raise Declined("would save too little at these sizes")
    tiling = min(problem.tilings(), key=lambda each: (not each.is_modest, each.cost))
    if is_forced:
        return tiling
    if problem.direct_cost < tiling.cost / MOST_COST:
        raise Declined("would save too little at these sizes")
    if not tiling.is_modest:
        raise Declined("would keep too large a form of this filter")
    return tiling
