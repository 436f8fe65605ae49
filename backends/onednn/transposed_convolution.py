"""Transposed convolution."""

from typing import Any

from opreg import Arg, Context, Key, Spec
from opreg.backends.onednn.convolution import convolution_kernel, describer, grouped
from opreg.backends.onednn.kernel import DETOURS, Fitted, Operand, Role, Run, require_modest
from opreg.backends.onednn.library import Slot
from opreg.op import Attrs


def _arguments(name: str, spec: Spec, attrs: Attrs, key: Key) -> Arg:
    rounds = name != "out" and attrs["mkldnn_data_type"] == "bfloat16"
    return Arg("bfloat16" if rounds else None, "PLAIN" if name == "filter" else None)


@convolution_kernel("conv2d_transpose", args=_arguments)
def deconvolution(ctx: Context, x: Spec, filter: Spec, bias: Spec | None, **attrs: Any) -> Run:
    out = ctx.outputs[0]
    require_modest([x, out], attrs["strides"], attrs["paddings"], attrs["dilations"])
    weights = grouped(filter, attrs["groups"])
    outputs_first = (1, 0, 2, 3) if weights.ndim == 4 else (0, 2, 1, 3, 4)
    inputs = [
        Operand(Slot.SRC, "x", x),
        Operand(Slot.WEIGHTS, "filter", weights.transposed(outputs_first), Role.WEIGHTS),
        bias and Operand(Slot.BIAS, "bias", bias, Role.FLOAT32),
    ]
    return Fitted(describer("deconvolution", attrs), inputs, out, DETOURS)
