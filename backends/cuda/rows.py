"""Giving each row a team of threads, for kernels that look at a whole row and then rewrite it.

A thread takes a row in parts of a few vectors. If one part is all, the row is read only once.
"""

from typing import NamedTuple

from opreg import Spec
from opreg.backends.cuda.language import (
    BLOCK,
    ZEROS,
    Divisor,
    Fixed,
    Pointer,
    divisor,
    fetch,
    inline,
    inside,
    split,
    team_for,
    unrolled,
    vector_lanes,
)
from opreg.backends.cuda.launching import BUSY_THREADS

HELD_VALUES, MOST_HELD_VECTORS = 32, 8  # in a thread's part
SHORTEST_ACCESS = 64  # the adjacent bytes that a team should read together


class Rows(NamedTuple):
    length: int
    step: Divisor  # between the elements of a row
    team: Fixed
    lanes: Fixed
    held: Fixed  # the vectors in a part
    is_whole: Fixed


def rows_of(x: Spec, length: int, step: int = 1, *, run: int = 0) -> tuple[int, Rows]:
    """The number of threads, and the rows. No vector straddles a multiple of `run`."""
    lanes = vector_lanes(x.dtype.itemsize, length if step == 1 else 1, run)
    most = min(HELD_VALUES // lanes, MOST_HELD_VECTORS)
    count, vectors = x.size // length, length // lanes
    team = max(-(-vectors // most), SHORTEST_ACCESS // (lanes * x.dtype.itemsize))
    team = max(team if step == 1 else 1, BUSY_THREADS // 8 // count)
    team = team_for(min(team, vectors), BLOCK)
    held = -(-vectors // team)
    form = map(Fixed, (team, lanes, min(held, most), held <= most))
    return count * team, Rows(length, divisor(step if step > 1 else Fixed(1)), *form)


@inline
def locate_row(item: int, rows: Rows) -> tuple[int, int, int]:
    """The row's offset, where in it this thread's first part begins, and the step to its next."""
    row, rank = divmod(item, rows.team)
    outer, position = split(row, rows.step)
    start = outer * rows.length * rows.step.value + position
    return start, rank * rows.lanes, rows.held * rows.team * rows.lanes


@inline
def place(first: int, vector: int, rows: Rows) -> int:
    """Where in the row a vector of the part at `first` lies."""
    return first + vector * rows.team * rows.lanes


@inline
def is_in_row(first: int, vector: int, rows: Rows) -> bool:
    if rows.is_whole:
        return vector < rows.held - 1 or inside(place(first, vector, rows), rows.length)
    return place(first, vector, rows) < rows.length


@inline
def read_part(values: Pointer, row: Pointer, first: int, rows: Rows) -> None:
    for vector in unrolled(rows.held):
        source = row + place(first, vector, rows) * rows.step.value
        fetch(
            values + vector * rows.lanes, source, rows.lanes, is_in_row(first, vector, rows), ZEROS
        )
