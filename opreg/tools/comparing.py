"""Finding the op at which two backends first disagree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from opreg.devices.core import Spec, outline
from opreg.dispatching.backend_table import AUTO
from opreg.dispatching.dispatcher import DefaultDispatcher, Dispatcher
from opreg.dispatching.observing import Observer
from opreg.dispatching.plan import Plan
from opreg.dispatching.selection import Fallback
from opreg.dtypes import as_dtype
from opreg.errors import InvalidArgumentError, KernelNotFoundError, raised
from opreg.observers import layer, observing, unobserved
from opreg.tables import render
from opreg.tensors.core import as_tensor, outputs_of
from opreg.tools.closeness import (
    ROUNDING,
    Tolerances,
    mismatch,
    narrowing,
    relative_error,
    saturated,
)

Verdict = Literal["close", "rounding", "lower precision", "fault"]


@dataclass(frozen=True)
class ComparedCall:
    """`error` is the largest difference, as a share of the first backend's largest value."""

    index: int
    op: str
    inputs: tuple[Spec, ...]
    kernels: tuple[str, str]
    error: float
    mismatch: str | None
    verdict: Verdict
    layer: str = ""  # of the source model

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of version 0.1 have no verdict."""
        vars(self).update({"verdict": "fault" if state["mismatch"] else "close"} | state)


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
        """The first fault, or else the first call that a backend's lower precision has moved."""
        if not self.calls:
            raise KernelNotFoundError(f"[compare] {self}")
        diverging = [call for call in self.calls if call.verdict in ("fault", "lower precision")]
        return min(diverging, key=lambda call: call.verdict != "fault", default=None)

    def __repr__(self) -> str:
        rows = [
            (
                call.index,
                call.layer,
                call.op,
                ", ".join(map(outline, call.inputs)),
                *call.kernels,
                f"{call.error:.1e}",
                "DIVERGES" if call.verdict == "fault" else call.verdict,
            )
            for call in self.calls
        ]
        header = ("call", "layer", "op", "inputs", *self.backends, "error", "verdict")
        nothing = f"nothing was compared: no op of the model ran on both of {self.backends}"
        lines = [render(header, rows, optional=["layer"]) if rows else nothing]
        lines += [f"not compared: {op}: {reason}" for op, reason in dict.fromkeys(self.skipped)]
        if rows and (first := self.first_divergence):
            where = f"call {first.index}, {first.op}{f' in {first.layer!r}' * bool(first.layer)}"
            lines.append(f"first divergence: {where}: {first.mismatch}")
        return "\n".join(lines)


def compare(
    dispatcher: Dispatcher,
    run: Callable[[], Any],
    backends: Sequence[str],
    tolerances: Tolerances | None,
) -> Comparison:
    if isinstance(backends, str) or len(backends) != 2:
        raise InvalidArgumentError(f"[compare] expected two backends, got {backends!r}")
    for backend in backends:
        dispatcher.scope().require(backend)
    comparer = _Comparer(dispatcher, Comparison((backends[0], backends[1])), tolerances)
    with dispatcher.use(backends[0]), dispatcher.options(fallback="allow"), observing(comparer):
        run()
    return comparer.comparison


