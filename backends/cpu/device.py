"""The host, with parallel layout transforms and casts."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from opreg import HostDevice, Layout, Spec
from opreg.backends.cpu import reorder
from opreg.backends.cpu.precision import convert
from opreg.layouts import PLAIN

Step = Callable[[np.ndarray], np.ndarray]


class CpuDevice(HostDevice):
    def prepare_reorder(self, spec: Spec, layout: Layout) -> Step:
        if not reorder.blocks_nest(spec.layout, layout):
            unpack = self.prepare_reorder(spec, PLAIN)
            pack = self.prepare_reorder(spec.in_layout(PLAIN), layout)
            return lambda array: pack(unpack(array))
        copy, shape = reorder.prepare_copy(spec, layout), layout.physical_shape(spec.shape)
        spare_lanes = layout.spare_lanes(spec.shape)

        def step(array: np.ndarray) -> np.ndarray:
            out = self.empty(shape, array.dtype)
            for index in spare_lanes:
                out[index] = 0
            return copy(array, out)

        return step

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
