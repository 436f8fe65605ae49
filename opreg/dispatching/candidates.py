"""Ranking the kernels that might take a call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opreg.cache import cached_property
from opreg.config.validation import Place
from opreg.dispatching.backend_table import Target
from opreg.dispatching.rules import Rules
from opreg.kernel.context import Context, Site
from opreg.kernel.definition import Declined, Kernel
from opreg.op.call import Call
from opreg.tensors.conversions import Conversion, Transform


class Rejection(NamedTuple):
    kernel: Kernel
    reason: str


@dataclass
class Candidate:
    """A kernel that has a form for every argument of the call."""

    kernel: Kernel
    site: Site
    pinned: Place | None = None  # by the rule there
    parts: list[Candidate] = field(default_factory=list)  # those of a decomposition
    parts_backend: str | None = None

    @cached_property
    def conversions(self) -> dict[int, Conversion]:
        """By position, for the inputs that are not yet as the kernel takes them."""
        call = self.site.call
        pairs = enumerate(zip(call.inputs, self.site.placement.inputs, strict=True))
        return {
            at: Conversion(given, taken, call.names[at])
            for at, (given, taken) in pairs
            if given and taken and given != taken
        }

    @property
    def transforms(self) -> list[Transform]:
        own = [step for conversion in self.conversions.values() for step in conversion.transforms]
        return own + [step for part in self.parts for step in part.transforms]

    @property
    def rank(self) -> tuple[bool, float, int, int]:
        """Lower is better. A constant is converted only once, so it does not count."""
        repeated = [each for each in self.conversions.values() if not each.source.constant]
        steps = sum(len(each.transforms) for each in repeated)
        return not self.pinned, -self.kernel.priority, steps, len(repeated)


def rank(
    call: Call, entrants: Sequence[tuple[Kernel, Target]], rules: Rules
) -> tuple[Candidate | None, list[Rejection]]:
    """The best kernel that accepts the call, and why each other is not. Ties go to the first."""
    candidates, rejected = [], []
    for kernel, target in entrants:
        try:
            if target.options.deterministic and not kernel.deterministic:
                raise Declined("is not deterministic")
            placement = kernel.place(call, target.device)
        except Declined as reason:
            rejected.append(Rejection(kernel, str(reason)))
        else:
            site = Site(call, placement, target.device, target.options)
            candidates.append(Candidate(kernel, site, rules.pinning(kernel)))
    best = None
    for candidate in sorted(candidates, key=lambda candidate: candidate.rank):
        objection = _outranked(candidate, best) if best else _objection(candidate)
        if objection:
            rejected.append(Rejection(candidate.kernel, objection))
        else:
            best = candidate
    return best, rejected


def _objection(candidate: Candidate) -> str | None:
    site, supports = candidate.site, candidate.kernel.supports
    if supports is None or site.call.is_empty:
        return None
    context = Context(site)
    reason: Any = supports(context, *context.inputs, **site.call.attrs)
    if isinstance(reason, bool):  # a predicate reads the other way round
        return None if reason else "declined the call"
    return None if reason is None else str(reason)


def _outranked(loser: Candidate, winner: Candidate) -> str:
    name = winner.kernel
    if winner.pinned and not loser.pinned:
        return f"{winner.pinned} pins {name}"
    if winner.kernel.priority > loser.kernel.priority:
        return f"has priority {loser.kernel.priority}, below the {name.priority} of {name}"
    if winner.rank < loser.rank:
        return f"needs more conversions than {name}"
    return f"ties with {name}, which comes first; give it a higher priority"
