"""Every kernel that accepts one call: is it right, and how fast?"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from opreg.devices.core import HOST, Spec
from opreg.dispatching.backend_table import REFERENCE
from opreg.dispatching.dispatcher import rehearsing
from opreg.dispatching.plan import Plan
from opreg.dtypes import is_inexact
from opreg.errors import BackendUnavailableError, KernelNotFoundError, raised
from opreg.kernel.definition import Kernel
from opreg.observers import unobserved
from opreg.runtime.steps import Slot
from opreg.tensors.core import Tensor, as_tensor, constant, outputs_of, tensor
from opreg.tensors.operands import is_literal
from opreg.tools.closeness import mismatch, narrowing, relative_error, saturated
from opreg.tools.tuning.timing import best_times

MARGIN = 1.1  # a smaller gain is noise, and not worth leaving the default choice for
MOST_CHECKED = 1 << 16  # elements


@dataclass
class Timing:
    """Seconds per call. A kernel that gave a wrong result, or raised, has a `problem`."""

    kernel: Kernel
    time: float = np.inf
    time_with_conversions: float = np.inf
    problem: str | None = None
    is_default: bool = False  # the one that selection picks

    is_usual = property(attrgetter("is_default"))  # its name in version 0.1

    @property
    def label(self) -> str:
        return f"{self.kernel}{' *' if self.is_default else ''}"


class Autotuner:
    """The candidates to replace `default`, the plan that selection made for `operands`."""

    def __init__(self, default: Plan, operands: Sequence[Any], checks: bool = True) -> None:
        self.default = default
        self.operands = [o if is_literal(o) else as_tensor(o) for o in operands]
        with np.errstate(all="ignore"):
            self.checks = list(self._expected_results()) if checks else []

    def winner(self) -> tuple[Timing, Timing]:
        """The right kernel that is fastest on the same device, and the default one.

        Each pays for converting its inputs, and for leaving its results as the default one does.
        """
        default, scope = self.default, self.default.planner.scope()
        forms = [result.spec for result in outputs_of(default.run_on(self.operands))]
        baseline, *_ = timings = self.measure(_candidates(default), forms)
        right = [timing for timing in timings if not timing.problem]
        if not right and not default.names_backend and default.site.device == HOST:
            right = self.measure(scope.all_kernels(default.call.op.key, REFERENCE), forms)
        best = min(right, key=lambda timing: timing.time_with_conversions, default=baseline)
        # Among many candidates one is often lucky, so it must win a second time too.
        wins = baseline.problem or (
            _beats(best, baseline) and _beats(*self.measure([best.kernel, default.kernel], forms))
        )
        return best if wins else baseline, baseline

    def measure(
        self, kernels: Sequence[Kernel], forms: Sequence[Spec], *, also_alone: bool = False
    ) -> list[Timing]:
        """Time those of `kernels` that accept the call, with their results converted to `forms`."""
        timings, timed, candidates, devices = [], [], [], []
        for kernel in kernels:
            timing = Timing(kernel, is_default=kernel == self.default.kernel)
            try:
                plan = self.default.redone(self.operands, kernel.backend, kernel)
                timing.problem = self._problem(plan)
                runs: list[Callable[[], object]] = [
                    partial(_run_and_convert, plan, self.operands, forms)
                ]
                runs += [self._without_conversions(plan)] if also_alone else []
            except (KernelNotFoundError, BackendUnavailableError):
                continue
            except Exception as error:  # one broken kernel must not end the search
                timing.problem = raised(error)
            else:
                timed.append(timing)
                candidates += runs
                devices.append(plan.site.device)
            timings.append(timing)
        times = iter(best_times(candidates, devices))
        for timing in timed:
            timing.time_with_conversions = next(times)
            timing.time = next(times) if also_alone else np.inf
        return timings

    @np.errstate(all="ignore")
    def _problem(self, plan: Plan) -> str | None:
        device = plan.site.device
        for operands, wants in self.checks:
            for got, want in zip(outputs_of(plan.run_on(operands)), wants, strict=True):
                if problem := mismatch(got, saturated(want, device), narrowing(device)):
                    backend = plan.planner.scope().target(plan.kernel.backend).backend
                    if backend.exact_options:
                        return f"lowers the precision, by {relative_error(got, want):.0e} here"
                    return problem
        return None

    def _expected_results(self) -> Iterator[tuple[Sequence[Any], list[np.ndarray]]]:
        """For the caller's inputs and for random ones, since on zeros most mistakes look right."""
        try:
            oracle = self.default.redone(self.operands, REFERENCE)
        except KernelNotFoundError:
            oracle = self.default
        yield self.operands, [t.numpy() for t in outputs_of(oracle.run_on(self.operands))]
        rng = np.random.default_rng(0)
        scrambled = [_scramble(o, rng, signed=not at) for at, o in enumerate(self.operands)]
        try:
            wants = [t.numpy() for t in outputs_of(oracle.run_on(scrambled))]
        except Exception:  # the op is particular about its values
            return
        yield scrambled, wants

    def _without_conversions(self, plan: Plan) -> Callable[[], object]:
        placed = list(self.operands)
        for at, conversion in plan.conversions.items():
            given = placed[at]
            if isinstance(given, Tensor) and not given.spec.constant:
                placed[at] = Tensor(conversion(given._array), conversion.target)
        return partial(plan.without_conversions.run_on, placed)


