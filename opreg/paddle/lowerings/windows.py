"""Convolutions and pools. Those of images are Paddle's own ops, attribute for attribute."""

from collections.abc import Mapping
from typing import Any

from opreg.errors import Declined
from opreg.graph import Builder, Value
from opreg.graph.idioms import Ints, Listed, listed
from opreg.paddle.lowerings.common import channels_first
from opreg.paddle.table import register_lowering as lowers

_CORNER_POOLS = ("bottom_pool", "left_pool", "right_pool", "top_pool")


def _understood(call: Builder, op: str, attrs: Mapping[str, Any]) -> dict[str, Any]:
    known = call.request.dispatcher.op(op, caller=call).attrs
    found = {name: value for name, value in attrs.items() if name in known}
    return found | ({"data_format": "NCHW"} if found.get("data_format") == "AnyLayout" else {})


def _runs_as(op: str, *names: str) -> None:
    @lowers(op, *names)
    def same(call: Builder, *inputs: Value | None, **attrs: Any) -> Any:
        return call(op, *inputs, **_understood(call, op, attrs))


_runs_as("conv2d", "depthwise_conv2d")
for _op in ("conv2d_xpu", "fold", "max_pool2d_v2", "unfold", *_CORNER_POOLS):
    _runs_as(_op)


@lowers("conv2d_transpose", "depthwise_conv2d_transpose")
def conv2d_transpose(
    call: Builder,
    x: Value,
    filter: Value,
    size: Listed = None,
    bias: Value | None = None,
    **attrs: Any,
) -> Any:
    attrs["output_size"] = listed(call, size) or ()
    return call("conv2d_transpose", x, filter, bias, **_understood(call, "conv2d_transpose", attrs))


@lowers("conv2d_transpose_bias")
def conv2d_transpose_bias(
    call: Builder, x: Value, filter: Value, bias: Value | None, size: Listed = None, **attrs: Any
) -> Any:
    return conv2d_transpose(call, x, filter, size, bias, **attrs)


def _steps(algorithm: str, strides: Ints, paddings: Ints) -> dict[str, Any]:
    spelled = "SAME_UPPER" if algorithm == "SAME" else algorithm
    return {"strides": strides, "paddings": paddings, "padding_algorithm": spelled}


@lowers("conv3d")
def conv3d(
    call: Builder,
    x: Value,
    filter: Value,
    *,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCDHW",
) -> Any:
    attrs = _steps(padding_algorithm, strides, paddings) | {"groups": groups}
    attrs["dilations"] = 1 if padding_algorithm == "SAME" else dilations
    return channels_first(call, x, data_format, lambda x: call("conv3d", x, filter, **attrs))


@lowers("conv3d_transpose")
def conv3d_transpose(
    call: Builder,
    x: Value,
    filter: Value,
    size: Listed = None,
    bias: Value | None = None,
    *,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
    output_padding: Ints = (),
    output_size: Ints = (),
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCDHW",
) -> Any:
    if padding_algorithm == "SAME" or output_size or listed(call, size):
        raise Declined('it has an `output_size`, or the padding "SAME"')
    pads = 0 if padding_algorithm == "VALID" else paddings
    attrs = strides, pads, output_padding or 0, dilations, groups
    return channels_first(
        call, x, data_format, lambda x: call("conv_transpose", x, filter, bias, *attrs)
    )


@lowers("pool2d")
def pool2d(call: Builder, x: Value, size: Listed = None, **attrs: Any) -> Any:
    attrs.setdefault("kernel_size", listed(call, size))
    return call("pool2d", x, **_understood(call, "pool2d", attrs))


@lowers("max_pool2d_with_index")
def max_pool2d_with_index(call: Builder, x: Value, size: Listed = None, **attrs: Any) -> Any:
    attrs.setdefault("kernel_size", listed(call, size))
    if attrs.get("adaptive"):
        return pool2d(call, x, **attrs)
    if not attrs.get("ceil_mode"):
        return call("max_pool2d_v2", x, **_understood(call, "max_pool2d_v2", attrs))
    op = "max_pool_with_indices"
    out, places = call(op, x, **_understood(call, op, attrs))
    return out, call("cast", places, "int32")


@lowers("pool3d")
def pool3d(
    call: Builder,
    x: Value,
    kernel_size: Listed,
    *,
    strides: Ints,
    paddings: Ints,
    pooling_type: str,
    ceil_mode: bool = False,
    exclusive: bool = True,
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCDHW",
) -> Any:
    kernel, steps = listed(call, kernel_size), _steps(padding_algorithm, strides, paddings)

    def pool(x: Value) -> Any:
        if global_pooling or (adaptive and kernel == (1, 1, 1)):
            return call(
                "reduce_max" if pooling_type == "max" else "reduce_mean", x, (2, 3, 4), True
            )
        if adaptive and pooling_type == "max":
            raise Declined("it takes adaptive maxima")
        if adaptive:
            return call("resize", x, kernel, mode="area")
        kind = {"ceil_mode": ceil_mode, "exclusive": exclusive, "pooling_type": pooling_type}
        return call("pool", x, kernel, **steps, **kind)

    return channels_first(call, x, data_format, pool)
