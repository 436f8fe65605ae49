"""The primitives of `compiled_matrices`, for the simulator. A copy lands when it is awaited."""

from functools import partial
from typing import Any

import numpy as np

from opreg.backends.cuda.language.simulated import Pointer, this

_THREADS = 32


def _of_the_warp(values: np.ndarray) -> np.ndarray:
    return np.array(this.block.exchange(values.copy(), this.rank, _THREADS))


def stages(example: Pointer) -> Pointer:
    return Pointer(this.block.stages.view(example.elements.dtype))


def start_copy(stage: Pointer, source: Pointer, count: int, wanted: bool) -> None:
    stage.vector(count)[:] = np.nan
    this.copies[-1].append((stage.vector(count), source.vector(count) if wanted else 0))


def commit_copies() -> None:
    this.copies.append([])


def await_copies(pending: int) -> None:
    while len(this.copies) > pending + 1:
        for target, source in this.copies.pop(0):
            target[:] = source


def _load(words: Pointer, blocks: np.ndarray) -> None:
    words.run(4)[:] = blocks.reshape(4, _THREADS, 2)[:, this.rank % _THREADS].ravel().view("u4")


def load_blocks(words: Pointer, row: Pointer) -> None:
    _load(words, _of_the_warp(row.vector(8)))


def load_transposed_blocks(words: Pointer, row: Pointer) -> None:
    _load(words, _of_the_warp(row.vector(8)).reshape(4, 8, 8).mT)


def _multiply(across: int, totals: Pointer, left: Pointer, right: Pointer, like: Pointer) -> None:
    words = _of_the_warp(np.concatenate([left.run(2 * across), right.run(across)])).T.copy()
    blocks = words.view(like.elements.dtype).astype(np.float32).reshape(-1, 8, 8)
    group, member = divmod(this.rank % _THREADS, 4)
    rows, columns = blocks[: 2 * across, group], blocks[2 * across :, 2 * member : 2 * member + 2]
    totals.run(4)[:] += (rows.reshape(across, 2, 8) @ columns.mT).sum(0).ravel()


multiply_fragments, multiply_half_fragments = partial(_multiply, 2), partial(_multiply, 1)


def pairs(pointer: Pointer) -> Pointer:
    if pointer.offset % 2:
        raise IndexError(f"no word begins at element {pointer.offset}")
    elements = pointer.elements[: len(pointer.elements) // 2 * 2]
    return Pointer(elements.view(np.uint32), pointer.offset // 2)


def paired(first: Any, second: Any, half: int) -> Any:
    return first >> 16 * half & 0xFFFF | second >> 16 * half << 16


def take_pair(values: Pointer, example: Pointer) -> Any:
    rounded = values.run(2).astype(example.elements.dtype)
    values.run(2)[:] -= rounded.astype(np.float32)
    return rounded.view(np.uint32)[0]


def publish_copies() -> None:
    pass


def _tile_rows(tile: Pointer, rows: np.ndarray) -> np.ndarray:
    if tile.offset % 512:
        raise IndexError(f"no tile begins at element {tile.offset}")
    vectors = tile.run(64 * (rows.max() + 1)).reshape(-1, 8, 8)
    return vectors[rows[:, None], np.arange(8) ^ rows[:, None] % 8].reshape(-1, 64).astype("f")


def start_tile_product(totals: Pointer, left: Pointer, right: Pointer, columns: int) -> None:
    warp, (group, member) = this.rank // _THREADS % 4, divmod(this.rank % _THREADS, 4)
    own = _tile_rows(left, 16 * warp + np.array([group, group + 8]))
    others = _tile_rows(right, np.arange(columns).reshape(-1, 4, 2)[:, member].ravel())
    totals.run(columns // 2)[:] += (own @ others.reshape(-1, 2, 64).mT).ravel()


def await_tile_product(totals: Pointer, columns: int) -> None:
    pass
