"""Convolutions with as little as a quarter of the multiplications, by Winograd's method."""

from opreg import Arg, Context, Spec
from opreg.backends.onednn.kernel import require_modest
from opreg.backends.onednn.library import Refused, dnnl
from opreg.backends.onednn.winograd.tiling import Problem, Tiling, lanes_of
from opreg.op import Attrs

PROPERTIES: Attrs = {"dtypes": ["float32"], "args": {"filter": Arg(layout="PLAIN")}}

# Of the direct kernel's estimated time. The margin is for CPUs on which the estimate is off.
MOST_COST = 0.8
LEAST_DIRECT_COST = 1.25e6  # for each of at least four threads, or three steps cost more to start


def best_tiling(ctx: Context, problem: Problem, filter: Spec, attrs: Attrs) -> Tiling:
    """Raises `Refused` where the method does not apply, or would not pay."""
    if ctx.options.winograd == "never":
        raise Refused("is passed over, since the option `winograd` is never")
    if attrs["groups"] > 1 or attrs["dilations"] != (1, 1):
        raise Refused("takes no groups and no dilations")
    if any(images.shape[1] % lanes_of(images) for images in (problem.x, problem.out)):
        raise Refused(f"takes channels in multiples of {lanes_of(problem.out)}")
    if not dnnl.has_openmp:
        raise Refused("needs a build of oneDNN that uses OpenMP")
    is_forced = ctx.options.winograd == "always"
    if not is_forced and not filter.constant:
        raise Refused("pays only for a filter that is a constant")
    if not is_forced and problem.direct_cost < LEAST_DIRECT_COST * max(dnnl.threads, 4):
        raise Refused("would save too little at these sizes")
    require_modest([problem.x, problem.out], attrs["strides"], attrs["paddings"])  # for `direct`
    tiling = min(problem.tilings(), key=lambda each: (not each.is_modest, each.cost))
    if is_forced:
        return tiling
    if problem.direct_cost < tiling.cost / MOST_COST:
        raise Refused("would save too little at these sizes")
    if not tiling.is_modest:
        raise Refused("would keep too large a form of this filter")
    return tiling
