"""Aligned host arrays whose memory is recycled.

malloc returns a large block to the system as soon as it is freed, so every layer of a model would
fault in fresh pages. A freed array's block waits here instead, for the next array that it suits.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from typing import Any

import numpy as np

from opreg.errors import OutOfMemoryError

ALIGNMENT = 64
MIN_BYTES = 32 * 1024  # malloc is good at smaller ones
MAX_IDLE_BLOCKS = 16
MAX_IDLE_BYTES = 256 * 1024**2
MAX_SLACK = 2  # how many times larger than an array its block may be
SIZE_BITS = 3  # the leading bits of a block's size, after which it has only zeros


class Block(np.ndarray):
    """Being of another type, it keeps NumPy from making it the `base` of an array's views.

    So each view holds the array itself, and the array's death means that the memory is unused.
    """

    start: int
    capacity: int


# Oldest first. Single dict operations are atomic, and a lock could deadlock in a finaliser.
_idle: dict[int, Block] = {}
_lent: dict[int, tuple[weakref.ref[np.ndarray], Block]] = {}
_is_lasting = ContextVar("is_lasting", default=False)


@contextmanager
def lasting() -> Iterator[None]:
    """For arrays that will be kept: they get blocks of their own size, and leave the idle ones."""
    token = _is_lasting.set(True)
    try:
        yield
    finally:
        _is_lasting.reset(token)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    size = prod(shape) * np.dtype(dtype).itemsize
    if size < MIN_BYTES:
        return np.empty(shape, dtype)
    if _is_lasting.get():
        block = _new_block(size)
        return np.ndarray(shape, dtype, block, block.start)
    block = _take(size)
    array = np.ndarray(shape, dtype, block, block.start)
    watch = weakref.ref(array, _recycle)
    _lent[id(watch)] = watch, block
    return array


def reserve(size: int) -> Callable[[int, tuple[int, ...], np.dtype[Any]], np.ndarray]:
    block = _new_block(size)
    return lambda offset, shape, dtype: np.ndarray(shape, dtype, block, block.start + offset)


def _take(size: int) -> Block:
    for key, block in reversed(_idle.copy().items()):  # the newest is likeliest to be in cache
        if size <= block.capacity <= size * MAX_SLACK and _idle.pop(key, None) is not None:
            return block
    step = 1 << size.bit_length() - SIZE_BITS  # so that an array which keeps growing seldom moves
    return _new_block(-(-size // step) * step)


def _new_block(size: int) -> Block:
    try:
        block = Block(size + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise OutOfMemoryError(f"the host has no room for an array of {size} bytes") from None
    block.start, block.capacity = -block.ctypes.data % ALIGNMENT, size
    return block


def _recycle(watch: weakref.ref[np.ndarray]) -> None:
    _, block = _lent.pop(id(watch))
    if block.capacity > MAX_IDLE_BYTES:
        return
    _idle[id(block)] = block
    if len(_idle) > MAX_IDLE_BLOCKS or block.capacity > MAX_IDLE_BYTES // MAX_IDLE_BLOCKS:
        _trim()


def _trim() -> None:
    waiting = _idle.copy()
    count, size = len(waiting), sum([each.capacity for each in waiting.values()])
    for key, oldest in waiting.items():
        if count <= MAX_IDLE_BLOCKS and size <= MAX_IDLE_BYTES:
            break
        _idle.pop(key, None)
        count, size = count - 1, size - oldest.capacity
