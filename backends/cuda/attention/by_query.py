"""Attention on ordinary cores with a team for each query: for decoding, and for any dtype.

Adjacent threads share the depth of one key, and the rest of the team takes the next keys. When
there are few queries, the keys are also cut into parts, which a second launch merges.
"""

import math
from math import prod
from typing import Any, NamedTuple

from opreg import Context, Declined, Spec
from opreg.backends.cuda.attention.problem import (
    Problem,
    attention_kernel,
    head_start,
    prepare_attention,
    problem_of,
    read_mask,
    score_of,
    visible_keys,
)
from opreg.backends.cuda.language import (
    BLOCK,
    WARP,
    ZEROS,
    Divisor,
    Fixed,
    Pointer,
    Value,
    across_block,
    across_team,
    add,
    divisor,
    fetch,
    fill,
    inline,
    larger,
    like,
    over_team,
    put,
    quotient,
    registers,
    split,
    stepping,
    team_for,
    unrolled,
    vector_lanes,
)
from opreg.backends.cuda.launching import BUSY_THREADS, Run, prepare, runner
from opreg.backends.cuda.softmax import exp, finite, fmax
from opreg.backends.cuda.striding import (
    Counters,
    Dimension,
    counters,
    offsets,
)
from opreg.dtypes import sum_dtype

LOADS = 4  # the keys that a thread has in flight
MOST_HELD = 16  # of the values along one depth
FEWEST_ROUNDS_IN_A_PART = 4


class Sharing(NamedTuple):
    lanes: Fixed
    held: Fixed  # the vectors of a depth that one thread takes
    spacing: Fixed  # the threads that share a depth
    team: Divisor
    parts: Divisor
    queries: Divisor


@inline
def _read_depth(
    values: Pointer, row: Pointer, own: int, depth: int, wanted: bool, sharing: Sharing
) -> None:
    for vector in unrolled(sharing.held):
        at = own + vector * sharing.spacing * sharing.lanes
        fetch(
            values + vector * sharing.lanes, row + at, sharing.lanes, wanted & (at < depth), ZEROS
        )


@inline
def _attend(
    item: int,
    report: Pointer,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    mask: Pointer,
    length: Pointer,
    out: Pointer,
    partial: Pointer,
    problem: Problem,
    sharing: Sharing,
) -> None:
    """The result goes to `out`, or to `partial` as its sums, their top score and their total."""
    lanes, spacing, team = sharing.lanes, sharing.spacing, sharing.team.value
    task, thread = split(item, sharing.team)
    rest, part = split(task, sharing.parts)
    rest, row = split(rest, sharing.queries)
    batch, head = split(rest, problem.heads)
    slot, slots, own, size = (
        thread // spacing,
        team // spacing,
        thread % spacing * lanes,
        sharing.held * lanes,
    )
    count, diagonal = visible_keys(length, batch, problem, report)
    count, group = max(min(count, row + diagonal + 1), 0), quotient(head, problem.sharers)
    share = quotient(count + sharing.parts.value - 1, sharing.parts)
    end = min(count, (part + 1) * share)
    keys = key + head_start(problem.key, batch, group)
    values = value + head_start(problem.value, batch, group)
    mask_row = head_start(problem.mask, batch, head) + row * problem.mask.position
    asked, ks, vs, sums = registers(query), registers(query), registers(query), registers(query)
    start = head_start(problem.query, batch, head) + row * problem.query.position
    _read_depth(asked, query + start, own, problem.depth, True, sharing)
    fill(sums, size, 0)
    scores, top, total = registers(query), like(query, -math.inf), like(query, 0)
    for first in stepping(part * share, end, LOADS * slots):
        for load in unrolled(LOADS):
            at, into = first + load * slots + slot, load * size
            is_real = at < end
            _read_depth(
                ks + into, keys + at * problem.key.position, own, problem.depth, is_real, sharing
            )
            source = values + at * problem.value.position
            _read_depth(vs + into, source, own, problem.value_depth, is_real, sharing)
            read_mask(scores + load, mask, mask_row + at * problem.mask.depth, 1, is_real)
        before = top
        for load in unrolled(LOADS):
            product = like(query, 0)
            for lane in unrolled(size):
                product += asked[lane] * ks[load * size + lane]
            product = across_team(add, product, thread, spacing)
            score = score_of(product, mask, scores + load, problem)
            scores[load] = score if first + load * slots + slot < end else like(query, -math.inf)
            top = fmax(top, scores[load])
        decay = exp(before - finite(top))
        total *= decay
        for lane in unrolled(size):
            sums[lane] *= decay
        for load in unrolled(LOADS):
            weight = exp(scores[load] - finite(top))
            total += weight
            for lane in unrolled(size):
                sums[lane] += weight * vs[load * size + lane]
    largest = over_team(larger, top, item, team)
    decay = exp(top - finite(largest))
    total = over_team(add, total * decay if own == 0 else like(query, 0), item, team)
    for vector in unrolled(sharing.held):
        results, at = sums + vector * lanes, own + vector * spacing * lanes
        for lane in unrolled(lanes):
            results[lane] *= decay
        across_block(add, results, lanes, item, spacing, team)
        if (slot == 0) & (at < problem.value_depth):
            if partial is not None:
                for lane in unrolled(lanes):
                    partial[task * (problem.value_depth + 2) + 2 + at + lane] = results[lane]
            if out is not None:
                for lane in unrolled(lanes):
                    results[lane] = _normalized(results[lane], total)
                start = head_start(problem.out, batch, head) + row * problem.out.position
                put(out + (start + at), results, lanes)
    if partial is not None:  # noqa: SIM102, since numba prunes only a test that stands alone
        if thread == 0:
            at = task * (problem.value_depth + 2)
            partial[at], partial[at + 1] = largest, total


