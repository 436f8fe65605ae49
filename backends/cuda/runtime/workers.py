"""Compiling many kernels at once. numba holds a lock while it works, so that takes processes.

They only fill the cache on disk. What one fails at is compiled again by whoever needs it, and the
error is raised there.
"""

import io
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from opreg.backends.cuda import formulas
from opreg.backends.cuda.language.toolchain import compile_without_gpu
from opreg.backends.cuda.runtime.compiler import Job

MOST_WORKERS = 8
FEWEST_JOBS = 3  # for a worker, which takes about as long to start as to compile so many


class _Pickler(pickle.Pickler):
    """An `@inline` function goes by its name, or by its text if it is in no module."""

    def reducer_override(self, value: Any) -> Any:
        if (function := getattr(value, "py_func", None)) is None:
            return NotImplemented
        if text := getattr(function, "text", None):
            return formulas.defined, text
        return resolve_name, (f"{function.__module__}:{function.__qualname__}",)


def compile_together(jobs: Sequence[Job]) -> None:
    """Returns at once if there are too few jobs, or processors, to gain by it."""
    jobs = [job for job in jobs if not job.cached()]
    count = min(len(jobs) // FEWEST_JOBS, len(os.sched_getaffinity(0)), MOST_WORKERS)
    if count > 1:
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(_delegate, (jobs[at::count] for at in range(count))))


def _delegate(jobs: Sequence[Job]) -> None:
    """Not by multiprocessing, which would import the user's main module again."""
    _Pickler(request := io.BytesIO()).dump(jobs)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with suppress(OSError):
        command = [sys.executable, "-P", "-m", __name__]
        subprocess.run(command, input=request.getvalue(), capture_output=True, env=environment)


if __name__ == "__main__":
    for job in pickle.load(sys.stdin.buffer):
        compile_without_gpu(job.capability)
        job.cubin()
