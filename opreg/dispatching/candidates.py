"""Ranking the kernels that might take a call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from opreg.config.validation import Place
from opreg.devices.core import Spec
from opreg.dispatching.backend_table import Target
from opreg.errors import Declined
from opreg.kernel.context import Context, Site
from opreg.kernel.definition import Kernel
from opreg.op.call import Call
from opreg.tensors.conversions import Conversion, Transform


class Rejection(NamedTuple):
    kernel: Kernel
    reason: str


@dataclass(eq=False)
class Candidate:
    """A kernel that has a form for every argument of the call."""

    kernel: Kernel
    site: Site
    pinned: Place | None = None  # by the rule there
    parts: Sequence[Candidate] = ()  # those of a decomposition
    parts_backend: str | None = None
    prepared: Callable[..., Any] | None = None  # what a preparing kernel returned

    def __post_init__(self) -> None:
        call, taken = self.site.call, self.site.placement.inputs
        # By position, for the inputs that are not yet as the kernel takes them.
        self.conversions = (
            {}
            if call.inputs == taken
            else {
                at: _conversion(given, taken[at], call.names[at])  # type: ignore[arg-type]
                for at, given in enumerate(call.inputs)
                if given != taken[at]
            }
        )

    @property
    def transforms(self) -> list[Transform]:
        own = [step for conversion in self.conversions.values() for step in conversion.transforms]
        return own + [step for part in self.parts for step in part.transforms]

    @property
    def cost(self) -> tuple[int, int]:
        """Lower is better. A constant is converted only once, so it does not count."""
        repeated = [each for each in self.conversions.values() if not each.source.constant]
        return sum([len(each.transforms) for each in repeated]), len(repeated)


def _conversion(source: Spec, target: Spec, name: str) -> Conversion:
    """Weights keep their shape from call to call. Two devices of one name may convert apart."""
    if not source.constant:
        return Conversion(source, target, name)
    return _lasting_conversion(source, target, name, id(source.device), id(target.device))


@lru_cache(1024)
def _lasting_conversion(source: Spec, target: Spec, name: str, *devices: int) -> Conversion:
    return Conversion(source, target, name)


class Entrant(NamedTuple):
    kernel: Kernel
    pinned: Place | None
    is_users: bool


def grouped(entrants: Iterable[Entrant]) -> list[list[Entrant]]:
    """Those of equal standing together. They come pinned first, and then by priority."""
    groups = groupby(entrants, lambda each: (not each.pinned, each.kernel.priority))
    return [list(equals) for _, equals in groups]


def rank(
    call: Call,
    groups: Iterable[list[Entrant]],
    targets: dict[str, Target],
    rejected: list[Rejection],
    explains: bool,
) -> Candidate | None:
    """The best kernel that accepts the call.

    `rejected` gets why each other is not: for those after the winner only if it `explains`.
    """
    best = None
    for equals in groups:
        for candidate in _cheapest_first(call, equals, targets, rejected):
            objection = _outranked(candidate, best) if best else _objection(candidate)
            if objection:
                rejected.append(Rejection(candidate.kernel, objection))
            elif explains:
                best = candidate
            else:
                return candidate
    return best


def _cheapest_first(
    call: Call, entrants: Iterable[Entrant], targets: dict[str, Target], rejected: list[Rejection]
) -> Iterator[Candidate]:
    """Ties go to the first, so one that converts nothing need not wait for the rest."""
    costly = []
    for kernel, pinned, is_users in entrants:
        target = targets[kernel.backend]
        try:
            if not kernel.deterministic and target.options.deterministic:
                raise Declined("is not deterministic")
            placement = kernel.place(call, target.device)
        except Declined as reason:
            rejected.append(Rejection(kernel, str(reason)))
            continue
        registration = kernel.registration if is_users else None
        site = Site(call, placement, target.device, target.options, registration, kernel.params)
        candidate = Candidate(kernel, site, pinned)
        if candidate.conversions and any(candidate.cost):
            costly.append(candidate)
        else:
            yield candidate
    yield from sorted(costly, key=lambda candidate: candidate.cost)


def _objection(candidate: Candidate) -> str | None:
    """Ask the kernel, and have it prepare."""
    kernel, call = candidate.kernel, candidate.site.call
    if call.is_empty or not (kernel.supports or kernel.prepares):
        return None
    inputs = (context := Context(candidate.site)).inputs
    reason: Any = kernel.supports and kernel.supports(context, *inputs, **call.attrs)
    if reason is False:  # a predicate reads the other way round
        return "declined the call"
    if reason is not None and reason is not True and str(reason):
        return str(reason)
    if kernel.prepares:
        try:
            candidate.prepared = kernel.function(context, *inputs, **call.attrs)
        except Declined as declined:
            return str(declined) or "declined the call"
    return None


def _outranked(loser: Candidate, winner: Candidate) -> str:
    name = winner.kernel
    if winner.pinned and not loser.pinned:
        return f"{winner.pinned} pins {name}"
    if winner.kernel.priority > loser.kernel.priority:
        return f"has priority {loser.kernel.priority}, below the {name.priority} of {name}"
    if winner.cost < loser.cost:
        return f"needs more conversions than {name}"
    return f"ties with {name}, which comes first; give it a higher priority"
