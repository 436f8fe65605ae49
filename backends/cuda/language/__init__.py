"""What the built-in kernels are written in: numba.cuda, with pointers in place of arrays.

A kernel is an `@inline` function `kernel(item, *pointers, *arguments)` that does the work of one
item. Reading a pointer to 16-bit floats gives float32, and writing to one rounds. Each primitive
exists twice, as LLVM code in `compiled` and as Python in `simulated`.
"""

from math import gcd
from typing import TYPE_CHECKING

from opreg.backends.cuda.language.arguments import (
    Config,
    Divisor,
    Fixed,
    Formula,
    Pointer,
    Value,
    divisor,
)
from opreg.backends.cuda.language.toolchain import SIMULATED

if SIMULATED and not TYPE_CHECKING:
    from opreg.backends.cuda.language import simulated as primitives
    from opreg.backends.cuda.language.simulated import MATHS
else:
    from opreg.backends.cuda.language import compiled as primitives
    from opreg.backends.cuda.language.compiled_maths import MATHS

BLOCK, WARP, inline = primitives.BLOCK, primitives.WARP, primitives.inline
registers, shared, unrolled = primitives.registers, primitives.shared, primitives.unrolled
fetch, put, put_if = primitives.fetch, primitives.put, primitives.put_if
bits, held, stepping = primitives.bits, primitives.held, primitives.stepping
inside, like, quotient = primitives.inside, primitives.like, primitives.quotient
shuffle, sync_warp, sync_block = primitives.shuffle, primitives.sync_warp, primitives.sync_block
in_block, sync_cluster = primitives.in_block, primitives.sync_cluster

VECTOR_BYTES = 16  # the widest load or store; every array starts at a multiple of it

# What `fetch` gives for values that are not wanted. All ones is NaN in a float and -1 in an int.
ZEROS, ONES = 0, -1

MOST_SHARED_LANES = 8  # of one `across_block`
_EXCHANGE = BLOCK * MOST_SHARED_LANES

__all__ = ["MATHS", "Config", "Divisor", "Fixed", "Formula", "Pointer", "Value", "divisor"]


@inline
def split(number: int, by: Divisor) -> tuple[int, int]:
    """`divmod` by a `Divisor`, for a number that is not negative."""
    whole = quotient(number, by)
    return whole, number - whole * by.value


@inline
def fill(values: Pointer, count: int, value: Value) -> None:
    for at in unrolled(count):
        values[at] = value


@inline
def fetch_optional(
    values: Pointer, source: Pointer, at: int, count: int, wanted: bool, absent: Value
) -> None:
    """`fetch` from `source + at`, or `absent` in each place if there is no such array."""
    fill(values, count, absent)
    if source is not None:
        fetch(values, source + at, count, wanted, ZEROS)


@inline
def add(x: Value, y: Value) -> Value:
    return x + y


@inline
def larger(x: Value, y: Value) -> Value:
    return x if x > y else y


@inline
def smaller(x: Value, y: Value) -> Value:
    return x if x < y else y


@inline
def across_team(combine: Formula, value: Value, rank: int, team: int) -> Value:
    """Combine the values of `team` adjacent threads of a warp. Each of them gets the result."""
    distance = team >> 1
    while distance:
        value = combine(value, shuffle(value, rank ^ distance, team))
        distance >>= 1
    return value


@inline
def across_block(
    combine: Formula, values: Pointer, count: int, item: int, spacing: int, size: int
) -> None:
    """Combine `count` values in place, among the threads of a team that lie `spacing` apart.

    A team is `size` adjacent threads. Both are powers of two, and `spacing` is within a warp.
    """
    within = min(size, WARP)
    distance = within >> 1
    while distance >= spacing:
        for at in unrolled(count):
            values[at] = combine(values[at], shuffle(values[at], item ^ distance, within))
        distance >>= 1
    if size > WARP:
        room, own = shared(values, _EXCHANGE), item & (BLOCK - 1)
        sync_block()
        for at in unrolled(count):
            room[at * BLOCK + own] = values[at]
        sync_block()
        first = (own & -size) + (own & (WARP - 1))
        for at in unrolled(count):
            values[at] = room[at * BLOCK + first]
        for other in range(first + WARP, first + size, WARP):
            for at in unrolled(count):
                values[at] = combine(values[at], room[at * BLOCK + other])


@inline
def over_team(combine: Formula, value: Value, item: int, size: int) -> Value:
    """`across_team` for a team of up to a block."""
    values = registers(value)
    values[0] = value
    across_block(combine, values, 1, item, 1, size)
    return values[0]


def vector_lanes(itemsize: int, *sizes: int, most: int = VECTOR_BYTES) -> Fixed:
    """How many elements one access can take, where it must divide each of `sizes`."""
    return Fixed(gcd(VECTOR_BYTES // itemsize, most, *sizes))


def team_for(work: int, most: int = WARP) -> int:
    """How many threads to put on `work` pieces: a power of two."""
    return min(most, 1 << max(work - 1, 0).bit_length())
