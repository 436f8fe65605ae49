"""Products of 16-bit floats on tensor cores, for factors that are both dense along the depth.

A block copies slices of the depth to shared memory some steps ahead of the one that it multiplies.
Hopper's tensor cores read them there, and on other GPUs each warp first loads its fragments.
"""

from math import gcd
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
from opreg.backends.cuda.product_form import PROCESSORS, Product, Work, read_addends
from opreg.backends.cuda.striding import offsets

STEP = 64  # the depth of a slice. Vector `v` of row `r` lies at `v ^ r % 8`, against bank conflicts
# By the columns of a tile of 128 rows: the blocks that share a multiprocessor's registers.
BLOCKS = {128: 2, 96: 2, 64: 3, 32: 4}
ROW_COST = 48  # what a tile's rows cost to load, in columns


class Tile(NamedTuple):
    rows: Fixed
    columns: Fixed
    own_rows: Fixed  # of a warp
    own_columns: Fixed
    stages: Fixed
    pending: Fixed  # the stages that are on their way while the next is awaited
    copied: Fixed  # the elements in one access to a factor
    lanes: Fixed  # and in one to the result
    is_hopper: Fixed


def suits(ctx: Context, x: Spec, product: Product) -> bool:
    return (
        has_tensor_cores(ctx)
        and x.dtype.itemsize == ctx.outputs[0].dtype.itemsize == 2
        and product.depth > 0
        and product.right_by_depth == 1
        and product.run % 2 == 0
    )


def _shape(product: Product, batch: int) -> tuple[int, int, int, int]:
    """The rows, columns and stages of a tile, and the blocks that share a multiprocessor."""
    best = min(BLOCKS, key=lambda columns: -(-product.columns // columns) * (columns + ROW_COST))
    for columns in (best, min(best, 64)):
        if batch * product.tiles(128, columns) >= PROCESSORS * 2 // 3 and product.rows > 64:
            return 128, columns, 3, BLOCKS[columns]
    return 64, 64, 6, 2


def tile_for(ctx: Context, product: Product, batch: int) -> tuple[Tile, Config]:
    rows, columns, stages, blocks = _shape(product, batch)
    is_hopper = has_tile_products(ctx)
    own_rows = 16 if is_hopper or columns % 64 else rows // 4
    own_columns = rows * columns // (8 * own_rows)
    if WARPS == 1:  # in the simulator
        rows, columns = own_rows, own_columns
    accesses = gcd(LANES, product.run), gcd(LANES, product.columns)
    tile = rows, columns, own_rows, own_columns, stages, stages - 2, *accesses, is_hopper
    filled = min(stages, -(-product.depth // STEP))
    return Tile(*map(Fixed, tile)), Config(2 * filled * (rows + columns) * STEP, blocks)


@inline
def multiply(
    item: int,
    x: Pointer,
    y: Pointer,
    bias: Pointer,
    residual: Pointer,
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
    first_row, first_column = corner[0] + own_row + lane // 4, corner[1] + own_column
    own = first_column + lane % 4 * LANES
    for part in unrolled(tile.own_columns // 32):
        for r in unrolled(tile.own_rows // 8):
            for vector in unrolled(LANES // tile.lanes):
                at = vector * tile.lanes
                place = batch, first_row + 8 * r, own + part * 32 + at
                read_addends(values + at, bias, residual, place, tile.lanes, product)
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
        if first_column + part * 32 < product.columns:
            for r in unrolled(tile.own_rows // 8):
                for at in unrolled(LANES):
                    values[at] = totals[_total(r, part, at, tile)]
                for vector in unrolled(LANES // tile.lanes):
                    row, column = first_row + 8 * r, own + part * 32 + vector * tile.lanes
                    at = batch * product.out_by_batch + row * product.out_by_row + column
                    is_real = (column < product.columns) & (row < product.rows)
                    finish(values + vector * tile.lanes, at, is_real, ending)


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
    product, (own, piece) = work.product, divmod(thread, STEP // tile.copied)
    if first < product.depth:
        k, at_once = first + piece * tile.copied, THREADS * tile.copied // STEP
        vector, within = divmod(piece * tile.copied, LANES)
        for turn in unrolled(tile.rows // at_once):
            line = turn * at_once + own
            at, is_real = left(work.source, corner[0] + line, k)
            is_real &= (corner[0] + line < product.rows) & (k < product.depth)
            target = stage + (_swizzled(line, vector) + within)
            start_copy(target, factors[0] + at, tile.copied, is_real)
        for turn in unrolled(tile.columns // at_once):
            line = turn * at_once + own
            column = corner[1] + shuffled(line)
            is_real = (column < product.columns) & (k < product.depth)
            source = factors[1] + (column * product.right_by_column + k)
            target = stage + (tile.rows * STEP + _swizzled(line, vector) + within)
            start_copy(target, source, tile.copied, is_real)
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
