"""Attention of 16-bit floats on tensor cores, in the manner of FlashAttention-2.

Each warp keeps 16 queries and their sums in registers. Its block copies the next tile of keys and
values to shared memory while the warps multiply the one before.
"""

import math
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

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
    ZEROS,
    Config,
    Divisor,
    Fixed,
    Pointer,
    across_team,
    add,
    divisor,
    fetch,
    fill,
    inline,
    inside,
    larger,
    like,
    put,
    quotient,
    registers,
    split,
    sync_block,
    unrolled,
)
from opreg.backends.cuda.language.matrices import (
    LANES,
    THREADS,
    WARPS,
    await_copies,
    commit_copies,
    has_tensor_cores,
    load_blocks,
    load_transposed_blocks,
    multiply_fragments,
    pairs,
    shuffled,
    stages,
    start_copy,
    take_pair,
)
from opreg.backends.cuda.launching import Run, runner
from opreg.backends.cuda.softmax import exp, finite, fmax

QUERIES = 16 * WARPS  # of a block
DEPTH_STEP, DEEPEST = 32, 256
FEWEST_QUERIES = 4


class Tiling(NamedTuple):
    depth: Fixed  # both depths, padded with zeros
    keys: Fixed
    mask_lanes: Fixed
    is_rounded: Fixed  # else a second product takes what rounding the weights left over
    tiles: Divisor  # of queries


