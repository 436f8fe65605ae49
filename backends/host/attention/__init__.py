"""Attention with an online softmax, which holds the scores of a few queries and keys at a time."""

from typing import Any, TypeVar

import numpy as np

from opreg import Arg, Context, Declined, Key, Spec, ops
from opreg.backends.host.attention.few_queries import few_queries
from opreg.backends.host.attention.tiled import tiled
from opreg.backends.host.kernel import (
    AS_IT_LIES,
    PLAIN,
    CheckedRun,
    dtype_of,
    ends_with,
    kernel,
    strides,
)
from opreg.backends.host.vectors import lanes_of
from opreg.dtypes import sum_dtype
from opreg.layouts import Shape, strides_of
from opreg.ops import checks
from opreg.ops.attention_packing import unpacked

_DEPTH_BYTES = (256, 512, 1024, 2048)  # the room that a row may have on the stack
_INT64 = Arg(dtype=np.int64)
_Kind = TypeVar("_Kind", bound="_Attention")


def _depth_innermost(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    """The result lies as the query does."""
    if name == "length":
        return _INT64
    if name == "mask" or not ends_with(spec, 1):
        return PLAIN
    return AS_IT_LIES if name in ("key", "value") else None


class _Attention(CheckedRun):
    capacity: np.ndarray  # of the cache, which is the length where none is given

    def arrays(self, *inputs: Any) -> list[np.ndarray]:
        return super().arrays(*inputs[:4], self.capacity if inputs[4] is None else inputs[4])

    def refuse(self, *inputs: Any) -> None:
        checks.within("attention", "length", inputs[4], 0, int(self.capacity))


class _PackedAttention(_Attention):
    starts: list[int]  # of the query, the key and the value

    def arrays(self, *inputs: Any) -> list[np.ndarray]:
        x, mask = inputs[0].reshape(-1), inputs[1]
        return super().arrays(*[x[start:] for start in self.starts], mask, None)


@kernel(ops.attention, "online_softmax", args=_depth_innermost)
def attention(ctx: Context, *inputs: Any, **attrs: Any) -> _Attention:
    return _prepared(_Attention, ctx, [*map(strides, inputs[:3])], *inputs, **attrs)


@kernel(ops.packed_attention, "online_softmax", args=_depth_innermost)
def packed(ctx: Context, x: Spec, mask: Spec | None, *, heads: int, **attrs: Any) -> _Attention:
    steps, (query, key, value) = strides(x), unpacked(x, heads)
    run = _prepared(_PackedAttention, ctx, [steps] * 3, query, key, value, mask, None, **attrs)
    run.starts = [0, heads * steps[1], (heads + key.shape[1]) * steps[1]]
    return run


def _prepared(
    kind: type[_Kind],
    ctx: Context,
    steps: list[Shape],
    query: Spec,
    key: Spec,
    value: Spec,
    mask: Spec | None,
    length: Spec | None,
    *,
    scale: float,
    causal: bool,
    alignment: str,
    softcap: float,
) -> _Kind:
    (batch, heads, queries, depth), (_, groups, keys, value_depth) = query.shape, value.shape
    itemsize, lanes = sum_dtype(query.dtype).itemsize, lanes_of(query.dtype)
    room = next((n for n in _DEPTH_BYTES if n >= max(depth, value_depth) * itemsize), None)
    if room is None:
        raise Declined(f"is for depths up to {_DEPTH_BYTES[-1] // itemsize}")
    mask_shape = (1,) * (4 - mask.ndim) + mask.shape if mask else (1, 1, 1, keys)
    if mask_shape[3] != keys:
        raise Declined("is for masks with an element for each key")
    steps.append(strides(ctx.outputs[0]))
    pairs = zip(mask_shape, strides_of(mask_shape), strict=True)
    steps.append(tuple([stride * (size > 1) for size, stride in pairs]))
    form = query.dtype, dtype_of(mask), bool(softcap)
    if 2 * queries < lanes:
        function, tasks = few_queries(*form), queries
    else:
        function, tasks = tiled(*form, room // itemsize), -(-queries // lanes)
    run = kind(
        ctx,
        function,
        batch * heads * tasks,
        batch * heads * keys * (depth + value_depth) * (1 + queries // 8),
        *[stride for each in steps for stride in each[:3]],
        *(heads, heads // groups, queries, keys, depth, value_depth),
        *(bool(length and length.size > 1), causal, alignment == "bottom_right", scale, softcap),
    )
    run.capacity = np.array(keys, np.int64)
    return run
