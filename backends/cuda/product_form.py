"""The batch of matrix products that matmul and the convolutions come to.

`left(source, row, k)` says where an element of the left factor lies, and whether it is there, so a
convolution can gather its patches on the fly. The right factor is a strided matrix. The sums go
unrounded to an epilogue.
"""

from typing import Any, NamedTuple

from opreg.backends.cuda.language import (
    ZEROS,
    Divisor,
    Pointer,
    fetch,
    fill,
    inline,
    registers,
    unrolled,
)
from opreg.backends.cuda.striding import Counters

PROCESSORS = 132  # of a large GPU


class Product(NamedTuple):
    """The sizes of one product, and the strides of the right factor and of the result."""

    rows: int
    columns: int
    depth: int
    right_by_depth: int
    right_by_column: int
    out_by_row: int
    out_by_batch: int
    run: int  # how many steps along the depth lie side by side in the left factor

    def tiles(self, rows: int, columns: int) -> int:
        return -(-self.rows // rows) * -(-self.columns // columns)


class Work(NamedTuple):
    """A launch's products, how they are cut up, and the parameters of `left`."""

    product: Product
    batches: Counters
    across: Divisor
    down: Divisor
    source: Any


@inline
def matrix_element(strides: tuple[int, int], row: int, k: int) -> tuple[int, bool]:
    return row * strides[0] + k * strides[1], True


@inline
def read_addends(
    totals: Pointer,
    bias: Pointer,
    residual: Pointer,
    place: tuple[int, int, int],
    lanes: int,
    product: Product,
) -> None:
    """What the sums at a batch, row and column start from. Read this early, it costs no time."""
    batch, row, column = place
    fill(totals, lanes, 0)
    if bias is not None:
        source = bias + (batch * product.columns + column)
        fetch(totals, source, lanes, column < product.columns, ZEROS)
    if residual is not None:
        values, at = registers(totals), batch * product.out_by_batch + row * product.out_by_row
        is_real = (column < product.columns) & (row < product.rows)
        fetch(values, residual + (at + column), lanes, is_real, ZEROS)
        for lane in unrolled(lanes):
            totals[lane] += values[lane]
