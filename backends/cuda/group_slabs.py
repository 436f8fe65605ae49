"""Group and instance norm with channels last, in one pass over memory.

A block holds a slab of one image in shared memory: all its pixels, and a few whole groups. Where
that would take only a few bytes of each pixel, a cluster of blocks holds a wider one in parts.
"""

from itertools import product
from math import gcd, lcm, prod
from typing import Any, NamedTuple, cast

from opreg import Context, Declined, Spec
from opreg.backends.cuda.language import (
    BLOCK,
    MATHS,
    VECTOR_BYTES,
    WARP,
    ZEROS,
    Config,
    Divisor,
    Fixed,
    Pointer,
    Value,
    across_team,
    add,
    divisor,
    fetch,
    fetch_optional,
    fill,
    in_block,
    inline,
    like,
    put,
    quotient,
    registers,
    shared,
    split,
    stepping,
    sync_block,
    sync_cluster,
    team_for,
    unrolled,
)
from opreg.backends.cuda.language.matrices import await_copies, commit_copies, stages, start_copy
from opreg.backends.cuda.launching import (
    Run,
    dtypes_of,
    kernel,
    narrowed,
    prepare,
    room_to_stage,
    runner,
)
from opreg.backends.cuda.product_form import PROCESSORS
from opreg.dtypes import sum_dtype

MOST_SUMS, TOTALS_AND_MEANS = BLOCK * VECTOR_BYTES // 2, 2 * BLOCK
ACCESSES = (128, 64, 32)  # the adjacent bytes of a pixel that a slab may take, best first
CLUSTERS = (1, 2, 4, 8)  # in blocks
QUICK_BYTES = 32 << 10  # of a slab so small that even a few blocks beat three launches

sqrt = MATHS["sqrt"]


class Slabs(NamedTuple):
    pixels: int
    part: int  # the pixels of one block
    channels: int
    size: int  # in channels
    groups: int
    hop: Divisor  # the pixels that a block takes at once
    team: Divisor  # the threads that add up a group
    vectors: Divisor  # of a pixel
    group: Divisor  # in runs
    across: Divisor
    parts: Fixed
    lanes: Fixed
    run: Fixed  # the adjacent lanes that are sure to be of one group, and so share their sums


