"""Attention in its three spellings, and rotary embedding."""

from itertools import accumulate, pairwise
from typing import Any

from opreg.errors import Declined
from opreg.graph import Builder, Value
from opreg.graph.idioms import Ints, along, counting, number, unsqueezed
from opreg.onnx.lowerings import attention as standard
from opreg.onnx.lowerings.attention import joined_heads, split_heads
from opreg.onnx.lowerings.indexing import tensor_scatter
from opreg.onnx.lowerings.microsoft.common import lowers, plus


def _parts(call: Builder, x: Value, widths: Ints) -> list[Value]:
    bounds = pairwise(accumulate(widths, initial=0))
    return [call("slice", x, start, stop, axes=-1) for start, stop in bounds]


def _seen(call: Builder, padding: Value, query: Value, key: Value) -> Value:
    """From the number of keys of each sequence, or from ones and zeros."""
    if padding.ndim in (2, 3):
        return unsqueezed(call, call("not_equal", padding, 0), [1, 2][: 4 - padding.ndim])
    if padding.sizes != query.sizes[:1]:
        raise Declined("its mask holds neither lengths nor ones and zeros")
    return call("less", counting(call, key.sizes[2]), along(call, padding, 0, 4))


@lowers("MultiHeadAttention")
def multi_head_attention(
    call: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    padding: Value | None = None,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Any:
    if not (key and value):
        raise Declined("its keys and values are packed")
    inputs = query, key, value
    biases = _parts(call, bias, [x.sizes[-1] for x in inputs]) if bias else [None] * 3
    query, key, value = (
        x if x.ndim == 4 else split_heads(call, plus(call, x, own), num_heads)
        for x, own in zip(inputs, biases, strict=True)
    )
    if past_key:
        key, value = (call("concat", pair, 2) for pair in ((past_key, key), (past_value, value)))
    if padding:
        terms = (call.constant(each, query.dtype) for each in (0, mask_filter_value))
        mask = plus(call, call("where", _seen(call, padding, query, key), *terms), mask)
    attrs = scale or None, bool(unidirectional), "bottom_right"
    out = call("attention", query, key, value, mask, None, *attrs)
    return joined_heads(call, out), key, value


@lowers("Attention")
def attention(
    call: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    padding: Value | None = None,
    past: Value | None = None,
    mask: Value | None = None,
    *,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    **attrs: Any,
) -> Any:
    if do_rotary or past_present_share_buffer:
        raise Declined("it rotates its heads, or shares its cache's buffer")
    widths = qkv_hidden_sizes or [weight.sizes[1] // 3] * 3
    biases = _parts(call, bias, widths) if bias else [None] * 3
    pairs = zip(_parts(call, weight, widths), biases, strict=True)
    query, key, value = (call("linear", x, *pair) for pair in pairs)
    pasts = [call("gather", past, call.constant(at)) for at in (0, 1)] if past else []
    out, *present = multi_head_attention(
        call, query, key, value, None, padding, mask, *pasts, **attrs
    )
    if len(set(widths)) > 1:
        return out
    return out, call("concat", [unsqueezed(call, each, [0]) for each in present], 0)


@lowers("GroupQueryAttention")
def group_query_attention(
    call: Builder,
    query: Value,
    key: Any,
    value: Any,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Any = None,
    sin: Any = None,
    position_ids: Value | None = None,
    mask: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
) -> Any:
    """A cache that has room is written into, and one that has none grows."""
    if smooth_softmax == 1:
        raise Declined("its softmax is smoothed")
    counts, count = (num_heads, kv_num_heads, kv_num_heads), query.sizes[1]
    if key:
        query, key, value = map(split_heads, [call] * 3, (query, key, value), counts)
    else:
        query, key, value = call("split", split_heads(call, query, sum(counts)), counts, 1)
    # A padded prompt has fewer positions than queries.
    starts = call("maximum", call("subtract", call("reshape", last_positions, -1), count - 1), 0)
    positions = call("add", along(call, starts, 0, 2), counting(call, count))
    if do_rotary:
        angles = cos, sin, position_ids or positions
        query, key = (
            standard.rotary_embedding(call, x, *angles, interleaved=rotary_interleaved)
            for x in (query, key)
        )

    def cached(past: Value | None, new: Value) -> Value:
        if not past:
            return new
        missing = call.on_host(max, number(call, total_length) - past.sizes[2], 0)
        return tensor_scatter(call, call("pad", past, (0, missing), axes=2), new, starts)

    key, value = cached(past_key, key), cached(past_value, value)
    if local_window_size > 0:
        ages = call("subtract", unsqueezed(call, positions, [1, 3]), counting(call, key.sizes[2]))
        is_recent = call("less", ages, local_window_size)
        mask = call("where", is_recent, mask, -float("inf")) if mask else is_recent
    attrs = scale or None, True, "bottom_right", softcap
    out = call("attention", query, key, value, mask, call("add", starts, count), *attrs)
    return joined_heads(call, out), key, value


@lowers("RotaryEmbedding")
def rotary_embedding(
    call: Builder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Any:
    if is_packed_batching or scale != 1:
        raise Declined("its batch is packed, or it has a scale")
    if positions.ndim < 2:  # that of the first token
        following = along(call, counting(call, x.sizes[-2]), 1, 2)
        positions = call("add", call("reshape", positions, (1, 1)), following)
    return standard.rotary_embedding(
        call,
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads or x.sizes[-1] // (2 * cos.sizes[-1]),
        rotary_embedding_dim=rotary_embedding_dim,
    )
