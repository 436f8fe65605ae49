"""The part of the kernel language that is for tensor cores. `compiled_matrices` describes it."""

from typing import TYPE_CHECKING, Any

from opreg import Context
from opreg.backends.cuda.language import BLOCK, inline
from opreg.backends.cuda.language.toolchain import SIMULATED

if SIMULATED and not TYPE_CHECKING:
    from opreg.backends.cuda.language import simulated_matrices as primitives
else:
    from opreg.backends.cuda.language import compiled_matrices as primitives

stages, start_copy = primitives.stages, primitives.start_copy
commit_copies, await_copies = primitives.commit_copies, primitives.await_copies
load_blocks, load_transposed_blocks = primitives.load_blocks, primitives.load_transposed_blocks
multiply_fragments = primitives.multiply_fragments
multiply_half_fragments = primitives.multiply_half_fragments
start_tile_product, await_tile_product = (
    primitives.start_tile_product,
    primitives.await_tile_product,
)
publish_copies = primitives.publish_copies
pairs, paired, take_pair = primitives.pairs, primitives.paired, primitives.take_pair

THREADS = max(BLOCK, 32)  # of a block: even simulated, a fragment takes a warp of 32
WARPS = THREADS // 32
LANES = 8  # the elements in a vector, and in a row of a block


def has_tensor_cores(ctx: Context) -> bool:
    device: Any = ctx.device
    return device.capability >= (8, 0)


def has_tile_products(ctx: Context) -> bool:
    device: Any = ctx.device
    return device.capability == (9, 0)


@inline
def shuffled(line: int) -> int:
    """Which row of a right factor to stage as `line`, so that a thread's totals are adjacent.

    Of each 32 columns of the product, lane `4 * g + t` then holds the eight from `8 * t` on.
    """
    return (line & -31) + (line & 6) * 4 + (line & 24) // 4
