"""Gathers, scatters and searches."""

from typing import Any

import numpy as np

from opreg.graph import Builder, Value
from opreg.graph.idioms import along, as_type, counting, decided, number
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
    return call("scatter_elements", x, indices, updates, axis, reduction)


@lowers("ScatterND")
def scatter_nd(
    call: Builder, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Any:
    return call("scatter_nd", x, indices, updates, reduction)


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
