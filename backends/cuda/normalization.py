"""Batch normalisation."""

import math

from opreg import Context, Spec
from opreg.backends.cuda.language import (
    ZEROS,
    Divisor,
    Fixed,
    Pointer,
    Value,
    divisor,
    fetch,
    inline,
    like,
    put,
    registers,
    split,
    unrolled,
    vector_lanes,
)
from opreg.backends.cuda.launching import Run, dtypes_of, kernel, prepare, runner
from opreg.dtypes import sum_dtype


@inline
def _batch_norm(
    item: int,
    x: Pointer,
    mean: Pointer,
    variance: Pointer,
    scale: Pointer,
    bias: Pointer,
    out: Pointer,
    inner: Divisor,
    channels: Divisor,
    lanes: int,
    step: int,
    count: int,
    epsilon: Value,
) -> None:
    """A vector lies within one channel, or with a `step` of 1 runs over channels."""
    first = split(split(item * lanes, inner)[0], channels)[1]
    values = registers(x)
    fetch(values, x + item * lanes, lanes, True, ZEROS)
    means, gains, others = registers(x), registers(x), registers(x)
    fetch(means, mean + first, count, True, ZEROS)
    fetch(gains, variance + first, count, True, ZEROS)
    for at in unrolled(count):
        gains[at] = like(x, 1) / like(x, math.sqrt(gains[at] + epsilon))
    if scale is not None:
        fetch(others, scale + first, count, True, ZEROS)
        for at in unrolled(count):
            gains[at] *= others[at]
    for lane in unrolled(lanes):
        values[lane] = (values[lane] - means[lane * step]) * gains[lane * step]
    if bias is not None:
        fetch(others, bias + first, count, True, ZEROS)
        for lane in unrolled(lanes):
            values[lane] += others[lane * step]
    put(out + item * lanes, values, lanes)


@kernel("batch_norm", layout=("PLAIN", "NHWC"))
def batch_norm(ctx: Context, x: Spec, *statistics: Spec | None, epsilon: float) -> Run:
    channels, inner = x.shape[1], math.prod(x.shape[2:]) if x.layout.is_plain else 1
    lanes = vector_lanes(x.dtype.itemsize, inner if inner > 1 else channels)
    count = Fixed(lanes if inner == 1 else 1)  # of each statistic
    form = divisor(inner), divisor(channels), lanes, Fixed(inner == 1), count
    arguments = (*dtypes_of(x, *statistics, x), *form, sum_dtype(x.dtype).type(epsilon))
    return runner(ctx, prepare(ctx, _batch_norm, x.size // lanes, *arguments))
