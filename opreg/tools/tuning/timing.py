"""Timing rivals in turn, so that a machine's drift falls on all of them alike."""

from collections.abc import Callable, Iterable, Sequence
from math import ceil
from time import perf_counter

from opreg.devices.core import Device

ROUND_SECONDS = 0.003
WARM_UP_SECONDS = 0.01  # outlasts the spinning of the last rival's OpenMP threads
HOPELESS = 5  # times the best, after which a rival is not timed again


def best_times(
    rivals: Sequence[Callable[[], object]], devices: Iterable[Device], rounds: int = 5
) -> list[float]:
    """Each rival's seconds per call, in its best round."""
    devices = set(devices)

    def run(rival: Callable[[], object], calls: int) -> float:
        start = perf_counter()
        for _ in range(calls):
            rival()
        for device in devices:
            device.synchronize()
        return (perf_counter() - start) / calls

    times = [min(run(rival, 1), run(rival, 1)) for rival in rivals]
    for _ in range(rounds):
        for at, rival in enumerate(rivals):
            if times[at] < max(HOPELESS * min(times), ROUND_SECONDS):
                run(rival, ceil(WARM_UP_SECONDS / times[at]))
                times[at] = min(times[at], run(rival, ceil(ROUND_SECONDS / times[at])))
    return times
