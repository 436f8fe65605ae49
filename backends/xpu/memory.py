"""The books of the chip's two memories, global and L3, and of the copies to and from the host."""

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from opreg import OutOfMemoryError


@dataclass
class Statistics:
    """What the device holds now, and what it has done since `reset_statistics()`."""

    bytes_in_use: int = 0
    peak_bytes: int = 0
    l3_bytes_in_use: int = 0
    l3_peak_bytes: int = 0
    spills: int = 0  # scratch arrays that found no room in L3 and went to global memory
    spilled_bytes: int = 0
    bytes_copied_in: int = 0
    bytes_copied_out: int = 0


_books = Statistics()
# Re-entrant, since the garbage collector may release an array in the middle of an entry.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def statistics() -> Statistics:
    """A snapshot of the device's counters, which all threads and registries share."""
    with _lock:
        return replace(_books)


def reset_statistics() -> None:
    """Zero the counts of spills and copies, and lower the peaks to what is in use."""
    with _lock:
        _books.peak_bytes, _books.l3_peak_bytes = _books.bytes_in_use, _books.l3_bytes_in_use
        _books.spills = _books.spilled_bytes = 0
        _books.bytes_copied_in = _books.bytes_copied_out = 0


def count_copy(*, inward: int = 0, outward: int = 0) -> None:
    with _lock:
        _books.bytes_copied_in += inward
        _books.bytes_copied_out += outward


class Block:
    """Reserved bytes. They go back on `release()`, or else with the last reference."""

    def __init__(self, size: int, in_l3: bool) -> None:
        self._size, self._in_l3 = size, in_l3
        self._enter(size)

    def release(self) -> None:
        size, self._size = self._size, 0
        self._enter(-size)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():  # by then this module's names may be gone
            self.release()

    def _enter(self, change: int) -> None:
        with _lock:
            if self._in_l3:
                _books.l3_bytes_in_use += change
                _books.l3_peak_bytes = max(_books.l3_peak_bytes, _books.l3_bytes_in_use)
            else:
                _books.bytes_in_use += change
                _books.peak_bytes = max(_books.peak_bytes, _books.bytes_in_use)


def reserve(size: int, capacity: int) -> Block:
    """A block of global memory."""
    with _lock:
        if size and _books.bytes_in_use + size > capacity:
            raise OutOfMemoryError(
                f"the xpu is out of memory: {size:,} bytes were asked for, and "
                f"{_books.bytes_in_use:,} of {capacity:,} are in use; drop some tensors, "
                "or raise backends.xpu.options.memory_bytes"
            )
        return Block(size, in_l3=False)


def reserve_scratch(size: int, capacity: int, l3_capacity: int) -> Block:
    """A block of L3 if there is room for it, else one of global memory."""
    with _lock:
        if not size or _books.l3_bytes_in_use + size <= l3_capacity:
            return Block(size, in_l3=True)
        block = reserve(size, capacity)
        _books.spills += 1
        _books.spilled_bytes += size
        return block
