"""Timing contenders in turn, since only ratios within one run can be trusted."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

Timer = Callable[[], float]  # runs one round and returns its seconds per call

# Long enough for the last contender's worker threads to stop spinning.
SETTLE_SECONDS = 0.03


@dataclass(frozen=True)
class Row:
    """`ours` and `theirs` are costs, so the ratio is above 1 where we win."""

    case: str
    peer: str
    ours: float
    theirs: float
    target: float | None = None  # the least ratio that we aim for
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        return f"{'met' if self.ratio >= self.target else 'MISSED'} ({self.target:.2f})"


def timer(call: Callable[[], object], round_seconds: float = 0.05) -> Timer:
    """Warm `call` up. Each round then repeats it for about `round_seconds`."""
    call()

    def run_round() -> float:
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < round_seconds:
            call()
            calls += 1
        return elapsed / calls

    return run_round


def interleave(timers: Mapping[str, Timer], rounds: int = 15) -> dict[str, float]:
    """Each contender's best round: a shared machine only ever adds time."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, run_round in timers.items():
            time.sleep(SETTLE_SECONDS)
            times[name].append(run_round())
    return {name: min(each) for name, each in times.items()}


def race(
    case: str,
    ours: Callable[[], object],
    theirs: Callable[[], object],
    peer: str = "torch",
    target: float | None = None,
) -> Row:
    times = interleave({"ours": timer(ours), "theirs": timer(theirs)})
    return Row(case, peer, times["ours"], times["theirs"], target)


def geometric_mean(case: str, rows: Iterable[Row], target: float | None = None) -> Row:
    rows = list(rows)
    ours = statistics.geometric_mean(row.ours for row in rows)
    theirs = statistics.geometric_mean(row.theirs for row in rows)
    return Row(case, rows[0].peer, ours, theirs, target, rows[0].unit)
