"""Compiling many kernels at once, while their model is still being planned.

numba holds a lock while it works, so that takes processes. One loads the compiler, and then forks.
They only fill the cache on disk: what they fail at is compiled again by whoever needs it, and the
error is raised there.
"""

import gc
import io
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

import numpy as np

from opreg.backends.cuda import formulas
from opreg.backends.cuda.language import Config, Fixed
from opreg.backends.cuda.language.toolchain import compile_without_gpu
from opreg.backends.cuda.runtime.compiler import Capability, Job
from opreg.backends.cuda.transforms import cast_vector

MOST_WORKERS = 12
FEWEST_JOBS = 6  # fewer are compiled in about the time that the processes take to start
SELDOM = 500_000  # the new objects between collections
IDLE_SECONDS = 60  # after which the kernels were planned for an explanation, and not for a run


class _Pickler(pickle.Pickler):
    """An `@inline` function goes by its name, or by its text if it is in no module."""

    def reducer_override(self, value: Any) -> Any:
        if (function := getattr(value, "py_func", None)) is None:
            return NotImplemented
        if text := getattr(function, "text", None):
            return formulas.defined, text
        return resolve_name, (f"{function.__module__}:{function.__qualname__}",)


class Workers:
    def __init__(self) -> None:
        self._unsent: dict[str, Job] = {}
        self._sent: set[str] = set()
        self._process: Any = None
        self._talking = threading.Lock()

    def expect(self, job: Job) -> None:
        """Begin to compile it soon, if enough others are wanted too."""
        if _processors() == 1 or job.cached():
            return
        with self._talking:
            if job.key not in self._sent:
                self._unsent[job.key] = job
            if self._process and self._process.poll() is not None:
                self._finish()
            if self._process or len(self._unsent) >= FEWEST_JOBS:
                with suppress(OSError):
                    self._send()

    def cubin(self, job: Job) -> bytes:
        with self._talking:
            self._unsent.pop(job.key, None)
            if job.key in self._sent:
                self._finish()
        return job.cubin()

    def _send(self) -> None:
        jobs, self._unsent = self._unsent, {}
        for key, job in jobs.items():
            self._process = self._process or _started(job.capability)
            _Pickler(request := io.BytesIO()).dump(job)
            pickle.dump(request.getvalue(), self._process.stdin)
            self._process.stdin.flush()
            self._sent.add(key)

    def _finish(self) -> None:
        """The end is spelled out, since a fork of this process would hold the pipe open."""
        process, self._process, self._sent = self._process, None, set()
        process.communicate(pickle.dumps(None))


def _processors() -> int:
    return min(len(os.sched_getaffinity(0)), MOST_WORKERS)


def _started(capability: Capability) -> Any:
    """Not by multiprocessing, which would import the user's main module again."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, *map(str, capability)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )


def _serve(capability: Any) -> None:
    gc.disable()
    compile_without_gpu(capability)
    half = np.dtype(np.float16)
    Job(cast_vector, (half, half, Fixed(1)), capability, Config()).ptx()  # loads the compiler
    gc.freeze()  # or a collection would make each fork copy every page
    gc.set_threshold(SELDOM)
    gc.enable()
    signal.signal(signal.SIGALRM, lambda *_: sys.exit())
    with ProcessPoolExecutor(_processors(), multiprocessing.get_context("fork")) as pool:
        while (request := _next_request()) is not None:
            pool.submit(_compile, request)
    os._exit(0)  # its caller waits, and need not for the collector


def _next_request() -> bytes | None:
    signal.alarm(IDLE_SECONDS)
    try:
        return pickle.load(sys.stdin.buffer)
    finally:
        signal.alarm(0)


def _compile(request: bytes) -> None:
    pickle.loads(request).cubin()


if __name__ == "__main__":
    _serve(tuple(map(int, sys.argv[1:])))