class _Comparer(Observer):
    """The model goes on with the first backend's results, so an error is never seen twice."""

    def __init__(
        self, dispatcher: Dispatcher, comparison: Comparison, tolerances: Tolerances | None
    ) -> None:
        self._dispatcher, self.comparison, self._tolerances = dispatcher, comparison, tolerances
        # A tolerance that the caller gives is the last word on its dtype.
        self._rounding = {
            **ROUNDING,
            **{as_dtype(d).name: t for d, t in (tolerances or {}).items()},
        }
        self._count = 0

    def on_call(self, plan: Plan, operands: Sequence[Any], proceed: Callable[[], Any]) -> Any:
        if not plan.is_decomposition:
            if not plan.call.is_empty:
                with unobserved():
                    self._compare(plan, operands)
            self._count += 1
        return proceed()

    def on_fallback(self, fallback: Fallback) -> None:
        if fallback.used == "torch":
            self.comparison.skipped.append(Skipped(fallback.op, f"ran in torch: {fallback.reason}"))

    def _compare(self, plan: Plan, operands: Sequence[Any]) -> None:
        call, backends = plan.call, self.comparison.backends
        # The functions of `opreg.ops` belong to the default registry, and stand for this one's.
        dispatcher = (
            self._dispatcher if isinstance(plan.planner, DefaultDispatcher) else plan.planner
        )
        assert isinstance(dispatcher, Dispatcher)
        inputs, attrs = call.op.regroup(operands), tuple(call.given_attrs.values())
        kernels: list[str] = []
        narrowed: dict[str, tuple[float, float]] = {}
        plans: list[Plan] = []
        wants = None

        def results(backend: str, **settings: Any) -> list[np.ndarray]:
            with dispatcher.options(fallback="error", **settings):
                selection = dispatcher.select(call.op, inputs, attrs, backend, None)
                kernels.append(selection.require().kernel.name)
                narrowed.update(narrowing(selection.require().site.device))
                plans.append(Plan(dispatcher, selection, operands))
                result = plans[-1].run_on(operands)
            return [as_tensor(output).numpy().copy() for output in outputs_of(result)]

        def held(arrays: list[np.ndarray]) -> list[np.ndarray]:
            for each in plans:
                arrays = [saturated(array, each.site.device) for array in arrays]
            return arrays

        def record(error: float, problem: str | None, verdict: Verdict) -> None:
            names, specs = (kernels[0], kernels[1]), tuple(call.present)
            compared = ComparedCall(
                self._count, call.op.name, specs, names, error, problem, verdict, layer()
            )
            self.comparison.calls.append(compared)

        try:
            wants = results(backends[0])
            gots = results(backends[1])
        except KernelNotFoundError as error:
            reason = "; ".join(map(str.strip, str(error).partition("\nThe keys")[0].splitlines()))
            self.comparison.skipped.append(Skipped(call.op.name, reason))
            return
        except Exception as error:  # if it was the first backend's, the model is about to raise it
            self.comparison.skipped.append(Skipped(call.op.name, raised(error)))
            if wants:
                kernels.append("")  # it may have raised before one was chosen
                record(np.inf, raised(error), "fault")
            return
        verdict: Verdict = "close"
        if problem := _mismatch(gots, wants, self._tolerances):
            verdict = "fault" if _mismatch(gots, wants, self._rounding) else "rounding"
            bounds = self._rounding if verdict == "fault" else self._tolerances
            if narrowed and not _mismatch(held(gots), held(wants), narrowed):
                verdict = "lower precision"
            elif exact := _exact_settings(dispatcher, backends):
                with suppress(Exception):
                    exact_wants, exact_gots = (results(name, backends=exact) for name in backends)
                    if not _mismatch(exact_gots, exact_wants, bounds):
                        verdict = "lower precision"
        if not (verdict == "fault" and self._blames_a_part(plans[1], operands)):
            record(max(map(relative_error, gots, wants)), problem, verdict)

    def _blames_a_part(self, plan: Plan, operands: Sequence[Any]) -> bool:
        """Where the second backend puts an op together from others, one of those is at fault."""
        if not plan.is_decomposition:
            return False
        parts = _Comparer(self._dispatcher, Comparison(self.comparison.backends), self._tolerances)
        with observing(parts):
            plan.run_on(operands)
        faults = [call for call in parts.comparison.calls if call.verdict == "fault"]
        self.comparison.calls += [replace(call, index=self._count) for call in faults]
        return bool(faults)


def _mismatch(
    gots: Sequence[Any], wants: Sequence[Any], tolerances: Tolerances | None
) -> str | None:
    if len(gots) != len(wants):
        return f"expected {len(wants)} output(s), got {len(gots)}"
    problems = (mismatch(got, want, tolerances) for got, want in zip(gots, wants, strict=True))
    return next(filter(None, problems), None)


def _exact_settings(dispatcher: Dispatcher, backends: Sequence[str]) -> dict[str, Any]:
    """What makes those of `backends` exact that lower the precision on purpose."""
    scope = dispatcher.scope()
    targets = [scope.target(name) for name in backends if scope.resolve(name)[0] != AUTO]
    options = {target.name: dict(target.backend.exact_options) for target in targets}
    return {name: {"options": exact} for name, exact in options.items() if exact}
