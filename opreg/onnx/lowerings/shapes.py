"""Ops that make, rearrange, cut and join tensors."""

from math import prod
from typing import Any

import numpy as np

from opreg.graph import Builder, Value
from opreg.graph.idioms import (
    Ints,
    Listed,
    along,
    as_scalar,
    counting,
    decided,
    from_front,
    listed,
    number,
    ranging,
    squeezed,
    unsqueezed,
    with_zeros_copied,
)
from opreg.onnx.lowerings.common import paired
from opreg.onnx.table import register_lowering as lowers
from opreg.onnx.weights import dtype_of


@lowers("Shape")
def shape(call: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Any:
    return call.tensor(x.sizes[start:end])


@lowers("Size")
def size(call: Builder, x: Value) -> Any:
    return call.tensor(prod(x.sizes))


@lowers("Reshape")
def reshape(call: Builder, x: Value, shape: Listed, *, allowzero: int = 0) -> Any:
    sizes = listed(call, shape)
    return call("reshape", x, sizes if allowzero else with_zeros_copied(call, sizes, x))


@lowers("Flatten")
def flatten(call: Builder, x: Value, *, axis: int = 1) -> Any:
    at = axis if axis == x.ndim else from_front(axis, x.ndim)
    return call("reshape", x, (prod(x.sizes[:at]), prod(x.sizes[at:])))


@lowers("Squeeze")
def squeeze(call: Builder, x: Value, axes: Listed = None) -> Any:
    ones = (at for at, size in enumerate(x.sizes) if size == 1)
    return squeezed(call, x, decided(call, axes) or ones)


@lowers("Unsqueeze")
def unsqueeze(call: Builder, x: Value, axes: Listed) -> Any:
    return unsqueezed(call, x, decided(call, axes))


@lowers("Transpose")
def transpose(call: Builder, x: Value, *, perm: Ints | None = None) -> Any:
    return call("transpose", x, tuple(reversed(range(x.ndim))) if perm is None else perm)


@lowers("Concat")
def concat(call: Builder, *parts: Value, axis: int) -> Any:
    return call("concat", parts, axis)


@lowers("Split")
def split(
    call: Builder,
    x: Value,
    split: Listed = None,
    *,
    axis: int = 0,
    num_outputs: int = 0,
    outputs: int,
) -> Any:
    return call("split", x, outputs if split is None else listed(call, split), axis)


@lowers("Slice")
def slice_(
    call: Builder, x: Value, starts: Listed, ends: Listed, axes: Listed = None, steps: Listed = None
) -> Any:
    bounds = (listed(call, each) for each in (starts, ends, steps, axes))
    return call("slice", x, *bounds)


@lowers("Pad")
def pad(
    call: Builder,
    x: Value,
    pads: Listed,
    value: Any = None,
    axes: Listed = None,
    *,
    mode: str = "constant",
) -> Any:
    paddings = call.on_host(paired, listed(call, pads))
    return call("pad", x, paddings, mode, number(call, value or 0), listed(call, axes))


@lowers("Expand")
def expand(call: Builder, x: Value, shape: Value) -> Any:
    return call("expand", x, listed(call, shape))


@lowers("Tile")
def tile(call: Builder, x: Value, repeats: Value) -> Any:
    return call("tile", x, listed(call, repeats))


@lowers("ConstantOfShape")
def constant_of_shape(call: Builder, shape: Value, *, value: Value | None = None) -> Any:
    return expand(call, as_scalar(call, value or call.constant(0, np.float32)), shape)


@lowers("Range")
def range_(call: Builder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Any:
    return ranging(call, start, limit, delta)


@lowers("Trilu")
def trilu(call: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Any:
    return call("trilu", x, number(call, k or 0), bool(upper))


@lowers("EyeLike")
def eye_like(call: Builder, x: Value, *, dtype: int = 0, k: int = 0) -> Any:
    rows, columns = (counting(call, size) for size in x.sizes)
    is_on = call("equal", along(call, call("add", rows, k), 0, 2), columns)
    return call("cast", is_on, dtype_of(dtype) if dtype else x.dtype)


@lowers("DepthToSpace")
def depth_to_space(call: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Any:
    batch, channels, height, width = x.sizes
    block, depth = (blocksize, blocksize), channels // blocksize**2
    parts, perm = {
        "DCR": ((*block, depth), (0, 3, 4, 1, 5, 2)),
        "CRD": ((depth, *block), (0, 1, 4, 2, 5, 3)),
    }[mode]
    moved = call("transpose", call("reshape", x, (batch, *parts, height, width)), perm)
    return call("reshape", moved, (batch, depth, height * blocksize, width * blocksize))


@lowers("SpaceToDepth")
def space_to_depth(call: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Any:
    batch, channels, height, width = x.sizes
    rows, columns = height // blocksize, width // blocksize
    blocks = call("reshape", x, (batch, channels, rows, blocksize, columns, blocksize))
    moved = call("transpose", blocks, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode])
    return call("reshape", moved, (batch, channels * blocksize**2, rows, columns))
