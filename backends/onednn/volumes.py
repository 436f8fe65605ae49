"""Convolution of volumes, with their channels last."""

from typing import Any

from opreg import Arg, Context, Key, Spec
from opreg.backends.onednn.convolving import describer, operands_for
from opreg.backends.onednn.kernel import (
    PreparedPrimitive,
    Run,
    kernel,
)
from opreg.backends.onednn.library import Refused
from opreg.backends.onednn.transposed_convolution import deconvolving
from opreg.layouts import PLAIN
from opreg.op import Attrs

_CHANNELS_LAST = Arg(layout=PLAIN.transposed((0, 4, 1, 2, 3)))


def _arguments(name: str, spec: Spec, attrs: Attrs, key: Key) -> Arg | None:
    return _CHANNELS_LAST if spec.ndim == 5 and name != "filter" else None


@kernel("conv3d", ["PLAIN"], args=_arguments)
def convolution(ctx: Context, input: Spec, filter: Spec, bias: Spec | None, **attrs: Any) -> Run:
    out = ctx.outputs[0]
    inputs = operands_for(input, filter, bias, out, attrs)
    return PreparedPrimitive(describer("convolution", attrs), inputs, out)


@kernel("conv_transpose", ["PLAIN"], args=_arguments)
def deconvolution(ctx: Context, x: Spec, filter: Spec, bias: Spec | None, **attrs: Any) -> Run:
    if x.ndim < 5:
        raise Refused("leaves images and sequences to conv2d_transpose")
    if min(attrs["paddings"]) < 0 or any(attrs["output_padding"]):
        raise Refused("does not extend its result")
    return deconvolving(ctx, x, filter, bias, attrs, ())
