"""The last step of the detectors that find a page's layout."""

from typing import Any

import numpy as np

from opreg.errors import Declined
from opreg.graph import Builder, Value
from opreg.graph.idioms import along, counting, filled
from opreg.paddle.lowerings.shapes import flatten, stack
from opreg.paddle.table import register_lowering as lowers


@lowers("multiclass_nms3")
def multiclass_nms(
    call: Builder,
    boxes: Value,
    scores: Value,
    counts: Value | None = None,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1,
    background_label: int = 0,
) -> Any:
    """Rows of (class, score, box) by image and class; which box each was; how many an image has."""
    if counts or nms_eta < 1:
        raise Declined("it has boxes for each class, or a threshold that adapts")
    images, classes, candidates = scores.sizes
    is_background = along(call, call("equal", counting(call, classes), background_label), 1, 3)
    scores = _best(call, call("where", is_background, -np.inf, scores), nms_top_k)
    # In pixels a box includes its far edges.
    extents = boxes if normalized else call("add", boxes, np.array([0, 0, 1, 1], boxes.dtype))
    found = call("non_max_suppression", extents, scores, None, nms_threshold, score_threshold)
    if keep_top_k >= 0:
        nothing = filled(call, scores.sizes, -np.inf, scores.dtype)
        left = call("scatter_nd", nothing, found, call("gather_nd", scores, found))
        kept = _best(call, flatten(call, left, start_axis=1), keep_top_k)
        is_kept = call(
            "greater", call("gather_nd", call("reshape", kept, scores.sizes), found), -np.inf
        )
        found = call("gather_nd", found, call("nonzero", is_kept))
    image, label, box = (call("gather", found, call.constant(column), 1) for column in range(3))
    verdicts = stack(
        call, [call("cast", label, scores.dtype), call("gather_nd", scores, found)], axis=1
    )
    rows = call(
        "concat", [verdicts, call("gather_nd", boxes, stack(call, [image, box], axis=1))], 1
    )
    index = call(
        "reshape", call("add", call("multiply", image, candidates), box), (image.sizes[0], 1)
    )
    is_own = call("equal", along(call, counting(call, images), 0, 2), image)
    return (
        rows,
        call("cast", index, np.int32),
        call("reduce_sum", call("cast", is_own, np.int32), 1),
    )


def _best(call: Builder, scores: Value, count: int) -> Value:
    """With all but the `count` highest along the last axis put to -inf."""
    if count < 0:
        return scores
    values, places = call("topk", scores, call.on_host(min, count, scores.sizes[-1]))
    nothing = filled(call, scores.sizes, -np.inf, scores.dtype)
    return call("scatter_elements", nothing, places, values, -1)
