"""Choosing the kernel for a call. One search serves dispatch, `explain` and the error message."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opreg.devices.core import HOST, Device
from opreg.dispatching.backend_table import AUTO, REFERENCE, Target
from opreg.dispatching.candidates import Candidate, Entrant, Rejection, grouped, rank
from opreg.dispatching.menus import Menu, is_customised
from opreg.dispatching.rules import Rules
from opreg.dispatching.scope import Scope
from opreg.errors import (
    BackendUnavailableError,
    KernelNotFoundError,
    unknown,
)
from opreg.kernel.context import Site
from opreg.kernel.definition import Kernel, Placement
from opreg.kernel.results import promised
from opreg.layouts import PLAIN
from opreg.op.call import Call
from opreg.op.definition import Op
from opreg.tensors.operands import specs_of

DECOMPOSITION = "decomposition"


class Fallback(NamedTuple):
    """A call that was meant for `backend` and ran on `used`."""

    op: str
    backend: str
    dtype: str
    used: str
    reason: str

    def __str__(self) -> str:
        return (
            f"{self.op} ({self.dtype}) fell back from {self.backend} to {self.used}: {self.reason}"
        )


class Route:
    """Where a search begins, for a backend as it was asked for and the inputs' device."""

    def __init__(self, scope: Scope, requested: str, device: Device) -> None:
        self.is_auto = scope.resolve(requested)[0] == AUTO
        self.home = device if self.is_auto else scope.target(requested, device).device
        self.leading = scope.auto_backends(device) if self.is_auto else [requested]
        self.first: Target | None = None  # the first of those, once it has been loaded


