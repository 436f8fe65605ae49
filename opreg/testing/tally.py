"""What a check covered, and what it did not."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from opreg.testing.trials import Trial


class Checked(int):
    """The number of calls that passed. Its `repr` says the rest."""

    declined: int = 0
    never_varied: tuple[str, ...] = ()  # attributes of one value; inputs always or never given
    notes: tuple[str, ...] = ()

    __str__ = int.__repr__

    def __repr__(self) -> str:
        return f"{self} calls passed{self.gaps}"

    @property
    def gaps(self) -> str:
        declined = [f"{self.declined} declined"] * bool(self.declined)
        unvaried = [f"never varied: {', '.join(self.never_varied)}"] * bool(self.never_varied)
        return "".join(f"; {gap}" for gap in (*declined, *unvaried, *self.notes))


@dataclass
class Tally:
    ran: Counter[str] = field(default_factory=Counter)  # by kernel
    reasons: dict[str, str] = field(default_factory=dict)  # by kernel, one for declining
    declined: int = 0
    notes: list[str] = field(default_factory=list)
    _seen: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def passed(self, kernel: str, trial: Trial) -> None:
        if not trial.size:
            return
        self.ran[kernel] += 1
        given = {n: x is None for n, x in zip(trial.names, trial.inputs, strict=True)}
        optional = {name: given[name] for name in given if name in trial.op.optional}
        for name, value in (optional | trial.attrs).items():
            self._seen[name].add(repr(value))

    def result(self) -> Checked:
        checked = Checked(self.ran.total())
        checked.declined, checked.notes = self.declined, tuple(dict.fromkeys(self.notes))
        checked.never_varied = tuple(name for name, seen in self._seen.items() if len(seen) == 1)
        return checked
