"""Timing work that runs asynchronously on a GPU."""

import statistics
import time
from collections.abc import Callable

import torch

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
