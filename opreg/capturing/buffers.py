"""The memory that one replay after another runs in."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np

from opreg.devices.core import HOST, Array, Device


class Lease:
    """Stands in for an allocator, and hands out a planned buffer once per run of its kernel."""

    def __init__(self, buffer: Array, device: Device) -> None:
        self.buffer, self.device, self.is_free = buffer, device, False

    def __call__(self, shape: Any, dtype: Any) -> Array:
        was_free, self.is_free = self.is_free, False
        return self.buffer if was_free else self.device.empty(shape, dtype)


class Arena:
    """A program's planned buffers, and scratch memory that its kernels take turns at."""

    def __init__(self) -> None:
        self._buffers: dict[int, Array] = {}
        self._blocks: dict[int, np.ndarray] = {}

    def add(self, buffer: Array) -> None:
        self._buffers[id(buffer)] = buffer

    def holds(self, array: Array) -> bool:
        return id(array) in self._buffers

    def scratch(self) -> Callable[[int], np.ndarray]:
        """An allocator for one kernel, whose blocks of bytes are the next kernel's too."""
        turns = count()

        def take(size: int) -> np.ndarray:
            turn = next(turns)
            if turn not in self._blocks or len(self._blocks[turn]) < size:
                self._blocks[turn] = HOST.empty((size,), np.dtype(np.uint8))
            return self._blocks[turn][:size]

        return take
