"""Products of 16-bit floats on tensor cores, for factors that are both dense along the depth.

A block copies slices of the depth to shared memory some steps ahead of the one that it multiplies.
The columns are shuffled on the way, so that each thread ends up with whole vectors of results.
"""

from typing import NamedTuple

import numpy as np

from opreg import Context, Spec
from opreg.backends.cuda.epilogues import Ending
from opreg.backends.cuda.language import (
    Fixed,
    Formula,
    Pointer,
    Room,
    fill,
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
    commit_copies,
    has_tensor_cores,
    load_blocks,
    multiply_fragments,
    stages,
    start_copy,
)
from opreg.backends.cuda.product_form import Product, Work
from opreg.backends.cuda.striding import offsets

WARPS_ACROSS = min(WARPS, 2)
WARPS_DOWN = WARPS // WARPS_ACROSS
BUSY_BLOCKS = 128


class Tile(NamedTuple):
    down: Fixed  # a warp's rows, in units of 16
    across: Fixed  # its columns, in units of 32
    step: Fixed  # along the depth
    stages: Fixed
    pending: Fixed  # the stages that are on their way while one is multiplied

    @property
    def rows(self) -> int:
        return 16 * self.down * WARPS_DOWN

    @property
    def columns(self) -> int:
        return 32 * self.across * WARPS_ACROSS

    @property
    def room(self) -> Room:
        return Room(2 * self.stages * (self.rows + self.columns) * (self.step + LANES), 2)


def _tile(down: int, across: int, step: int, stages: int) -> Tile:
    return Tile(*map(Fixed, (down, across, step, stages, stages - 2)))


TILES = _tile(2, 2, 32, 4), _tile(2, 1, 64, 3), _tile(1, 1, 64, 4)


def suits(ctx: Context, x: Spec, product: Product) -> bool:
    return (
        has_tensor_cores(ctx)
        and x.dtype.itemsize == ctx.outputs[0].dtype.itemsize == 2
        and product.depth > 0
        and product.right_by_depth == 1
        and product.run % LANES == product.columns % LANES == 0
    )


def tile_for(product: Product, batch: int) -> Tile:
    """The largest that the product fills, and that leaves a GPU enough blocks."""
    for tile in TILES:
        blocks = batch * -(-product.rows // tile.rows) * -(-product.columns // tile.columns)
        if (
            blocks >= BUSY_BLOCKS
            and 2 * product.rows > tile.rows
            and 2 * product.columns > tile.columns
        ):
            break
    return tile


@inline
def multiply(
    item: int,
    x: Pointer,
    y: Pointer,
    ending: Ending,
    finish: Formula,
    work: Work,
    left: Formula,
    tile: Tile,
) -> None:
    rest, across = split(item // THREADS, work.across)
    batch, down = split(rest, work.down)
    x_start, y_start = offsets(batch, work.batches)
    product, thread, lane, pitch = work.product, item & (THREADS - 1), item & 31, tile.step + LANES
    rows, columns = 16 * tile.down * WARPS_DOWN, 32 * tile.across * WARPS_ACROSS
    copied, along = divmod(thread, tile.step // LANES)
    at_once, size = THREADS * LANES // tile.step, (rows + columns) * pitch
    own_row = thread // 32 // WARPS_ACROSS * 16 * tile.down
    own_column = thread // 32 % WARPS_ACROSS * 32 * tile.across
    lefts = stages(x) + ((own_row + lane % 16) * pitch + lane // 16 * 8)
    rights = stages(x) + (
        (rows + own_column + lane // 16 * 8 + lane % 8) * pitch + lane // 8 % 2 * 8
    )
    totals, filling, filled = registers(x), 0, size
    fill(totals, tile.down * tile.across * 16, 0)
    ahead = (tile.stages - 1) * tile.step
    for first in range(0, product.depth + ahead, tile.step):
        await_copies(tile.pending)
        sync_block()
        if first < product.depth:
            k, stage = first + along * LANES, stages(x) + (filling + copied * pitch + along * LANES)
            for turn in unrolled(rows // at_once):
                row = down * rows + turn * at_once + copied
                at, is_real = left(work.source, row, k)
                is_real &= (row < product.rows) & (k < product.depth)
                start_copy(stage + turn * at_once * pitch, x + (x_start + at), is_real)
            for turn in unrolled(columns // at_once):
                line = turn * at_once + copied
                column = across * columns + (line & -31) + (line & 6) * 4 + (line & 24) // 4
                is_real = (column < product.columns) & (k < product.depth)
                source = y + (y_start + column * product.right_by_column + k)
                start_copy(stage + (rows + turn * at_once) * pitch, source, is_real)
        commit_copies()
        if first >= ahead:
            _multiply_stage(totals, lefts + filled, rights + filled, tile)
        filling, filled = filled, filled + size if filled < (tile.stages - 1) * size else 0
    values = registers(x)
    for part in unrolled(tile.across):
        column = across * columns + own_column + part * 32 + lane % 4 * LANES
        for r in unrolled(2 * tile.down):
            sums = totals + ((r // 2 * tile.across + part) * 16 + r % 2 * 2)
            for at in unrolled(LANES):
                values[at] = sums[at // 2 * 4 + at % 2]
            row = down * rows + own_row + 8 * r + lane // 4
            place = batch * product.out_by_batch + row * product.out_by_row + column
            finish(values, place, (column < product.columns) & (row < product.rows), ending)


@inline
def _multiply_stage(totals: Pointer, lefts: Pointer, rights: Pointer, tile: Tile) -> None:
    pitch, left, right = tile.step + LANES, registers(np.uint32(0)), registers(np.uint32(0))
    for step in unrolled(tile.step // 16):
        for r in unrolled(tile.down):
            load_blocks(left + 4 * r, lefts + (r * 16 * pitch + step * 16))
        for c in unrolled(2 * tile.across):
            load_blocks(right + 4 * c, rights + (c * 16 * pitch + step * 16))
        for c in unrolled(4 * tile.across):
            for r in unrolled(tile.down):
                sums = totals + (r * 4 * tile.across + c) * 4
                multiply_fragments(sums, left + 4 * r, right + 2 * c, lefts)
