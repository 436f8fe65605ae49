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
    MOST_SHARED_LANES,
    VECTOR_BYTES,
    WARP,
    ZEROS,
    Config,
    Divisor,
    Fixed,
    Pointer,
    Value,
    across_block,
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

MOST_CHANNELS = WARP * MOST_SHARED_LANES  # of a slab
ACCESSES = (128, 64, 32)  # the adjacent bytes of a pixel that a slab may take, best first
CLUSTERS = (1, 2, 4, 8)  # in blocks
QUICK_BYTES = 32 << 10  # of a slab so small that even a few blocks beat three launches

sqrt = MATHS["sqrt"]


class Slabs(NamedTuple):
    pixels: int
    part: int  # the pixels of one block
    channels: int
    size: int  # in channels
    group: Divisor  # in runs
    across: Divisor
    parts: Fixed
    spacing: Fixed  # the adjacent threads that take one pixel
    lanes: Fixed
    run: Fixed  # the adjacent lanes that are sure to be of one group, and so share their sums


@inline
def _standardize_slab(
    item: int, x: Pointer, scale: Pointer, bias: Pointer, out: Pointer, slabs: Slabs, epsilon: Value
) -> None:
    (rest, part), lanes = divmod(item // BLOCK, slabs.parts), slabs.lanes
    (image, slab), top = split(rest, slabs.across), part * slabs.part
    rank, vector = divmod(item & (BLOCK - 1), slabs.spacing)
    channel, own = slab * slabs.size + vector * lanes, stages(x) + vector * lanes
    is_real, hop = vector * lanes < slabs.size, BLOCK // slabs.spacing
    start = (image * slabs.pixels + top) * slabs.channels + channel
    end = min(slabs.part, slabs.pixels - top) if is_real else 0
    for pixel in range(rank, end, hop):
        start_copy(own + pixel * slabs.size, x + (start + pixel * slabs.channels), lanes, True)
    commit_copies()
    values, means, gains = registers(x), registers(x), registers(x)
    scales, biases = registers(x), registers(x)
    fetch_optional(scales, scale, channel, lanes, is_real, 1)
    fetch_optional(biases, bias, channel, lanes, is_real, 0)
    run, runs = slabs.run, lanes // slabs.run
    fill(means, runs, 0)
    fill(gains, runs, 0)
    await_copies(0)
    for pixel in range(rank, end, hop):
        fetch(values, own + pixel * slabs.size, lanes, True, ZEROS)
        for lane in unrolled(lanes):
            means[lane // run] += values[lane]
    _average_over_groups(means, item, slabs)
    for pixel in range(rank, end, hop):
        fetch(values, own + pixel * slabs.size, lanes, True, ZEROS)
        for lane in unrolled(lanes):
            deviation = values[lane] - means[lane // run]
            gains[lane // run] += deviation * deviation
    _average_over_groups(gains, item, slabs)
    for at in unrolled(runs):
        gains[at] = like(x, 1) / sqrt(gains[at] + epsilon)
    for lane in unrolled(lanes):
        scales[lane] *= gains[lane // run]
    for pixel in range(rank, end, hop):
        fetch(values, own + pixel * slabs.size, lanes, True, ZEROS)
        for lane in unrolled(lanes):
            values[lane] = (values[lane] - means[lane // run]) * scales[lane] + biases[lane]
        put(out + (start + pixel * slabs.channels), values, lanes)


@inline
def _average_over_groups(sums: Pointer, item: int, slabs: Slabs) -> None:
    """From a thread's sum for each of its runs to the mean over that run's group."""
    (rank, vector), runs = divmod(item & (BLOCK - 1), slabs.spacing), slabs.lanes // slabs.run
    totals, first, width = shared(sums, MOST_CHANNELS), vector * runs, slabs.group.value
    across_block(add, sums, runs, item, slabs.spacing, BLOCK)
    _publish(totals + first, sums, runs, rank == 0)
    if slabs.parts > 1:
        sync_cluster()
        fill(sums, runs, 0)
        for part in unrolled(slabs.parts):
            theirs = in_block(totals + first, part)
            for at in unrolled(runs):
                sums[at] += theirs[at] if rank == 0 else like(sums, 0)
        sync_cluster()
        _publish(totals + first, sums, runs, rank == 0)
    sync_block()
    fill(sums, runs, 0)
    for other in range(width if first * slabs.run < slabs.size else 0):
        for at in unrolled(runs):
            sums[at] += totals[quotient(first + at, slabs.group) * width + other]
    for at in unrolled(runs):
        sums[at] /= like(sums, slabs.pixels * width * slabs.run)


@inline
def _publish(room: Pointer, values: Pointer, count: int, wanted: bool) -> None:
    if wanted:
        for at in unrolled(count):
            room[at] = values[at]


def _slab(ctx: Context, x: Spec, group: int) -> tuple[int, int]:
    """Its channels, and the blocks that hold it."""
    (batch, channels), itemsize, device = x.shape[:2], x.dtype.itemsize, cast(Any, ctx.device)
    for access, parts in product(ACCESSES, CLUSTERS if device.capability >= (9, 0) else [1]):
        size = lcm(group, gcd(channels, access // itemsize))
        vectors, rest = divmod(size * itemsize, VECTOR_BYTES)
        held, blocks = (
            size * -(-prod(x.shape[2:]) // parts) * itemsize,
            batch * channels // size * parts,
        )
        is_busy = blocks >= PROCESSORS // (2 if access == ACCESSES[-1] else 1)
        room = room_to_stage(ctx) if is_busy else QUICK_BYTES
        if not rest and vectors <= WARP and held <= room:
            return size, parts
    raise Declined("takes images whose groups fit shared memory, in whole vectors of channels")


@kernel("group_norm", "instance_norm", layout="NHWC", dtypes=["float16", "bfloat16", "float32"])
def slabs(ctx: Context, x: Spec, *affine: Spec | None, epsilon: float, **attrs: Any) -> Run:
    if x.layout.is_plain or not room_to_stage(ctx):
        raise Declined("takes channels last, from compute capability 8.0")
    (batch, channels), pixels = x.shape[:2], prod(x.shape[2:])
    group, lanes = channels // attrs.get("groups", channels), VECTOR_BYTES // x.dtype.itemsize
    (size, parts), run = _slab(ctx, x, group), gcd(group, lanes)
    part, counts = -(-pixels // parts), (divisor(group // run), divisor(channels // size))
    fixed = map(Fixed, (parts, team_for(size // lanes), lanes, run))
    form = Slabs(pixels, part, channels, size, *counts, *fixed), sum_dtype(x.dtype).type(epsilon)
    count, arguments = batch * channels // size * parts * BLOCK, dtypes_of(x, *affine, *ctx.outputs)
    config = narrowed(ctx, count, Config(size * part * x.dtype.itemsize, 3, cluster=parts))
    launch = prepare(
        ctx, _standardize_slab, count, *arguments, *form, together=BLOCK, config=config
    )
    return runner(ctx, launch)
