"""torch's fused transformer calls in terms of plain ones, for which it has no decompositions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg.torch import compat

_aten = torch.ops.aten
_PADDING = 1  # the `mask_type` of a mask that is `[batch, keys]`


def _multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int,
    qkv_weight: Tensor, qkv_bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    mask: Tensor | None = None, need_weights: bool = True, average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    if query is key is value:
        projected = functional.linear(query, qkv_weight, qkv_bias).chunk(3, -1)
    else:
        inputs = query, key, value
        projected = tuple(map(functional.linear, inputs, qkv_weight.chunk(3), qkv_bias.chunk(3)))
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    seen = (
        None if mask is None else ~(mask[:, None, None] if mask_type == _PADDING else mask).bool()
    )
    mixed = functional.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2)
    out = functional.linear(mixed, out_weight, out_bias)
    if not need_weights:
        return out, query.new_empty(0)
    scores = q @ k.mT * (width // heads) ** -0.5
    weights = (scores if seen is None else scores.masked_fill(~seen, -torch.inf)).softmax(-1)
    return out, weights.mean(1) if average else weights


def _encoder_layer(
    x: Tensor, width: int, heads: int, qkv_weight: Tensor, qkv_bias: Tensor, out_weight: Tensor,
    out_bias: Tensor, uses_gelu: bool, norms_first: bool, epsilon: float, scale1: Tensor,
    shift1: Tensor, scale2: Tensor, shift2: Tensor, up: Tensor, up_bias: Tensor, down: Tensor,
    down_bias: Tensor, mask: Tensor | None = None, mask_type: int | None = None,
) -> Tensor:  # fmt: skip
    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, out_weight, out_bias
        options = mask, False, False, mask_type
        return _multi_head_attention(x, x, x, width, heads, *weights, *options)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, up, up_bias)), down, down_bias)

    for block, scale, shift in ((attend, scale1, shift1), (feed_forward, scale2, shift2)):
        if norms_first:
            x = x + block(functional.layer_norm(x, (width,), scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), scale, shift, epsilon)
    return x


_OURS: dict[Any, Callable[..., Any]] = {
    _aten._native_multi_head_attention.default: _multi_head_attention,
    _aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    return _OURS.get(op) or compat.decompositions.get(op)
