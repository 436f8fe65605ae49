"""`bench`: the time of every kernel that accepts a call."""

from collections.abc import Sequence
from typing import Any

from opreg.layouts import PLAIN
from opreg.plan import Plan, outputs_of
from opreg.tables import duration, render
from opreg.tuning.contest import Contest, Timing


class Timings(list[Timing]):
    """Fastest first, conversions included. Kernels with a problem come last."""

    def __repr__(self) -> str:
        rows = [
            (
                *(timing.kernel.name, timing.kernel.backend, timing.kernel.layout),
                *(duration(timing.time), duration(timing.time_with_conversions)),
                timing.problem or "right",
            )
            for timing in self
        ]
        return render(("kernel", "backend", "layout", "alone", "with conversions", "result"), rows)


def bench(usual: Plan, operands: Sequence[Any], backend: str | None, name: str | None) -> Timings:
    """Conversions take the inputs to the kernel, and the results to the first input's form."""
    contest = Contest(usual, operands)
    first = next(o._spec for o in contest.operands if hasattr(o, "_spec"))
    forms = [
        result._spec.in_layout(first.layout if first.layout.fits(result.ndim) else PLAIN)._replace(
            device=first.device
        )
        for result in outputs_of(usual.run_on(contest.operands))
    ]
    kernels = usual.registry.kernels(usual.call.op.name, backend)
    timings = contest.measure(
        [k for k in kernels if name in (None, k.name)], forms, also_alone=True
    )
    return Timings(sorted(timings, key=lambda t: (bool(t.problem), t.time_with_conversions)))
