"""Arrays on a GPU, and how other libraries take them."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from math import prod
from sys import getrefcount
from typing import Any

import numpy as np
from cuda.core import Buffer
from cuda.core.utils import StridedMemoryView

from opreg import Layout, bfloat16
from opreg.backends.cuda.runtime.memory import DEFAULT_HANDLES, LEGACY_STREAM, Memory, Stream
from opreg.devices import dlpack
from opreg.layouts import NHWC, PLAIN, Shape, strides_of

DLPACK_CUDA = 2
MOST_KEPT_BYTES = 16 << 10

_PROBE = [object()]
_ONE_HOLDER = getrefcount(_PROBE[0])


class DeviceArray:
    """What a kernel gets: a dense array in C order, aligned to 16 bytes."""

    __slots__ = ("dtype", "memory", "shape")

    def __init__(self, memory: Memory, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.memory, self.shape, self.dtype = memory, shape, dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def data_ptr(self) -> int:
        """Its address, for a kernel that is launched on `ctx.stream`. Triton asks for it."""
        return self.memory.home.allocator.current.stream.claim(DeviceArray, (self,))[0]

    def reshape(self, *shape: Any) -> DeviceArray:
        return DeviceArray(self.memory, self._hollow().reshape(*shape).shape, self.dtype)

    def ravel(self) -> DeviceArray:
        return DeviceArray(self.memory, (self.size,), self.dtype)

    def view(self, dtype: Any) -> DeviceArray:
        """The same bytes as another dtype of the same size."""
        return DeviceArray(self.memory, self.shape, self._hollow().view(dtype).dtype)

    def _hollow(self) -> np.ndarray:
        """A stand-in without memory, on which NumPy checks a change of shape or dtype."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._hand_over(-1)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.memory.address if self.size else 0, False),
            "strides": None,
            "stream": self.memory.home.allocator.current.stream.handle or LEGACY_STREAM,
        }

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if self.dtype == bfloat16:  # which cuda.core takes in, but will not hand out
            return dlpack.export(self, stream=stream, **options)  # type: ignore[arg-type]
        self._hand_over(stream)
        buffer = Buffer.from_handle(self.memory.address, self.nbytes, owner=self)
        view = StridedMemoryView.from_buffer(buffer, self.shape, dtype=self.dtype)
        return view.__dlpack__(stream=-1, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.memory.home.gpu.index

    def _hand_over(self, consumer: int | None) -> None:
        """Order a consumer's stream, -1 if unknown, after our work and before any reuse."""
        allocator = self.memory.home.allocator
        current = allocator.current.stream
        current.host(self.memory)
        if consumer is None or consumer in DEFAULT_HANDLES:
            allocator.default_stream.wait_for(current)
            allocator.default_stream.host(self.memory)
        elif consumer != current.handle:
            self.memory.is_exported = True
            # torch ignores the stream that the array interface names.
            known = allocator.neighbours() if consumer == -1 else [allocator.stream_at(consumer)]
            for stream in known:
                stream.wait_for(current)

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)} on cuda:{self.memory.home.gpu.index})"


def recycler(shape: Shape, dtype: np.dtype[Any]) -> Callable[[Stream], DeviceArray]:
    """What allocates such arrays, for one thread at a time.

    Making and freeing a small one is much of its op's time. So the last is kept, and given out
    again if nothing else holds it or its memory.
    """
    size, kept = prod(shape) * dtype.itemsize, list[Any]([None])

    def array_on(stream: Stream) -> DeviceArray:
        if kept[0] and getrefcount(kept[0]) == _ONE_HOLDER == getrefcount(kept[0].memory):
            memory = kept[0].memory
            if memory.home is stream and not memory.guests and not memory.is_exported:
                return kept[0]
        array = DeviceArray(Memory(stream, stream.take(size), size), shape, dtype)
        if size <= MOST_KEPT_BYTES and not stream.is_recording:
            kept[0] = array
        return array

    return array_on


@lru_cache(1024)
def dense_layout(shape: Shape, strides: Shape | None) -> Layout | None:
    """The layout in which an array with these strides lies without gaps, if there is one."""
    if strides is None:
        return PLAIN
    for layout in (PLAIN, NHWC) if len(shape) == 4 else (PLAIN,):
        steps = zip(shape, strides, strides_of(shape, layout), strict=True)
        if all(size == 1 or given == dense for size, given, dense in steps):
            return layout
    return None
