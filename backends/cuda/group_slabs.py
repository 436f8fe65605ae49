"""Group and instance norm with channels last, in one pass over memory.

A block holds a slab of one image in shared memory: all its pixels, and a few whole groups.
"""

from math import gcd, lcm, prod
from typing import Any, NamedTuple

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
    inline,
    like,
    put,
    quotient,
    registers,
    shared,
    split,
    sync_block,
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
QUICK_BYTES = 32 << 10  # of a slab so small that even a few blocks beat three launches

sqrt = MATHS["sqrt"]


class Slabs(NamedTuple):
    pixels: int
    channels: int
    size: int  # in channels
    group: Divisor
    across: Divisor
    spacing: Fixed  # the adjacent threads that take one pixel
    lanes: Fixed


@inline
def _standardize_slab(
    item: int, x: Pointer, scale: Pointer, bias: Pointer, out: Pointer, slabs: Slabs, epsilon: Value
) -> None:
    (image, slab), lanes = split(item // BLOCK, slabs.across), slabs.lanes
    rank, vector = divmod(item & (BLOCK - 1), slabs.spacing)
    channel, own = slab * slabs.size + vector * lanes, stages(x) + vector * lanes
    is_real, hop = vector * lanes < slabs.size, BLOCK // slabs.spacing
    start, end = image * slabs.pixels * slabs.channels + channel, slabs.pixels if is_real else 0
    for pixel in range(rank, end, hop):
        start_copy(own + pixel * slabs.size, x + (start + pixel * slabs.channels), lanes, True)
    commit_copies()
    values, means, gains = registers(x), registers(x), registers(x)
    scales, biases = registers(x), registers(x)
    fetch_optional(scales, scale, channel, lanes, is_real, 1)
    fetch_optional(biases, bias, channel, lanes, is_real, 0)
    fill(means, lanes, 0)
    fill(gains, lanes, 0)
    await_copies(0)
    for pixel in range(rank, end, hop):
        fetch(values, own + pixel * slabs.size, lanes, True, ZEROS)
        for lane in unrolled(lanes):
            means[lane] += values[lane]
    _average_over_groups(means, item, slabs)
    for pixel in range(rank, end, hop):
        fetch(values, own + pixel * slabs.size, lanes, True, ZEROS)
        for lane in unrolled(lanes):
            gains[lane] += (values[lane] - means[lane]) * (values[lane] - means[lane])
    _average_over_groups(gains, item, slabs)
    for lane in unrolled(lanes):
        gains[lane] = scales[lane] / sqrt(gains[lane] + epsilon)
    for pixel in range(rank, end, hop):
        fetch(values, own + pixel * slabs.size, lanes, True, ZEROS)
        for lane in unrolled(lanes):
            values[lane] = (values[lane] - means[lane]) * gains[lane] + biases[lane]
        put(out + (start + pixel * slabs.channels), values, lanes)


@inline
def _average_over_groups(sums: Pointer, item: int, slabs: Slabs) -> None:
    """From a thread's sum for each of its channels to the mean over that channel's group."""
    rank, vector = divmod(item & (BLOCK - 1), slabs.spacing)
    totals, first, width = shared(sums, MOST_CHANNELS), vector * slabs.lanes, slabs.group.value
    across_block(add, sums, slabs.lanes, item, slabs.spacing, BLOCK)
    if rank == 0:
        for lane in unrolled(slabs.lanes):
            totals[first + lane] = sums[lane]
    sync_block()
    fill(sums, slabs.lanes, 0)
    for other in range(width if first < slabs.size else 0):
        for lane in unrolled(slabs.lanes):
            sums[lane] += totals[quotient(first + lane, slabs.group) * width + other]
    for lane in unrolled(slabs.lanes):
        sums[lane] /= like(sums, slabs.pixels * width)


def _slab_size(ctx: Context, x: Spec, group: int) -> int:
    (batch, channels), itemsize = x.shape[:2], x.dtype.itemsize
    for access in ACCESSES:
        size = lcm(group, gcd(channels, access // itemsize))
        vectors, rest = divmod(size * itemsize, VECTOR_BYTES)
        held = size * prod(x.shape[2:]) * itemsize
        is_busy = batch * channels // size >= PROCESSORS // (2 if access == ACCESSES[-1] else 1)
        if (
            not rest
            and vectors <= WARP
            and held <= (room_to_stage(ctx) if is_busy else QUICK_BYTES)
        ):
            return size
    raise Declined("takes images whose groups fit shared memory, in whole vectors of channels")


@kernel("group_norm", "instance_norm", layout="NHWC", dtypes=["float16", "bfloat16", "float32"])
def slabs(ctx: Context, x: Spec, *affine: Spec | None, epsilon: float, **attrs: Any) -> Run:
    if x.layout.is_plain or not room_to_stage(ctx):
        raise Declined("takes channels last, from compute capability 8.0")
    (batch, channels), pixels, lanes = (
        x.shape[:2],
        prod(x.shape[2:]),
        VECTOR_BYTES // x.dtype.itemsize,
    )
    group = channels // attrs.get("groups", channels)
    size = _slab_size(ctx, x, group)
    sizes = divisor(group), divisor(channels // size), Fixed(team_for(size // lanes)), Fixed(lanes)
    form = Slabs(pixels, channels, size, *sizes), sum_dtype(x.dtype).type(epsilon)
    count, arguments = batch * channels // size * BLOCK, dtypes_of(x, *affine, *ctx.outputs)
    config = narrowed(ctx, count, Config(size * pixels * x.dtype.itemsize, 3))
    launch = prepare(
        ctx, _standardize_slab, count, *arguments, *form, together=BLOCK, config=config
    )
    return runner(ctx, launch)
