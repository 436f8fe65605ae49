"""What the attention kernels share: where the arrays lie, and which keys a query sees."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opreg import Arg, Context, Declined, Key, Spec
from opreg.backends.cuda.faults import Bounds, bounds, is_within
from opreg.backends.cuda.language import (
    MATHS,
    ZEROS,
    Divisor,
    Fixed,
    Pointer,
    Value,
    divisor,
    fetch,
    inline,
    like,
)
from opreg.backends.cuda.launching import (
    ANY_ORDER,
    AS_THE_INPUT,
    Run,
    dtypes_of,
    in_memory,
    kernel,
    narrowed,
    prepare,
    prepare_checked,
    refuse_blocks,
)
from opreg.backends.cuda.striding import broadcast_strides
from opreg.dtypes import sum_dtype
from opreg.layouts import PLAIN, strides_of
from opreg.op import F
from opreg.ops.attention_packing import unpacked

tanh = MATHS["tanh"]


class Strides(NamedTuple):
    batch: int
    head: int
    position: int
    depth: int  # 1, or for a mask, that between keys
    start: int = 0


class Problem(NamedTuple):
    query: Strides
    key: Strides
    value: Strides
    mask: Strides
    out: Strides
    heads: Divisor
    sharers: Divisor  # the heads of the query for each of the key
    queries: int
    depth: int
    value_depth: int
    lengths: Bounds
    length_step: int
    is_causal: int
    is_bottom_right: int
    scale: Value
    softcap: Value
    has_softcap: Fixed
    is_mask_added: Fixed


def _arguments(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    """Unless the key is plain, the result lies as the query does. The others lie as they like,
    so long as the depth is innermost."""
    if name == "out" or (name in ("query", "x") and key.layout != PLAIN):
        return None
    is_taken = name == "mask" or in_memory(spec)[-1:] == [3]
    return Arg(layout=spec.layout if is_taken and not spec.layout.blocks else PLAIN)


def attention_kernel(**options: Any) -> Callable[[F], F]:
    """Register for `attention`, and for the same in one array."""
    apart = kernel("attention", layout=ANY_ORDER, args=_arguments, **options)
    packed = kernel("packed_attention", layout=AS_THE_INPUT, args=_arguments, **options)
    return lambda function: packed(apart(function))


def inputs_of(ctx: Context, attrs: Any) -> Sequence[Any]:
    """The query, key, value, mask and length, also where the first three are packed."""
    x, mask, *_ = ctx.inputs
    return (*unpacked(x, attrs["heads"]), mask, None) if "heads" in attrs else ctx.inputs


def problem_of(ctx: Context, attrs: Any) -> Problem:
    (query, key, value, mask, length), (out,) = inputs_of(ctx, attrs), ctx.outputs
    refuse_blocks(query)
    if in_memory(query)[-1] != 3:
        raise Declined(f"takes the depth innermost, not {query.layout}")
    number, arrays = (
        sum_dtype(out.dtype).type,
        (query, key, value, mask or Spec((), out.dtype), out),
    )
    steps = [Strides(*broadcast_strides(each.shape, each.layout, 4)) for each in arrays]
    if "heads" in attrs:
        whole = Strides(*strides_of(ctx.inputs[0].shape, query.layout))
        firsts = 0, query.shape[1], query.shape[1] + key.shape[1]
        steps[:3] = [whole._replace(start=first * whole.head) for first in firsts]
    if steps[3].depth == 1:
        steps[3] = steps[3]._replace(depth=Fixed(1))
    with np.errstate(over="ignore"):
        scale, softcap = number(attrs["scale"]), number(attrs["softcap"])
    return Problem(
        *(steps[0], steps[1], steps[2], steps[3], steps[4]),
        heads=divisor(query.shape[1]),
        sharers=divisor(query.shape[1] // key.shape[1]),
        queries=query.shape[2],
        depth=query.shape[3],
        value_depth=value.shape[3],
        lengths=bounds("attention", 0, key.shape[2]),
        length_step=int(bool(length and length.size > 1)),
        is_causal=int(attrs["causal"]),
        is_bottom_right=int(attrs["alignment"] == "bottom_right"),
        scale=scale,
        softcap=softcap,
        has_softcap=Fixed(softcap > 0),
        is_mask_added=Fixed(bool(mask and mask.dtype != bool)),
    )


def prepare_attention(ctx: Context, body: Any, count: int, *arguments: Any, **options: Any) -> Run:
    """A launch on the op's inputs and then the arrays that `arguments` begins with."""
    options["config"] = narrowed(ctx, count, options.get("config"))
    if len(ctx.inputs) == 2:
        x, mask = dtypes_of(*ctx.inputs)
        launch = prepare(ctx, body, count, None, x, x, x, mask, None, *arguments, **options)
        return lambda x, mask, *others: launch(None, x, x, x, mask, None, *others)
    arguments = (*dtypes_of(*ctx.inputs), *arguments)
    if ctx.inputs[-1]:
        return prepare_checked(ctx, body, count, *arguments, **options)
    return partial(prepare(ctx, body, count, None, *arguments, **options), None)


@inline
def head_start(strides: Strides, batch: int, head: int) -> int:
    return strides.start + batch * strides.batch + head * strides.head


@inline
def visible_keys(length: Pointer, batch: int, problem: Problem, report: Pointer) -> tuple[int, int]:
    """How many keys are valid, and the diagonal: query `i` sees none past key `i + diagonal`."""
    count = problem.lengths.most
    if length is not None:
        given = like(0, length[batch * problem.length_step])
        count = given if is_within(given, problem.lengths, report) else 0
    if not problem.is_causal:
        return count, count
    return count, count - problem.queries if problem.is_bottom_right else 0


@inline
def read_mask(terms: Pointer, mask: Pointer, at: int, lanes: int, wanted: bool) -> None:
    if mask is not None:
        fetch(terms, mask + at, lanes, wanted, ZEROS)


@inline
def score_of(product: Value, mask: Pointer, terms: Pointer, problem: Problem) -> Value:
    """From a query times a key, and what `read_mask` left in `terms`."""
    score = product * problem.scale
    if problem.has_softcap:
        score = problem.softcap * tanh(score / problem.softcap)
    if mask is not None:
        if problem.is_mask_added:
            return score + terms[0]
        return score if terms[0] else like(score, -math.inf)
    return score
