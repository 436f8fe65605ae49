"""How many threads OpenMP gives the calling thread.

A primitive divides its work and its scratchpad by the count that OpenMP reports when it is created.
Run by fewer threads it leaves work undone, and run by more it overruns the scratchpad.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PAUSE_HARD = 2


class Threads:
    """Those of a build without OpenMP, whose number no setting changes."""

    def granted(self) -> int:
        """The threads that a parallel region can have, if it begins here and now."""
        return os.cpu_count() or 1

    def assured(self) -> int:
        """`granted()`, or 0 if OpenMP's settings say otherwise and must be `pinned` first."""
        return 1

    @contextmanager
    def pinned(self) -> Iterator[None]:
        yield


class OpenMpThreads(Threads):
    def __init__(self, path: str) -> None:
        # As the loader does, prefer a runtime that the whole process sees, such as a preloaded one.
        process = ctypes.PyDLL(None)  # these calls are too short to repay releasing the GIL
        self._omp = omp = process if hasattr(process, "omp_in_parallel") else ctypes.PyDLL(path)
        self._asked, self._is_dynamic = omp.omp_get_max_threads, omp.omp_get_dynamic
        self._is_nested = omp.omp_in_parallel
        self._limit: int = omp.omp_get_thread_limit() if omp.omp_get_max_active_levels() else 1
        self._thread = _FollowingTorch(self._asked)
        if pause := getattr(omp, "omp_pause_resource_all", None):
            # A child would wait for ever on OpenMP threads that only its parent has.
            os.register_at_fork(before=lambda: pause(_PAUSE_HARD))

    def granted(self) -> int:
        return 1 if self._is_nested() else min(self._thread.asked(), self._limit)

    def assured(self) -> int:
        asked = self._thread.asked()
        if asked > 1 and (asked > self._limit or self._is_dynamic() or self._is_nested()):
            return 0
        return asked

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Inside, OpenMP reports exactly what it grants. Other threads are not affected."""
        omp, granted = self._omp, self.granted()
        asked, is_dynamic = self._asked(), self._is_dynamic()
        try:
            omp.omp_set_num_threads(granted)
            omp.omp_set_dynamic(0)
            yield
        finally:
            omp.omp_set_num_threads(asked)
            omp.omp_set_dynamic(is_dynamic)


class _FollowingTorch(threading.local):
    """OpenMP keeps a count for each thread, and torch sets a new thread's only when asked."""

    def __init__(self, asked: Callable[[], int]) -> None:
        self.asked = asked
        if apply_count := getattr(sys.modules.get("torch"), "get_num_threads", None):
            apply_count()
