"""Products of 16-bit floats on tensor cores, for factors that are both dense along the depth.

A block copies slices of the depth to shared memory some steps ahead of the one that it multiplies.
Hopper's tensor cores read them there, and on other GPUs each warp first loads its fragments.
"""

from typing import NamedTuple

import numpy as np

from opreg import Context, Spec
from opreg.backends.cuda.epilogues import Ending
from opreg.backends.cuda.language import (
    Config,
    Fixed,
    Formula,
    Pointer,
    inline,
    registers,
    split,
    sync_block,
    unrolled,
)
from opreg.backends.cuda.language.matrices import (
    LANES,
    THREADS,
    WARPS,
    await_copies,
    await_tile_product,
    commit_copies,
    has_tensor_cores,
    has_tile_products,
    load_blocks,
    multiply_fragments,
    publish_copies,
    shuffled,
    stages,
    start_copy,
    start_tile_product,
)
from opreg.backends.cuda.product_form import Product, Work, read_bias
from opreg.backends.cuda.striding import offsets

STEP = 64  # the depth of a slice. Vector `v` of row `r` lies at `v ^ r % 8`, against bank conflicts
AT_ONCE = THREADS * LANES // STEP  # the rows that a block copies together
BUSY_BLOCKS = 128


class Tile(NamedTuple):
    rows: Fixed
    columns: Fixed
    own_rows: Fixed  # of a warp
    own_columns: Fixed
    stages: Fixed
    pending: Fixed  # the stages that are on their way while the next is awaited
    is_hopper: Fixed


def suits(ctx: Context, x: Spec, product: Product) -> bool:
    return (
        has_tensor_cores(ctx)
        and x.dtype.itemsize == ctx.outputs[0].dtype.itemsize == 2
        and product.depth > 0
        and product.right_by_depth == 1
        and product.run % LANES == product.columns % LANES == 0
    )


