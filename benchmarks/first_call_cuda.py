"""The first call of a compiled model on a GPU, against inductor's default mode.

Each call is in a new process, which has a few cores to itself. It is cold with empty caches, the
driver's among them, and warm with what that call left there. MODELS narrows the zoo.
"""

import multiprocessing
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import product
from queue import SimpleQueue
from tempfile import TemporaryDirectory

import torch

import opreg
from benchmarks.harness import Row, geometric_mean
from benchmarks.zoo_cuda import placed
from benchmarks.zoo_models import ZOO, build, chosen

BATCH, CORES = 64, 4
CACHES = ("XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
BACKENDS = {"opreg": {"options": {"freeze": True}}, "inductor": {}}


def first_call(name: str, backend: str, cores: list[int], folder: str, **settings: bool) -> float:
    os.sched_setaffinity(0, cores)
    os.environ.update({cache: f"{folder}/{cache}" for cache in CACHES})
    from torch._inductor import config

    torch.set_num_threads(len(cores))
    config.freezing, config.compile_threads = True, len(cores)
    model = build(name).to("cuda", torch.half, memory_format=torch.channels_last)
    inputs = [placed(x) for x in ZOO[name].inputs(BATCH)]
    with torch.no_grad(), opreg.options(**settings):
        want, start = model(*inputs).cpu(), time.perf_counter()
        compiled = torch.compile(model, backend=backend, dynamic=False, **BACKENDS[backend])
        got, seconds = compiled(*inputs).cpu(), time.perf_counter() - start
    likeness = torch.cosine_similarity(got.float().ravel(), want.float().ravel(), 0)
    assert likeness > 0.98, f"{name} by {backend} has a cosine of {likeness}"
    return seconds


def measure() -> Iterator[Row]:
    context, idle = multiprocessing.get_context("forkserver"), SimpleQueue[list[int]]()
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking for a GPU would forbid forks
    context.set_forkserver_preload(["torchvision", "timm", "transformers.modeling_utils"])
    cores = sorted(os.sched_getaffinity(0))
    for at in range(lanes := max(len(cores) // CORES, 1)):
        idle.put(cores[at * CORES : (at + 1) * CORES])

    def in_a_new_process(*arguments: object) -> float:
        with ProcessPoolExecutor(1, context) as process:
            return process.submit(first_call, *arguments).result()

    def cold_and_warm(case: tuple[str, str]) -> list[float]:
        own = idle.get()
        try:
            with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                return [in_a_new_process(*case, own, folder) for _ in range(2)]
        finally:
            idle.put(own)

    cases = list(product(chosen(), BACKENDS))
    with ThreadPoolExecutor(lanes) as pool:
        seconds = dict(zip(cases, pool.map(cold_and_warm, cases), strict=True))
    for at, state in enumerate(("cold", "warm")):
        rows = [
            Row(f"{name}, {state}", "inductor", *(seconds[name, each][at] for each in BACKENDS), 1)
            for name in chosen()
        ]
        yield from (*rows, geometric_mean(f"geometric mean, {state}", rows))
