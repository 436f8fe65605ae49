"""Convolution, with its bias and its epilogue."""

from collections.abc import Callable
from typing import Any

from opreg import Arg, Context, Key, Spec, bfloat16
from opreg.backends.host import winograd
from opreg.backends.host.tiled import convolutions
from opreg.backends.host.winograd import PROPERTIES
from opreg.backends.onednn.batching import BatchedPrimitive
from opreg.backends.onednn.convolving import convolution_kernel, describer, operands_for
from opreg.backends.onednn.epilogue import WithEpilogue, clamp_after
from opreg.backends.onednn.kernel import (
    Operand,
    Prepare,
    PreparedPrimitive,
    Run,
    require_modest,
)
from opreg.backends.onednn.library import Slot
from opreg.op import Attrs
from opreg.ops.fused import epilogue_of, operands_of

_WITH_RESIDUAL = epilogue_of({}, has_operands=True)


def _arguments(name: str, spec: Spec, attrs: Attrs, key: Key) -> Arg | None:
    # A network's first layer reads plain colour planes, and not a block that is mostly padding.
    is_first = (
        name == "input" and spec.shape[1] <= convolutions.MOST_COLOURS and attrs["groups"] == 1
    )
    return Arg(layout="PLAIN") if name == "filter" or (is_first and key.layout.blocks) else None


def _for_each_op(**properties: Any) -> Callable[[Prepare], Prepare]:
    """`more` is then a residual, or the operands of an epilogue."""

    def register(prepare: Prepare) -> Prepare:
        for op in ("conv2d", "fused_conv2d", "conv2d_with_epilogue"):
            convolution_kernel(op, **properties)(prepare)
        return prepare

    return register


# It comes first, and so wins where it accepts. A higher priority would hide users' kernels too.
@_for_each_op(needs_openmp=True, **PROPERTIES)
def minimal_filtering(
    ctx: Context, input: Spec, filter: Spec, bias: Any = None, more: Any = None, **attrs: Any
) -> Run:
    require_modest([input, ctx.outputs[0]], attrs["strides"], attrs["paddings"])
    return winograd.convolution(convolution, ctx, input, filter, bias, more, attrs)


_for_each_op(
    layouts=["NHWC"],
    dtypes=["float32"],
    args=convolutions.as_colours_lie,
    name="tiled",
    needs_openmp=True,
)(convolutions.convolution)


@_for_each_op(args=_arguments)
def convolution(
    ctx: Context, input: Spec, filter: Spec, bias: Any = None, more: Any = None, **attrs: Any
) -> Run:
    out = ctx.outputs[0]
    inputs = operands_for(input, filter, bias, out, attrs)
    epilogue, operands = epilogue_of(attrs, bool(more)), operands_of(more)
    # The library adds a residual more slowly than a loop does, but needs no float32 copy for it.
    is_narrow_sum = out.dtype == bfloat16 and [each[:2] for each in operands] == [out[:2]]
    clamp = clamp_after(_WITH_RESIDUAL, epilogue) if is_narrow_sum else None

    def fit(dtype: Any) -> PreparedPrimitive:
        return BatchedPrimitive(describer("convolution", attrs), inputs, out._replace(dtype=dtype))

    if clamp is None:
        return WithEpilogue(fit, epilogue, operands, out)
    name = "operands" if "epilogue" in attrs else "residual"
    inputs.append(Operand(Slot.FIRST_POST_OP, name, operands[0]))
    return WithEpilogue(fit, clamp, (), out, takes_residual=True)
