"""Attention, a block of heads and queries at a time."""

from itertools import product

import numpy as np

from opreg import Context, register_kernel
from opreg.backends.cpu.precision import in_sum_dtype
from opreg.ops.dot_product_attention import key_counts

_SCORES = 1 << 18  # held at once, unless a single query has more
_QUERIES = 256  # few enough for a causal block to skip most of the keys that it cannot see


@register_kernel("attention", "cpu", name="blockwise", args=in_sum_dtype)
@np.errstate(all="ignore")
def attention(
    ctx: Context,
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    mask: np.ndarray | None,
    length: np.ndarray | None,
    *,
    scale: float,
    causal: bool,
    alignment: str,
    softcap: float,
) -> np.ndarray:
    out = ctx.output()
    (batch, heads, queries, _), (_, groups, capacity, _) = query.shape, key.shape
    sharing = heads // groups
    grouped = (batch, groups, sharing, queries, -1)
    query, results = query.reshape(grouped), out.reshape(grouped)
    if mask is not None and capacity:
        mask = np.broadcast_to(mask, (batch, heads, queries, capacity)).reshape(grouped)
    for at, count in enumerate(key_counts(key, length)):
        fitting = max(_SCORES // max(count * sharing, 1), 1)
        height = min(fitting, queries, _QUERIES)
        width = fitting // height
        for group, first in product(range(0, groups, width), range(0, queries, height)):
            block = np.s_[at, group : group + width, :, first : first + height]
            diagonal = first + (count - queries if alignment == "bottom_right" else 0)
            seen = min(count, diagonal + height) if causal else count
            if seen <= 0:
                results[block] = 0
                continue
            cached = np.s_[at, group : group + width, :seen]
            scores = _product(query[block] * scale, key[cached].mT)
            if softcap:
                scores = softcap * np.tanh(scores / softcap)
            if mask is not None:
                _apply(mask[block][..., :seen], scores)
            if causal and diagonal + 1 < seen:
                _apply(np.tri(scores.shape[2], seen, diagonal, bool), scores)
            results[block] = _weighted(scores, value[cached])
    return out


def _product(x: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """The heads that share a key go through one product."""
    return (x.reshape(len(x), -1, x.shape[3]) @ shared).reshape(*x.shape[:3], -1)


def _apply(mask: np.ndarray, scores: np.ndarray) -> None:
    if mask.dtype == bool:
        np.copyto(scores, -np.inf, where=~mask)
    else:
        scores += mask


def _weighted(scores: np.ndarray, value: np.ndarray) -> np.ndarray:
    top = scores.max(-1, keepdims=True)
    scores -= top
    np.exp(scores, scores)
    return np.where(top == -np.inf, 0, _product(scores, value) / scores.sum(-1, keepdims=True))
