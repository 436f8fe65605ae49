"""Choosing the kernel for a call. One search serves dispatch, `explain` and the error message."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opreg.dispatching.backend_table import AUTO, REFERENCE, Target
from opreg.dispatching.candidates import Candidate, Rejection, rank
from opreg.dispatching.rules import Rules
from opreg.dispatching.scope import Scope
from opreg.errors import (
    BackendUnavailableError,
    KernelNotFoundError,
    unknown,
)
from opreg.kernel.context import Site
from opreg.kernel.definition import Kernel, Placement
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


class Selection:
    """The search for one call, and its outcome: `chosen`, or None, and why the others were not."""

    def __init__(
        self, scope: Scope, call: Call, backend: str | None, kernel: str | Kernel | None
    ) -> None:
        self.scope, self.call = scope, call
        self.rejected: list[Rejection] = []
        self.notes: list[str] = []
        self.fallback: Fallback | None = None
        self.parts: list[Selection] = []  # if a decomposition is chosen
        self._given_backend, self._given_kernel = backend, kernel
        self.rules = Rules(scope, call)
        self.requested = self._requested_backend()
        self.is_auto = scope.resolve(self.requested)[0] == AUTO
        self.home = (
            self.call.device
            if self.is_auto
            else scope.target(self.requested, self.call.device).device
        )
        self.chosen = self._search()

    @property
    def names_backend(self) -> bool:
        """Whether the caller fixed the backend, so that no rule can change it."""
        return not self.is_auto and bool(self._given_backend or self.scope.used_backend)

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
        met = [self.chosen.kernel, *(rejection.kernel for rejection in self.rejected)]
        kernels = self.scope.kernels(self.call.op)
        reason = f"is not on {self.requested}, the backend asked for"
        if self.is_auto:
            reason = (
                f"auto finds a kernel on {self.chosen.kernel.backend} first; "
                "name this one's backend, or on the same device give it a higher priority"
            )
        return [Rejection(k, reason) for k in kernels if self._is_users(k) and k not in met]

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
        default = self.scope.config.settings.default_backend
        self.scope.config.place_of("default_backend").check(self.scope.resolve, default)
        return default

    def _search(self) -> Candidate | None:
        leading = self.scope.auto_backends(self.call.device) if self.is_auto else [self.requested]
        if self.is_auto and (candidate := self._favourite(leading)):
            return candidate
        for target, is_fallback in self._chain(leading):
            reasons = self._reasons()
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

    def _chain(self, leading: Sequence[str]) -> Iterator[tuple[Target, bool]]:
        """The backends to try in turn, each loaded only once it is reached."""
        pending = [(name, False) for name in leading] + [(REFERENCE, True)]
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
            place = self.scope.config.place_of("backends", name, "fallback")
            for following in target.fallback:
                place.check(self.scope.resolve, following)
                pending.insert(-1, (following, True))
            yield target, is_fallback

    def _available(self, backend: str) -> Target | None:
        try:
            return self.scope.target(backend, self.call.device)
        except BackendUnavailableError as error:
            self._note(str(error))
            return None

    def _allows(self, target: Target) -> bool:
        denied = self.call.op.name in self.scope.config.entry(target.name).deny
        if denied:
            self._note(f"the configuration denies {self.call.op.name} on {target.name}")
        return not denied

    def _favourite(self, backends: Sequence[str]) -> Candidate | None:
        """Under `auto`, a kernel that the user pinned or ranked up beats the order of backends."""
        if self._given_kernel:
            return None
        favoured = [
            kernel
            for kernel in self.scope.kernels(self.call.op)
            if kernel.backend in backends
            and (self.rules.pinning(kernel) or (kernel.priority > 0 and self._is_users(kernel)))
        ]
        targets = {name: self._available(name) for name in {k.backend for k in favoured}}
        return self._best_of(
            [
                (k, target)
                for k in favoured
                if (target := targets[k.backend]) and self._allows(target)
            ]
        )

    def _best_kernel(self, target: Target) -> Candidate | None:
        kernels = [k for k in self.scope.kernels(self.call.op) if k.backend == target.name]
        if self._given_kernel:
            kernels = [kernel for kernel in kernels if self._given_kernel in kernel.aliases]
        elif not kernels:
            self._note(f"{target.name} has no {self.call.op.name} kernel")
        judged = [rejection.kernel for rejection in self.rejected]
        # A tie goes to the backend's own kernel, unless the user's has taken its name.
        shipped = {kernel.name for kernel in kernels if not self._is_users(kernel)}
        kernels.sort(key=lambda kernel: (kernel.name not in shipped, not self._is_users(kernel)))
        return self._best_of([(kernel, target) for kernel in kernels if kernel not in judged])

    def _best_of(self, entrants: Sequence[tuple[Kernel, Target]]) -> Candidate | None:
        best, rejected = rank(self.call, entrants, self.rules)
        self.rejected += rejected
        for kernel, _ in rejected:
            if not (best and best.pinned) and (place := self.rules.pinning(kernel)):
                self._note(f"{place} pins {kernel}, which declines")
        return best

    def _decomposition(
        self, target: Target, rival: Candidate | None, is_fallback: bool
    ) -> Candidate | None:
        """The op as other ops: if its first part runs on `target`, or to reach a user's kernel."""
        op = self.call.op
        if not op.decompose or self._given_kernel or target.name == REFERENCE:
            return None
        if rival and (self._is_favoured(rival) or not self._is_customised()):
            return None
        backend = self.requested if self.rules.backend else self._given_backend
        if is_fallback:
            backend = target.name
        kernel = Kernel(
            op.name, target.name, PLAIN, tuple(op.dtypes), DECOMPOSITION, op.decompose, op.origin
        )
        try:
            parts = self._select_parts(backend)
        except KernelNotFoundError as error:
            self.rejected.append(Rejection(kernel, str(error).partition("\n")[0]))
            return None
        reached = [part.require() for part in parts if part.is_favoured]
        if rival and not reached:
            return None
        if not reached and parts and parts[0].require().kernel.backend != target.name:
            self.rejected.append(
                Rejection(kernel, f"needs {parts[0].call.op.name} on {target.name}")
            )
            return None
        if rival:
            self.rejected.append(Rejection(rival.kernel, f"would hide {reached[0].kernel}"))
        as_given = Placement(self.call.inputs, None, PLAIN)
        site = Site(self.call, as_given, target.device, target.options)
        self.parts = parts
        chosen = [part.require() for part in parts]
        return Candidate(kernel, site, parts=chosen, parts_backend=backend)

    def _select_parts(self, backend: str | None) -> list[Selection]:
        """Run the decomposition on specs in place of tensors."""
        parts = []

        def select(op: Op, inputs: Any, attrs: Any, *_: Any) -> Any:
            call = Call.validate(op, specs_of(op.flatten(inputs)), attrs)
            parts.append(part := Selection(self.scope, call, backend, None))
            outputs = part.require().site.placement.outputs or call.outputs or call.present[:1]
            results = [call.as_returned(at, spec) for at, spec in enumerate(outputs)]
            return results[0] if len(results) == 1 else tuple(results)

        def dispatch(name: str, /, *args: Any, **kwargs: Any) -> Any:
            return self.scope.catalog.op(name).bind(select)(*args, **kwargs)

        op = self.call.op
        assert op.decompose
        op.decompose(dispatch, *op.regroup(self.call.inputs), **self.call.attrs)
        return parts

    def _is_users(self, kernel: Kernel) -> bool:
        return kernel.backend != REFERENCE and not self.scope.backends.ships(kernel)

    def _is_favoured(self, candidate: Candidate) -> bool:
        if candidate.kernel.name == DECOMPOSITION:
            return any(map(self._is_favoured, candidate.parts))
        return bool(candidate.pinned) or self._is_users(candidate.kernel)

    def _is_customised(self) -> bool:
        config = self.scope.config
        return bool(config.rules or config.kernels) or any(
            map(self._is_users, self.scope.catalog.kernels())
        )

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _reasons(self) -> str:
        declined = (f"{kernel.name} {reason}" for kernel, reason in self.rejected)
        return "; ".join(dict.fromkeys((*self.notes, *declined)))

    def _failure(self) -> str:
        call, kernels = self.call, self.scope.kernels(self.call.op)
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
