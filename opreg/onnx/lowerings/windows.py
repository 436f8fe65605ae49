"""Convolutions and pools."""

from math import prod
from typing import Any, NamedTuple

from opreg.dtypes import is_inexact
from opreg.errors import Declined, InvalidArgumentError, unknown
from opreg.graph import Builder, Value, fixed
from opreg.graph.idioms import Ints, as_type, counting, decided, listed, squeezed
from opreg.onnx.lowerings.common import paired
from opreg.onnx.table import register_lowering as lowers
from opreg.ops.composing import widened

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class Window(NamedTuple):
    """ONNX's attributes, with an entry for each axis."""

    kernel: Ints
    strides: Ints
    dilations: Ints
    paddings: Ints  # before and after each axis
    auto_pad: str

    @classmethod
    def of(
        cls, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
    ) -> "Window":
        if auto_pad and auto_pad not in _AUTO_PADS:
            raise InvalidArgumentError(unknown("auto_pad", auto_pad, _AUTO_PADS))
        ones = (1,) * len(kernel)
        paddings = paired(pads) if pads and auto_pad != "VALID" else (0, 0) * len(kernel)
        return cls(fixed(tuple(kernel)), strides or ones, dilations or ones, paddings, auto_pad)

    @property
    def spans(self) -> list[int]:
        return [d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def steps(self, call: Builder, x: Value) -> dict[str, Any]:
        """The attributes of our ops. Their own "SAME" would reset the dilations."""
        paddings = self.paddings
        if self.auto_pad.startswith("SAME"):
            sizes = self.kernel if max(self.strides) == 1 else x.sizes[2:]  # any give the same
            paddings = call.on_host(self._same, sizes)
        return {"strides": self.strides, "paddings": paddings, "dilations": self.dilations}

    def _same(self, sizes: Ints) -> Ints:
        axes = zip(sizes, self.strides, self.spans, strict=True)
        return self.halved([max((n - 1) // s * s + span - n, 0) for n, s, span in axes])

    def cropping(self, sizes: Ints, extras: Ints, wanted: Ints) -> Ints:
        """The paddings with which a transposed convolution has the `wanted` size."""
        axes = zip(sizes, self.strides, self.spans, extras, wanted, strict=True)
        return self.halved([(n - 1) * s + span + extra - out for n, s, span, extra, out in axes])

    def with_overhang(self, sizes: Ints, counts: Ints) -> Ints:
        """The paddings within which so many windows lie whole."""
        befores = self.paddings[::2]
        axes = zip(sizes, counts, self.strides, self.spans, befores, strict=True)
        afters = [max((c - 1) * s + span - n - before, 0) for n, c, s, span, before in axes]
        return paired([*befores, *afters])

    def halved(self, totals: Ints) -> Ints:
        is_upper = self.auto_pad == "SAME_UPPER"
        befores = [max(total + (not is_upper), 0) // 2 for total in totals]
        return paired([*befores, *(t - b for t, b in zip(totals, befores, strict=True))])


@lowers("Conv")
def conv(
    call: Builder,
    x: Value,
    filter: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    steps = Window.of(filter.sizes[2:], strides, dilations, pads, auto_pad).steps(call, x)
    if x.ndim != 4:
        return call("conv1d" if x.ndim == 3 else "conv3d", x, filter, bias, groups=group, **steps)
    if bias:
        return call("fused_conv2d", x, filter, bias, groups=group, **steps)
    return call("conv2d", x, filter, groups=group, **steps)


@lowers("ConvTranspose")
def conv_transpose(
    call: Builder,
    x: Value,
    filter: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    window = Window.of(filter.sizes[2:], strides, dilations, pads, auto_pad)
    rank, paddings = len(window.kernel), window.paddings
    extras = output_padding or (0,) * rank
    if output_shape:
        paddings = call.on_host(window.cropping, x.sizes[2:], extras, output_shape[-rank:])
    elif auto_pad.startswith("SAME"):
        paddings = window.cropping((1,) * rank, extras, window.strides)
    attrs = {"strides": window.strides, "dilations": window.dilations, "groups": group}
    is_usual = rank == 2 and not any(extras) and min(paddings) >= 0
    op = "conv2d_transpose" if is_usual else "conv_transpose"
    return call(op, x, filter, bias, paddings=paddings, output_padding=extras, **attrs)


def _pool(call: Builder, x: Value, window: Window, ceil_mode: int, **kind: Any) -> Any:
    steps = window.steps(call, x)
    is_plain = not ceil_mode and max(window.dilations) == 1 and is_inexact(x.dtype)
    if x.ndim == 4 and is_plain and max(window.paddings) < min(window.kernel):
        return call("pool2d", x, window.kernel, steps["strides"], steps["paddings"], **kind)
    return call("pool", x, window.kernel, ceil_mode=bool(ceil_mode), **steps, **kind)


@lowers("AveragePool")
def average_pool(
    call: Builder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    window = Window.of(kernel_shape, strides, dilations, pads, auto_pad)
    kind = {"pooling_type": "avg", "exclusive": not count_include_pad}
    out = _pool(call, x, window, ceil_mode, **kind)
    if ceil_mode and count_include_pad and max(window.dilations) > 1 and auto_pad == "NOTSET":
        # Exporters mean torch's rule, which does not count what overhangs the padding. torch has no
        # dilated average, and for that ONNX's own tests count it.
        paddings = call.on_host(window.with_overhang, x.sizes[2:], out.sizes[2:])
        return _pool(call, x, window._replace(paddings=paddings), 0, **kind)
    return out


def _powers(call: Builder, x: Value, p: int) -> Value:
    return call("pow", call("abs", widened(call, x)), p)


@lowers("LpPool")
def lp_pool(
    call: Builder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    window, powers = (
        Window.of(kernel_shape, strides, dilations, pads, auto_pad),
        _powers(call, x, p),
    )
    if ceil_mode and not auto_pad.startswith("SAME"):
        counts = _pool(call, powers, window, ceil_mode).sizes[2:]
        window = window._replace(paddings=call.on_host(window.with_overhang, x.sizes[2:], counts))
    means = _pool(call, powers, window, 0, pooling_type="avg", exclusive=False)
    return as_type(call, call("pow", call("multiply", means, prod(kernel_shape)), 1 / p), x.dtype)


@lowers("MaxPool")
def max_pool(
    call: Builder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    outputs: int,
) -> Any:
    window = Window.of(kernel_shape, strides, dilations, pads, auto_pad)
    if outputs == 1:
        return _pool(call, x, window, ceil_mode)
    out, places = call(
        "max_pool_with_indices", x, kernel_shape, ceil_mode=bool(ceil_mode), **window.steps(call, x)
    )
    planes, sizes = x.sizes[:2], x.sizes[2:]
    if storage_order:
        by_columns = call("reshape", counting(call, prod(sizes)), sizes[::-1])
        by_rows = call("transpose", by_columns, tuple(reversed(range(len(sizes)))))
        places = call("gather", call("reshape", by_rows, -1), places)
    starts = call("multiply", counting(call, prod(planes)), prod(sizes))
    return out, call("add", places, call("reshape", starts, (*planes, *[1] * len(sizes))))


@lowers("GlobalAveragePool")
def global_average_pool(call: Builder, x: Value) -> Any:
    return call("reduce_mean", x, tuple(range(2, x.ndim)), True)


@lowers("GlobalMaxPool")
def global_max_pool(call: Builder, x: Value) -> Any:
    return call("reduce_max", x, tuple(range(2, x.ndim)), True)


@lowers("GlobalLpPool")
def global_lp_pool(call: Builder, x: Value, *, p: int = 2) -> Any:
    sums = call("reduce_sum", _powers(call, x, p), tuple(range(2, x.ndim)), True)
    return as_type(call, call("pow", sums, 1 / p), x.dtype)


@lowers("Col2Im")
def col2im(
    call: Builder,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    window = Window.of(decided(call, block_shape), strides, dilations, pads, "NOTSET")
    if (missing := 2 - len(window.kernel)) < 0:
        raise Declined("it has more than two spatial axes")
    zeros, ones = (0,) * missing, (1,) * missing
    image = call(
        "fold",
        x,
        listed(call, [*ones, image_shape]),
        (*ones, *window.kernel),
        (*ones, *window.strides),
        (*zeros, *window.paddings[::2], *zeros, *window.paddings[1::2]),
        (*ones, *window.dilations),
    )
    return squeezed(call, image, [2]) if missing else image
