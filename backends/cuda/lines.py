"""Sharing out a reduction of `[outer, length, inner]` over its middle axis.

If `inner` is 1, a vector runs along the line. Otherwise it holds a value of each of several lines,
and adjacent threads take the next lines. A line that is too long for one team is cut into parts,
and the results lie as `[outer, parts, inner]`.
"""

from typing import Any, NamedTuple

import numpy as np

from opreg.backends.cuda.language import (
    BLOCK,
    MOST_SHARED_LANES,
    ZEROS,
    Divisor,
    Fixed,
    Formula,
    Pointer,
    across_block,
    divisor,
    fetch,
    inline,
    split,
    team_for,
    unrolled,
    vector_lanes,
)
from opreg.backends.cuda.launching import BUSY_THREADS

LOADS = 8  # that a thread has in flight
MOST_ROUNDS = 16  # of those loads: it bounds the error of a sum, and the time of one thread
ROUNDS_FOR_A_LAUNCH = 3  # what an idle GPU does in the time that a second launch takes
NARROWEST_ACCESS, WIDEST_ACCESS = (
    32,
    128,
)  # the adjacent bytes that a team reads together, across lines


class Lines(NamedTuple):
    length: int
    inner: int
    part_length: int
    lanes: Fixed
    kept: Fixed  # the results of a thread: its lanes, or one if those lie along the line
    run: Fixed  # lanes // kept
    hop: int  # along the line, between a thread's loads
    spacing: Divisor  # the adjacent threads that take different lines
    team: Divisor  # with those
    columns: Divisor  # the teams across `inner`
    parts: Divisor


def lines_of(dtype: np.dtype[Any], outer: int, length: int, inner: int) -> tuple[int, Lines]:
    """The number of threads, and the lines."""
    lanes = vector_lanes(dtype.itemsize, inner if inner > 1 else length, most=MOST_SHARED_LANES)
    kept = lanes if inner > 1 else 1
    run, vectors = lanes // kept, inner // kept
    rounds = -(-length // (run * LOADS))
    is_busy = outer * vectors * min(rounds, BLOCK) >= BUSY_THREADS // 2
    access = (WIDEST_ACCESS if is_busy else NARROWEST_ACCESS) // (lanes * dtype.itemsize)
    spacing = team_for(min(vectors, access))
    columns = -(-vectors // spacing)
    sharers = max(BUSY_THREADS // (outer * columns * spacing), -(-rounds // MOST_ROUNDS))
    sharers = max(sharers, WIDEST_ACCESS // (spacing * lanes * dtype.itemsize))
    ranks = team_for(min(sharers, rounds), BLOCK // spacing)
    parts = 1
    if rounds > ranks * ROUNDS_FOR_A_LAUNCH:
        parts = min(-(-sharers // ranks), rounds // ranks)
    hop = ranks * run
    part_length = max(-(-length // (parts * hop)), 1) * hop
    parts = max(-(-length // part_length), 1)
    counts = map(divisor, (Fixed(spacing), Fixed(spacing * ranks), columns, parts))
    lines = Lines(length, inner, part_length, lanes, Fixed(kept), Fixed(run), hop, *counts)
    return outer * parts * columns * spacing * ranks, lines


@inline
def locate_line(item: int, lines: Lines) -> tuple[int, int, int, int, bool]:
    """A line's offset, this thread's first and last place along it, that of the part's results,
    and whether it is this thread that writes them."""
    rest, own = split(item, lines.team)
    rank, offset = split(own, lines.spacing)
    rest, column = split(rest, lines.columns)
    outer, part = split(rest, lines.parts)
    position = (column * lines.spacing.value + offset) * lines.kept
    begin, is_real = part * lines.part_length, position < lines.inner
    end = min(begin + lines.part_length, lines.length) if is_real else begin
    start = outer * lines.length * lines.inner + position
    return (
        start,
        begin + rank * lines.run,
        end,
        rest * lines.inner + position,
        is_real & (rank == 0),
    )


@inline
def read_round(values: Pointer, line: Pointer, first: int, end: int, lines: Lines) -> None:
    for load in unrolled(LOADS):
        at = first + load * lines.hop
        fetch(values + load * lines.lanes, line + at * lines.inner, lines.lanes, at < end, ZEROS)


@inline
def across_line(combine: Formula, values: Pointer, item: int, lines: Lines) -> None:
    across_block(combine, values, lines.kept, item, lines.spacing.value, lines.team.value)
