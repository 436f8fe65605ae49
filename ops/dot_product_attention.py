"""Scaled dot-product attention."""

from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS, as_dtype
from opreg.op import Attrs, Choice
from opreg.ops import checks
from opreg.ops.composing import Call, counting, rounded, summed_to, widened
from opreg.ops.precision import in_float64
from opreg.ops.sampling import DType, Rng, values
from opreg.tensors import TensorLike


def _normalize(
    query: Spec, *_: Spec | None, scale: Any, causal: Any, alignment: Any, softcap: Any
) -> Attrs:
    """The default scale is worked out."""
    checks.rank("query", query, 4)
    checks.expect(query.shape[3], "a query with a depth above 0", query.shape)
    checks.expect(
        0 <= checks.number("softcap", softcap) < np.inf, "a softcap of 0 or more", softcap
    )
    return {
        "scale": query.shape[3] ** -0.5 if scale is None else checks.number("scale", scale),
        "causal": checks.flag("causal", causal),
        "alignment": checks.choice("alignment", alignment, ("top_left", "bottom_right")),
        "softcap": float(softcap),
    }


def _specs(
    query: Spec, key: Spec, value: Spec, mask: Spec | None, length: Spec | None, **_: Any
) -> Spec:
    batch, heads, queries, depth = query.shape
    checks.rank("key", key, 4)
    checks.rank("value", value, 4)
    groups, keys = key.shape[1:3]
    checks.shape("key", key, (batch, groups, keys, depth))
    checks.shape("value", value, (batch, groups, keys, value.shape[3]))
    checks.expect(groups and heads % groups == 0, f"key heads that divide {heads}", groups)
    checks.broadcasts("a mask", mask, (batch, heads, queries, keys))
    checks.broadcasts("a length", length, (batch,))
    checks.dtype("key", key, query.dtype)
    checks.dtype("value", value, query.dtype)
    checks.dtype("mask", mask, bool, query.dtype, np.float32)
    checks.index("length", length)
    return Spec((batch, heads, queries, value.shape[3]), query.dtype)


def key_counts(key: np.ndarray, length: np.ndarray | None) -> list[int]:
    """How many keys are valid in each sequence of the batch."""
    batch, _, capacity, _ = key.shape
    if length is None:
        return [capacity] * batch
    checks.within("attention", "length", length, 0, capacity)
    return np.broadcast_to(length, batch).tolist()


