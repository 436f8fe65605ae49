"""Compiled functions, and calls of them."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial, wraps
from typing import Any

import numpy as np

from opreg.codegen.code import Code
from opreg.codegen.machine import bare_ffi, ffi, load
from opreg.codegen.threads import Threads

_SIGNATURE = ffi.typeof("void (*)(void *, int64_t, int64_t, void **)")
_POINTERS, _BYTES, _ADDRESS = map(ffi.typeof, ("void *[]", "char[]", "intptr_t"))
_from_buffer = bare_ffi.from_buffer


def generated(write: Callable[..., None]) -> Callable[..., "Function"]:
    """Turns `write(code, *constants)` into a function from hashable constants to a `Function`."""

    @lru_cache(2048)
    @wraps(write)
    def compiled(*constants: Any, **named: Any) -> Function:
        write(code := Code(), *constants, **named)
        return Function(code)

    return compiled


class Function:
    """In C, `void entry(void *numbers, int64_t start, int64_t stop, void **arrays)`."""

    def __init__(self, code: Code) -> None:
        self.entry, self.array_count = load(code.finish(), _SIGNATURE), code.array_count
        self.takes_more_arrays = code.takes_more_arrays
        self.pack = struct.Struct("".join(code.number_formats)).pack

    def prepare(self, threads: Threads, tasks: int, work: int, *numbers: Any) -> "Launch":
        """`work` is roughly the elements that all tasks go through; it decides about threads."""
        return Launch(self, threads, tasks, work, bare_ffi.new(_BYTES, self.pack(*numbers)))


class Launch:
    """A function with its numbers. It takes C-contiguous arrays, and trusts their sizes."""

    __slots__ = ("_function", "_numbers", "_run", "_tasks", "_threads", "_work")

    def __init__(
        self, function: Function, threads: Threads, tasks: int, work: int, numbers: Any
    ) -> None:
        self._function, self._numbers = function, numbers
        self._threads, self._tasks, self._work = threads, tasks, work
        self._run = threads.runner(function.entry, numbers, tasks, work)

    def __call__(self, *arrays: np.ndarray) -> None:
        """Do all tasks, with the GIL released. Several threads may call at once."""
        is_usual = len(arrays) == self._function.array_count
        self._run([*map(_from_buffer, arrays)] if is_usual else self._buffers(arrays))

    def bound(self, *arrays: np.ndarray) -> Callable[[], Any]:
        """The same call, at the least cost each time: what `for_replay` returns."""
        buffers = self._buffers(arrays)
        call: Any = partial(self._run, pointers := ffi.new(_POINTERS, buffers))
        is_shared = self._threads.shares(self._tasks, self._work)
        call.job = self._function.entry, self._numbers, pointers, self._tasks, is_shared
        call.join, call.keeps_alive = getattr(self._threads, "join", None), (self, buffers)
        return call

    @contextmanager
    def by_address(self, *arrays: np.ndarray) -> Iterator[tuple[int, int, int]]:
        """For compiled callers: where the function's `entry`, `numbers` and `arrays` are."""
        buffers = self._buffers(arrays)
        parts = self._function.entry, self._numbers, ffi.new(_POINTERS, buffers)
        entry, numbers, pointers = (int(ffi.cast(_ADDRESS, part)) for part in parts)
        yield entry, numbers, pointers

    def _buffers(self, arrays: tuple[Any, ...]) -> list[Any]:
        if len(arrays) != self._function.array_count and not self._function.takes_more_arrays:
            raise TypeError(f"expected {self._function.array_count} arrays, got {len(arrays)}")
        return [*map(_from_buffer, arrays)]
