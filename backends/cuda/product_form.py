"""The batch of matrix products that matmul and the convolutions come to.

`left(source, row, k)` says where an element of the left factor lies, and whether it is there, so a
convolution can gather its patches on the fly. The right factor is a strided matrix. The sums go
unrounded to an epilogue.
"""

from typing import Any, NamedTuple

from opreg.backends.cuda.language import Divisor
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
    run: int  # how many steps along the depth lie side by side, for tensor cores


class Work(NamedTuple):
    """A launch's products, how they are cut up, and the parameters of `left`."""

    product: Product
    batches: Counters
    across: Divisor
    down: Divisor
    source: Any