@inline
def _start_tile(
    stage: Pointer, rows: Pointer, step: int, count: int, depth: int, thread: int, tiling: Tiling
) -> None:
    """Copy the first `count` rows. The pitch is padded by a vector, against bank conflicts."""
    vectors = tiling.depth // LANES
    for turn in unrolled((tiling.keys * vectors + THREADS - 1) // THREADS):
        line, at = divmod(turn * THREADS + thread, vectors)
        if line < tiling.keys:
            row = shuffled(line)
            is_real = (row < count) & (at * LANES < depth)
            source = rows + (row * step + at * LANES if is_real else 0)
            start_copy(stage + (line * (tiling.depth + LANES) + at * LANES), source, LANES, is_real)


@inline
def _multiply_keys(
    scores: Pointer, asked: Pointer, keys: Pointer, lane: int, tiling: Tiling
) -> None:
    pitch, words = tiling.depth + LANES, registers(asked)
    own = keys + ((lane // 16 * 8 + lane % 8) * pitch + lane // 8 % 2 * 8)
    fill(scores, tiling.keys // 2, 0)
    for step in unrolled(tiling.depth // 16):
        for pair in unrolled(tiling.keys // 16):
            load_blocks(words, own + (pair * 16 * pitch + step * 16))
            multiply_fragments(scores + pair * 8, asked + step * 4, words, keys)
            multiply_fragments(scores + (pair * 8 + 4), asked + step * 4, words + 2, keys)


@inline
def _add_values(
    sums: Pointer, weights: Pointer, values: Pointer, lane: int, tiling: Tiling
) -> None:
    pitch, words, left = tiling.depth + LANES, registers(np.uint32(0)), registers(np.uint32(0))
    own, terms = values + (lane % 16 * pitch + lane // 16 * 8), 1 if tiling.is_rounded else 2
    for step in unrolled(tiling.keys // 16):
        for at in unrolled(4 * terms):
            left[at] = take_pair(weights + (step * 8 + at % 4 * 2), values)
        for pair in unrolled(tiling.depth // 16):
            load_transposed_blocks(words, own + (step * 16 * pitch + pair * 16))
            for term in unrolled(terms):
                multiply_fragments(sums + pair * 8, left + 4 * term, words, values)
                multiply_fragments(sums + (pair * 8 + 4), left + 4 * term, words + 2, values)


@inline
def _weigh(
    scores: Pointer, top: Pointer, total: Pointer, sums: Pointer, lane: int, tiling: Tiling
) -> None:
    """Turn one row's scores into weights, and shrink what it summed under a lower `top`."""
    before = best = top[0]
    for at in unrolled(tiling.keys // 4):
        best = fmax(best, scores[at // 2 * 4 + at % 2])
    top[0] = across_team(larger, best, lane, 4)
    shift = finite(top[0])
    decay = exp(before - shift)
    total[0] *= decay
    for at in unrolled(tiling.keys // 4):
        weight = scores[at // 2 * 4 + at % 2] = exp(scores[at // 2 * 4 + at % 2] - shift)
        total[0] += weight
    for at in unrolled(tiling.depth // 4):
        sums[at // 2 * 4 + at % 2] *= decay


@inline
def _place_of_term(at: int) -> tuple[int, int]:
    """The row and the key of a thread's term of the mask, counted from its first."""
    return at // LANES % 2 * 8, at // 16 * 32 + at % LANES


@inline
def _score(term: int) -> int:
    """Which of a thread's scores goes with a term of the mask."""
    return term // 16 * 16 + term % LANES // 2 * 4 + term // LANES % 2 * 2 + term % 2


@inline
def _attend_tile(
    item: int,
    report: Pointer,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    mask: Pointer,
    length: Pointer,
    out: Pointer,
    problem: Problem,
    tiling: Tiling,
) -> None:
    thread, lane = item & (THREADS - 1), item & 31
    rest, tile = split(item // THREADS, tiling.tiles)
    batch, head = split(rest, problem.heads)
    corner = (tiling.tiles.value - 1 - tile) * QUERIES  # if causal, the longest work starts first
    first_row, column = corner + thread // 32 * 16, lane % 4 * 2
    row, group = first_row + lane // 4, quotient(head, problem.sharers)
    count, diagonal = visible_keys(length, batch, problem, report)
    end = min(count, corner + QUERIES + diagonal)
    keys = key + head_start(problem.key, batch, group)
    values = value + head_start(problem.value, batch, group)
    mask_row = head_start(problem.mask, batch, head) + row * problem.mask.position
    asked, scores, terms, sums = (
        registers(pairs(query)),
        registers(out),
        registers(out),
        registers(out),
    )
    start = head_start(problem.query, batch, head) + row * problem.query.position + column
    for at in unrolled(tiling.depth // 4):
        down, across = at % 2 * 8, at // 2 * 8
        is_real = (row + down < problem.queries) & (across < problem.depth)
        source = query + (start + down * problem.query.position + across)
        fetch(asked + at, pairs(source), 1, is_real, ZEROS)
    tops, totals, size = registers(out), registers(out), tiling.keys * (tiling.depth + LANES)
    fill(tops, 2, -math.inf)
    fill(totals, 2, 0)
    fill(sums, tiling.depth // 2, 0)
    filling, filled = stages(key), stages(key) + 2 * size
    for following in range(0, end + tiling.keys, tiling.keys):
        await_copies(0)
        sync_block()
        if following < end:
            step, left = problem.key.position, end - following
            _start_tile(filling, keys + following * step, step, left, problem.depth, thread, tiling)
            step, depth = problem.value.position, problem.value_depth
            _start_tile(
                filling + size, values + following * step, step, left, depth, thread, tiling
            )
            commit_copies()
        first = following - tiling.keys
        if (first >= 0) & (first_row < problem.queries) & (first < first_row + 16 + diagonal):
            _multiply_keys(scores, asked, filled, lane, tiling)
            own = first + lane % 4 * LANES
            for at in unrolled(tiling.keys // 2 // tiling.mask_lanes):
                down, across = _place_of_term(at * tiling.mask_lanes)
                place = (
                    mask_row + down * problem.mask.position + (own + across) * problem.mask.depth
                )
                is_real = (row + down < problem.queries) & (own + across < count)
                read_mask(terms + at * tiling.mask_lanes, mask, place, tiling.mask_lanes, is_real)
            for at in unrolled(tiling.keys // 2):
                scores[_score(at)] = score_of(scores[_score(at)], mask, terms + at, problem)
            if following > min(count, first_row + diagonal + 1):
                for at in unrolled(tiling.keys // 2):
                    down, across = _place_of_term(at)
                    seen = min(count, row + down + diagonal + 1, following) - own
                    if not inside(across, max(seen, 0)):
                        scores[_score(at)] = -math.inf
            for half in unrolled(2):
                _weigh(scores + 2 * half, tops + half, totals + half, sums + 2 * half, lane, tiling)
            _add_values(sums, scores, filled + size, lane, tiling)
        filling, filled = filled, filling
    start = head_start(problem.out, batch, head) + row * problem.out.position + column
    for half in unrolled(2):
        total = across_team(add, totals[half], lane, 4)
        share = like(total, 1) / total if total != 0 else total
        for at in unrolled(tiling.depth // 8):
            results = sums + (at * 4 + half * 2)
            results[0], results[1] = results[0] * share, results[1] * share
            if (row + 8 * half < problem.queries) & (at * 8 < problem.value_depth):
                put(out + (start + 8 * half * problem.out.position + at * 8), results, 2)


@attention_kernel(dtypes=["float16", "bfloat16"], priority=1)
def tiled(ctx: Context, query: Spec, *others: Any, **attrs: Any) -> Run:
    problem = problem_of(ctx, attrs)
    depths = problem.depth, problem.value_depth
    if not has_tensor_cores(ctx):
        raise Declined("needs compute capability 8.0")
    if gcd(*depths) % LANES or max(depths) > DEEPEST or problem.queries < FEWEST_QUERIES:
        raise Declined(
            f"takes {FEWEST_QUERIES} or more queries, and multiples of {LANES} to {DEEPEST} deep"
        )
    depth = -(-max(depths) // DEPTH_STEP) * DEPTH_STEP
    keys, tiles = 64 if depth <= 128 else 32, -(-problem.queries // QUERIES)
    lanes = gcd(LANES, problem.lengths.most, *problem.mask[:3]) if problem.mask.depth == 1 else 1
    tiling = Tiling(
        Fixed(depth), Fixed(keys), Fixed(lanes), Fixed(ctx.options.round_attention), divisor(tiles)
    )
    config = Config(4 * keys * (depth + LANES) * query.dtype.itemsize, 2 if depth <= 64 else 1)
    count, form = prod(ctx.outputs[0].shape[:2]) * tiles * THREADS, (query.dtype, problem, tiling)
    launch = prepare_attention(ctx, _attend_tile, count, *form, together=THREADS, config=config)
    return runner(ctx, launch)