@inline
def _standardize_slab(
    item: int, x: Pointer, scale: Pointer, bias: Pointer, out: Pointer, slabs: Slabs, epsilon: Value
) -> None:
    (rest, part), lanes = divmod(item // BLOCK, slabs.parts), slabs.lanes
    (image, slab), top = split(rest, slabs.across), part * slabs.part
    rank, vector = split(item & (BLOCK - 1), slabs.vectors)
    channel, own = slab * slabs.size + vector * lanes, stages(x) + (item & (BLOCK - 1)) * lanes
    start, hop = (image * slabs.pixels + top + rank) * slabs.channels + channel, slabs.hop.value
    left = max(min(slabs.part, slabs.pixels - top) - rank, 0) if rank < hop else 0
    turns, near, far = quotient(left + hop - 1, slabs.hop), hop * slabs.size, hop * slabs.channels
    for turn in range(turns):
        start_copy(own + turn * near, x + (start + turn * far), lanes, True)
    commit_copies()
    values, means, gains = registers(x), registers(x), registers(x)
    scales, biases = registers(x), registers(x)
    fetch_optional(scales, scale, channel, lanes, True, 1)
    fetch_optional(biases, bias, channel, lanes, True, 0)
    run, runs = slabs.run, lanes // slabs.run
    fill(means, runs, 0)
    fill(gains, runs, 0)
    await_copies(0)
    for turn in range(turns):
        fetch(values, own + turn * near, lanes, True, ZEROS)
        for lane in unrolled(lanes):
            means[lane // run] += values[lane]
    _average_over_groups(means, item, slabs)
    for turn in range(turns):
        fetch(values, own + turn * near, lanes, True, ZEROS)
        for lane in unrolled(lanes):
            deviation = values[lane] - means[lane // run]
            gains[lane // run] += deviation * deviation
    _average_over_groups(gains, item, slabs)
    for at in unrolled(runs):
        gains[at] = like(x, 1) / sqrt(gains[at] + epsilon)
    for lane in unrolled(lanes):
        scales[lane] *= gains[lane // run]
    for turn in range(turns):
        fetch(values, own + turn * near, lanes, True, ZEROS)
        for lane in unrolled(lanes):
            values[lane] = (values[lane] - means[lane // run]) * scales[lane] + biases[lane]
        put(out + (start + turn * far), values, lanes)


@inline
def _average_over_groups(sums: Pointer, item: int, slabs: Slabs) -> None:
    """From a thread's sum for each of its runs to the mean over that run's group."""
    thread, runs, width = item & (BLOCK - 1), slabs.lanes // slabs.run, slabs.group.value
    room, totals = shared(sums, MOST_SUMS), shared(sums, TOTALS_AND_MEANS)
    means = totals + BLOCK
    for at in unrolled(runs):
        room[thread * runs + at] = sums[at]
    sync_block()
    (group, member), total = split(thread, slabs.team), like(sums, 0)
    entries = slabs.hop.value * width if group < slabs.groups else 0
    for entry in stepping(member, entries, slabs.team.value):
        rank, at = split(entry, slabs.group)
        total += room[(rank * slabs.groups + group) * width + at]
    total = across_team(add, total, member, slabs.team.value)
    if slabs.parts > 1:
        if member == 0:
            totals[group] = total
        sync_cluster()
        total = like(sums, 0)
        for part in unrolled(slabs.parts):
            total += in_block(totals, part)[group]
    if member == 0:
        means[group] = total / like(sums, slabs.pixels * width * slabs.run)
    if slabs.parts > 1:
        sync_cluster()
    else:
        sync_block()
    for at in unrolled(runs):
        sums[at] = means[quotient(split(thread, slabs.vectors)[1] * runs + at, slabs.group)]


def _slab(ctx: Context, x: Spec, group: int) -> tuple[int, int]:
    """Its channels, and the blocks that hold it."""
    (batch, channels), itemsize, device = x.shape[:2], x.dtype.itemsize, cast(Any, ctx.device)
    for access, parts in product(ACCESSES, CLUSTERS if device.capability >= (9, 0) else [1]):
        size = lcm(group, gcd(channels, access // itemsize))
        vectors, rest = divmod(size * itemsize, VECTOR_BYTES)
        held = size * -(-prod(x.shape[2:]) // parts) * itemsize
        fewest = PROCESSORS // (4 if access == ACCESSES[-1] else 1)
        room = room_to_stage(ctx) if batch * channels // size * parts >= fewest else QUICK_BYTES
        if not rest and max(vectors, size // group) <= BLOCK and held <= room:
            return size, parts
    raise Declined("takes images whose groups fit shared memory, in whole vectors of channels")


def _slabs(ctx: Context, x: Spec, group: int) -> Slabs:
    (size, parts), pixels, channels = _slab(ctx, x, group), prod(x.shape[2:]), x.shape[1]
    lanes, groups = VECTOR_BYTES // x.dtype.itemsize, size // group
    vectors, run, team = size // lanes, gcd(group, lanes), BLOCK // team_for(groups, BLOCK)
    counts = BLOCK // vectors, min(team, WARP), vectors, group // run, channels // size
    sizes = pixels, -(-pixels // parts), channels, size, groups
    return Slabs._make([*sizes, *map(divisor, counts), *map(Fixed, (parts, lanes, run))])


@kernel("group_norm", "instance_norm", layout="NHWC", dtypes=["float16", "bfloat16", "float32"])
def slabs(ctx: Context, x: Spec, *affine: Spec | None, epsilon: float, **attrs: Any) -> Run:
    if x.layout.is_plain or not room_to_stage(ctx):
        raise Declined("takes channels last, from compute capability 8.0")
    form = _slabs(ctx, x, x.shape[1] // attrs.get("groups", x.shape[1]))
    count, held = x.shape[0] * form.across.value * form.parts * BLOCK, form.size * form.part
    arguments = *dtypes_of(x, *affine, *ctx.outputs), form, sum_dtype(x.dtype).type(epsilon)
    config = narrowed(ctx, count, Config(held * x.dtype.itemsize, 3, cluster=int(form.parts)))
    launch = prepare(ctx, _standardize_slab, count, *arguments, together=BLOCK, config=config)
    return runner(ctx, launch)
