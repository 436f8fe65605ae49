"""The generated convolutions and pools of `backends/host`, for float32."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opreg import Context, Spec, register_kernel
from opreg.backends.cpu.fusion import CONVOLUTIONS
from opreg.backends.cpu.through_nhwc import through_nhwc
from opreg.backends.host import winograd
from opreg.backends.host.tiled import convolutions, pooling

_kernel = partial(register_kernel, backend="cpu", layout="NHWC", dtypes=["float32"], prepares=True)


def minimal_filtering(
    ctx: Context, input: Spec, filter: Spec, bias: Any = None, more: Any = None, **attrs: Any
) -> Callable[..., Any]:
    return winograd.convolution(convolutions.direct, ctx, input, filter, bias, more, attrs)


for _op in CONVOLUTIONS:
    _kernel(_op, **winograd.PROPERTIES)(minimal_filtering)
    _kernel(_op, name="tiled", args=convolutions.as_colours_lie)(convolutions.convolution)
    _kernel(_op, layout="NCHW", name="minimal_filtering")(through_nhwc(minimal_filtering))
    _kernel(_op, layout="NCHW", name="tiled")(through_nhwc(convolutions.convolution))
_kernel("pool2d", name="tiled")(pooling.pool)
