"""The device: arrays that only kernels can read, and counted copies for everyone else."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from math import prod
from typing import Any, NoReturn, overload

import numpy as np

from opreg import Context, Device, InvalidTypeError, KernelResultError, Layout, Spec
from opreg.backends.xpu import memory

FLOATS = ("float32", "float16")
DTYPES = (*FLOATS, "int8", "int16", "int32", "int64")

Shape = tuple[int, ...]
Step = Callable[["XpuArray"], "XpuArray"]
Allocate = Callable[[Shape, Any], np.ndarray]


class XpuArray:
    """A handle on device memory. It holds its block for as long as it, or a view of it, lives."""

    __slots__ = ("_block", "_cells", "dtype", "shape")

    def __init__(self, cells: np.ndarray, block: memory.Block) -> None:
        self._cells, self._block = cells, block
        self.shape, self.dtype = cells.shape, cells.dtype

    def reshape(self, shape: Shape) -> XpuArray:
        return XpuArray(self._cells.reshape(shape), self._block)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise InvalidTypeError("the host cannot read xpu memory; copy it with device.copy_out")

    def __repr__(self) -> str:
        return f"XpuArray({self.dtype}{list(self.shape)})"


@overload
def on_chip(array: XpuArray) -> np.ndarray: ...
@overload
def on_chip(array: XpuArray | None) -> np.ndarray | None: ...


def on_chip(array: XpuArray | None) -> np.ndarray | None:
    """The memory behind a handle, as the chip's cores see it. For kernels alone."""
    return None if array is None else array._cells


class XpuDevice(Device):
    """The one chip, under one configuration's limits. Instances share `memory`'s books."""

    def __init__(self, name: str, capacity: int, l3_capacity: int) -> None:
        self.capacity, self.l3_capacity = capacity, l3_capacity

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> XpuArray:
        block = memory.reserve(prod(shape) * dtype.itemsize, self.capacity)
        return XpuArray(np.empty(shape, dtype), block)

    def store(self, values: np.ndarray, dtype: np.dtype[Any] | None = None) -> XpuArray:
        """A new array with values that were computed on the chip, so no copy is counted."""
        array = self.empty(values.shape, dtype or values.dtype)
        with np.errstate(all="ignore"):
            on_chip(array)[...] = values
        return array

    @contextmanager
    def scratch(self) -> Iterator[Allocate]:
        """An allocator of L3 memory, whose arrays are freed when the block ends, come what may."""
        with ExitStack() as releases:

            def allocate(shape: Shape, dtype: Any) -> np.ndarray:
                size = prod(shape) * np.dtype(dtype).itemsize
                block = memory.reserve_scratch(size, self.capacity, self.l3_capacity)
                releases.callback(block.release)
                return np.empty(shape, dtype)

            yield allocate

    def copy_in(self, host: np.ndarray) -> XpuArray:
        array = self.store(host)
        memory.count_copy(inward=host.nbytes)
        return array

    def copy_out(self, array: XpuArray) -> np.ndarray:
        host = on_chip(array).copy()
        memory.count_copy(outward=host.nbytes)
        return host

    def prepare_copy(self, spec: Spec) -> Step:
        return self.prepare_cast(spec, spec.dtype)

    def prepare_cast(self, spec: Spec, dtype: np.dtype[Any]) -> Step:
        return lambda array: self.store(on_chip(array), dtype)

    def prepare_reorder(self, spec: Spec, layout: Layout) -> Step:
        return lambda array: self.store(layout.pack(spec.layout.unpack(on_chip(array), spec.shape)))

    def prepare_lane_clearing(self, spec: Spec) -> Step:
        indices = spec.layout.spare_lanes(spec.shape)

        def clear(array: XpuArray) -> XpuArray:
            for index in indices:
                on_chip(array)[index] = 0
            return array

        return clear

    def adopt(self, result: Any, inputs: list[Any]) -> XpuArray:
        if not isinstance(result, XpuArray):
            raise KernelResultError(
                f"expected an xpu kernel to return device memory, got a {type(result).__name__}; "
                "allocate it with ctx.output(), ctx.empty() or ctx.device.copy_in()"
            )
        if any(isinstance(given, XpuArray) and given._block is result._block for given in inputs):
            return self.store(on_chip(result))
        return result


class XpuContext(Context):
    """For annotations: the context of an xpu kernel has an `XpuDevice`."""

    device: XpuDevice


@lru_cache(16)
def xpu_device(capacity: int, l3_capacity: int) -> XpuDevice:
    """One instance for each pair of limits, so that what was prepared for it is found again."""
    return XpuDevice("xpu", capacity, l3_capacity)
