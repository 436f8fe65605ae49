"""The part of the kernel language that is for tensor cores. `compiled_matrices` describes it."""

from typing import TYPE_CHECKING, Any

from opreg import Context
from opreg.backends.cuda.language import BLOCK
from opreg.backends.cuda.language.toolchain import SIMULATED

if SIMULATED and not TYPE_CHECKING:
    from opreg.backends.cuda.language import simulated_matrices as primitives
else:
    from opreg.backends.cuda.language import compiled_matrices as primitives

stages, start_copy = primitives.stages, primitives.start_copy
commit_copies, await_copies = primitives.commit_copies, primitives.await_copies
load_blocks, load_transposed_blocks = primitives.load_blocks, primitives.load_transposed_blocks
multiply_fragments = primitives.multiply_fragments
pairs, take_pair = primitives.pairs, primitives.take_pair

THREADS = max(BLOCK, 32)  # of a block: even simulated, a fragment takes a warp of 32
WARPS = THREADS // 32
LANES = 8  # the elements in a vector, and in a row of a block


def has_tensor_cores(ctx: Context) -> bool:
    device: Any = ctx.device
    return device.capability >= (8, 0)
