"""Finding elements: extremes, those that are not zero, and the best of overlapping boxes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS, INTEGERS, is_inexact, sum_dtype
from opreg.op import Attrs, Choice, F
from opreg.ops import checks
from opreg.ops.composing import Call, zeros
from opreg.ops.precision import in_float64
from opreg.ops.reduction import axis_and_flags, reduced_shape
from opreg.ops.sampling import DType, Rng, contested, values
from opreg.tensors import TensorLike

_ORDERED = ("bool", *INTEGERS, *FLOATS)
_INT64 = np.dtype(np.int64)


def _position_specs(x: Spec, *, axis: int, keepdims: bool, last: bool) -> Spec:
    checks.expect(x.shape[axis], f"elements along axis {axis}", f"shape {x.shape}")
    return Spec(reduced_shape(x.shape, (axis,), keepdims), _INT64)


def position(
    find: Callable[..., Any], x: np.ndarray, *, axis: int, keepdims: bool, last: bool
) -> np.ndarray:
    found = find(np.flip(x, axis) if last else x, axis, keepdims=keepdims)
    return np.asarray(x.shape[axis] - 1 - found if last else found, _INT64)


def _rivals(rng: Rng, dtype: DType, *shape: int) -> np.ndarray:
    return (contested if is_inexact(dtype) else values)(rng, dtype, *shape)


def _position_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    yield Sample(values(rng, dtype, 67))
    yield Sample(values(rng, dtype, 0, 3))
    for last in (False, True):
        yield Sample(_rivals(rng, dtype, 3, 4, 5), axis=1, keepdims=last, last=last)


def _position_op(find: Callable[..., Any]) -> Callable[[F], F]:
    return define_op(
        inputs=["x"],
        dtypes=_ORDERED,
        normalize=axis_and_flags,
        infer=_position_specs,
        reference=in_float64(partial(position, find)),
        samples=_position_samples,
    )


@_position_op(np.argmax)
def argmax(
    x: TensorLike,
    axis: int = -1,
    keepdims: bool = False,
    last: bool = False,
    **choice: Unpack[Choice],
) -> Tensor:
    """Where the first maximum along `axis` is, or the `last`, in int64. NaN wins."""


@_position_op(np.argmin)
def argmin(
    x: TensorLike,
    axis: int = -1,
    keepdims: bool = False,
    last: bool = False,
    **choice: Unpack[Choice],
) -> Tensor:
    """Where the first minimum along `axis` is, or the `last`, in int64. NaN wins."""


def _topk_attrs(x: Spec, *, k: Any, **attrs: Any) -> Attrs:
    normal = axis_and_flags(x, **attrs)
    size = x.shape[normal["axis"]]
    return normal | {"k": size if k is None else checks.integer("k", k, 0, size)}


def _topk_specs(x: Spec, *, k: int, axis: int, largest: bool) -> tuple[Spec, Spec]:
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    return Spec(shape, x.dtype), Spec(shape, _INT64)


def ranking(lines: np.ndarray, largest: bool) -> np.ndarray:
    """The order along the last axis. Equal elements keep theirs, and NaN is above all numbers."""
    if not largest:
        return lines.argsort(stable=True)
    return lines.shape[-1] - 1 - lines[..., ::-1].argsort(stable=True)[..., ::-1]


@in_float64
def _topk_reference(x: np.ndarray, *, k: int, axis: int, largest: bool) -> tuple[np.ndarray, ...]:
    indices = ranking(x.swapaxes(axis, -1), largest)[..., :k].swapaxes(axis, -1)
    return np.take_along_axis(x, indices, axis), indices


def _topk_gradient(call: Call, x: Any, indices: Any, out_grad: Any, axis: int) -> Any:
    return call("scatter_elements", zeros(call, x.shape, x.dtype), indices, out_grad, axis)


def _topk_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    yield Sample(values(rng, dtype, 2, 3), k=0)
    for largest in (True, False):
        yield Sample(values(rng, dtype, 2, 67, 2), k=3, axis=1, largest=largest)
        yield Sample(_rivals(rng, dtype, 3, 33), k=2 if largest else None, largest=largest)


@define_op(
    inputs=["x"],
    outputs=["out", "indices"],
    dtypes=_ORDERED,
    normalize=_topk_attrs,
    infer=_topk_specs,
    reference=_topk_reference,
    gradient=_topk_gradient,
    samples=_topk_samples,
)
def topk(
    x: TensorLike, k: int | None, axis: int = -1, largest: bool = True, **choice: Unpack[Choice]
) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest along `axis`, in order, and their positions in int64.

    A `k` of None sorts them all. Among equals the first comes first, and NaN is above all numbers.
    """


