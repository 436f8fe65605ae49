"""Exporters flatten leading axes around a product. Without that, its neighbours can join it."""

from typing import Any

from opreg.graph import Builder, Value
from opreg.layouts import Shape
from opreg.ops.patterns.common import SPELLING, meant, replaces


def _batched_as(call: Builder, x: Value, like: Value) -> Value:
    """The matrices of `x` under the leading axes of `like`."""
    return call("reshape", x, (*like.sizes[:-2], *x.sizes[-2:]))


def _keeps_matrices(x: Value, reshaped: Value) -> bool:
    return min(x.ndim, reshaped.ndim) > 2 and x.sizes[-2:] == reshaped.sizes[-2:]


@replaces(
    lambda call, x, *, first, shape: call("reshape", call("reshape", x, first), shape),
    priority=SPELLING,
)
def _one_reshape(call: Builder, x: Value, *, first: Any, shape: Any) -> Any:
    """For those that the patterns below write, since `simplify` comes only after all."""
    return call("reshape", x, shape)


@replaces(
    lambda call, x, *, perm, shape: call("reshape", call("transpose", x, perm), shape),
    priority=SPELLING,
)
def _unflattened_transpose(call: Builder, x: Value, *, perm: Shape, shape: Any) -> Any:
    meant(x.ndim == 3 and perm[1] == 2)
    flat = call("transpose", x, perm)
    out = call("reshape", flat, shape)
    meant(out.ndim == 4 and _keeps_matrices(flat, out))
    rows = call("transpose", x, (1, 0, 2)) if perm[0] else x
    return call("transpose", _batched_as(call, rows, out), (0, 1, 3, 2))


@replaces(
    lambda call, x, y, *, shape: call("reshape", call("matmul", x, y, transpose_y=True), shape),
    priority=SPELLING,
)
def _unflattened_scores(call: Builder, x: Value, y: Value, *, shape: Any) -> Any:
    meant(x.ndim == y.ndim == 3 and x.sizes[0] == y.sizes[0])
    flat = call("matmul", x, y, transpose_y=True)
    scores = call("reshape", flat, shape)
    meant(scores.ndim == 4 and _keeps_matrices(flat, scores))
    return call("matmul", *(_batched_as(call, each, scores) for each in (x, y)), transpose_y=True)


def _softmax_then_flat(call: Any, scores: Any, value: Any, *, shape: Any) -> Any:
    return call("matmul", call("reshape", call("softmax", scores, -1), shape), value)


def _flat_then_softmax(call: Any, scores: Any, value: Any, *, shape: Any) -> Any:
    return call("matmul", call("softmax", call("reshape", scores, shape), -1), value)


@replaces(_softmax_then_flat, _flat_then_softmax, priority=SPELLING)
def _unflattened_weights(call: Builder, scores: Value, value: Value, *, shape: Any) -> Any:
    flat = call("reshape", scores, shape)
    meant((scores.ndim, flat.ndim, value.ndim) == (4, 3, 3) and _keeps_matrices(scores, flat))
    meant(flat.sizes[0] == value.sizes[0])
    out = call("matmul", call("softmax", scores, -1), _batched_as(call, value, scores))
    return _batched_as(call, out, flat)
