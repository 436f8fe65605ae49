"""Products of 16-bit floats on tensor cores. Each warp sums a tile straight from global memory.

A sum does not care in which order it takes the depth, nor a tile in which order it holds its
columns. Both are chosen so that every load and store is a whole vector.
"""

from typing import Any

from opreg import Context, Spec
from opreg.backends.cuda.epilogues import Ending
from opreg.backends.cuda.language import (
    ZEROS,
    Formula,
    Pointer,
    fetch,
    fill,
    inline,
    multiply_fragments,
    pairs,
    registers,
    split,
    unrolled,
)
from opreg.backends.cuda.product_form import Product, Work
from opreg.backends.cuda.striding import offsets

THREADS = 32  # as 8 groups of 4 members
LANES, WORDS = 8, 4  # of a vector
STEP = 4 * LANES  # along the depth: a vector for each member
ROWS, COLUMNS = 32, 64
OWN_ROWS, OWN_COLUMNS = ROWS // 8, COLUMNS // 8  # those that a thread loads


def suits(ctx: Context, x: Spec, product: Product) -> bool:
    """Whether they take a product whose factors are both dense along the depth."""
    device: Any = ctx.device
    return (
        device.capability >= (8, 0)
        and x.dtype.itemsize == ctx.outputs[0].dtype.itemsize == 2
        and product.depth > 0
        and product.run % LANES == product.columns % LANES == 0
    )


@inline
def multiply(
    item: int, x: Pointer, y: Pointer, ending: Ending, finish: Formula, work: Work, left: Formula
) -> None:
    rest, across = split(item // THREADS, work.across)
    batch, down = split(rest, work.down)
    x_start, y_start = offsets(batch, work.batches)
    product = work.product
    group, member = item % THREADS // 4, item % 4
    first_row, first_column = down * ROWS + group, across * COLUMNS
    lefts, rights, totals = registers(pairs(x)), registers(pairs(y)), registers(x)
    fill(totals, OWN_ROWS * OWN_COLUMNS * 2, 0)
    for first in range(0, product.depth, STEP):
        k = first + member * LANES
        for r in unrolled(OWN_ROWS):
            at, is_real = left(work.source, first_row + 8 * r, k)
            is_real &= (first_row + 8 * r < product.rows) & (k < product.depth)
            fetch(lefts + r * WORDS, pairs(x + (x_start + at)), WORDS, is_real, ZEROS)
        for c in unrolled(OWN_COLUMNS):
            column = first_column + c // 4 * STEP + group // 2 * LANES + c % 4 * 2 + group % 2
            weights = pairs(y + (y_start + column * product.right_by_column + k))
            is_real = (column < product.columns) & (k < product.depth)
            fetch(rights + c * WORDS, weights, WORDS, is_real, ZEROS)
        for half in unrolled(2):
            for pair in unrolled(OWN_ROWS // 2):
                upper = lefts + (2 * pair * WORDS + 2 * half)
                for c in unrolled(OWN_COLUMNS):
                    sums, right = totals + (pair * OWN_COLUMNS + c) * 4, rights + c * WORDS
                    multiply_fragments(sums, upper, upper + WORDS, right + 2 * half, x)
    values = registers(x)
    for part in unrolled(OWN_COLUMNS // 4):
        column = first_column + part * STEP + member * LANES
        corner = batch * product.out_by_batch + first_row * product.out_by_row + column
        for r in unrolled(OWN_ROWS):
            sums = totals + ((r // 2 * OWN_COLUMNS + part * 4) * 4 + r % 2 * 2)
            for lane in unrolled(LANES):
                values[lane] = sums[lane // 2 * 4 + lane % 2]
            is_real = (column < product.columns) & (first_row + 8 * r < product.rows)
            finish(values, corner + 8 * r * product.out_by_row, is_real, ending)
