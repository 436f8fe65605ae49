"""The matrix product inside the convolutions.

BLAS brings threads of its own, so a tile could not go from im2col to its product to its activation
on one thread and in one cache. Here, six rows of one vector each are summed in registers.
"""

from typing import NamedTuple

from opreg.backends.cpu.jit import inline, subroutine
from opreg.backends.cpu.simd import (
    Pointer,
    Vector,
    at,
    full,
    lanes,
    load,
    load_first,
    multiply_add,
    store,
    store_first,
)

ROWS = 6


class Matrix(NamedTuple):
    """Rows that lie `pitch` elements apart."""

    data: Pointer
    pitch: int


def padded_pitch(columns: int, vector: int) -> int:
    """An odd number of whole vectors, so that the rows spread over all sets of the cache."""
    return (-(-columns // vector) | 1) * vector


def work_of(sums: int, depth: int) -> int:
    """The cost of `sums` sums of `depth` products, in elements that a simple loop goes through."""
    return sums * (depth // 8 + 1)


@inline
def _six_rows(a: Matrix, rows: int, b: Matrix, depth: int) -> tuple[Vector, ...]:
    """The first `rows` rows of `a`, the last repeated to make six, times a vector-wide `b`."""
    a0 = a.data
    a1 = at(a0, a.pitch * min(1, rows - 1))
    a2 = at(a0, a.pitch * min(2, rows - 1))
    a3 = at(a0, a.pitch * min(3, rows - 1))
    a4 = at(a0, a.pitch * min(4, rows - 1))
    a5 = at(a0, a.pitch * min(5, rows - 1))
    c0 = c1 = c2 = c3 = c4 = c5 = full(a0, 0)
    for k in range(depth):
        line = load(at(b.data, k * b.pitch))
        c0 = multiply_add(line, a0[k], c0)
        c1 = multiply_add(line, a1[k], c1)
        c2 = multiply_add(line, a2[k], c2)
        c3 = multiply_add(line, a3[k], c3)
        c4 = multiply_add(line, a4[k], c4)
        c5 = multiply_add(line, a5[k], c5)
    return c0, c1, c2, c3, c4, c5


@subroutine
def multiply(
    a: Matrix,
    b: Matrix,
    panel_pitch: int,
    out: Matrix,
    shape: tuple[int, int, int],
    bias: Pointer,
    bias_is_per_row: bool,
) -> None:
    """`out = a @ b + bias`, where `shape` is (rows, depth, columns).

    `b` is read in whole panels, one vector wide, that lie `panel_pitch` elements apart.
    """
    rows, depth, columns = shape
    for panel, column in enumerate(range(0, columns, lanes(a.data))):
        right, count = Matrix(at(b.data, panel * panel_pitch), b.pitch), columns - column
        for first in range(0, rows, ROWS):
            left = Matrix(at(a.data, first * a.pitch), a.pitch)
            sums = _six_rows(left, rows - first, right, depth)
            for row in range(first, min(first + ROWS, rows)):
                if bias_is_per_row:
                    total = sums[row - first] + bias[row]
                else:
                    total = sums[row - first] + load_first(at(bias, column), count)
                store_first(at(out.data, row * out.pitch + column), total, count)


@subroutine
def multiply_padded(a: Matrix, b: Matrix, out: Pointer, rows: int, columns: int) -> None:
    """`out = a @ b` for a dense `a`. `out` has the pitch of `b`, and room for whole tiles."""
    for column in range(0, columns, lanes(out)):
        for first in range(0, rows, ROWS):
            left = Matrix(at(a.data, first * a.pitch), a.pitch)
            sums = _six_rows(left, rows - first, Matrix(at(b.data, column), b.pitch), a.pitch)
            for row in range(ROWS):
                store(at(out, (first + row) * b.pitch + column), sums[row])
