"""The primitives of the kernel language, for numba's simulator. `compiled` describes each.

They are stricter than a GPU: an access out of bounds or out of alignment raises.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from opreg.backends.cuda.language.arguments import REGISTERS, Divisor
from opreg.dtypes import bfloat16, sum_dtype
from opreg.op import erf, erfc

BLOCK, WARP = 4, 2  # every simulated thread is a Python thread, so there are few

unrolled, stepping = range, range


def held(value: Any) -> Any:
    return value if isinstance(value, Pointer) else int(value)


class Block:
    """What some threads share."""

    def __init__(self, threads: int, shared_bytes: int) -> None:
        self.threads, self.stages = threads, np.full(shared_bytes, -1, np.int8)
        self._kept: dict[Any, Any] = {}
        self._barriers: list[threading.Barrier] = []
        self._making, self._has_failed = threading.Lock(), False

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        with self._making:
            if key not in self._kept:
                self._kept[key] = make()
            return self._kept[key]

    def exchange(self, value: Any, rank: int, size: int) -> list[Any]:
        """Wait for the `size` adjacent threads that `rank` is among, and give all their values."""
        size = min(size, self.threads)
        if size == 1:
            return [value]
        offered, agreed, barrier = self.once((size, rank // size), lambda: self._meeting(size))
        offered[rank % size] = value
        barrier.wait()
        return agreed[0]

    def _meeting(self, size: int) -> Any:
        offered, agreed = [None] * size, list[Any]([None])
        barrier = threading.Barrier(size, lambda: agreed.__setitem__(0, list(offered)))
        self._barriers.append(barrier)
        if self._has_failed:
            barrier.abort()
        return offered, agreed, barrier

    def abort(self) -> None:
        with self._making:
            self._has_failed = True
            for barrier in self._barriers:
                barrier.abort()


class Cluster(Block):
    """The threads of one launch, which stand for each of its clusters in turn."""

    def __init__(self, blocks: int, threads: int, shared_bytes: int) -> None:
        super().__init__(blocks * threads, 0)
        self.blocks = [Block(threads, shared_bytes) for _ in range(blocks)]

    def run(self, kernel: Any, rank: int, count: int, arguments: tuple[Any, ...]) -> None:
        block, this.rank = divmod(rank, self.blocks[0].threads)
        this.cluster, this.block, this.rank_in_cluster = self, self.blocks[block], rank
        try:
            for item in range(rank, count, self.threads):
                this.copies = [[]]
                kernel(item, *arguments)
                sync_cluster()
        except threading.BrokenBarrierError:
            pass  # the thread that failed says why
        except BaseException:
            for each in (self, *self.blocks):
                each.abort()
            raise


this = threading.local()  # a thread's `cluster` and `block`, its ranks, and its groups of `copies`


def inline(function: Any) -> Any:
    return function


class Pointer:
    def __init__(self, elements: np.ndarray, offset: int = 0) -> None:
        self.elements, self.offset = elements, offset
        self.value = sum_dtype(elements.dtype).type

    def __add__(self, offset: int) -> Pointer:
        return Pointer(self.elements, self.offset + offset)

    def __getitem__(self, index: int) -> Any:
        return self.value(self.elements[self._checked(index)])

    def __setitem__(self, index: int, value: Any) -> None:
        self.elements[self._checked(index)] = np.asarray(value).astype(self.elements.dtype)

    def run(self, count: int) -> np.ndarray:
        return self.elements[self._checked(0) : self._checked(count - 1) + 1]

    def vector(self, count: int) -> np.ndarray:
        if self.offset % count or count * self.elements.itemsize > 16:
            raise IndexError(f"no one access moves {count} elements from element {self.offset}")
        return self.run(count)

    def _checked(self, index: int) -> int:
        if not 0 <= self.offset + index < len(self.elements):
            raise IndexError(f"element {self.offset + index} of {len(self.elements)}")
        return self.offset + index


def _value_type(example: Any) -> Any:
    return example.value if isinstance(example, Pointer) else np.dtype(type(example)).type


def like(example: Any, number: Any) -> Any:
    return np.asarray(number).astype(_value_type(example))[()]


def bits(pointer: Pointer) -> Pointer:
    return Pointer(pointer.elements.view(f"u{pointer.elements.itemsize}"), pointer.offset)


def registers(example: Any) -> Pointer:
    return Pointer(np.empty(REGISTERS, _value_type(example)))


def shared(example: Any, count: int) -> Pointer:
    kind = _value_type(example)
    return Pointer(this.block.once((kind, count), lambda: np.empty(count, kind)))


def fetch(values: Pointer, source: Pointer, count: int, wanted: bool, blank: int) -> None:
    if wanted:
        source.vector(min(count, 16 // source.elements.itemsize))
        values.run(count)[:] = source.run(count)
    else:
        size = count * source.elements.itemsize
        values.run(count)[:] = np.full(size, blank, np.int8).view(source.elements.dtype)


def put(target: Pointer, values: Pointer, count: int) -> None:
    target.vector(count)[:] = values.run(count)


def put_if(target: Pointer, values: Pointer, count: int, wanted: bool) -> None:
    if wanted:
        put(target, values, count)


def inside(index: int, size: int) -> bool:
    return 0 <= index < size


def quotient(number: Any, by: Divisor) -> int:
    return 2 * int(number) * by.magic >> 64 + by.shift


def shuffle(value: Any, rank: int, team: int) -> Any:
    values = this.block.exchange(value, this.rank, team)
    return values[rank % len(values)]


def sync_block() -> None:
    this.block.exchange(None, this.rank, this.block.threads)


def _of_the_cluster(value: Any) -> list[Any]:
    return this.cluster.exchange(value, this.rank_in_cluster, this.cluster.threads)


def sync_cluster() -> None:
    _of_the_cluster(None)


def in_block(room: Pointer, block: int) -> Pointer:
    return _of_the_cluster(room)[block * this.block.threads + this.rank]


def sync_warp() -> None:
    this.block.exchange(None, this.rank, WARP)


_IN_NUMPY = (
    *("floor", "ceil", "rint", "trunc", "sqrt", "copysign", "fmod", "fmax"),
    *("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "arctan", "tanh"),
)
MATHS: dict[str, Any] = {name: getattr(np, name) for name in _IN_NUMPY} | {
    "power": np.float_power,  # of scalars, np.power takes a root for 0.5
    "erf": erf,
    "erfc": erfc,
    "quotient": lambda x, y: (x - np.fmod(x, y)) // y,
    "quick_exp": np.exp,
    "quick_maximum": np.maximum,
    "quick_minimum": np.minimum,
    "quick_erfc": erfc,
    "quick_divide": np.divide,
    "rough_divide": np.divide,
    "float16": lambda x: np.float32(x.astype(np.float16)),
    "bfloat16": lambda x: np.float32(x.astype(bfloat16)),
}
