"""Strided copies, of which layout changes, `transpose` and `concat` are made."""

from collections.abc import Callable
from functools import partial
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from opreg.backends.cuda.language import (
    VECTOR_BYTES,
    ZEROS,
    Config,
    Divisor,
    Fixed,
    Pointer,
    divisor,
    fetch,
    inline,
    put,
    registers,
    split,
    unrolled,
    vector_lanes,
)
from opreg.backends.cuda.language.arguments import NARROW
from opreg.backends.cuda.launching import BUSY_THREADS, raw
from opreg.backends.cuda.striding import Counters, Dimension, counters, merged, offsets
from opreg.layouts import Shape

# Of a warp's threads, this many write side by side and the others read side by side.
WRITERS = 4
MOST_TURNS = 4


class Walk(NamedTuple):
    """Where the elements of a region lie in an array: strides in elements, and its start."""

    strides: Shape
    byte_offset: int = 0


class Transposition(NamedTuple):
    """The two axes of a transposition. One is dense in the source, and the other in the target."""

    read_lanes: Fixed
    read_groups: Divisor
    write_stride: int  # along the axis that is read densely
    write_lanes: Fixed
    write_groups: int
    read_stride: int
    writers: Divisor
    teams: Divisor


class Turns(NamedTuple):
    """A thread moves several narrow words, or too few bytes would be in flight."""

    each: Fixed
    threads: int
    words: int


def turns_for(words: int, word_bytes: int) -> tuple[int, Turns]:
    count = min(VECTOR_BYTES // word_bytes, MOST_TURNS) if words >= 2 * BUSY_THREADS else 1
    threads = -(-words // count)
    return threads, Turns(Fixed(count), threads, words)


@inline
def word_of(thread: int, turn: int, turns: Turns) -> tuple[int, bool]:
    word = thread + turn * turns.threads
    return word, (turn == 0) | (word < turns.words)


@inline
def _copy(
    item: int,
    source: Pointer,
    target: Pointer,
    starts: tuple[int, int],
    walk: Counters,
    turns: Turns,
) -> None:
    values = registers(source)
    for turn in unrolled(turns.each):
        word, is_real = word_of(item, turn, turns)
        fetch(values + turn, source + (starts[0] + offsets(word, walk)[0]), 1, is_real, ZEROS)
    for turn in unrolled(turns.each):
        word, is_real = word_of(item, turn, turns)
        if is_real:
            put(target + (starts[1] + offsets(word, walk)[1]), values + turn, 1)


@inline
def _transpose(
    item: int,
    source: Pointer,
    target: Pointer,
    starts: tuple[int, int],
    walk: Counters,
    turn: Transposition,
) -> None:
    """Each thread turns a small tile in its registers, so both sides move whole vectors."""
    item, writer = split(item, turn.writers)
    item, read_group = split(item, turn.read_groups)
    item, team = split(item, turn.teams)
    write_group = team * turn.writers.value + writer
    if write_group >= turn.write_groups:
        return
    start, end = offsets(item, walk)
    along_read, along_write = read_group * turn.read_lanes, write_group * turn.write_lanes
    origin = source + (starts[0] + start + along_write * turn.read_stride + along_read)
    destination = target + (starts[1] + end + along_read * turn.write_stride + along_write)
    tile, line = registers(source), registers(source)
    for a in unrolled(turn.write_lanes):
        row = origin + a * turn.read_stride
        fetch(tile + a * turn.read_lanes, row, turn.read_lanes, True, ZEROS)
    for b in unrolled(turn.read_lanes):
        for a in unrolled(turn.write_lanes):
            line[a] = tile[a * turn.read_lanes + b]
        put(destination + b * turn.write_stride, line, turn.write_lanes)


def prepare_walk(
    device: Any, shape: Shape, dtype: np.dtype[Any], source: Walk, target: Walk, total: int = 0
) -> Callable[..., None]:
    """A function `(source, target)` that copies a region of `shape` from one array to the other.

    Where the region is only part of an array, `total` is a size in bytes that divides both arrays'.
    """
    itemsize = dtype.itemsize
    axes = sorted(zip(target.strides, source.strides, shape, strict=True), reverse=True)
    in_bytes = [Dimension(size, read * itemsize, write * itemsize) for write, read, size in axes]
    *outer, run = merged([*in_bytes, Dimension(itemsize, 1, 1)])
    if run[1:] != (1, 1):
        outer, run = [*outer, run], Dimension(1, 1, 1)
    starts = source.byte_offset, target.byte_offset
    # The copy moves words, the widest that keep every access aligned.
    word = gcd(VECTOR_BYTES, total, run.size, *starts, *(s for d in outer for s in d[1:]))
    walk = [Dimension(size, read // word, write // word) for size, read, write in outer]
    walk = merged([*walk, Dimension(run.size // word, 1, 1)])
    pointer = raw(np.dtype(f"V{word}"))
    arguments = (pointer, pointer, (starts[0] // word, starts[1] // word))
    reach = max(starts) // word + sum(d.size * max(abs(d.first), abs(d.second)) for d in walk)
    is_narrow = max(reach, WRITERS * prod(each.size for each in walk)) < NARROW
    launch = partial(device.prepare_launch, config=Config(is_narrow=is_narrow))
    dense = [each for each in walk[:-1] if each.first == 1]
    if not dense or walk[-1].second != 1 or walk[-1].first == 1:
        count, turns = turns_for(prod(each.size for each in walk), word)
        return launch(_copy, count, *arguments, counters(walk), turns)
    walk.remove(dense[0])
    count, turn = _turn(word, arguments[2], walk[:-1], read=dense[0], write=walk[-1])
    return launch(_transpose, count, *arguments, counters(walk[:-1]), turn)


def _turn(
    word: int, starts: tuple[int, int], rest: list[Dimension], read: Dimension, write: Dimension
) -> tuple[int, Transposition]:
    reads = (starts[0], read.size, write.first, *(each.first for each in rest))
    writes = (starts[1], write.size, read.second, *(each.second for each in rest))
    read_lanes = vector_lanes(word, *reads, most=8)
    write_lanes = vector_lanes(word, *writes, most=8)
    read_groups, write_groups = read.size // read_lanes, write.size // write_lanes
    writers = min(write_groups, WRITERS)
    teams = -(-write_groups // writers)
    count = prod(each.size for each in rest) * teams * read_groups * writers
    return count, Transposition(
        *(read_lanes, divisor(read_groups), read.second),
        *(write_lanes, write_groups, write.first),
        *(divisor(writers), divisor(teams)),
    )
