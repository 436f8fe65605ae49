"""Every kernel that accepts one call: is it right, and how fast?"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opreg.devices.core import HOST, Spec
from opreg.dispatching.backend_table import REFERENCE
from opreg.dispatching.plan import Plan
from opreg.dtypes import is_inexact
from opreg.errors import BackendUnavailableError, KernelNotFoundError, raised
from opreg.kernel.definition import Kernel
from opreg.observers import unobserved
from opreg.tensors.core import Tensor, as_tensor, constant, outputs_of, tensor
from opreg.tensors.operands import is_literal
from opreg.tools.closeness import mismatch, relative_error
from opreg.tools.tuning.timing import best_times

MARGIN = 1.1  # a smaller gain is noise, and not worth leaving the usual choice for


@dataclass
class Timing:
    """Seconds per call. A kernel that gave a wrong result, or raised, has a `problem`."""

    kernel: Kernel
    time: float = np.inf
    time_with_conversions: float = np.inf
    problem: str | None = None
    is_usual: bool = False  # the one that selection picks

    @property
    def label(self) -> str:
        return f"{self.kernel}{' *' if self.is_usual else ''}"


class Contest:
    """The rivals of `usual`, the plan that selection made for `operands`."""

    def __init__(self, usual: Plan, operands: Sequence[Any]) -> None:
        self.usual = usual
        self.operands = [o if is_literal(o) else as_tensor(o) for o in operands]
        with np.errstate(all="ignore"):
            self.checks = list(self._expected_results())

    def winner(self) -> tuple[Timing, Timing]:
        """The right kernel that is fastest on the same device, and the usual one.

        Each pays for converting its inputs, and for leaving its results as the usual one does.
        """
        usual, scope = self.usual, self.usual.planner.scope()
        backends = [usual.kernel.backend]
        if not usual.names_backend:
            backends += scope.auto_backends(usual.site.device)
        backends = scope.available(backends)
        rivals = [kernel for kernel in scope.kernels(usual.call.op) if kernel.backend in backends]
        kernels = list(dict.fromkeys([usual.kernel, *rivals]))
        forms = [result.spec for result in outputs_of(usual.run_on(self.operands))]
        incumbent, *_ = timings = self.measure(kernels, forms)
        right = [timing for timing in timings if not timing.problem]
        if not right and not usual.names_backend and usual.site.device == HOST:
            right = self.measure(scope.all_kernels(usual.call.op.key, REFERENCE), forms)
        best = min(right, key=lambda timing: timing.time_with_conversions, default=incumbent)
        # Among many rivals one is often lucky, so it must win a rematch too.
        wins = incumbent.problem or (
            _beats(best, incumbent) and _beats(*self.measure([best.kernel, usual.kernel], forms))
        )
        return best if wins else incumbent, incumbent

    def measure(
        self, kernels: Sequence[Kernel], forms: Sequence[Spec], *, also_alone: bool = False
    ) -> list[Timing]:
        """Time those of `kernels` that accept the call, with their results converted to `forms`."""
        timings, timed, rivals, devices = [], [], [], []
        for kernel in kernels:
            timing = Timing(kernel, is_usual=kernel == self.usual.kernel)
            try:
                plan = self.usual.redone(self.operands, kernel.backend, kernel)
                timing.problem = self._problem(plan)
                runs: list[Callable[[], object]] = [
                    partial(_run_and_convert, plan, self.operands, forms)
                ]
                runs += [self._without_conversions(plan)] if also_alone else []
            except (KernelNotFoundError, BackendUnavailableError):
                continue
            except Exception as error:  # one broken kernel must not end the contest
                timing.problem = raised(error)
            else:
                timed.append(timing)
                rivals += runs
                devices.append(plan.site.device)
            timings.append(timing)
        times = iter(best_times(rivals, devices))
        for timing in timed:
            timing.time_with_conversions = next(times)
            timing.time = next(times) if also_alone else np.inf
        return timings

    @np.errstate(all="ignore")
    def _problem(self, plan: Plan) -> str | None:
        for operands, wants in self.checks:
            for got, want in zip(outputs_of(plan.run_on(operands)), wants, strict=True):
                if problem := mismatch(got, want):
                    backend = plan.planner.scope().target(plan.kernel.backend).backend
                    if backend.exact_options:
                        return f"lowers the precision, by {relative_error(got, want):.0e} here"
                    return problem
        return None

    def _expected_results(self) -> Iterator[tuple[Sequence[Any], list[np.ndarray]]]:
        """For the caller's inputs and for random ones, since on zeros most mistakes look right."""
        try:
            oracle = self.usual.redone(self.operands, REFERENCE)
        except KernelNotFoundError:
            oracle = self.usual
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


def _beats(rival: Timing, incumbent: Timing) -> bool:
    return rival.time_with_conversions * MARGIN < incumbent.time_with_conversions


def searched(usual: Plan, operands: Sequence[Any]) -> Plan:
    """The plan that `exhaustive_search` puts in the place of the usual one."""
    with unobserved():
        kernel = Contest(usual, operands).winner()[0].kernel
    return usual if kernel == usual.kernel else usual.redone(operands, kernel.backend, kernel)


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
