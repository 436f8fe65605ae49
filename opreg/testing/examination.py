"""The course of one kernel's check, from its op's samples to the report of a failure."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from opreg.op.definition import Op
from opreg.testing.cases import Known, Subject
from opreg.testing.exploration import Exploration
from opreg.testing.mutations import Mutator
from opreg.testing.oracle import Expected
from opreg.testing.samples import samples_of
from opreg.testing.shrinking import shrink
from opreg.testing.tally import Tally
from opreg.testing.trials import Trial

_MOST_SECONDS = 30  # of processor time, for the derived calls of one kernel
_CHEAP = 3000  # elements of a call that is repeated with other values
_THREADED = range(10_000, 100_000)  # elements: enough for threads to overlap


@dataclass
class Examination:
    subject: Subject
    op: Op
    tally: Tally
    seed: int

    def run(self, dtypes: Sequence[str]) -> None:
        samples = [
            [Trial.of(self.op, sample) for sample in samples_of(self.op, np.dtype(name), self.seed)]
            for name in dtypes
        ]
        dispatcher = self.subject.registry.dispatcher
        mutators = [Mutator(dispatcher, each, self.seed) for each in samples if each]
        for mutator in mutators:
            for known in self._accepted(mutator.samples):
                self._check(mutator, *known)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # extreme values are meant to overflow
            for mutator in () if self.subject.is_strict else mutators:
                self._explore(mutator, len(mutators))

    def run_given(self, samples: Sequence[Trial], dtypes: Sequence[str]) -> None:
        """They may be large, so only one that fails is studied."""
        subject = self.subject
        for trial, expected in self._accepted(samples):
            if expected.dtype.name not in dtypes:
                continue
            if error := _error(subject.check, trial, expected):
                mutator = Mutator(subject.registry.dispatcher, [trial], self.seed)
                self._fail(mutator, replace(mutator.samples[0], layout=trial.layout), error)
            self.tally.passed(subject.name, trial)

    def _accepted(self, samples: Sequence[Trial]) -> Iterator[Known]:
        subject = self.subject
        for sample in sorted(samples, key=lambda each: each.size):
            for layout in subject.arriving_layouts(sample):
                if reason := subject.objection(trial := replace(sample, layout=layout)):
                    self.tally.reasons[subject.name] = reason
                    self.tally.declined += 1
                else:
                    yield trial, Expected(subject.registry.dispatcher, trial)

    def _explore(self, mutator: Mutator, dtype_count: int) -> None:
        """The dtypes of a kernel share its time."""
        name, threaded = self.subject.name, 0
        exploration = Exploration(self.subject, mutator, share=max(dtype_count**-0.5, 0.3))
        deadline = time.process_time() + _MOST_SECONDS / dtype_count
        for trial, expected in exploration:
            self._check(mutator, trial, expected)
            if threaded < 3 and trial.size in _THREADED and expected.seconds < 0.01:
                threaded += 1
                self._check_threads(mutator, trial, expected)
            if time.process_time() > deadline:
                self.tally.notes.append(f"{name} was too slow for the largest calls")
                break
        self.tally.declined += exploration.declined
        if any(_error(self.subject.check, *known) for known in exploration.non_finite()):
            self.tally.notes.append(f"{name} treats NaN or infinity otherwise than the reference")

    def _check(self, mutator: Mutator, trial: Trial, expected: Expected) -> None:
        if failure := self._failure(mutator, trial, expected):
            self._fail(mutator, *failure)
        self.tally.passed(self.subject.name, trial)

    def _fail(self, mutator: Mutator, first: Trial, error: Exception) -> NoReturn:
        report = self._report(first, error)
        code, details = self.subject.code(first), []

        def fails(other: Trial) -> bool:
            nonlocal code, details
            expected = None if self.subject.objection(other) else mutator.expected(other)
            found = expected and self._failure(mutator, other, expected)
            if not found or type(found[1]) is not type(error):
                return False
            code, details = self.subject.code(found[0]), [self.subject.describe(*found)]
            return True

        shrink(first, mutator, fails)
        lines = [report, "A smallest failing call:", code, *details]
        raise AssertionError("\n\n".join(lines)) from error

    def _failure(
        self, mutator: Mutator, trial: Trial, expected: Expected
    ) -> tuple[Trial, Exception] | None:
        is_repeated = not self.subject.is_strict and 0 < trial.size <= _CHEAP
        other = _with_other_values(mutator, trial) if is_repeated else None
        if not (error := _error(self.subject.check, trial, expected, other)):
            return None
        constants = self.subject.constants
        passes_alone = other and not _error(self.subject.check, trial, expected)
        if other and passes_alone and (alone := _error(self.subject.check, *other)):
            return other[0], alone  # the second values are to blame, and no state
        self.subject.constants = constants
        return trial, error

    def _check_threads(self, mutator: Mutator, trial: Trial, expected: Expected) -> None:
        other = _with_other_values(mutator, trial)
        if error := other and _error(self.subject.check_threads, [(trial, expected), other]):
            code = self.subject.code(trial)
            raise AssertionError(f"{self._report(trial, error)}\n\nThe call:\n\n{code}") from error

    def _report(self, trial: Trial, error: Exception) -> str:
        heading = f"[{self.op.name}] the kernel {self.subject.kernel} fails on {trial}:"
        return f"{heading}\n{self.subject.describe(trial, error)}"


def _with_other_values(mutator: Mutator, trial: Trial) -> Known | None:
    other = mutator.redrawn(trial)
    expected = mutator.expected(other)
    return (other, expected) if expected else None


def _error(check: Callable[..., None], *arguments: object) -> Exception | None:
    try:
        check(*arguments)
    except Exception as error:
        return error
    return None
