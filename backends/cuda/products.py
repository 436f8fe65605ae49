"""Matrix products on a GPU's ordinary cores, and the choice among our kernels for them."""

from math import isqrt, prod
from typing import Any

from opreg import Context, Spec
from opreg.backends.cuda import tensor_cores
from opreg.backends.cuda.epilogues import Ending, Epilogue, prepare_epilogue
from opreg.backends.cuda.language import (
    BLOCK,
    ZEROS,
    Formula,
    Pointer,
    divisor,
    fetch,
    fill,
    inline,
    like,
    registers,
    shared,
    split,
    sync_block,
    unrolled,
)
from opreg.backends.cuda.language.matrices import LANES, THREADS
from opreg.backends.cuda.launching import Run, prepare
from opreg.backends.cuda.product_form import Product, Work
from opreg.backends.cuda.striding import Dimension, counters, offsets

SIDE = isqrt(BLOCK)  # a block's threads form a square, and step this far along the depth at a time
OWN = 4  # each thread sums a square of this side
TILE = SIDE * OWN
PITCH = TILE + OWN  # of the rows in shared memory, padded against bank conflicts
STAGE = SIDE * PITCH
BOTH_STAGES = 2 * STAGE
FEWEST_TILED_COLUMNS = 8


@inline
def _tiled(
    item: int, x: Pointer, y: Pointer, ending: Ending, finish: Formula, work: Work, left: Formula
) -> None:
    rest, across = split(item // BLOCK, work.across)
    batch, down = split(rest, work.down)
    x_start, y_start = offsets(batch, work.batches)
    product = work.product
    major, minor = item % BLOCK // SIDE, item % SIDE
    lefts = shared(x, BOTH_STAGES)
    rights = lefts + STAGE
    own_left, own_right, totals = registers(x), registers(x), registers(x)
    next_left, next_right = registers(x), registers(x)
    fill(totals, OWN * OWN, 0)
    # Each round loads the next slice of the depth while it multiplies the one before.
    for first in range(0, product.depth + SIDE, SIDE):
        k = first + minor
        for part in unrolled(OWN):
            row, column = down * TILE + part * SIDE + major, across * TILE + part * SIDE + major
            at, is_real = left(work.source, row, k)
            is_real &= (row < product.rows) & (k < product.depth)
            fetch(next_left + part, x + (x_start + at), 1, is_real, ZEROS)
            at = y_start + k * product.right_by_depth + column * product.right_by_column
            is_real = (column < product.columns) & (k < product.depth)
            fetch(next_right + part, y + at, 1, is_real, ZEROS)
        if first:
            for step in unrolled(SIDE):
                _read_own(own_left, lefts + (step * PITCH + major * OWN))
                _read_own(own_right, rights + (step * PITCH + minor * OWN))
                for own in unrolled(OWN * OWN):
                    totals[own] += own_left[own // OWN] * own_right[own % OWN]
        sync_block()
        for part in unrolled(OWN):
            lefts[minor * PITCH + part * SIDE + major] = next_left[part]
            rights[minor * PITCH + part * SIDE + major] = next_right[part]
        sync_block()
    for own in unrolled(OWN * OWN):
        row = down * TILE + major * OWN + own // OWN
        column = across * TILE + minor * OWN + own % OWN
        at = batch * product.out_by_batch + row * product.out_by_row + column
        finish(totals + own, at, (row < product.rows) & (column < product.columns), ending)


@inline
def _read_own(values: Pointer, stage: Pointer) -> None:
    for pair in unrolled(OWN // 2):  # two doubles are the most that one access moves
        fetch(values + 2 * pair, stage + 2 * pair, 2, True, ZEROS)


@inline
def _direct(
    item: int, x: Pointer, y: Pointer, ending: Ending, finish: Formula, work: Work, left: Formula
) -> None:
    """A thread for each result, for products too narrow to fill a tile."""
    row, channel = split(item, work.down)
    batch, column = split(channel, work.across)
    x_start, y_start = offsets(batch, work.batches)
    product = work.product
    weights = y + (y_start + column * product.right_by_column)
    value, total = registers(x), registers(x)
    total[0] = 0
    for first in range(0, product.depth, TILE):
        part = like(x, 0)  # two short sums lose less than one long one
        for k in range(first, min(first + TILE, product.depth)):
            at, is_real = left(work.source, row, k)
            fetch(value, x + (x_start + at), 1, is_real, ZEROS)
            part += value[0] * weights[k * product.right_by_depth]
        total[0] += part
    finish(total, batch * product.out_by_batch + row * product.out_by_row + column, True, ending)


def prepare_product(
    ctx: Context,
    x: Spec,
    left: tuple[Any, Any],
    product: Product,
    batches: list[Dimension],
    epilogue: Epilogue,
) -> Run:
    """A launch on the factors, the epilogue's arrays and `out`. `left` comes with its `source`."""
    batch, lanes = prod(each.size for each in batches), 1
    rest, room = tuple[Any, ...](), None
    if tensor_cores.suits(ctx, x, product):
        tile = tensor_cores.tile_for(product, batch)
        body, together, lanes, rest, room = (
            tensor_cores.multiply,
            THREADS,
            LANES,
            (tile,),
            tile.room,
        )
        across, down = -(-product.columns // tile.columns), -(-product.rows // tile.rows)
        count = batch * across * down * together
    elif product.columns >= FEWEST_TILED_COLUMNS:
        body, together = _tiled, BLOCK
        across, down = -(-product.columns // TILE), -(-product.rows // TILE)
        count = batch * across * down * together
    else:
        body, together, across, down = _direct, 1, product.columns, batch * product.columns
        count = product.rows * down
    (reader, source), ending = left, prepare_epilogue(epilogue, lanes)
    work = Work(product, counters(batches), divisor(across), divisor(down), source)
    arguments = x.dtype, x.dtype, *ending, work, reader, *rest
    return prepare(ctx, body, count, *arguments, together=together, room=room)
