"""A pool of threads for work that releases the GIL.

numba's own threading layers will not do: one aborts a forked child, another aborts when two threads
enter it, and choosing between them is a setting of the whole process.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from queue import SimpleQueue
from typing import Any

import numba
import numpy as np

from opreg.backends.cpu.numba_internals import numba_threads
from opreg.backends.host.elementwise import SILENT
from opreg.codegen import Pool

_IS_SIZED_BY_NUMBA = "NUMBA_NUM_THREADS" in os.environ


def _pool_size() -> int:
    """numba's default is the CPUs that we may run on."""
    size, openmp = numba.config.NUMBA_NUM_THREADS, os.getenv("OMP_NUM_THREADS", "").split(",")[0]
    return size if _IS_SIZED_BY_NUMBA or not openmp.isdecimal() else min(int(openmp) or size, size)


THREADS = _pool_size()

# Waking a thread takes about as long as going through this many elements.
MIN_WORK_PER_THREAD = 1 << 17

_RANGES_PER_THREAD = 2


class _Job:
    """Ranges that any thread may take. The caller takes them too, so it never waits for a helper
    that has not begun."""

    def __init__(self, function: Callable[[int, int], Any], count: int, parts: int) -> None:
        self._function = function
        self._ranges = iter(list(pairwise(count * part // parts for part in range(parts + 1))))
        self._parts = parts
        self._outcomes: SimpleQueue[Any] = SimpleQueue()

    def work(self) -> None:
        for start, stop in self._ranges:
            try:
                self._outcomes.put(self._function(start, stop))
            except Exception as error:
                self._outcomes.put(error)

    def finish(self) -> list[Any]:
        self.work()
        outcomes = [self._outcomes.get() for _ in range(self._parts)]
        del self._function  # a helper may hold the job for longer than its arrays should live
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes


class _Pool:
    def __init__(self) -> None:
        self.forget_threads()

    def forget_threads(self) -> None:
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._vacancies = iter(range(1, THREADS))

    def offer(self, job: _Job, helpers: int) -> None:
        for number in self._vacancies:
            with suppress(RuntimeError):  # at shutdown, or out of threads: the caller does it all
                threading.Thread(target=self._serve, name=f"opreg-{number}", daemon=True).start()
        for _ in range(helpers - self._jobs.qsize()):
            self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get().work()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget_threads)


def allowed_threads() -> int:
    """How many of the pool's threads a call may use now, the caller included."""
    limits = [THREADS, numba_threads() or THREADS]
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    if torch_threads and not _IS_SIZED_BY_NUMBA:
        limits.append(torch_threads())
    return min(limits)


def for_ranges(function: Callable[[int, int], Any], count: int, work: int) -> list[Any]:
    """Call `function(start, stop)` on ranges that cover `count` tasks; the results have no order.

    `work` is the number of elements that all tasks together go through.
    """
    threads = min(count, work // MIN_WORK_PER_THREAD)
    if threads < 2 or (threads := min(threads, allowed_threads())) < 2:
        return [function(0, count)]
    job = _Job(function, count, min(count, threads * _RANGES_PER_THREAD))
    _pool.offer(job, threads - 1)
    return job.finish()


def for_slices(function: Callable[..., Any], out: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
    """Call NumPy's `function(*inputs, out)` in slices. It must work element by element."""
    if out.size < 2 * MIN_WORK_PER_THREAD:
        SILENT.copy().run(function, *inputs, out)
        return out
    axis = int(np.argmax(np.minimum(out.shape, THREADS * _RANGES_PER_THREAD)))
    arrays = [*(np.broadcast_to(array, out.shape) for array in inputs), out]

    def run(start: int, stop: int) -> None:
        index = (*[slice(None)] * axis, slice(start, stop))
        SILENT.copy().run(function, *(array[index] for array in arrays))

    for_ranges(run, out.shape[axis], out.size)
    return out


POOL = Pool(for_ranges, least_work=2 * MIN_WORK_PER_THREAD)  # for generated code
