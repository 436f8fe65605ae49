"""Host memory in which a kernel reports a fault, so that looking for one costs no copy."""

import ctypes
from typing import Any

from cuda.bindings import driver as cu

from opreg.backends.cuda import faults
from opreg.backends.cuda.runtime.arrays import DeviceArray
from opreg.backends.cuda.runtime.memory import Allocator, Lent


class _Mapped(Lent):
    """No stream owns it, so none has to wait for another on its account."""

    __slots__ = ()

    @property
    def guests(self) -> Any:
        return self.home.allocator.streams

    @guests.setter
    def guests(self, streams: Any) -> None:
        pass

    def __del__(self) -> None:  # type: ignore[override]
        """Freeing it would wait for the whole GPU."""


class Report:
    """The same `words` on the host and as an `array` on the GPU."""

    def __init__(self, allocator: Allocator) -> None:
        kind = ctypes.c_int64 * faults.WORDS
        address = int(allocator.gpu.call(cu.cuMemAllocHost, ctypes.sizeof(kind)))
        self.words: Any = kind.from_address(address)
        self.words[0] = 0
        memory = _Mapped(allocator.default_stream, address, None)
        self.array = DeviceArray(memory, (faults.WORDS,), faults.REPORT)
