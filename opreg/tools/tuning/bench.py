"""`bench`: the time of every kernel that accepts a call."""

from collections.abc import Sequence
from typing import Any

from opreg.devices.core import Spec
from opreg.dispatching.plan import Plan
from opreg.layouts import PLAIN
from opreg.tables import duration, render
from opreg.tensors.operands import specs_of
from opreg.tools.tuning.autotuning import Autotuner, Timing


class Timings(list[Timing]):
    """Fastest first, conversions included. Kernels with a problem come last."""

    def __repr__(self) -> str:
        rows = [
            (t.label, duration(t.time), duration(t.time_with_conversions), _verdict(t))
            for t in self
        ]
        table = render(("kernel (* is selected)", "alone", "with conversions", "result"), rows)
        return "\n".join((table, *(f"{t.kernel}: {t.problem}" for t in self if t.problem)))


def _verdict(timing: Timing) -> str:
    if not timing.problem:
        return "matches"
    return "failed" if timing.time == float("inf") else "differs"


def bench(default: Plan, operands: Sequence[Any], backend: str | None, name: str | None) -> Timings:
    """Conversions take the inputs to the kernel, and the results to the first input's form."""
    tuner = Autotuner(default, operands)
    first = next(filter(None, specs_of(tuner.operands)))
    _, results = tuner.checks[0]
    forms = [
        Spec(result.shape, result.dtype, device=first.device).in_layout(
            first.layout if first.layout.fits(result.ndim) else PLAIN
        )
        for result in results
    ]
    kernels = default.planner.scope().all_kernels(default.call.op.key, backend)
    timings = tuner.measure([k for k in kernels if name in (None, k.name)], forms, also_alone=True)
    return Timings(sorted(timings, key=lambda t: (bool(t.problem), t.time_with_conversions)))
