"""The host, with parallel layout transforms and casts."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from opreg import Layout, Spec
from opreg.backends.cpu.precision import convert
from opreg.backends.cpu.threads import POOL, allowed_threads
from opreg.backends.host.reorder import ReorderingHost

Step = Callable[[np.ndarray], np.ndarray]


class CpuDevice(ReorderingHost):
    threads = POOL

    @property
    def thread_count(self) -> int:
        return allowed_threads()

    def prepare_cast(self, spec: Spec, dtype: np.dtype[Any]) -> Step:
        return lambda array: convert(array, self.empty(array.shape, dtype))


CPU = CpuDevice()


@lru_cache(256)
def packer(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    order: tuple[int, ...],
    blocks: tuple[tuple[int, int], ...] = (),
) -> Step:
    """A step for `ctx.derived`: read an array as `shape`, and give it another order and blocks.

    Equal arguments give the same function, so plans for several image sizes share a packed filter.
    """
    return CPU.prepare_reorder(Spec(shape, dtype), Layout("packed", order, blocks))
