"""Timing candidates in turn, so that a machine's drift falls on all of them alike."""

from collections.abc import Callable, Iterable, Sequence
from math import ceil
from time import perf_counter

from opreg.devices.core import Device

ROUND_SECONDS = 0.003
WARM_UP_SECONDS = 0.01  # outlasts the spinning of the last candidate's OpenMP threads
HOPELESS = 5  # times the best, after which a candidate is not timed again


def best_times(
    candidates: Sequence[Callable[[], object]], devices: Iterable[Device], rounds: int = 5
) -> list[float]:
    """Each candidate's seconds per call, in its best round."""
    devices = set(devices)

    def run(candidate: Callable[[], object], calls: int) -> float:
        start = perf_counter()
        for _ in range(calls):
            candidate()
        for device in devices:
            device.synchronize()
        return (perf_counter() - start) / calls

    times = [min(run(candidate, 1), run(candidate, 1)) for candidate in candidates]
    for _ in range(rounds):
        for at, candidate in enumerate(candidates):
            if times[at] < max(HOPELESS * min(times), ROUND_SECONDS):
                run(candidate, ceil(WARM_UP_SECONDS / times[at]))
                times[at] = min(times[at], run(candidate, ceil(ROUND_SECONDS / times[at])))
    return times
