"""The batch of matrix products that matmul and the convolutions come to.

`left(source, row, k)` says where an element of the left factor lies, and whether it is there, so a
convolution can gather its patches on the fly. The right factor is a strided matrix. The sums go
unrounded to an epilogue.
"""

from typing import Any, NamedTuple

from opreg.backends.cuda.language import ZEROS, Divisor, Pointer, fetch, fill, inline
from opreg.backends.cuda.striding import Counters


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
def read_bias(
    totals: Pointer, bias: Pointer, batch: int, column: int, lanes: int, product: Product
) -> None:
    """What sums start from. Read this early, it costs no time."""
    fill(totals, lanes, 0)
    if bias is not None:
        source = bias + (batch * product.columns + column)
        fetch(totals, source, lanes, column < product.columns, ZEROS)
