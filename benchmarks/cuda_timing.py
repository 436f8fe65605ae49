"""Timing work that runs asynchronously on a GPU."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver

import opreg
from benchmarks.harness import Timer

ROUNDS, CALLS = 5, 5
HEAD_START = 2_000_000  # cycles for which the GPU waits, so that it never waits for the host


def gpu_seconds(**contenders: Callable[[], object]) -> dict[str, float]:
    """Each contender's median time on the GPU, between events, in rounds taken in turn."""
    times: dict[str, list[float]] = {who: [] for who in contenders}
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(ROUNDS):
        for who, call in contenders.items():
            call()
            torch.cuda._sleep(HEAD_START)
            start.record()
            for _ in range(CALLS):
                call()
            end.record()
            end.synchronize()
            times[who].append(start.elapsed_time(end) / 1e3 / CALLS)
    return {who: statistics.median(each) for who, each in times.items()}


def graph_seconds(ours: Callable[[], object], theirs: Callable[[], object]) -> tuple[float, float]:
    """The time of a call of opreg's and of one of torch's, each within a CUDA graph."""

    def repeat(call: Callable[[], object]) -> None:
        for _ in range(CALLS):
            call()

    device, graph = opreg.tensor((), device="cuda").device, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        repeat(theirs)
    seconds = gpu_seconds(ours=device.record(lambda: repeat(ours)), theirs=graph.replay)
    return seconds["ours"] / CALLS, seconds["theirs"] / CALLS


def copy_bandwidth() -> float:
    """In bytes read and written a second."""
    source, target = torch.randn(2, 1 << 28, device="cuda")
    return 2 * source.nbytes / gpu_seconds(copy=lambda: target.copy_(source))["copy"]


def host_timer(call: Callable[[], object], calls: int = 2000) -> Timer:
    """Wall time per call, up to the end of the last call's work."""
    call()

    def run_round() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    return run_round


def _our_pool(attribute: str) -> tuple[Any, Any]:
    pool = opreg.tensor((), device="cuda").device.gpu.pool
    return pool, getattr(driver.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{attribute}")


def memory_in_use() -> int:
    """The bytes that torch and opreg hold, without the blocks that lie idle."""
    gc.collect()
    opreg.tensor((), device="cuda").device.current.stream.free_spares()
    torch.cuda.synchronize()
    _, ours = driver.cuMemPoolGetAttribute(*_our_pool("USED_MEM_CURRENT"))
    return torch.cuda.memory_allocated() + int(ours)


def peak_memory(call: Callable[[], object]) -> int:
    """The most that they hold during a call."""
    memory_in_use()
    torch.cuda.reset_peak_memory_stats()
    driver.cuMemPoolSetAttribute(*_our_pool("USED_MEM_HIGH"), driver.cuuint64_t(0))
    call()
    highs = (_our_pool(name) for name in ("USED_MEM_HIGH", "USED_MEM_CURRENT"))
    ours = max(int(driver.cuMemPoolGetAttribute(*each)[1]) for each in highs)
    return torch.cuda.max_memory_allocated() + ours
