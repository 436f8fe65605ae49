"""Valid calls near a given one: other sizes, attributes, optional inputs and values."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, combinations
from math import prod
from random import Random
from typing import Any

import numpy as np

from opreg.cache import cached_property
from opreg.devices.core import Spec
from opreg.dispatching.dispatcher import Dispatcher
from opreg.dtypes import is_inexact
from opreg.layouts import Shape
from opreg.op.call import Call
from opreg.tensors.operands import specs_of
from opreg.testing.domains import attribute_values, domains_of, with_draws
from opreg.testing.oracle import Expected
from opreg.testing.resizing import Slot, axes, resized, resizings, with_indices_up_to
from opreg.testing.trials import Operand, Trial

MOST_ELEMENTS = 2**19  # of the inputs, and of an output
SLOW_REFERENCE = 0.05  # seconds, after which an axis grows no more
_LONG_AXIS = 1000


class Mutator:
    """The shape rule says what is valid, or else the reference. None stands for no such call."""

    def __init__(self, dispatcher: Dispatcher, samples: Sequence[Trial], seed: int) -> None:
        self._dispatcher, self.op, self.random = dispatcher, samples[0].op, Random(seed)
        self._domains = domains_of(samples)
        self.samples = [with_draws(sample, self._domains) for sample in samples]
        self.values = {name: attribute_values(self.op, name, samples) for name in self.op.attrs}
        self._shapes: dict[str, list[Shape] | None] = {}

    def is_valid(self, trial: Trial) -> bool:
        return self._output_shapes(trial) is not None

    def expected(self, trial: Trial) -> Expected | None:
        """None if the reference refuses the values, such as an index out of range."""
        with suppress(Exception):
            if self._is_affordable(trial):
                return Expected(self._dispatcher, trial, self._spreads_nan)
        return None

    def slots(self, trial: Trial) -> list[Slot]:
        """The axes that may change."""
        return [
            slot
            for slot in axes(trial)
            if (trial.names[int(slot.owner)], self._from_end(trial, slot)) not in self._fixed_axes
        ]

    def resized(self, trial: Trial, slot: Slot, size: int) -> Trial | None:
        old = axes(trial).get(slot)
        if old is None or size == old:
            return trial if old else None
        for guess in resizings(trial, slot, size):
            if guess.size > MOST_ELEMENTS:
                return None
            if (found := self.repaired(guess)) and slot in axes(found):
                spanning = with_indices_up_to(found, old, axes(found)[slot])
                is_other = spanning.inputs != found.inputs
                return spanning if is_other and self.expected(spanning) else found
        return None

    def with_attr(self, trial: Trial, name: str, value: Any) -> Trial | None:
        return self.repaired(trial.with_attr(name, value))

    def repaired(self, trial: Trial) -> Trial | None:
        """Itself if valid, or else with its optional inputs, such as a residual, shaped anew."""
        if self.is_valid(trial):
            return trial
        optional = [trial.names[at] for at in trial.operands if trial.names[at] in self.op.optional]
        bare = trial.mapped(lambda at, x: None if trial.names[at] in optional else x)
        refitted = self._first_valid([bare] if optional else [])
        for name in optional:
            refitted = refitted and self.toggled(refitted, name)
        return refitted

    def toggled(self, trial: Trial, name: str) -> Trial | None:
        """With an optional input that it lacks, or without one that it has."""
        if trial.op.inputs.index(name) == trial.op.list_input:  # it may be empty, but not absent
            return None
        at = trial.names.index(name)
        if trial.inputs[at] is not None:
            return self._first_valid([trial.with_input(at, None)])
        donors = [(s, s.inputs[s.names.index(name)]) for s in self.samples if s.size]
        donors = [(sample, x) for sample, x in donors if isinstance(x, Operand) and x.draw]
        return self._first_valid(
            trial.with_input(at, replace(x, shape=shape, given=None))
            for donor, x in self.random.sample(donors, min(len(donors), 3))
            for shape in self._shapes_like(x, donor, trial)
        )

    def lengthened(self, trial: Trial, count: int) -> Trial | None:
        """With `count` members in its list input."""
        inputs, at = list(self.op.regroup(trial.inputs)), self.op.list_input
        assert at is not None
        members = [inputs[at][n % len(inputs[at])] for n in range(count) if inputs[at]]
        inputs[at] = members
        return self._first_valid([self.redrawn(trial.but(inputs=self.op.flatten(inputs)))])

    def deepened(self, trial: Trial) -> Trial | None:
        """With a new first axis on its inputs of the highest rank, if a shape rule approves."""
        rank = max(len(x.shape) for x in trial.operands.values())

        def operand(_: int, x: Operand) -> Operand:
            is_deepest = x.draw and len(x.shape) == rank
            return replace(x, shape=(2, *x.shape), given=None) if is_deepest else x

        deeper = trial.mapped(operand)
        orders = {
            name: (*value, rank)
            for name, value in trial.attrs.items()
            if type(value) in (tuple, list) and len(value) == rank
        }
        guesses = [deeper, deeper.but(attrs=deeper.attrs | orders)]
        return self._first_valid(guesses) if self.op.infer else None

    def redrawn(self, trial: Trial) -> Trial:
        return trial.redrawn(self.random.randrange(1000))

    def in_regime(self, trial: Trial, regime: str, only: int | None = None) -> Trial | None:
        """With extreme values in the input at `only`, or in all that hold data and not indices."""
        named = (x for at, x in trial.operands.items() if trial.names[at] == self.op.dtype_from)
        deciding = next(chain(named, trial.operands.values())).dtype

        def operand(at: int, x: Operand) -> Operand:
            is_data = is_inexact(x.dtype) or (x.dtype == deciding and self._has_steady_shapes)
            draw = self._domains[trial.names[at]].extreme(regime, x)
            # An optional one, such as a zero point, might cancel what the others add up to.
            is_kept = regime == "positive" and trial.names[at] in self.op.optional
            is_changed = draw and is_data and only in (None, at) and not is_kept
            return x.redrawn(self.random.randrange(1000), draw) if is_changed else x

        changed = trial.mapped(operand)
        return None if changed.inputs == trial.inputs else changed

    def _is_affordable(self, trial: Trial) -> bool:
        """A reference may cost the square of an axis, so a shorter call goes first."""
        if not (quarters := {slot: n // 4 for slot, n in axes(trial).items() if n > _LONG_AXIS}):
            return True
        if not self._is_affordable(shorter := resized(trial, quarters)):
            return False
        start = time.thread_time()
        with suppress(Exception):
            Expected(self._dispatcher, shorter)
        return time.thread_time() - start < SLOW_REFERENCE

    def _first_valid(self, trials: Iterable[Trial]) -> Trial | None:
        return next(filter(self.is_valid, trials), None)

    def _output_shapes(self, trial: Trial) -> list[Shape] | None:
        if trial.outline not in self._shapes:
            shapes = self._inferred(trial) if trial.size <= MOST_ELEMENTS else None
            fits = all(prod(filter(None, shape)) <= MOST_ELEMENTS for shape in shapes or ())
            self._shapes[trial.outline] = shapes if fits else None
        return self._shapes[trial.outline]

    def _inferred(self, trial: Trial) -> list[Shape] | None:
        if not self.op.infer:
            sizes = axes(trial)
            pairs = ({sizes[a], sizes[b]} for a, b in self._ties if a in sizes and b in sizes)
            if any(len(pair) > 1 and 1 in pair for pair in pairs):
                return None  # a reference in NumPy would broadcast them, though nobody meant it to
            expected = self.expected(trial)
            return [output.shape for output in expected.outputs] if expected else None
        specs = specs_of(trial.mapped(lambda _, x: Spec(x.shape, x.dtype)).inputs)
        try:
            call = Call.validate(self.op, specs, tuple(trial.attrs.values()))
        except Exception:
            return None
        return [call.as_returned(at, spec).shape for at, spec in enumerate(call.outputs or ())]

    def _shapes_like(self, x: Operand, donor: Trial, trial: Trial) -> Iterator[Shape]:
        """Shapes that may be to `trial` what that of `x` is to `donor`."""
        theirs, ours = (
            dict(enumerate(self._output_shapes(each) or ()))
            | {each.names[at]: operand.shape for at, operand in each.operands.items()}
            for each in (donor, trial)
        )
        pairs = [(theirs[key], ours[key]) for key in theirs if key in ours]
        yield from (new for old, new in pairs if old == x.shape)
        for old, new in pairs:
            for order in (1, -1):
                sizes = dict(zip(old[::order], new[::order], strict=False))
                yield tuple(sizes.get(n, n) for n in x.shape)
        yield from ((n,) for _, new in pairs for n in new if len(x.shape) == 1)
        yield x.shape

    @cached_property
    def _spreads_nan(self) -> bool:
        """Not if the samples have NaN only to show that it is ignored, as past a cache's end."""
        with_nan = [
            sample
            for sample in self.samples
            if any(np.isnan(x.values()).any() for x in sample.operands.values())
        ]
        outputs = (out for each in with_nan for out in Expected(self._dispatcher, each).outputs)
        return not with_nan or any(np.isnan(out).any() for out in outputs)

    @cached_property
    def _ties(self) -> set[tuple[Slot, Slot]]:
        """Axes of two inputs that have one size in every sample."""
        equal, unequal = set[tuple[Slot, Slot]](), set[tuple[Slot, Slot]]()
        for sizes in map(axes, self.samples):
            for a, b in combinations(sizes, 2):
                (equal if a.owner != b.owner and sizes[a] == sizes[b] else unequal).add((a, b))
        return equal - unequal

    @cached_property
    def _fixed_axes(self) -> set[tuple[str, int]]:
        """A short axis that no sample varies, such as a box's 4, where no shape rule would tell."""
        if self.op.infer or len(self.samples) < 2:
            return set()
        seen: dict[tuple[str, int], set[int]] = {}
        for sample in self.samples:
            for slot, size in axes(sample).items():
                key = sample.names[int(slot.owner)], self._from_end(sample, slot)
                seen.setdefault(key, set()).add(size)
        return {key for key, sizes in seen.items() if key[1] == -1 and sizes in ({2}, {3}, {4})}

    @staticmethod
    def _from_end(trial: Trial, slot: Slot) -> int:
        return slot.position - len(trial.inputs[int(slot.owner)].shape)

    @cached_property
    def _has_steady_shapes(self) -> bool:
        """Whether integers can be large without making an output so, as counts would."""
        sample = max(self.samples, key=lambda each: each.size)
        shapes = self._output_shapes(sample) or []
        if self.op.infer:
            return not any(None in shape for shape in shapes)
        larger = self.expected(
            sample.mapped(
                lambda at, x: x.redrawn(at, self._domains[sample.names[at]].extreme("large", x))
            )
        )
        return larger is None or [output.shape for output in larger.outputs] == shapes
