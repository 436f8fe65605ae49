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


def _of_reshaped(
    call: Any, first: Any, second: Any, third: Any, mask: Any = None,
    *, q: Any, k: Any, v: Any, **attrs: Any,
) -> Any:  # fmt: skip
    parts = call("reshape", first, q), call("reshape", second, k), call("reshape", third, v)
    return call("attention", *parts, mask, **attrs)


def _is_entry(slicing: Any, at: int) -> bool:
    """Whether a call of `slice` takes the entry `at` along the first axis, and all of it."""
    starts, steps = slicing.attrs["starts"], slicing.attrs["steps"]
    is_whole = slicing.outputs[0].shape == (1, *slicing.inputs[0].shape[1:])
    return is_whole and starts[0] == at and all(step == 1 for step in steps)


def _stack_of(call: Builder, entry: Value, at: int) -> Value:
    """What `entry` was cut from, as the entry `at` along the first axis."""
    node: Any = entry.made_by("slice") or entry.made_by("split")
    if node and node.op.name == "slice":
        meant(call.decide(_is_entry, node.sized_call(call.known.guards), at))
    else:
        meant(node and len(node.outputs) == 3 and node.outputs[at] is entry and entry.sizes[0] == 1)
        meant(not node.has_sizes and node.call.attrs["axis"] == 0)
    return node.inputs[0]


@replaces(_of_reshaped, priority=AFTER_QUANTIZING)
def _thirds_left_together(
    call: Builder, first: Value, second: Value, third: Value, mask: Any,
    *, q: Any, k: Any, v: Any, **attrs: Any,
) -> Any:  # fmt: skip
    entries = first, second, third
    stack, *others = (_stack_of(call, entry, at) for at, entry in enumerate(entries))
    turning: Any = stack.made_by("transpose")
    meant(turning and not turning.has_sizes and all(each is stack for each in others))
    meant(turning.call.attrs["perm"] == (2, 0, 3, 1, 4) and stack.sizes[0] == 3)
    parts = [call("reshape", x, shape) for x, shape in zip(entries, (q, k, v), strict=True)]
    meant(parts[0].sizes == parts[1].sizes == stack.sizes[1:])
    return _packed(call, turning.inputs[0], parts, mask, attrs)