def _candidates(default: Plan) -> list[Kernel]:
    """The default kernel comes first."""
    scope, backends = default.planner.scope(), [default.kernel.backend]
    if not default.names_backend:
        backends += scope.auto_backends(default.site.device)
    backends = scope.available(backends)
    others = [kernel for kernel in scope.kernels(default.call.op) if kernel.backend in backends]
    return list(dict.fromkeys([default.kernel, *others]))


def _beats(candidate: Timing, baseline: Timing) -> bool:
    return candidate.time_with_conversions * MARGIN < baseline.time_with_conversions


def searched(default: Plan, operands: Sequence[Any]) -> Plan:
    """The plan that `exhaustive_search` puts in the place of the default one."""
    if rehearsing.get():
        _prepare_candidates(default, operands)
        return default
    scope, call = default.planner.scope(), default.call
    # The reference takes seconds for what takes an accelerator a moment, and ours are tested.
    is_large = any(spec.size > MOST_CHECKED for spec in call.present)
    is_trusted = default.site.device != HOST and not any(
        map(scope.is_users, scope.kernels(call.op))
    )
    with unobserved():
        filled = [_stand_in(x.spec) if type(x) is Slot else x for x in operands]
        kernel = Autotuner(default, filled, not (is_large and is_trusted)).winner()[0].kernel
    return default if kernel == default.kernel else default.redone(operands, kernel.backend, kernel)


def _prepare_candidates(default: Plan, operands: Sequence[Any]) -> None:
    for kernel in _candidates(default):
        with suppress(Exception):  # the search itself will meet it
            for conversion in default.redone(operands, kernel.backend, kernel).conversions.values():
                conversion.announce()


def _stand_in(spec: Spec) -> Tensor:
    """For a value of a graph, which has no data yet. Zeros are valid indices and lengths."""
    noise = np.random.default_rng(0).uniform(0.5, 1.5, 1021) * is_inexact(spec.dtype)
    values = np.resize(noise.astype(spec.dtype), spec.shape)
    return tensor(values, spec.device).to(layout=spec.layout)


def _run_and_convert(plan: Plan, operands: Sequence[Any], forms: Sequence[Spec]) -> None:
    for result, form in zip(outputs_of(plan.run_on(operands)), forms, strict=True):
        if result.spec != form:
            result.to(form.device, form.layout)


def _scramble(operand: Any, rng: np.random.Generator, signed: bool) -> Any:
    """Random values in the same form. What may be a variance or a range stays positive."""
    if not isinstance(operand, Tensor) or not is_inexact(operand.dtype):
        return operand
    values = operand.numpy()
    signed = signed or bool((values.real < 0).any()) or not values.any()
    fresh = 4 * rng.standard_normal(values.shape) if signed else rng.uniform(0.5, 1.5, values.shape)
    make = constant if operand.spec.constant else tensor
    return make(np.asarray(fresh, operand.dtype), operand.device, operand.layout)
