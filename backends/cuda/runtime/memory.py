"""Stream-ordered memory.

Memory belongs to the stream that it was allocated on, its home. Another stream that uses it is a
guest: it first waits for the home, and the home waits for it before the memory is used again.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol

from cuda import core
from cuda.bindings import driver as cu

from opreg import OutOfMemoryError
from opreg.backends.cuda.language import VECTOR_BYTES
from opreg.backends.cuda.runtime import neighbours
from opreg.backends.cuda.runtime.driver import CudaError, Gpu
from opreg.cache import cached_property

# A stream recycles blocks itself, many times quicker than the driver's pool. It keeps up to one
# part in SPARE_SHARE of the GPU's memory, in up to SPARE_SIZES sizes.
SPARE_SHARE, SPARE_SIZES = 32, 256

LEGACY_STREAM = 1  # how the exchange protocols spell the handle 0
# The handle 2 names another stream in each thread. The legacy stream is ordered with them all.
DEFAULT_HANDLES = (0, LEGACY_STREAM, 2)
MOST_EXPORTED = 4096  # blocks that await one synchronisation together
_NO_TIMING = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING


class _Current(threading.local):
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        stream.gpu.adopt_thread()


class Allocator:
    """A GPU's pool, each thread's current stream, and memory that cannot be freed just yet."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.exported: deque[int] = deque()  # ours, which others may still be reading
        self.exported_bytes = 0
        self.borrowed: deque[tuple[Any, Any]] = deque()  # others', until an event of ours
        self.streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self.spare_limit = gpu.memory_bytes // SPARE_SHARE
        self.default_stream = Stream(self, 0)
        self.current = _Current(self.default_stream)

    def allocate(self, size: int, stream: Stream) -> int:
        self.settle()
        request = (cu.cuMemAllocFromPoolAsync, max(size, 1), self.gpu.pool, stream.native)
        with suppress(OutOfMemoryError):
            return int(self.gpu.call(*request))
        stream.free_spares()
        for each in list(self.streams):
            each.abandon_spares()
        self._free_exported()
        self.gpu.call(cu.cuMemPoolTrimTo, self.gpu.pool, 0)
        try:
            return int(self.gpu.call(*request))
        except OutOfMemoryError:
            self.gpu.call(cu.cuMemPoolTrimTo, self.gpu.pool, 0)  # what the attempt had reserved
            free, total = self.gpu.call(cu.cuMemGetInfo)
            raise OutOfMemoryError(
                f"cuda:{self.gpu.index} is out of memory: {size / 2**30:.2f} GiB were asked for, "
                f"and {free / 2**30:.2f} of {total / 2**30:.2f} GiB are free"
            ) from None

    def free_later(self, address: int, size: int) -> None:
        """After the next wait for the whole GPU."""
        self.exported.append(address)
        self.exported_bytes += size

    def settle(self) -> None:
        """Let go of what no longer has to wait."""
        for event, owner in _drained(self.borrowed, len(self.borrowed)):
            if self.gpu.call(_is_pending, event):
                self.borrowed.appendleft((event, owner))
                break
            cu.cuEventDestroy(event)
        if self.exported_bytes > self.spare_limit or len(self.exported) > MOST_EXPORTED:
            self._free_exported()

    def _free_exported(self) -> None:
        """Wait for the whole GPU. That would break any graph being recorded, so it is rare."""
        if self.gpu.recordings or self.stream_at(neighbours.capture_stream()).is_captured():
            return
        addresses, self.exported_bytes = list(_drained(self.exported, len(self.exported))), 0
        self.gpu.call(cu.cuCtxSynchronize)
        for address in addresses:
            self.gpu.call(cu.cuMemFreeAsync, address, 0)
        self.default_stream.synchronize()

    def stream_at(self, handle: int) -> Stream:
        """Another library's stream, for use while that is known to live."""
        return self.default_stream if handle in DEFAULT_HANDLES else Stream(self, handle)

    def neighbours(self, *handles: int) -> list[Stream]:
        """These streams, and those on which torch and CuPy would queue this thread's next work."""
        return list(map(self.stream_at, {*handles, *neighbours.current_streams(self.gpu.index)}))


def _is_pending(event: Any) -> tuple[int, bool]:
    return 0, cu.cuEventQuery(event)[0] == cu.CUresult.CUDA_ERROR_NOT_READY


def _drained(queue: deque[Any], count: int) -> Any:
    with suppress(IndexError):  # another thread may be draining it too
        for _ in range(count):
            yield queue.popleft()


class Resident(Protocol):
    """An array, as a stream sees it."""

    @property
    def memory(self) -> Memory: ...


