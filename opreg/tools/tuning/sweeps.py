"""One op's `bench` at several sizes, as a curve for each kernel."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from opreg.tools.tuning.autotuning import Timing

Sweep = Mapping[int, Sequence[Timing]]  # by size


def curves(sweep: Sweep) -> dict[str, dict[int, float]]:
    found: dict[str, dict[int, float]] = defaultdict(dict)
    for size in sorted(sweep):
        for timing in sweep[size]:
            label = f"{timing.kernel}{' differs' if timing.problem else ''}"
            found[label][size] = timing.time_with_conversions
    return found


def draw(sweep: Sweep, axes: Any) -> None:
    for style, (name, times) in zip(cycle(("o-", "s--", "^:")), curves(sweep).items()):
        axes.loglog(list(times), list(times.values()), style, label=literal(name))
    axes.set_xticks(list(sweep), map(str, sweep))
    axes.set_xticks([], minor=True)
    axes.set(xlabel="N", ylabel="seconds per call, with conversions")


def literal(name: str) -> str:
    """Matplotlib reads mathematics between dollars, and hides a label that begins with `_`."""
    return " " + name.replace("$", r"\$")
