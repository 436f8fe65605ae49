"""The first call of ResNet-50 on a GPU under `exhaustive_search`, with empty caches."""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from tempfile import TemporaryDirectory

from benchmarks.first_call_cuda import first_call
from benchmarks.harness import Row


def measure() -> Iterator[Row]:
    cores, context = sorted(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as process:
        call = process.submit(
            first_call, "ResNet-50", "opreg", cores, folder, exhaustive_search=True
        )
        yield Row("ResNet-50", "a minute", call.result(), 60, 1)