class Selection:
    """The search for one call, and its outcome: `chosen`, or None, and why the others were not.

    Unless it `explains`, it stops at the winner and says nothing of the kernels after that.
    """

    def __init__(
        self, scope: Scope, call: Call, backend: str | None, kernel: Any, explains: bool = False
    ) -> None:
        self.scope, self.call, self._explains = scope, call, explains
        self.rejected: list[Rejection] = []
        self.notes: list[str] = []
        self.fallback: Fallback | None = None
        self.parts: list[Selection] = []  # if a decomposition is chosen
        self._given_backend, self._given_kernel = backend, kernel
        self.rules = Rules(scope, call)
        self.requested = self._requested_backend()
        scope.resolve(self.requested)  # which refuses what is no name
        self._route = route = scope.memo(Route, self.requested, call.device)
        self.is_auto, self.home = route.is_auto, route.home
        if self.home.dtypes and any(self.home.held_as(x.dtype) is None for x in call.outputs or ()):
            self.home = HOST
        self.chosen = self._search()

    @property
    def names_backend(self) -> bool:
        """Whether the caller fixed the backend, so that no rule can change it."""
        return not self.is_auto and bool(self._given_backend or self.scope.used_backend)

    @property
    def asked_for(self) -> tuple[str | None, Any]:
        """The call's own `backend=` and `kernel=`."""
        return self._given_backend, self._given_kernel

    @property
    def is_open_to_search(self) -> bool:
        """Whether `exhaustive_search` is on, and nothing has settled the choice already."""
        chosen = self.require()
        settled = self._given_kernel or chosen.pinned or chosen.parts or self.fallback
        is_wanted = chosen.site.options.exhaustive_search and chosen.kernel.backend != REFERENCE
        return is_wanted and not (settled or self.call.is_empty)

    @property
    def is_favoured(self) -> bool:
        """Whether the call runs a kernel that the user pinned or brought."""
        return bool(self.chosen and not self.fallback and self._is_favoured(self.chosen))

    def overlooked(self) -> list[Rejection]:
        """Users' kernels that the search never came to, since they are on another backend."""
        if self.chosen is None or self._given_kernel:
            return []
        met = {self.chosen.kernel, *(rejection.kernel for rejection in self.rejected)}
        reason = f"is not on {self.requested}, the backend asked for"
        if self.is_auto:
            reason = (
                f"auto finds a kernel on {self.chosen.kernel.backend} first; "
                "name this one's backend, or on the same device give it a higher priority"
            )
        return [Rejection(k, reason) for k in self._menu.users if k not in met]

    @property
    def _menu(self) -> Menu:
        """Not kept, since the search may load a backend."""
        return self.scope.memo(Menu, self.call.op)

    def require(self) -> Candidate:
        if self.chosen is None:
            raise KernelNotFoundError(self._failure())
        return self.chosen

    def _requested_backend(self) -> str:
        for named in (self._given_backend, self.scope.used_backend):
            if named is not None:
                return named
        if self.rules.backend:
            return self.rules.backend
        return self.scope.memo(_default_backend)

    def _search(self) -> Candidate | None:
        if self.is_auto and (candidate := self._favourite(self._route.leading)):
            return candidate
        for target, is_fallback in self._chain():
            reasons = self._reasons() if is_fallback else ""
            candidate = self._best_kernel(target) if self._allows(target) else None
            if candidate := self._decomposition(target, candidate, is_fallback) or candidate:
                if is_fallback:
                    asked = self.scope.resolve(self.requested)[0]
                    dtype = self.call.dtype.name
                    self.fallback = Fallback(self.call.op.name, asked, dtype, target.name, reasons)
                return candidate
        if not self._given_kernel and self.call.dtype.name not in self.call.op.dtypes:
            self.notes.append(
                f"{self.call.op.name} is defined for {', '.join(self.call.op.dtypes)}"
            )
        return None

    def _chain(self) -> Iterator[tuple[Target, bool]]:
        """The backends to try in turn, each loaded only once it is reached."""
        route = self._route
        if usual := route.first:
            yield usual, False
        pending = [(name, False) for name in route.leading] + [(REFERENCE, True)]
        seen = set()
        while pending:
            text, is_fallback = pending.pop(0)
            if is_fallback and not self.is_auto:
                if self._given_kernel:
                    return
                if self.scope.config.settings.fallback == "error":
                    self.notes.append("`fallback: error` forbids trying another backend")
                    return
            name = self.scope.resolve(text)[0]
            if name in seen or not (target := self._available(text)):
                continue
            seen.add(name)
            self.scope.memo(_check_fallbacks, name, *target.fallback)
            if not is_fallback and text == route.leading[0]:
                route.first = target
            if target is not usual:
                yield target, is_fallback
            pending[-1:-1] = [(following, True) for following in target.fallback]

    def _available(self, backend: str) -> Target | None:
        try:
            return self.scope.target(backend, self.call.device)
        except BackendUnavailableError as error:
            self._note(str(error))
            return None

    def _allows(self, target: Target) -> bool:
        denied = target.name in self._menu.denied_by
        if denied:
            self._note(f"the configuration denies {self.call.op.name} on {target.name}")
        return not denied

    def _favourite(self, backends: Sequence[str]) -> Candidate | None:
        """Under `auto`, a kernel that the user pinned or ranked up beats the order of backends."""
        if self._given_kernel:
            return None
        menu, pinning = self._menu, self.rules.pinning
        if not (self.rules.matching or menu.promoted):
            return None
        pinned = list(filter(pinning, menu.kernels)) if self.rules.matching else []
        favoured = [k for k in dict.fromkeys((*pinned, *menu.promoted)) if k.backend in backends]
        if not favoured:
            return None
        targets = {name: self._available(name) for name in {k.backend for k in favoured}}
        usable = {name: each for name, each in targets.items() if each and self._allows(each)}
        kernels = [kernel for kernel in favoured if kernel.backend in usable]
        return self._best_of(sorted(kernels, key=lambda kernel: -kernel.priority), usable)

    def _best_kernel(self, target: Target) -> Candidate | None:
        menu, targets = self._menu, {target.name: target}
        kernels = menu.on(target.name)
        if kernels and not (self._given_kernel or self.rejected or self.rules.matching):
            return rank(
                self.call, menu.unpinned[target.name], targets, self.rejected, self._explains
            )
        if self._given_kernel:
            kernels = [kernel for kernel in kernels if self._given_kernel in kernel.aliases]
        elif not kernels:
            self._note(f"{target.name} has no {self.call.op.name} kernel")
        if self.rejected:
            judged = {id(rejection.kernel) for rejection in self.rejected}
            kernels = [kernel for kernel in kernels if id(kernel) not in judged]
        return self._best_of(kernels, targets)

    def _best_of(self, kernels: Sequence[Kernel], targets: dict[str, Target]) -> Candidate | None:
        """`kernels` come by priority."""
        pinning, is_users, earlier = self.rules.pinning, self._menu.is_users, len(self.rejected)
        kernels = sorted(kernels, key=lambda kernel: not pinning(kernel))
        entrants = (Entrant(k, pinning(k), is_users(k)) for k in kernels)
        best = rank(self.call, grouped(entrants), targets, self.rejected, self._explains)
        for kernel, _ in self.rejected[earlier:]:
            if not (best and best.pinned) and (place := pinning(kernel)):
                self._note(f"{place} pins {kernel}, which declines")
        return best

    def _decomposition(
        self, target: Target, rival: Candidate | None, is_fallback: bool
    ) -> Candidate | None:
        """The op as other ops: if its first part runs on `target`, or to reach a user's kernel."""
        op = self.call.op
        if not op.decompose or self._given_kernel or target.name == REFERENCE:
            return None
        if rival and (not self.scope.memo(is_customised) or self._is_favoured(rival)):
            return None
        backend = self.requested if self.rules.backend else self._given_backend
        if is_fallback:
            backend = target.name
        kernel = Kernel(
            op.name, target.name, PLAIN, tuple(op.dtypes), DECOMPOSITION, op.decompose, op.origin
        )
        try:
            parts = self.select_parts(backend)
        except NotImplementedError as error:  # a part has no kernel, or the op declines
            self.rejected.append(Rejection(kernel, str(error).partition("\n")[0]))
            return None
        reached = [part.require() for part in parts if part.is_favoured]
        if rival and not reached:
            return None
        if not reached and parts and parts[0].require().kernel.backend != target.name:
            self.rejected.append(Rejection(kernel, _lack(parts[0], target.name)))
            return None
        if rival:
            self.rejected.append(Rejection(rival.kernel, f"would hide {reached[0].kernel}"))
        as_given = Placement(self.call.inputs, None, PLAIN)
        site = Site(self.call, as_given, target.device, target.options)
        self.parts = parts
        chosen = [part.require() for part in parts]
        return Candidate(kernel, site, parts=chosen, parts_backend=backend)

    def select_parts(self, backend: str | None) -> list[Selection]:
        """Run the decomposition on specs in place of tensors."""
        parts, op = [], self.call.op

        def dispatch(name: str | Op, /, *args: Any, **kwargs: Any) -> Any:
            called = self.scope.catalog.op(name, caller=op)
            inputs, attrs, *_ = called.arguments(*args, **kwargs)
            call = Call.validate(called, specs_of(called.flatten(inputs)), attrs)
            parts.append(part := Selection(self.scope, call, backend, None, self._explains))
            site = part.require().site
            left = enumerate(site.placement.outputs or call.outputs or call.present[:1])
            results = [call.as_returned(at, promised(site, at, spec, None)) for at, spec in left]
            return results[0] if len(results) == 1 else tuple(results)

        assert op.decompose
        op.decompose(dispatch, *op.regroup(self.call.inputs), **self.call.attrs)
        return parts

    def _is_favoured(self, candidate: Candidate) -> bool:
        if candidate.kernel.name == DECOMPOSITION:
            return any(map(self._is_favoured, candidate.parts))
        return bool(candidate.pinned) or self.scope.is_users(candidate.kernel)

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _reasons(self) -> str:
        declined = (f"{kernel.family or kernel.name} {reason}" for kernel, reason in self.rejected)
        return "; ".join(dict.fromkeys((*self.notes, *declined)))

    def _failure(self) -> str:
        call, kernels = self.call, self._menu.kernels
        key = f"({call.op.name}, {self.requested}, {call.present[0].layout}, {call.dtype})"
        lines = [f"no kernel for {key}"]
        if self._given_kernel and not self.rejected:
            backend = self.scope.resolve(self.requested)[0]
            names = [k.name for k in kernels if self.is_auto or k.backend == backend]
            lines[0] += f": {unknown('kernel', self._given_kernel, names)}"
        lines += [f"  {kernel}: {reason}" for kernel, reason in self.rejected]
        lines += [f"  {note}" for note in self.notes]
        lines.append("The keys that exist:")
        named = [k for k in kernels if self._given_kernel in k.aliases] or kernels
        lines += [
            f"  ({k.op}, {k.backend}, {k.layout}, {' '.join(k.dtypes)}) {k.name}" for k in named
        ]
        return "\n".join(lines)


def _lack(part: Selection, backend: str) -> str:
    """Why a part of a decomposition does not run on `backend`."""
    needs = f"needs {part.call.op.name} on {backend}"
    for kernel, reason in part.rejected:
        if kernel.backend == backend and kernel.name != DECOMPOSITION:
            return f"{needs}, where {kernel.family or kernel.name} {reason}"
    return needs


def _default_backend(scope: Scope) -> str:
    default = scope.config.settings.default_backend
    scope.config.place_of("default_backend").check(scope.resolve, default)
    return default


def _check_fallbacks(scope: Scope, backend: str, *fallbacks: str) -> None:
    for name in fallbacks:
        scope.config.place_of("backends", backend, "fallback").check(scope.resolve, name)
