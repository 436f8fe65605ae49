"""Views, and calls that only move elements."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg.graph import Builder, Value, fixed
from opreg.tensors.core import outputs_of
from opreg.torch.lowerings.common import (
    aten,
    cast,
    cut,
    each_axis,
    lowers,
    prims,
    require,
    unpacked,
    with_size,
)
from opreg.torch.symbols import Example


@lowers("reshape", "view", aten._unsafe_view)
def _reshape(call: Builder, input: Value, *sizes: Any, shape: Any = None, size: Any = None) -> Any:
    wanted = shape or size or unpacked(sizes)
    require(not any(isinstance(each, torch.dtype) for each in wanted), "it reinterprets bytes")
    return call("reshape", input, wanted)


@lowers("flatten")
def _flatten(call: Builder, input: Value, start_dim: int = 0, end_dim: int = -1) -> Any:
    sizes = input.sizes or (1,)
    start, stop = start_dim % len(sizes), end_dim % len(sizes) + 1
    return call("reshape", input, (*sizes[:start], prod(sizes[start:stop]), *sizes[stop:]))


@lowers(torch.squeeze, Tensor.squeeze, aten.squeeze)
def _squeeze(call: Builder, input: Value, dim: Any = None) -> Any:
    axes = range(input.ndim) if dim is None else each_axis(dim)
    dropped = {axis % (input.ndim or 1) for axis in axes}
    kept = [size for axis, size in enumerate(input.sizes) if axis not in dropped or size != 1]
    return call("reshape", input, kept)


@lowers(torch.unsqueeze, Tensor.unsqueeze, aten.unsqueeze)
def _unsqueeze(call: Builder, input: Value, dim: int) -> Any:
    axis = dim % (input.ndim + 1)
    return call("reshape", input, (*input.sizes[:axis], 1, *input.sizes[axis:]))


@lowers("permute")
def _permute(call: Builder, input: Value, *axes: Any, dims: Any = None) -> Any:
    return call("transpose", input, dims or unpacked(axes)) if input.ndim else input


@lowers(torch.transpose, Tensor.transpose, aten.transpose)
def _transpose(call: Builder, input: Value, dim0: int, dim1: int) -> Any:
    if not (perm := list(range(input.ndim))):
        return input
    perm[dim0], perm[dim1] = perm[dim1], perm[dim0]
    return call("transpose", input, perm)


@lowers(Tensor.expand, aten.expand)
def _expand(call: Builder, input: Value, *sizes: Any, size: Any = None, implicit: Any = 0) -> Any:
    return call("expand", input, size or unpacked(sizes))


@lowers(prims.broadcast_in_dim)
def _broadcast_in_dim(call: Builder, input: Value, shape: Any, axes: Any) -> Any:
    own = dict(zip(axes, input.sizes, strict=True))
    return call(
        "expand", call("reshape", input, [own.get(at, 1) for at in range(len(shape))]), shape
    )


@lowers(Tensor.repeat, aten.repeat)
def _repeat(call: Builder, input: Value, *repeats: Any) -> Any:
    counts = unpacked(repeats)
    return call(
        "tile", call("reshape", input, (*[1] * (len(counts) - input.ndim), *input.sizes)), counts
    )


@lowers(aten.slice)
def _slice(
    call: Builder, input: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Any:
    if step == 1:
        return cut(call, input, dim, start, end)
    return call("slice", input, (start,), (end,), (step,), (dim,))


@lowers(aten.narrow)
def _narrow(call: Builder, input: Value, dim: int, start: Any, length: Any) -> Any:
    require(type(start) is not Value, "its start depends on the data")
    first = start + input.sizes[dim] if start < 0 else start
    return cut(call, input, dim, first, first + length)


@lowers(aten.select)
def _select(call: Builder, input: Value, dim: int, index: Any) -> Any:
    one = cut(call, input, dim, index, None if index == -1 else index + 1)
    return call("reshape", one, with_size(input, dim))


@lowers("unbind")
def _unbind(call: Builder, input: Value, dim: int = 0) -> Any:
    parts = outputs_of(call("split", input, (1,) * int(input.sizes[dim]), dim))
    return [call("reshape", part, with_size(input, dim)) for part in parts]


def _sections(size: int, each: int) -> tuple[int, ...]:
    return tuple(min(each, size - start) for start in range(0, size, each or 1)) or (0,)


@lowers("split", "split_with_sizes")
def _split(call: Builder, input: Value, split_size: Any, dim: int = 0) -> Any:
    if not isinstance(split_size, tuple):
        split_size = tuple(call.on_host(_sections, input.sizes[dim], split_size))
    return outputs_of(call("split", input, split_size, dim))


@lowers("chunk")
def _chunk(call: Builder, input: Value, chunks: int, dim: int = 0) -> Any:
    return _split(call, input, -(-input.sizes[dim] // chunks), dim)


@lowers("cat", "concat")
def _cat(call: Builder, tensors: tuple[Value, ...], dim: int = 0, *, result: Example) -> Any:
    parts = [x for x in tensors if x.ndim != 1 or x.sizes[0] != 0]  # torch skips these, at any rank
    return call("concat", [cast(call, part, result.dtype) for part in parts or tensors], dim)


@lowers("stack")
def _stack(call: Builder, tensors: tuple[Value, ...], dim: int = 0, *, result: Example) -> Any:
    return _cat(call, tuple(_unsqueeze(call, x, dim) for x in tensors), dim, result=result)


@lowers(aten.flip)
def _flip(call: Builder, input: Value, dims: tuple[int, ...]) -> Any:
    ends = (None,) * len(dims)
    return call("slice", input, ends, ends, (-1,) * len(dims), dims) if input.ndim else input


@lowers("roll")
def _roll(call: Builder, input: Value, shifts: Any, dims: Any = ()) -> Any:
    axes = each_axis(dims, 1) if dims is not None else ()
    x = input if axes else call("reshape", input, -1)
    for shift, axis in zip(each_axis(shifts, 1), axes or (0,), strict=True):
        seam = -shift % call.on_host(max, x.sizes[axis], 1)
        x = call("concat", [cut(call, x, axis, seam, None), cut(call, x, axis, 0, seam)], axis)
    return x if axes else call("reshape", x, input.sizes)


@lowers(aten.unfold)
def _windows(call: Builder, input: Value, dimension: int, size: Any, step: Any) -> Any:
    require(input.ndim, "opreg takes no windows of a tensor of rank 0")
    axis, zero = dimension % input.ndim, call.tensor(0)
    starts = call("arange", zero, step, (input.sizes[axis] - size) // step + 1)
    places = call("add", call("reshape", starts, (-1, 1)), call("arange", zero, 1, size))
    perm = (*range(axis + 1), *range(axis + 2, input.ndim + 1), axis + 1)
    return call("transpose", call("gather", input, places, axis), perm)


@lowers(functional.pad, aten.pad)
def _pad(call: Builder, input: Value, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    pairs = [pad[at : at + 2] for at in reversed(range(0, len(pad), 2))]
    ours = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return call("pad", input, [each for pair in pairs for each in pair], ours, fixed(value) or 0)


@lowers(aten.constant_pad_nd)
def _constant_pad(call: Builder, input: Value, pad: Any, value: Any = 0) -> Any:
    return _pad(call, input, pad, value=value)


@lowers("tril")
def _tril(call: Builder, input: Value, diagonal: Any = 0) -> Any:
    return call("trilu", input, diagonal, upper=False)


@lowers("triu")
def _triu(call: Builder, input: Value, diagonal: Any = 0) -> Any:
    return call("trilu", input, diagonal)
