"""Finding the op at which two backends first disagree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opreg.devices.core import Spec, outline
from opreg.dispatching.dispatcher import Dispatcher
from opreg.dispatching.observing import Observer
from opreg.dispatching.plan import Plan
from opreg.dispatching.selection import Fallback
from opreg.errors import InvalidArgumentError, KernelNotFoundError, raised
from opreg.observers import observing, unobserved
from opreg.tables import render
from opreg.tensors.core import as_tensor, outputs_of
from opreg.tools.closeness import Tolerances, mismatch, relative_error
from opreg.tools.models import as_function


@dataclass(frozen=True)
class ComparedCall:
    """`error` is the largest difference, as a share of the first backend's largest value."""

    index: int
    op: str
    inputs: tuple[Spec, ...]
    kernels: tuple[str, str]
    error: float
    mismatch: str | None


class Skipped(NamedTuple):
    op: str
    reason: str


@dataclass(repr=False)
class Comparison:
    backends: tuple[str, str]
    calls: list[ComparedCall] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    @property
    def first_divergence(self) -> ComparedCall | None:
        return next((call for call in self.calls if call.mismatch), None)

    def __repr__(self) -> str:
        rows = [
            (
                call.index,
                call.op,
                ", ".join(map(outline, call.inputs)),
                *call.kernels,
                f"{call.error:.1e}{' DIVERGES' if call.mismatch else ''}",
            )
            for call in self.calls
        ]
        lines = [render(("call", "op", "inputs", *self.backends, "error"), rows)]
        lines += [f"not compared: {op}: {reason}" for op, reason in dict.fromkeys(self.skipped)]
        if first := self.first_divergence:
            lines.append(f"first divergence: call {first.index}, {first.op}: {first.mismatch}")
        return "\n".join(lines)


def compare(
    dispatcher: Dispatcher,
    model: Callable[..., Any],
    args: Sequence[Any],
    backends: Sequence[str],
    tolerances: Tolerances | None,
) -> Comparison:
    if isinstance(backends, str) or len(backends) != 2:
        raise InvalidArgumentError(f"[compare] expected two backends, got {backends!r}")
    for backend in backends:
        dispatcher.scope().require(backend)
    comparer = _Comparer(Comparison((backends[0], backends[1])), tolerances)
    with dispatcher.use(backends[0]), dispatcher.options(fallback="allow"), observing(comparer):
        as_function(model)(*args)
    return comparer.comparison


class _Comparer(Observer):
    """The model goes on with the first backend's results, so an error is never seen twice."""

    def __init__(self, comparison: Comparison, tolerances: Tolerances | None) -> None:
        self.comparison, self._tolerances = comparison, tolerances
        self._count = 0

    def on_call(self, plan: Plan, operands: Sequence[Any], proceed: Callable[[], Any]) -> Any:
        if not plan.is_decomposition:
            with unobserved():
                self._compare(plan, operands)
            self._count += 1
        return proceed()

    def on_fallback(self, fallback: Fallback) -> None:
        if fallback.used == "torch":
            self.comparison.skipped.append(Skipped(fallback.op, f"ran in torch: {fallback.reason}"))

    def _compare(self, plan: Plan, operands: Sequence[Any]) -> None:
        call, dispatcher = plan.call, plan.planner
        try:
            with dispatcher.options(fallback="error"):
                plans = [plan.redone(operands, backend) for backend in self.comparison.backends]
                wants, gots = (outputs_of(each.run_on(operands)) for each in plans)
        except KernelNotFoundError as error:
            reason = "; ".join(map(str.strip, str(error).partition("\nThe keys")[0].splitlines()))
            self.comparison.skipped.append(Skipped(call.op.name, reason))
            return
        except Exception as error:  # if it was the first backend's, the model is about to raise it
            self.comparison.skipped.append(Skipped(call.op.name, raised(error)))
            return
        pairs = [
            (as_tensor(g).numpy(), as_tensor(w).numpy()) for g, w in zip(gots, wants, strict=True)
        ]
        problems = (mismatch(got, want, self._tolerances) for got, want in pairs)
        compared = ComparedCall(
            index=self._count,
            op=call.op.name,
            inputs=tuple(call.present),
            kernels=(plans[0].kernel.name, plans[1].kernel.name),
            error=max(relative_error(got, want) for got, want in pairs),
            mismatch=next(filter(None, problems), None),
        )
        self.comparison.calls.append(compared)
