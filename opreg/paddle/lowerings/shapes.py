"""Ops that rearrange, join and pad tensors."""

from math import prod
from typing import Any

import numpy as np

from opreg.graph import Builder, Value
from opreg.graph.idioms import (
    Ints,
    Listed,
    counting,
    decided,
    from_front,
    listed,
    number,
    squeezed,
    unsqueezed,
    with_zeros_copied,
)
from opreg.paddle.lowerings.common import Number, channels_first, chosen, is_channels_last
from opreg.paddle.table import register_lowering as lowers

_PAD_MODES = {"replicate": "edge", "circular": "wrap"}


@lowers("reshape")
def reshape(call: Builder, x: Value, shape: Listed) -> Any:
    return call("reshape", x, with_zeros_copied(call, listed(call, shape), x))


@lowers("flatten")
def flatten(call: Builder, x: Value, *, start_axis: int = 0, stop_axis: int = -1) -> Any:
    start, last = (from_front(axis, x.ndim or 1) for axis in (start_axis, stop_axis))
    merged = prod(x.sizes[start : last + 1])
    return call("reshape", x, (*x.sizes[:start], merged, *x.sizes[last + 1 :]))


@lowers("flatten2")
def to_matrix(call: Builder, x: Value, *, axis: int = 1) -> Any:
    return call("reshape", x, (prod(x.sizes[:axis]), prod(x.sizes[axis:])))


@lowers("squeeze")
def squeeze(call: Builder, x: Value, axes: Listed = None) -> Any:
    """An axis whose size is not 1 stays."""
    named = (decided(call, axes) if x.ndim else ()) or range(x.ndim)
    return squeezed(call, x, [axis for axis in named if x.sizes[axis] == 1])


@lowers("unsqueeze")
def unsqueeze(call: Builder, x: Value, axes: Listed) -> Any:
    """One after another, so each axis counts those that were added before it."""
    sizes = list(x.sizes)
    for axis in decided(call, axes):
        sizes.insert(from_front(axis, len(sizes) + 1), 1)
    return call("reshape", x, sizes)


@lowers("transpose")
def transpose(call: Builder, x: Value, *, perm: Ints) -> Any:
    return call("transpose", x, [from_front(axis, x.ndim) for axis in perm])


@lowers("concat")
def concat(call: Builder, parts: list[Value], axis: Number = 0) -> Any:
    return call("concat", parts, int(chosen(call, axis)))


@lowers("stack")
def stack(call: Builder, parts: list[Value], *, axis: int = 0) -> Any:
    return call("concat", [unsqueezed(call, each, [axis]) for each in parts], axis)


@lowers("split")
def split(call: Builder, x: Value, sections: Listed, axis: Number, *, num: int = 0) -> Any:
    parts = call("split", x, num or listed(call, sections), int(chosen(call, axis)))
    return list(parts) if isinstance(parts, tuple) else [parts]


@lowers("split_with_num")
def split_with_num(call: Builder, x: Value, axis: Number, *, num: int) -> Any:
    return split(call, x, None, axis, num=num)


@lowers("unbind", "unstack")
def unbind(call: Builder, x: Value, *, axis: int = 0) -> Any:
    parts = split(call, x, None, axis, num=int(x.sizes[axis]))
    return [squeezed(call, part, [axis]) for part in parts]


@lowers("expand")
def expand(call: Builder, x: Value, shape: Listed) -> Any:
    return call("expand", x, listed(call, shape))


@lowers("expand_as")
def expand_as(call: Builder, x: Value, y: Value | None = None, *, target_shape: Ints = ()) -> Any:
    return call("expand", x, y.sizes if y else target_shape)


@lowers("broadcast_tensors")
def broadcast_tensors(call: Builder, parts: list[Value]) -> Any:
    shape = call.on_host(np.broadcast_shapes, *(each.whole_shape for each in parts))
    return [call("expand", each, shape) for each in parts]


@lowers("tile")
def tile(call: Builder, x: Value, repeat_times: Listed) -> Any:
    return call("tile", x, listed(call, repeat_times))


@lowers("flip")
def flip(call: Builder, x: Value, *, axis: Ints) -> Any:
    whole = (None,) * len(axis)
    return call("slice", x, whole, whole, (-1,) * len(axis), axis)


@lowers("roll")
def roll(call: Builder, x: Value, shifts: Listed, *, axis: Ints = ()) -> Any:
    if not axis:
        return call("reshape", roll(call, flatten(call, x), shifts, axis=[0]), x.sizes)
    for at, shift in zip(axis, listed(call, shifts), strict=True):
        size = x.sizes[at]
        x = call(
            "gather", x, call("remainder", call("subtract", counting(call, size), shift), size), at
        )
    return x


@lowers("tril")
def tril(call: Builder, x: Value, *, diagonal: int = 0) -> Any:
    return call("trilu", x, diagonal, False)


@lowers("triu", "tril_triu")
def triu(call: Builder, x: Value, *, diagonal: int = 0, lower: bool = False) -> Any:
    return call("trilu", x, diagonal, not lower)


@lowers("pad")
def pad(call: Builder, x: Value, pad_value: Number = 0, *, paddings: Ints) -> Any:
    return call("pad", x, paddings, value=number(call, pad_value))


@lowers("pad3d")
def pad3d(
    call: Builder,
    x: Value,
    paddings: Listed,
    *,
    mode: str = "constant",
    pad_value: float = 0,
    data_format: str = "NCDHW",
) -> Any:
    axes = (3, 2, 1) if is_channels_last(data_format) else (4, 3, 2)
    return call("pad", x, listed(call, paddings), _PAD_MODES.get(mode, mode), pad_value, axes)


def _shuffled(call: Builder, x: Value, parts: Ints, perm: Ints, joined: Ints) -> Any:
    """For the axes after the batch."""
    moved = call("transpose", call("reshape", x, (x.sizes[0], *parts)), (0, *perm))
    return call("reshape", moved, (x.sizes[0], *joined))


@lowers("channel_shuffle")
def channel_shuffle(call: Builder, x: Value, *, groups: int, data_format: str = "NCHW") -> Any:
    def shuffle(x: Value) -> Any:
        _, channels, *image = x.sizes
        return _shuffled(call, x, (groups, channels // groups, *image), (2, 1, 3, 4), x.sizes[1:])

    return channels_first(call, x, data_format, shuffle)


@lowers("pixel_shuffle")
def pixel_shuffle(
    call: Builder, x: Value, *, upscale_factor: int, data_format: str = "NCHW"
) -> Any:
    def shuffle(x: Value) -> Any:
        (_, channels, height, width), by = x.sizes, upscale_factor
        parts = channels // by**2, by, by, height, width
        return _shuffled(call, x, parts, (1, 4, 2, 5, 3), (parts[0], height * by, width * by))

    return channels_first(call, x, data_format, shuffle)


@lowers("pixel_unshuffle")
def pixel_unshuffle(
    call: Builder, x: Value, *, downscale_factor: int, data_format: str = "NCHW"
) -> Any:
    def shuffle(x: Value) -> Any:
        (_, channels, height, width), by = x.sizes, downscale_factor
        parts = channels, height // by, by, width // by, by
        return _shuffled(call, x, parts, (1, 3, 5, 2, 4), (channels * by**2, *parts[1::2]))

    return channels_first(call, x, data_format, shuffle)
