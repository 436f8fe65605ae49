"""The calls of a thorough check: those near an op's samples that one kernel accepts."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, product
from types import CodeType
from typing import Any

from opreg.layouts import Layout
from opreg.testing.cases import Subject
from opreg.testing.domains import REGIMES
from opreg.testing.mutations import SLOW_REFERENCE, Mutator
from opreg.testing.oracle import Expected
from opreg.testing.resizing import Slot, axes, integers, resized
from opreg.testing.trials import Trial

Found = Iterator[tuple[Trial, Expected]]

_SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 100, 128, 129, 256)
_ROUND_SIZES = (1, 3, 5, 7, 16, 32, 64, 128)
_RUNGS = (69, 277, 1109, 4421, 17683, 70729)  # odd, and each past a power of two
_LARGE_ATTRIBUTES = (9, 35, 133)
_MORE_AXES = 3
_LIST_LENGTHS = (1, 2, 3, 5, 9, 17, 40, 130, 300)
_SMALL = 6000  # elements of a call that is varied further
_MEDIUM = 60000  # elements of a call made at random
_PROPOSALS = 1500


class Exploration:
    """`share` scales the number of calls. `declined` counts those that the kernel turned down."""

    def __init__(self, subject: Subject, mutator: Mutator, share: float) -> None:
        self._subject, self._mutator, self._random = subject, mutator, mutator.random
        self._share, self.declined = share, 0
        self._hints = _integers_in(subject.kernel.supports)
        self._accepted = [s for s in mutator.samples if s.size and not subject.objection(s)]

    def __iter__(self) -> Found:
        if len(self._accepted) < len([s for s in self._mutator.samples if s.size]):
            self._accepted += islice(self._searched(), max(0, 4 - len(self._accepted)))
        if self._accepted:
            stages = self._crossed, self._extreme, self._mixed
            for stage in (*stages, self._listed, self._raised, self._deepened):
                for trial in stage():
                    if self._takes(trial) and (found := self._with_result(trial)):
                        yield found
            yield from self._grown()

    def non_finite(self) -> Found:
        """Calls with infinities and NaN, of which the op's samples say nothing."""
        trials = (self._mutator.in_regime(base, "any non-finite", 0) for base in self._bases(2))
        return filter(None, map(self._with_result, filter(None, trials)))

    def _takes(self, trial: Trial | None) -> bool:
        if trial is None or not trial.size:
            return False
        is_declined = bool(self._subject.objection(trial))
        self.declined += is_declined
        return not is_declined

    def _with_result(self, trial: Any) -> tuple[Trial, Expected] | None:
        layouts: Sequence[Layout] = self._subject.arriving_layouts(trial)
        arriving = trial.but(layout=self._random.choice(layouts))
        trial = trial if self._subject.objection(arriving) else arriving
        expected = self._mutator.expected(trial)
        return (trial, expected) if expected else None

    def _count(self, most: int) -> int:
        return max(1, round(most * self._share))

    def _bases(self, most: int) -> list[Trial]:
        """Small accepted calls that differ from each other, the richest first."""
        pool = sorted(self._accepted, key=lambda trial: trial.size)
        pool = [trial for trial in pool if trial.size <= _SMALL] or pool[:2]
        bases: list[Trial] = []
        seen: Counter[Any] = Counter()
        while pool and len(bases) < self._count(most):
            bases.append(max(pool, key=lambda t: sum(4.0 ** -seen[f] for f in _features(t))))
            pool.remove(bases[-1])
            seen.update(_features(bases[-1]))
        return bases

    def _searched(self) -> Iterator[Trial]:
        """Calls that a narrow kernel accepts. Each new reason to decline is a step towards one."""
        starts = [sample for sample in self._mutator.samples if sample.size]
        frontier: dict[str, Trial] = {}
        seen = {trial.outline for trial in self._accepted}
        for _ in range(_PROPOSALS if starts else 0):
            near = self._accepted or list(frontier.values())[-3:]
            trial = self._random.choice(near if near and self._random.random() < 0.5 else starts)
            for step, odds in ((self._simplified, 0.7), (self._rounded, 0.7), (self._stepped, 0.5)):
                trial = (self._random.random() < odds and step(trial)) or trial
            if trial.outline in seen:
                continue
            seen.add(trial.outline)
            if reason := self._subject.objection(trial):
                frontier[re.sub(r"\d+", "", reason)] = trial
            else:
                yield trial

    def _simplified(self, trial: Trial) -> Trial | None:
        """With most attributes at their defaults."""
        attrs = {
            name: default
            if self._random.random() < 0.85
            else self._random.choice([default, *others])
            for name, (default, *others) in self._mutator.values.items()
        }
        return self._mutator.repaired(trial.but(attrs=attrs))

    def _rounded(self, trial: Trial) -> Trial | None:
        """With one size for its inputs' last axes and one for the others, which keeps ties."""
        choice, sizes = self._random.choice, {}
        leading, last = (choice([*self._hints * 4, *_ROUND_SIZES, None, None]) for _ in range(2))
        count, batch = choice([0, 1, 2, 2]), choice([leading, 1, 2])
        for slot in self._mutator.slots(trial):
            is_last = slot.position >= len(trial.inputs[int(slot.owner)].shape) - count
            if size := last if is_last else batch if slot == (0, 0) else leading:
                sizes[slot] = size
        rounded = resized(trial, sizes)
        return self._mutator.repaired(rounded) if rounded.size <= 4 * _MEDIUM else None

    def _resized(self, trial: Trial, slot: Slot, size: int) -> Trial | None:
        sizes = axes(trial)
        if slot not in sizes or trial.size * size > 4 * _MEDIUM * sizes[slot]:
            return None
        return self._mutator.resized(trial, slot, size)

    def _stepped(self, trial: Trial) -> Trial | None:
        """With one size, attribute or optional input changed at random."""
        mutator, choice = self._mutator, self._random.choice
        steps: list[Callable[[], Trial | None]] = [lambda: None]
        if slots := mutator.slots(trial):
            sizes = [*_SIZES, *self._hints * 2]
            steps = [lambda: self._resized(trial, choice(slots), choice(sizes))] * 3
        if mutator.values:
            name = choice(mutator.op.attrs)
            steps += [lambda: mutator.with_attr(trial, name, choice(mutator.values[name]))] * 2
        if mutator.op.optional:
            steps.append(lambda: mutator.toggled(trial, choice(sorted(mutator.op.optional))))
        return choice(steps)()

    def _crossed(self) -> Iterator[Trial | None]:
        """Each optional input and each value of each attribute, on calls that had another."""
        mutator = self._mutator
        for base in [self._widened(base) for base in self._bases(2)]:
            yield base
            yield from (mutator.toggled(base, name) for name in sorted(mutator.op.optional))
            for name, values in mutator.values.items():
                yield from (mutator.with_attr(base, name, v) for v in values[: self._count(16)])

    def _widened(self, trial: Trial) -> Trial:
        """With every optional input, and no axis so short that an offset along it is always 0."""
        for name in sorted(trial.op.optional):
            if name in trial.names and trial.inputs[trial.names.index(name)] is None:
                fuller = self._mutator.toggled(trial, name)
                trial = fuller if fuller and self._takes(fuller) else trial
        for slot in self._mutator.slots(trial):
            if axes(trial).get(slot, 3) < 3 and trial.size < _SMALL / 3:
                wider = self._mutator.resized(trial, slot, 3)
                trial = wider if wider and self._takes(wider) else trial
        self._accepted.append(trial := self._mutator.redrawn(trial))
        return trial

    def _extreme(self) -> Iterator[Trial | None]:
        for base in self._bases(4):
            for regime in REGIMES:
                yield self._mutator.in_regime(base, regime)
                if len(base.operands) > 1:
                    at = self._random.choice([min(base.operands), *base.operands])
                    yield self._mutator.in_regime(base, regime, at)

    def _mixed(self) -> Iterator[Trial | None]:
        """Several changes at once."""
        for _ in range(self._count(80)):
            trial = start = self._random.choice(self._accepted)
            for _ in range(self._random.randint(2, 6)):
                step = self._stepped(trial)
                if step and step.size <= max(_MEDIUM, start.size) and self._takes(step):
                    trial = step
            if trial.size <= _SMALL:
                self._accepted.append(trial)
                if self._random.random() < 0.3:
                    yield self._mutator.in_regime(trial, self._random.choice(REGIMES))
            yield self._mutator.redrawn(trial)

    def _listed(self) -> Iterator[Trial | None]:
        if self._mutator.op.list_input is not None:
            for base in self._bases(2):
                yield from (self._mutator.lengthened(base, count) for count in _LIST_LENGTHS)

    def _raised(self) -> Iterator[Trial | None]:
        """Each integer among the attributes made large, if a shape rule can say what is valid."""
        bases = self._bases(3) if self._mutator.op.infer else []
        owners = {slot: base for base in reversed(bases) for slot in integers(base.attrs)}
        for (slot, base), value in product(owners.items(), _LARGE_ATTRIBUTES):
            # A window or a count may need a longer axis.
            longer = (self._resized(base, axis, 2 * value) for axis in self._mutator.slots(base))
            raised = (resized(each, {slot: value}) for each in chain([base], filter(None, longer)))
            yield next(filter(None, map(self._mutator.repaired, raised)), None)

    def _deepened(self) -> Iterator[Trial]:
        for trial in self._bases(2):
            for _ in range(_MORE_AXES):
                if deeper := self._mutator.deepened(trial):
                    yield (trial := deeper)

    def _grown(self) -> Found:
        """Each axis in turn, past the limits of tiles, blocks and narrow counters."""
        bases = self._bases(3)
        ladders = [(base, slot) for base in bases for slot in self._mutator.slots(base)[:12]]
        for rung in _RUNGS:
            climbing, seen = [], set()
            for base, slot in ladders:
                trial = self._climbed(base, slot, rung)
                if trial is None or trial.outline in seen:
                    continue
                seen.add(trial.outline)
                if self._random.random() < 0.5:  # sums that only grow show a narrow accumulator
                    trial = self._mutator.in_regime(trial, "positive") or trial
                if found := self._with_result(trial):
                    yield found
                    climbing += [(base, slot)] * (found[1].seconds < SLOW_REFERENCE)
            # The longest axes cost the most, so they grow in the smallest call alone.
            least = min((base.size for base, _ in climbing), default=0)
            ladders = [each for each in climbing if rung < 1000 or each[0].size == least]

    def _climbed(self, base: Trial, slot: Slot, rung: int) -> Trial | None:
        """With an axis of about `rung`, and the others cut short if that alone makes it large."""
        for other in self._mutator.slots(base):
            sizes = axes(base)
            is_large = base.size * rung > 4 * _MEDIUM * sizes[slot]
            if other != slot and sizes.get(other, 0) > 3 and is_large:
                shorter = self._mutator.resized(base, other, 3)
                if shorter and slot in axes(shorter) and not self._subject.objection(shorter):
                    base = shorter
        old = axes(base)[slot]
        for size in (rung, -(-rung // old) * old, -(-rung // 128) * 128, 1 << rung.bit_length()):
            if self._takes(trial := self._mutator.resized(base, slot, size)):
                return trial
        return None


def _features(trial: Trial) -> set[Any]:
    features: set[Any] = {(name, repr(value)) for name, value in trial.non_default_attrs.items()}
    for at, x in trial.operands.items():
        name = trial.names[at]
        features |= {(name, len(x.shape)), (name, x.dtype), (name, x.size > 32)}
        features |= {(name, "axis", axis) for axis, size in enumerate(x.shape) if size > 1}
    return features


def _integers_in(supports: Any) -> list[int]:
    """Those that a function spells out or has captured: likely the sizes that it asks for."""

    def within(value: Any) -> Iterator[int]:
        if type(value) is int and 1 < value <= _MEDIUM:
            yield value
        elif isinstance(value, CodeType | tuple | frozenset):
            for item in value.co_consts if isinstance(value, CodeType) else value:
                yield from within(item)

    if not hasattr(supports, "__code__"):
        return []
    captured = tuple(cell.cell_contents for cell in supports.__closure__ or ())
    named = tuple(map(supports.__globals__.get, supports.__code__.co_names))
    return sorted(set(within((supports.__code__, captured, named, supports.__defaults__))))
