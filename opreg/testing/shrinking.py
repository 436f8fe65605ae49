"""From a failing call to a smallest one."""

import time
from collections.abc import Callable, Iterator

from opreg.layouts import PLAIN
from opreg.testing.mutations import Mutator
from opreg.testing.resizing import axes
from opreg.testing.trials import MOST_SPELLED_OUT, Trial

_MOST_SECONDS = 3


def shrink(trial: Trial, mutator: Mutator, fails: Callable[[Trial], bool]) -> None:
    """Simplify the call, and then bisect each axis, for as long as it still `fails`."""
    deadline = time.process_time() + _MOST_SECONDS

    def adopts(other: Trial | None) -> bool:
        nonlocal trial
        is_new = other is not None and other is not trial and time.process_time() < deadline
        if other and is_new and other.size <= trial.size and fails(other):
            trial = other
            return True
        return False

    before = None
    while before != trial.outline:
        before = trial.outline
        while any(map(adopts, _simpler(trial, mutator))):
            pass
        for slot in sorted(mutator.slots(trial), key=axes(trial).__getitem__, reverse=True):
            passing, size = 0, 1
            while size < axes(trial).get(slot, 0):
                if not adopts(mutator.resized(trial, slot, size)) or axes(trial)[slot] > size:
                    passing = size
                size = max((passing + axes(trial)[slot]) // 2, passing + 1)


def _simpler(trial: Trial, mutator: Mutator) -> Iterator[Trial | None]:
    if trial.layout is not PLAIN:
        yield trial.but(layout=PLAIN)
    for at, x in trial.operands.items():
        if trial.names[at] in trial.op.optional:
            yield mutator.toggled(trial, trial.names[at])
        if x.draw and x.given is not None and x.size > MOST_SPELLED_OUT:
            yield trial.with_input(at, x.redrawn(at))  # a recipe is shorter to print
    for name in trial.non_default_attrs:
        parameter = trial.op.signature.parameters[name]
        if parameter.default is not parameter.empty:
            yield mutator.with_attr(trial, name, parameter.default)
    if count := len(trial.inputs) - len(trial.op.inputs):
        yield from (mutator.lengthened(trial, n) for n in (count // 2 + 1, count) if n <= count)
