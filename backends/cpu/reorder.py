"""Copying a strided matrix inside a compiled loop."""

from typing import NamedTuple

from opreg.backends.cpu.jit import subroutine
from opreg.backends.cpu.simd import TILE, Pointer, at, lanes, load, store, transpose_tile


class Steps(NamedTuple):
    """An axis of a strided copy: its length, and its stride in elements on either side."""

    length: int
    source: int
    target: int


@subroutine
def copy_matrix(source: Pointer, target: Pointer, rows: Steps, columns: Steps) -> None:
    """Fastest where `columns` is dense in the target, and either axis in the source."""
    done_rows = done_columns = 0
    if columns.target == 1 and columns.source == 1:
        done_rows, done_columns = rows.length, columns.length - columns.length % lanes(source)
        for row in range(done_rows):
            for column in range(0, done_columns, lanes(source)):
                values = load(at(source, row * rows.source + column))
                store(at(target, row * rows.target + column), values)
    elif columns.target == 1 and rows.source == 1 and min(rows.length, columns.length) >= TILE:
        for next_column in range(0, columns.length, 2 * TILE):  # a whole cache line of the target
            for next_row in range(0, rows.length, TILE):
                row = min(next_row, rows.length - TILE)  # a last tile overlaps the one before
                for half in range(next_column, min(next_column + 2 * TILE, columns.length), TILE):
                    column = min(half, columns.length - TILE)
                    tile = at(source, column * columns.source + row)
                    flipped = at(target, row * rows.target + column)
                    transpose_tile(tile, columns.source, flipped, rows.target)
        return
    if columns.length - done_columns < TILE:
        for column in range(done_columns, columns.length):
            reading = at(source, column * columns.source)
            writing = at(target, column * columns.target)
            for row in range(rows.length):
                writing[row * rows.target] = reading[row * rows.source]
    else:
        for row in range(rows.length):
            reading, writing = at(source, row * rows.source), at(target, row * rows.target)
            for column in range(done_columns, columns.length):
                writing[column * columns.target] = reading[column * columns.source]