def _shape(product: Product, batch: int) -> tuple[int, int, int, int]:
    """The rows, columns and stages of a tile, and the blocks that share a multiprocessor."""
    for shape in ((128, 128, 3, 2), (128, 64, 3, 3), (64, 64, 6, 2)):
        rows, columns, *_ = shape
        blocks = batch * -(-product.rows // rows) * -(-product.columns // columns)
        if blocks >= BUSY_BLOCKS and 2 * product.rows > rows and 2 * product.columns > columns:
            break
    return shape


def tile_for(ctx: Context, product: Product, batch: int) -> tuple[Tile, Config]:
    rows, columns, stages, blocks = _shape(product, batch)
    is_hopper = has_tile_products(ctx)
    own_rows = 16 if is_hopper else rows // 4
    own_columns = rows * columns // (8 * own_rows)
    if WARPS == 1:  # in the simulator
        rows, columns = own_rows, own_columns
    tile = rows, columns, own_rows, own_columns, stages, stages - 2, is_hopper
    return Tile(*map(Fixed, tile)), Config(2 * stages * (rows + columns) * STEP, blocks)


@inline
def multiply(
    item: int,
    x: Pointer,
    y: Pointer,
    bias: Pointer,
    ending: Ending,
    finish: Formula,
    work: Work,
    left: Formula,
    tile: Tile,
) -> None:
    rest, across = split(item // THREADS, work.across)
    batch, down = split(rest, work.down)
    x_start, y_start = offsets(batch, work.batches)
    product, thread, lane = work.product, item & (THREADS - 1), item & 31
    factors, corner = (x + x_start, y + y_start), (down * tile.rows, across * tile.columns)
    warp_across, warp_down = divmod(thread // 32, tile.rows // tile.own_rows)
    own_row, own_column = warp_down * tile.own_rows, warp_across * tile.own_columns
    size, ahead = (tile.rows + tile.columns) * STEP, tile.stages - 1
    for early in range(ahead):
        _start_slice(
            stages(x) + early * size, factors, corner, early * STEP, thread, work, left, tile
        )
    totals, values, filling, filled = registers(x), registers(x), ahead * size, 0
    first_column = corner[1] + own_column + lane % 4 * LANES
    for part in unrolled(tile.own_columns // 32):
        read_bias(values, bias, batch, first_column + part * 32, LANES, product)
        for r in unrolled(tile.own_rows // 8):
            for at in unrolled(LANES):
                totals[_total(r, part, at, tile)] = values[at]
    for following in range(ahead * STEP, product.depth + ahead * STEP, STEP):
        lefts, rights = stages(x) + filled, stages(x) + (filled + (tile.rows + own_column) * STEP)
        await_copies(tile.pending)
        if tile.is_hopper:
            publish_copies()
        sync_block()
        if tile.is_hopper:
            start_tile_product(totals, lefts + (own_row & -64) * STEP, rights, tile.own_columns)
        _start_slice(stages(x) + filling, factors, corner, following, thread, work, left, tile)
        if tile.is_hopper:
            await_tile_product(totals, tile.own_columns)
        else:
            _multiply_fragments(totals, lefts + own_row * STEP, rights, lane, tile)
        filling, filled = filled, filled + size if filled < ahead * size else 0
    for part in unrolled(tile.own_columns // 32):
        column = first_column + part * 32
        for r in unrolled(tile.own_rows // 8):
            for at in unrolled(LANES):
                values[at] = totals[_total(r, part, at, tile)]
            row = corner[0] + own_row + 8 * r + lane // 4
            place = batch * product.out_by_batch + row * product.out_by_row + column
            finish(values, place, (column < product.columns) & (row < product.rows), ending)


@inline
def _total(row: int, part: int, lane: int, tile: Tile) -> int:
    """Where a thread keeps a lane of its vector in one of its rows and in a part of 32 columns."""
    return row // 2 * tile.own_columns // 2 + part * 16 + lane // 2 * 4 + row % 2 * 2 + lane % 2


@inline
def _start_slice(
    stage: Pointer,
    factors: tuple[Pointer, Pointer],
    corner: tuple[int, int],
    first: int,
    thread: int,
    work: Work,
    left: Formula,
    tile: Tile,
) -> None:
    product, (own, vector) = work.product, divmod(thread, STEP // LANES)
    if first < product.depth:
        k = first + vector * LANES
        for turn in unrolled(tile.rows // AT_ONCE):
            line = turn * AT_ONCE + own
            at, is_real = left(work.source, corner[0] + line, k)
            is_real &= (corner[0] + line < product.rows) & (k < product.depth)
            start_copy(stage + _swizzled(line, vector), factors[0] + at, is_real)
        for turn in unrolled(tile.columns // AT_ONCE):
            line = turn * AT_ONCE + own
            column = corner[1] + shuffled(line)
            is_real = (column < product.columns) & (k < product.depth)
            source = factors[1] + (column * product.right_by_column + k)
            start_copy(stage + (tile.rows * STEP + _swizzled(line, vector)), source, is_real)
    commit_copies()


@inline
def _swizzled(row: int, vector: int) -> int:
    return row * STEP + (vector ^ row & 7) * LANES


@inline
def _multiply_fragments(
    totals: Pointer, lefts: Pointer, rights: Pointer, lane: int, tile: Tile
) -> None:
    left, right = registers(np.uint32(0)), registers(np.uint32(0))
    for step in unrolled(STEP // 16):
        at = _swizzled(lane % 16, 2 * step + lane // 16)
        for r in unrolled(tile.own_rows // 16):
            load_blocks(left + 4 * r, lefts + (r * 16 * STEP + at))
        at = _swizzled(lane // 16 * 8 + lane % 8, 2 * step + lane // 8 % 2)
        for c in unrolled(tile.own_columns // 16):
            load_blocks(right + 4 * c, rights + (c * 16 * STEP + at))
        for c in unrolled(tile.own_columns // 8):
            for r in unrolled(tile.own_rows // 16):
                sums = totals + (r * tile.own_columns // 2 + c * 4)
                multiply_fragments(sums, left + 4 * r, right + 2 * c, lefts)
