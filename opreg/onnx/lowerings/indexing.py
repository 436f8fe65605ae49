"""Gathers, scatters and searches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opreg.dtypes import is_inexact
from opreg.graph import Builder, Value
from opreg.graph.idioms import along, as_type, counting, decided, filled, number
from opreg.onnx.lowerings.shapes import unsqueeze
from opreg.onnx.table import register_lowering as lowers


@lowers("Gather")
def gather(call: Builder, x: Value, indices: Value, *, axis: int = 0) -> Any:
    return call("gather", x, indices, axis)


@lowers("GatherElements")
def gather_elements(call: Builder, x: Value, indices: Value, *, axis: int = 0) -> Any:
    return call("gather_elements", x, indices, axis)


@lowers("GatherND")
def gather_nd(call: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Any:
    return call("gather_nd", x, indices, batch_dims)


@lowers("Scatter", "ScatterElements")
def scatter_elements(
    call: Builder,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Any:
    op = partial(call, "scatter_elements", axis=axis)
    return _scatter(call, op, x, indices, updates, reduction)


@lowers("ScatterND")
def scatter_nd(
    call: Builder, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Any:
    return _scatter(call, partial(call, "scatter_nd"), x, indices, updates, reduction)


def _scatter(
    call: Builder, op: Callable[..., Any], x: Value, indices: Value, updates: Value, reduction: str
) -> Any:
    if reduction != "mean":
        return op(x, indices, updates, reduction=reduction)
    wide = {"i": np.int64, "u": np.uint64}.get(x.dtype.kind, np.float64)
    terms = as_type(call, x, wide), as_type(call, updates, wide)
    ones = filled(call, x.sizes, 1, wide), filled(call, updates.sizes, 1, wide)
    total, count = (op(old, indices, new, reduction="add") for old, new in (terms, ones))
    mean = call("divide" if is_inexact(x.dtype) else "floor_divide", total, count)
    return as_type(call, mean, x.dtype)


@lowers("TensorScatter")
def tensor_scatter(
    call: Builder,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Any:
    places = along(call, counting(call, update.sizes[axis]), axis, cache.ndim)
    if starts:
        places = call("add", places, along(call, starts, 0, cache.ndim))
    if mode == "circular":
        places = call("remainder", places, cache.sizes[axis])
    return call("scatter_elements", cache, call("expand", places, update.sizes), update, axis)


@lowers("ReverseSequence")
def reverse_sequence(
    call: Builder, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Any:
    times = along(call, counting(call, x.sizes[time_axis]), time_axis, x.ndim)
    lasts = along(call, call("subtract", lengths, 1), batch_axis, x.ndim)
    places = call("where", call("less", lasts, times), times, call("subtract", lasts, times))
    return call("gather_elements", x, call("expand", places, x.sizes), time_axis)


@lowers("OneHot")
def one_hot(call: Builder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Any:
    count = call.on_host(int, number(call, depth))
    places = unsqueeze(call, as_type(call, indices, np.int64), [axis])
    places = call("where", call("less", places, 0), call("add", places, count), places)
    is_hot = call("equal", places, along(call, counting(call, count), axis, places.ndim))
    return call("gather", values, call("cast", is_hot, np.int64))


@lowers("TopK")
def top_k(
    call: Builder, x: Value, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Any:
    return call("topk", x, number(call, k), axis, bool(largest))


@lowers("NonZero")
def non_zero(call: Builder, x: Value) -> Any:
    return call("transpose", call("nonzero", x), (1, 0))


@lowers("Compress")
def compress(call: Builder, x: Value, condition: Value, *, axis: int | None = None) -> Any:
    kept = call("reshape", call("nonzero", condition), -1)
    return call("gather", call("reshape", x, -1) if axis is None else x, kept, axis or 0)


@lowers("NonMaxSuppression")
def non_max_suppression(
    call: Builder,
    boxes: Value,
    scores: Value,
    max_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Any:
    (most,) = decided(call, max_per_class) or (0,)
    limit = call.on_host(min, max(most, 0), boxes.sizes[1])
    thresholds = number(call, iou_threshold or 0.0), number(call, score_threshold)
    return call("non_max_suppression", boxes, scores, limit, *thresholds, bool(center_point_box))
