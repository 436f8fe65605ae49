"""Attention and rotary embedding."""

from typing import Any

from opreg.errors import Declined
from opreg.graph import Builder, Value
from opreg.graph.idioms import as_type
from opreg.onnx.lowerings.shapes import unsqueeze
from opreg.onnx.table import register_lowering as lowers

_HEADS_FIRST = (0, 2, 1, 3)


def split_heads(call: Builder, x: Value, heads: int) -> Value:
    batch, positions, width = x.sizes
    parts = call("reshape", x, (batch, positions, heads, width // heads))
    return call("transpose", parts, _HEADS_FIRST)


def joined_heads(call: Builder, x: Value) -> Value:
    batch, heads, positions, depth = x.sizes
    return call("reshape", call("transpose", x, _HEADS_FIRST), (batch, positions, heads * depth))


@lowers("Attention")
def attention(
    call: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    length: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    outputs: int,
) -> Any:
    if outputs > 3 or max(left_window_size, right_window_size) >= 0 or value.dtype != query.dtype:
        raise Declined("our op has no windows or mixed types, and does not show its scores")
    if is_flat := query.ndim == 3:
        query = split_heads(call, query, q_num_heads)
        key, value = (split_heads(call, x, kv_num_heads) for x in (key, value))
    if past_key:
        if is_causal and key.sizes[2] != query.sizes[2]:
            raise Declined("its last query is not at its last key")
        key, value = (call("concat", pair, 2) for pair in ((past_key, key), (past_value, value)))
    if mask and mask.sizes[-1] != key.sizes[2]:
        raise Declined("its mask is shorter than its keys")
    if mask and mask.dtype != bool:
        mask = as_type(call, mask, query.dtype)
    alignment = "bottom_right" if past_key or length else "top_left"
    attrs = scale, bool(is_causal), alignment, max(softcap, 0.0)
    out = call("attention", query, key, value, mask, length, *attrs)
    return joined_heads(call, out) if is_flat else out, key, value


@lowers("RotaryEmbedding")
def rotary_embedding(
    call: Builder,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Any:
    def for_all_heads(angles: Value) -> Value:
        angles = call("gather", angles, positions) if positions else angles
        if rotary_embedding_dim:
            angles = call("slice", angles, [0], [rotary_embedding_dim // 2], axes=[-1])
        return unsqueeze(call, angles, [1])

    heads = split_heads(call, x, num_heads) if x.ndim == 3 else x
    out = call("rotary_embedding", heads, for_all_heads(cos), for_all_heads(sin), bool(interleaved))
    return joined_heads(call, out) if x.ndim == 3 else out