class Stream:
    """A CUDA stream, kept alive by `owner`, and the blocks that were freed in its order."""

    is_recording = False

    def __init__(self, allocator: Allocator, handle: int, owner: Any = None) -> None:
        self.allocator, self.gpu, self.owner = allocator, allocator.gpu, owner
        self.handle, self.native = handle, cu.CUstream(handle)
        self.spares: dict[int, list[int]] = {}
        self.spare_bytes = 0
        allocator.streams.add(self)

    @cached_property
    def public(self) -> Any:
        """This stream as numba and cuda.core take it."""
        return core.Stream.from_handle(self.handle)

    def take(self, size: int) -> int:
        try:
            address = self.spares[size].pop()
        except LookupError:
            return self.allocate(size)
        self.spare_bytes -= size
        return address

    def allocate(self, size: int) -> int:
        return self.allocator.allocate(size, self)

    def give_back(self, address: int, size: int) -> None:
        limit = self.allocator.spare_limit
        if self.spare_bytes + size > limit or len(self.spares) > SPARE_SIZES:
            if size > limit // 2:
                self.gpu.call(cu.cuMemFreeAsync, address, self.native)
                return
            self.free_spares()
        self.spares.setdefault(size, []).append(address)
        self.spare_bytes += size

    def _spares_drained(self) -> Iterator[tuple[int, int]]:
        spares, self.spares, self.spare_bytes = self.spares, {}, 0
        for size, addresses in list(spares.items()):
            with suppress(IndexError):
                while True:
                    yield addresses.pop(), size

    def free_spares(self) -> None:
        for address, _ in self._spares_drained():
            self.gpu.call(cu.cuMemFreeAsync, address, self.native)

    def abandon_spares(self) -> None:
        """Without using the handle, since the driver crashes on one that has been destroyed."""
        for block in self._spares_drained():
            self.allocator.free_later(*block)

    def claim(self, user: object, arrays: Sequence[Resident | None]) -> list[int]:
        """The addresses of arrays that `user`, a kernel or a plan, will use on this stream."""
        addresses = []
        for array in arrays:
            if array is None:
                addresses.append(0)
                continue
            memory = array.memory
            if memory.home is not self:
                self.host(memory)
            addresses.append(memory.address)
        return addresses

    def host(self, memory: Memory) -> None:
        """Make this stream a guest of `memory`."""
        if memory.home is not self and self not in memory.guests:
            self.wait_for(memory.home)
            memory.guests += (self,)

    def mark(self) -> Any:
        """A new event, which follows the work queued so far."""
        event = self.gpu.call(cu.cuEventCreate, _NO_TIMING)
        self.gpu.call(cu.cuEventRecord, event, self.native)
        return event

    def is_captured(self) -> bool:
        """Whether another library is recording a graph on this stream."""
        return bool(self.handle and self.gpu.call(cu.cuStreamIsCapturing, self.native))

    def wait_for(self, other: Stream) -> None:
        """An event would break a capture, and the work before one has ended when it begins."""
        if other.handle != self.handle and not (self.is_captured() or other.is_captured()):
            event = other.mark()
            self.gpu.call(cu.cuStreamWaitEvent, self.native, event, 0)
            cu.cuEventDestroy(event)

    def synchronize(self) -> None:
        self.gpu.call(cu.cuStreamSynchronize, self.native)
        self.allocator.settle()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.abandon_spares()


class Memory:
    """A block of ours, which goes back to its home with the last array on it."""

    __slots__ = ("address", "guests", "home", "is_exported", "size")

    def __init__(self, home: Stream, address: int, size: int) -> None:
        self.home, self.address, self.size = home, address, size
        self.guests: tuple[Stream, ...] = ()
        self.is_exported = False  # to a stream that we can neither name nor keep alive

    def release(self) -> None:
        if self.is_exported and type(self.home) is Stream:
            self.home.allocator.free_later(self.address, self.size)
        else:
            self.home.give_back(self.address, self.size)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if is_finalizing():
            return
        try:
            for guest in self.guests:
                self.home.wait_for(guest)
            self.release()
        except CudaError:  # the context is lost, as in a forked child, and the block with it
            pass


class Lent(Memory):
    """Another library's memory, which that library reuses only in the order of `home`.

    Its address is rounded down to a whole vector, and the array starts `lead` bytes later.
    """

    __slots__ = ("lead", "owner")

    def __init__(self, home: Stream, address: int, owner: Any) -> None:
        self.lead, self.owner = address % VECTOR_BYTES, owner
        super().__init__(home, address - self.lead, 0)

    def release(self) -> None:
        """Letting go of the owner is enough."""


class Borrowed(Lent):
    """Memory whose owner might write or reuse it at once, on the streams `writers` or others."""

    __slots__ = ("writers",)

    def __init__(self, home: Stream, address: int, owner: Any, writers: Sequence[int]) -> None:
        super().__init__(home, address, owner)
        self.writers = writers

    def release(self) -> None:
        home = self.home
        for stream in home.allocator.neighbours(*self.writers):
            stream.wait_for(home)
        if not home.is_captured():
            home.allocator.borrowed.append((home.mark(), self.owner))
