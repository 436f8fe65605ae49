"""Giving each row a team of threads, for kernels that look at a whole row and then rewrite it.

A thread takes a row in parts of a few vectors. If one part is all, the row stays in registers. A
longer one is staged in shared memory if it fits, and otherwise read twice.
"""

from typing import Any, NamedTuple

from opreg import Context, Spec
from opreg.backends.cuda.language import (
    BLOCK,
    ZEROS,
    Divisor,
    Fixed,
    Formula,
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
from opreg.backends.cuda.language.matrices import await_copies, commit_copies, stages, start_copy
from opreg.backends.cuda.launching import BUSY_THREADS, options_for, room_to_stage

HELD_VALUES, MOST_HELD_VECTORS = 32, 8  # in a thread's part
SHORTEST_ACCESS = 64  # the adjacent bytes that a team should read together


class Rows(NamedTuple):
    length: int
    step: Divisor  # between the elements of a row
    team: Fixed
    lanes: Fixed
    held: Fixed  # the vectors in a part
    is_whole: Fixed
    bring: Formula  # from a row in the input to where it is read


@inline
def _in_place(row: Pointer, own: int, rows: Rows) -> Pointer:
    return row


@inline
def _staged(row: Pointer, own: int, rows: Rows) -> Pointer:
    """A thread reads only what it has copied itself, so it waits for no other."""
    for at in range(own, rows.length, rows.team * rows.lanes):
        start_copy(stages(row) + at, row + at, rows.lanes, True)
    commit_copies()
    await_copies(0)
    return stages(row)


def rows_of(
    ctx: Context, x: Spec, length: int, step: int = 1, *, run: int = 0
) -> tuple[int, Rows, dict[str, Any]]:
    """The number of threads, the rows and the launch's options.

    No vector straddles a multiple of `run`.
    """
    lanes = vector_lanes(x.dtype.itemsize, length if step == 1 else 1, run)
    most = min(HELD_VALUES // lanes, MOST_HELD_VECTORS)
    count, vectors = x.size // length, length // lanes
    team = max(-(-vectors // most), SHORTEST_ACCESS // (lanes * x.dtype.itemsize))
    team = max(team if step == 1 else 1, BUSY_THREADS // 8 // count)
    team = team_for(min(team, vectors), BLOCK)
    held = -(-vectors // team)
    form = map(Fixed, (team, lanes, min(held, most), held <= most))
    rows = Rows._make([length, divisor(step if step > 1 else Fixed(1)), *form, _in_place])
    options, access = options_for(ctx, count * team, team), lanes * x.dtype.itemsize
    size = -(-held // most) * most * team * access  # in whole parts
    if held > most and step == 1 and access >= 4 and size <= room_to_stage(ctx):
        options["config"] = options["config"]._replace(shared_bytes=size)
        rows = rows._replace(bring=_staged)
    return count * team, rows, options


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
