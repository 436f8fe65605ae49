"""Products of 16-bit floats that have too few results to give every multiprocessor a large tile.

A block takes a small one, and its warps share the depth. Nothing is used twice, so fragments come
straight from memory: a sum has no order, and any eight adjacent elements will do as a lane's own.
"""

from typing import NamedTuple

import numpy as np

from opreg.backends.cuda.epilogues import Ending
from opreg.backends.cuda.language import (
    ZEROS,
    Config,
    Fixed,
    Formula,
    Pointer,
    fetch,
    fill,
    inline,
    put,
    registers,
    split,
    sync_block,
    unrolled,
)
from opreg.backends.cuda.language.matrices import (
    LANES,
    THREADS,
    WARPS,
    multiply_fragments,
    pairs,
    stages,
)
from opreg.backends.cuda.product_form import PROCESSORS, Product, Work, read_addends
from opreg.backends.cuda.striding import offsets

STEP = 4 * LANES  # the depth that one load of a warp covers
PITCH = 40  # of the warps' sums in shared memory, padded against bank conflicts


class Tile(NamedTuple):
    rows: Fixed
    columns: Fixed
    loads: Fixed  # of each row and column, that a thread has in flight


def _shape(product: Product, batch: int) -> tuple[int, int, int]:
    """The smallest tile that leaves no block waiting for a multiprocessor."""
    for shape in ((16, 16, 4), (32, 16, 3), (32, 32, 2)):
        if product.rows <= shape[0] == 16 or product.tiles(*shape[:2]) * batch <= PROCESSORS:
            break
    return shape


def tile_for(product: Product, batch: int) -> tuple[Tile, Config]:
    tile = Tile(*map(Fixed, _shape(product, batch)))
    return tile, Config(4 * WARPS * tile.rows * PITCH, blocks=2)


@inline
def multiply_in_parts(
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
    corner, turns = (down * tile.rows, across * tile.columns), tile.rows * tile.columns // THREADS
    results, totals, room = registers(x), registers(x), stages(registers(x))
    own_row, own_column = divmod(thread, tile.columns)
    for turn in unrolled(turns):
        row = corner[0] + own_row + turn * THREADS // tile.columns
        place = batch, row, corner[1] + own_column
        read_addends(results + turn, bias, residual, place, 1, product)
    fill(totals, tile.rows * tile.columns // 32, 0)
    words, lines = registers(np.uint32(0)), (tile.rows + tile.columns) // 8
    for first in range(thread // 32 * STEP, product.depth, tile.loads * WARPS * STEP):
        for load in unrolled(tile.loads):
            k, into = first + load * WARPS * STEP + lane % 4 * LANES, words + load * lines * 4
            for r in unrolled(tile.rows // 8):
                row = corner[0] + 8 * r + lane // 4
                at, is_real = left(work.source, row, k)
                is_real &= (row < product.rows) & (k < product.depth)
                fetch(into + 4 * r, pairs(x + (x_start + at)), 4, is_real, ZEROS)
            for c in unrolled(tile.columns // 8):
                column = corner[1] + 8 * c + lane // 4
                source = y + (y_start + column * product.right_by_column + k)
                is_real = (column < product.columns) & (k < product.depth)
                fetch(into + (tile.rows // 2 + 4 * c), pairs(source), 4, is_real, ZEROS)
        for load in unrolled(tile.loads):
            _multiply(totals, words + load * lines * 4, x, tile)
    own = room + ((thread // 32 * tile.rows + lane // 4) * PITCH + lane % 4 * 2)
    for r in unrolled(tile.rows // 8):
        for c in unrolled(tile.columns // 8):
            sums = totals + (r // 2 * tile.columns // 2 + c * 4 + r % 2 * 2)
            put(own + 8 * (r * PITCH + c), sums, 2)
    sync_block()
    for turn in unrolled(turns):
        line = own_row + turn * THREADS // tile.columns
        for warp in unrolled(WARPS):
            results[turn] += room[(warp * tile.rows + line) * PITCH + own_column]
        row, column = corner[0] + line, corner[1] + own_column
        at = batch * product.out_by_batch + row * product.out_by_row + column
        finish(results + turn, at, (row < product.rows) & (column < product.columns), ending)


@inline
def _multiply(totals: Pointer, words: Pointer, example: Pointer, tile: Tile) -> None:
    """`words` holds a vector for each eight rows, and then one for each eight columns."""
    left = registers(words)
    for half in unrolled(2):
        for r in unrolled(tile.rows // 16):
            for block in unrolled(4):
                left[block] = words[8 * r + block % 2 * 4 + 2 * half + block // 2]
            for c in unrolled(tile.columns // 8):
                right = words + (tile.rows // 2 + 4 * c + 2 * half)
                multiply_fragments(totals + (r * tile.columns // 2 + c * 4), left, right, example)