@in_float64
def _reference(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    mask: Any,
    length: Any,
    *,
    scale: float,
    causal: bool,
    alignment: str,
    softcap: float,
) -> np.ndarray:
    batch, heads, queries, _ = query.shape
    key, value = (np.repeat(x, heads // x.shape[1], axis=1) for x in (key, value))
    scores = query @ key.mT * scale
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    out = np.empty((batch, heads, queries, value.shape[3]))
    for at, count in enumerate(key_counts(key, length)):
        valid = scores[at, ..., :count]
        if causal:
            diagonal = count - queries if alignment == "bottom_right" else 0
            valid = np.where(np.tri(queries, count, diagonal, bool), valid, -np.inf)
        top = valid.max(-1, keepdims=True, initial=-np.inf)
        powers = np.exp(valid - top)
        weights = powers / powers.sum(-1, keepdims=True)
        out[at] = np.where(top == -np.inf, 0, weights @ value[at, :, :count])
    return out


def _stacked(call: Call, x: Any, key: Any) -> Any:
    """The heads that share a key, one below the other, so that one product serves them all."""
    batch, heads, rows, columns = x.shape
    return call("reshape", x, (batch, key.shape[1], heads // key.shape[1] * rows, columns))


def _product(call: Call, x: Any, shared: Any, transpose: bool = False) -> Any:
    out = call("matmul", _stacked(call, x, shared), shared, transpose_y=transpose)
    return call("reshape", out, (*x.shape[:3], out.shape[3]))


def _valid_part(call: Call, cache: Any, length: Any) -> Any:
    """What lies past the length may be NaN, which a weight of 0 would not hide."""
    cache = widened(call, cache)
    if length is None:
        return cache
    valid = call("less", counting(call, cache.shape[2], 1), call("reshape", length, (-1, 1, 1, 1)))
    return call("where", valid, cache, np.zeros((), as_dtype(cache.dtype)))


def _weights(
    call: Call,
    query: Any,
    key: Any,
    mask: Any,
    length: Any,
    *,
    scale: float,
    causal: bool,
    alignment: str,
    softcap: float,
) -> tuple[Any, Any]:
    """The weight of each key for each query, and the scores before they were masked."""
    queries, keys = query.shape[2], key.shape[2]
    scores = call("multiply", _product(call, query, key, transpose=True), scale)
    if softcap:
        scores = call("multiply", call("tanh", call("divide", scores, softcap)), softcap)
    unmasked, visible, count = scores, [], np.int64(keys)
    if mask is not None and as_dtype(mask.dtype).kind == "b":
        visible.append(mask)
    elif mask is not None:
        scores = call("add", scores, mask)
    if length is not None:  # looking it up refuses one that is out of range
        count = call("embedding", length, counting(call, keys + 1, 1))
        count = call("reshape", count, (-1, 1, 1, 1))
        visible.append(call("less", counting(call, keys), count))
    if causal:
        last = counting(call, queries, 1)
        if alignment == "bottom_right":
            last = call("add", call("subtract", last, queries), count)
        visible.append(call("less_equal", counting(call, keys), last))
    zero, hidden = (np.array(constant, as_dtype(scores.dtype)) for constant in (0, -np.inf))
    for condition in visible:
        scores = call("where", condition, scores, hidden)
    sees_none = call("equal", call("reduce_max", scores, -1, True), hidden)
    return call("where", sees_none, zero, call("softmax", scores)), unmasked


def _parts(
    call: Call, query: Any, key: Any, value: Any, mask: Any, length: Any, **attrs: Any
) -> Any:
    weights, _ = _weights(call, widened(call, query), widened(call, key), mask, length, **attrs)
    return rounded(call, _product(call, weights, _valid_part(call, value, length)), query)


def _gradients(
    call: Call,
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    length: Any,
    out_grad: Any,
    **attrs: Any,
) -> tuple[Any, ...]:
    def over_queries(x: Any, y: Any) -> Any:
        return call("matmul", _stacked(call, x, key), _stacked(call, y, key), transpose_x=True)

    attrs = _normalize(query, **attrs)
    wide, out_grad = widened(call, query), widened(call, out_grad)
    keys, values = (_valid_part(call, cache, length) for cache in (key, value))
    weights, scores = _weights(call, wide, keys, mask, length, **attrs)
    grad = call("multiply", weights, _product(call, out_grad, values, transpose=True))
    total = call("reduce_sum", grad, -1, True)
    grad = call("subtract", grad, call("multiply", weights, total))
    mask_grad = None
    if mask is not None and as_dtype(mask.dtype).kind != "b":
        mask_grad = rounded(call, summed_to(call, grad, mask.shape), mask)
    if attrs["softcap"]:
        tanh = call("divide", scores, attrs["softcap"])
        grad = call("multiply", grad, call("subtract", 1, call("multiply", tanh, tanh)))
    grad = call("multiply", grad, attrs["scale"])
    grads = _product(call, grad, keys), over_queries(grad, wide), over_queries(weights, out_grad)
    return *(rounded(call, each, query) for each in grads), mask_grad


def _samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    def inputs(heads: int, groups: int, queries: int, keys: int, depth: int = 8) -> list[Any]:
        shapes = (heads, queries, 8), (groups, keys, 8), (groups, keys, depth)
        return [values(rng, dtype, 2, *shape) for shape in shapes]

    yield Sample(*inputs(1, 1, 1, 1))
    yield Sample(*inputs(2, 1, 0, 3))
    yield Sample(*inputs(2, 1, 3, 0))
    yield Sample(*inputs(3, 3, 17, 33, depth=5), scale=0.5)
    yield Sample(*inputs(4, 2, 19, 19), causal=True, softcap=1.5)
    yield Sample(*inputs(2, 1, 3, 7), values(rng, dtype, 2, 3, 7), causal=True)
    yield Sample(*inputs(2, 2, 5, 3), causal=True, alignment="bottom_right")
    allowed = rng.random((2, 1, 5, 6)) < 0.6
    allowed[1, 0, 2] = False
    yield Sample(*inputs(4, 2, 5, 6), allowed)
    yield Sample(*inputs(4, 2, 5, 6), np.where(allowed, 0, -np.inf).astype(np.float32))
    lengths = np.array([0, 6], np.int32)
    yield Sample(*inputs(4, 1, 2, 9), None, lengths, causal=True, alignment="bottom_right")
    query, key, value = inputs(2, 2, 1, 9)
    key[:, :, 5:] = value[:, :, 5:] = np.nan
    yield Sample(query, key, value, np.arange(9) != 1, np.array(5))
    yield Sample(np.full_like(query, 128), np.full_like(key[:, :, :5], 128), value[:, :, :5])


@define_op(
    inputs=["query", "key", "value", "mask", "length"],
    dtypes=FLOATS,
    normalize=_normalize,
    infer=_specs,
    reference=_reference,
    decompose=_parts,
    gradient=_gradients,
    samples=_samples,
)
def attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    mask: TensorLike | None = None,
    length: TensorLike | None = None,
    scale: float | None = None,
    causal: bool = False,
    alignment: str = "top_left",
    softcap: float = 0.0,
    **choice: Unpack[Choice],
) -> Tensor:
    """`softmax(query @ key.T * scale + mask) @ value`, each `[batch, heads, positions, depth]`.

    `key` and `value` may have fewer heads, each shared by adjacent heads of `query`, and `value`
    a depth of its own. `scale` is `1 / sqrt(depth)` by default. A `softcap` turns the scores into
    `softcap * tanh(scores / softcap)` before they are masked.

    `mask` broadcasts to `[batch, heads, queries, keys]`: it is added, or if bool, True where a key
    may be seen. `length`, an integer or one per sequence, says how many keys of a cache are valid.
    With `causal`, no query sees a later key: `alignment` "top_left" puts the first query at the
    first key, and "bottom_right" the last at the last valid one. A query that sees no key gives 0.
    """
