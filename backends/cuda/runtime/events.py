"""Timing work on the GPU without waiting for it."""

from cuda.bindings import driver as cu

from opreg.backends.cuda.runtime.graphs import Captive
from opreg.backends.cuda.runtime.memory import Allocator
from opreg.devices import Event

_AT_ONCE = int(cu.CUevent_record_flags.CU_EVENT_RECORD_DEFAULT)
# Without this flag, an event that is recorded in a capture orders the graph's nodes and is not one.
_AS_A_NODE = int(cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)


class TimedEvent(Event):
    def __init__(self, allocator: Allocator) -> None:
        self._gpu, self._current = allocator.gpu, allocator.current
        self._handle = self._gpu.call(cu.cuEventCreate, int(cu.CUevent_flags.CU_EVENT_DEFAULT))
        self._gpu.destroy_with(self, cu.cuEventDestroy, self._handle)

    def record(self) -> None:
        stream = self._current.stream
        stream.claim(self, ())
        flags = _AS_A_NODE if isinstance(stream, Captive) else _AT_ONCE
        self._gpu.call(cu.cuEventRecordWithFlags, self._handle, stream.native, flags)

    def since(self, earlier: "TimedEvent") -> float:
        self._gpu.call(cu.cuEventSynchronize, self._handle)
        return self._gpu.call(cu.cuEventElapsedTime, earlier._handle, self._handle) / 1e3