@inline
def _normalized(weighted: Value, total: Value) -> Value:
    return weighted / total if total != 0 else total


@inline
def _merge_parts(
    item: int, partial: Pointer, out: Pointer, places: Counters, depth: Divisor, parts: int
) -> None:
    (query, own), pitch = split(item, depth), depth.value + 2
    top, total, weighted = like(partial, -math.inf), like(partial, 0), like(partial, 0)
    for part in range(query * parts, (query + 1) * parts):
        before, top = top, fmax(top, partial[part * pitch])
        decay, weight = exp(before - finite(top)), exp(partial[part * pitch] - finite(top))
        total = total * decay + weight * partial[part * pitch + 1]
        weighted = weighted * decay + weight * partial[part * pitch + 2 + own]
    out[offsets(query, places)[0] + own] = _normalized(weighted, total)


@attention_kernel()
def by_query(ctx: Context, query: Spec, *others: Any, **attrs: Any) -> Run:
    (out,), problem, wide = ctx.outputs, problem_of(ctx, attrs), sum_dtype(query.dtype)
    depths, queries = (problem.depth, problem.value_depth), prod(out.shape[:3])
    lanes, keys = vector_lanes(query.dtype.itemsize, *depths), problem.lengths.most
    spacing = team_for(max(depths) // lanes)
    held = -(-max(depths) // (spacing * lanes))
    if held * lanes > MOST_HELD:
        raise Declined(f"cannot hold a depth of {max(depths)} in registers")
    wanted = min(BUSY_THREADS // queries, spacing * -(-keys // LOADS))
    team = team_for(max(wanted, WARP), BLOCK)
    rounds = keys * spacing // (team * LOADS)
    parts = max(min(wanted // team, rounds // FEWEST_ROUNDS_IN_A_PART), 1)
    counts = map(divisor, (team, parts, problem.queries))
    form = problem, Sharing(lanes, Fixed(held), Fixed(spacing), *counts)
    results = (out.dtype, None) if parts == 1 else (None, wide)
    attend = prepare_attention(ctx, _attend, queries * parts * team, *results, *form, together=team)
    if parts == 1:
        return runner(ctx, lambda *arrays: attend(*arrays, None))
    places = counters(list(map(Dimension, out.shape[:3], problem.out[:3], (0, 0, 0))))
    merge = prepare(ctx, _merge_parts, out.size, wide, out.dtype, places, divisor(depths[1]), parts)

    def run(ctx: Context, *inputs: Any) -> Any:
        attend(*inputs, None, partial := ctx.empty(queries * parts * (depths[1] + 2), wide))
        merge(partial, out := ctx.output())
        return out

    return run