def _unknown_rows(columns: int) -> Spec:
    rows: Any = None
    return Spec((rows, columns), _INT64)


def _nonzero_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    yield Sample(np.ones((), dtype))
    yield Sample(np.zeros((2, 3), dtype))
    yield Sample(_rivals(rng, dtype, 2, 3, 5))


@define_op(
    inputs=["x"],
    dtypes=_ORDERED,
    infer=lambda x: _unknown_rows(x.ndim),
    reference=lambda x: np.argwhere(x),
    samples=_nonzero_samples,
)
def nonzero(x: TensorLike, **choice: Unpack[Choice]) -> Tensor:
    """The place of each element that is not 0, in row-major order: `[count, rank]` in int64."""


def _suppression_attrs(
    *specs: Spec, max_per_class: Any, iou_threshold: Any, score_threshold: Any, centered: Any
) -> Attrs:
    if max_per_class is not None:
        checks.integer("max_per_class", max_per_class, 0, 2**63 - 1)
    if score_threshold is not None:
        score_threshold = checks.number("score_threshold", score_threshold)
    return {
        "iou_threshold": checks.number("iou_threshold", iou_threshold),
        "score_threshold": score_threshold,
        "centered": checks.flag("centered", centered),
    }


def _suppression_specs(boxes: Spec, scores: Spec, **attrs: Any) -> Spec:
    checks.rank("scores", scores, 3)
    checks.shape("boxes", boxes, (scores.shape[0], scores.shape[2], 4))
    checks.dtype("scores", scores, boxes.dtype, np.float32)
    return _unknown_rows(3)


@np.errstate(all="ignore")
def surviving_boxes(
    boxes: np.ndarray,
    scores: np.ndarray,
    *,
    max_per_class: int | None,
    iou_threshold: float,
    score_threshold: float | None,
    centered: bool,
) -> np.ndarray:
    # Not in float64: an overlap that equals the threshold in float32 must not pass it.
    boxes, scores = (x.astype(sum_dtype(x.dtype), copy=False) for x in (boxes, scores))
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if centered else (np.minimum(a, b), np.maximum(a, b))
    areas = (high - low).prod(-1)
    rows: list[tuple[int, ...]] = []
    for image, label in np.ndindex(scores.shape[:2]):
        line, first = scores[image, label], len(rows)
        left = (
            np.arange(len(line))
            if score_threshold is None
            else np.flatnonzero(line > score_threshold)
        )
        left = left[ranking(line[left], largest=True)]
        while left.size and len(rows) - first != max_per_class:
            rows.append((image, label, left[0]))
            best, rest = (image, left[0]), (image, left[1:])
            sides = np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])
            shared = np.maximum(sides, 0).prod(-1)
            left = left[1:][~(shared / (areas[best] + areas[rest] - shared) > iou_threshold)]
    return np.array(rows, _INT64).reshape(-1, 3)


def _suppression_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    boxes, scores = values(rng, dtype, 2, 17, 4), values(rng, dtype, 2, 3, 17)
    yield Sample(boxes[:, :0], scores[..., :0])
    yield Sample(boxes, scores, iou_threshold=0.1)
    yield Sample(
        np.abs(boxes),
        scores,
        max_per_class=4,
        iou_threshold=0.2,
        score_threshold=0.5,
        centered=True,
    )


@define_op(
    inputs=["boxes", "scores"],
    dtypes=FLOATS,
    normalize=_suppression_attrs,
    infer=_suppression_specs,
    reference=surviving_boxes,
    samples=_suppression_samples,
)
def non_max_suppression(
    boxes: TensorLike,
    scores: TensorLike,
    max_per_class: int | None = None,
    iou_threshold: float = 0.0,
    score_threshold: float | None = None,
    centered: bool = False,
    **choice: Unpack[Choice],
) -> Tensor:
    """Per image and class, take boxes from the best score down, but none whose intersection over
    union with one already taken is above `iou_threshold`. Gives rows of (image, class, box).

    `boxes` is `[N, boxes, 4]`: two opposite corners, or if `centered`, a centre and two sizes.
    `scores` is `[N, classes, boxes]`, of which only those above `score_threshold` count.
    """
