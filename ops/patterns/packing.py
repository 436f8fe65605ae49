"""One product for queries, keys and values, which attention then reads where they lie."""

from typing import Any

import numpy as np

from opreg.graph import Builder, Value, fixed
from opreg.ops.patterns.common import AFTER_QUANTIZING, meant, replaces

_HEADS_FIRST = (0, 2, 1, 3)


def _heads(call: Any, x: Any, shape: Any) -> Any:
    return call("transpose", call("reshape", x, shape), _HEADS_FIRST)


def _packed(call: Builder, x: Value, parts: list[Value], mask: Any, attrs: Any) -> Any:
    """`x` has the heads of `parts` side by side, for each position."""
    query, key, value = (part.sizes for part in parts)
    batch, heads, positions, depth = query
    meant(key == value and (key[0], *key[2:]) == (batch, positions, depth))
    meant(x.sizes[:2] == (batch, positions))
    packed = _heads(call, x, (batch, positions, fixed(heads) + 2 * fixed(key[1]), fixed(depth)))
    return call("packed_attention", packed, mask, heads=fixed(heads), **attrs)


def _of_three_products(
    call: Any, x: Any, w_q: Any, w_k: Any, w_v: Any,
    b_q: Any = None, b_k: Any = None, b_v: Any = None, mask: Any = None,
    *, q: Any, k: Any, v: Any, **attrs: Any,
) -> Any:  # fmt: skip
    layers = (w_q, b_q, q), (w_k, b_k, k), (w_v, b_v, v)
    parts = [_heads(call, call("linear", x, w, b), shape) for w, b, shape in layers]
    return call("attention", *parts, mask, **attrs)


def _side_by_side(*weights: np.ndarray) -> np.ndarray:
    return np.concatenate(weights, -1)


@replaces(_of_three_products, priority=AFTER_QUANTIZING)
def _merged_products(
    call: Builder, x: Value, w_q: Value, w_k: Value, w_v: Value,
    b_q: Any, b_k: Any, b_v: Any, mask: Any,
    *, q: Any, k: Any, v: Any, **attrs: Any,
) -> Any:  # fmt: skip
    weights, biases = (w_q, w_k, w_v), (b_q, b_k, b_v)
    present = [each for each in (*weights, *biases) if each]
    meant(x.ndim == 3 and all(each.is_constant and each.dtype == x.dtype for each in present))
    shapes = zip(weights, (q, k, v), strict=True)
    parts = [_heads(call, call("linear", x, weight), shape) for weight, shape in shapes]
    bias = None
    if any(biases):
        pairs = zip(weights, biases, strict=True)
        filled = [b or call.constant(np.zeros(w.shape[1], x.dtype)) for w, b in pairs]
        bias = call.folded(_side_by_side, *filled)
    product = call("linear", x, call.folded(_side_by_side, *weights), bias)
    return _packed(call, product, parts, mask, attrs)


def _of_columns(
    call: Any, x: Any, mask: Any = None, *, sections: Any, q: Any, k: Any, v: Any, **attrs: Any
) -> Any:
    columns = call("split", x, sections, 2)
    parts = [_heads(call, columns[at], shape) for at, shape in enumerate((q, k, v))]
    return call("attention", *parts, mask, **attrs)


@replaces(_of_columns, priority=AFTER_QUANTIZING)
def _columns_left_together(
    call: Builder, x: Value, mask: Any, *, sections: Any, q: Any, k: Any, v: Any, **attrs: Any
) -> Any:
    columns = call("split", x, sections, 2)
    meant(x.ndim == len(columns) == 3)
    parts = [_heads(call, part, shape) for part, shape in zip(columns, (q, k, v), strict=True)]
    return _packed(call, x, parts, mask, attrs)


def _of_thirds(call: Any, x: Any, mask: Any = None, *, q: Any, k: Any, v: Any, **attrs: Any) -> Any:
    thirds = call("split", call("transpose", x, (2, 0, 3, 1, 4)), (1, 1, 1), 0)
    parts = [call("reshape", thirds[at], shape) for at, shape in enumerate((q, k, v))]
    return call("attention", *parts, mask, **attrs)


@replaces(_of_thirds, priority=AFTER_QUANTIZING)
def _thirds_left_together(
    call: Builder, x: Value, mask: Any, *, q: Any, k: Any, v: Any, **attrs: Any
) -> Any:
    third = call("split", call("transpose", x, (2, 0, 3, 1, 4)), (1, 1, 1), 0)[0]
    parts = [call("reshape", third, shape) for shape in (q, k, v)]
    meant(parts[0].sizes == parts[1].sizes == third.sizes[1:])
    return _packed(call, x, parts, mask, attrs)
