"""`coverage`: the kernels that a backend still lacks for a model, the most rewarding first."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from opreg import observers
from opreg.devices.core import HOST
from opreg.dispatching.backend_table import AUTO
from opreg.dispatching.dispatcher import Dispatcher
from opreg.dispatching.observing import Observer
from opreg.dispatching.plan import Plan
from opreg.dispatching.scope import Scope
from opreg.dispatching.selection import Fallback, Selection
from opreg.errors import InvalidArgumentError
from opreg.op.call import Call
from opreg.tables import duration, quantity, render
from opreg.tensors.conversions import Transform

_METHODS = {"layout": "prepare_reorder", "cast": "prepare_cast", "copy": "prepare_copy"}


@dataclass
class Missing:
    """The calls of one op and dtype that fell back. `time` includes the moving of their data."""

    op: str
    dtype: str
    reason: str
    stub: str  # the first lines of the kernel to write
    calls: int = 0
    time: float = 0
    transferred: int = 0  # bytes
    layers: list[str] = field(default_factory=list)  # of the source model
    parts: dict[str, str] = field(default_factory=dict)  # stubs of the ops that would do instead


@dataclass
class Coverage:
    backend: str
    native: int = 0  # the kernel calls that ran on the backend
    missing: list[Missing] = field(default_factory=list)
    in_torch: list[Fallback] = field(default_factory=list)  # what no kernel would take from torch
    through_host: dict[str, int] = field(default_factory=dict)  # uses of methods the device lacks

    @property
    def is_complete(self) -> bool:
        return bool(self.native) and not self.missing and not self.in_torch

    def __repr__(self) -> str:
        total = self.native + sum(each.calls for each in self.missing)
        parts = [f"{self.native} of {total} calls ran on {self.backend}"]
        if self.missing:
            header = ("missing", "dtype", "calls", "time", "transfers", "or else", "why")
            parts.append(render(header, map(_cells, self.missing), optional=["or else"]))
        parts += map(str, self.in_torch)
        parts += [
            f"{count} conversion(s) went through the host, since the device has no {method}"
            for method, count in self.through_host.items()
        ]
        stubs = [stub for each in self.missing for stub in (each.stub, *each.parts.values())]
        return "\n\n".join((*parts, *dict.fromkeys(stubs)))


def _cells(each: Missing) -> tuple[object, ...]:
    cost = duration(each.time), quantity(each.transferred, "B")
    return each.op, each.dtype, each.calls, *cost, ", ".join(each.parts), each.reason


def coverage(dispatcher: Dispatcher, run: Callable[[], Any], backend: str) -> Coverage:
    dispatcher.scope().require(backend)
    if (name := dispatcher.scope().resolve(backend)[0]) == AUTO:
        raise InvalidArgumentError("[coverage] expected one backend, such as 'cpu', got 'auto'")
    with dispatcher.use(backend), dispatcher.options(fallback="allow"):
        run()  # compiling and packing are not what a kernel would save
        with observers.observing(_Surveyor(Coverage(name))) as surveyor:
            run()
        surveyor.coverage.missing = _missing(surveyor.costs)
    return surveyor.coverage


@dataclass
class _Cost:
    """Of a call or, in a graph, of a node with its parts and the conversions that it needs."""

    node: Hashable
    layer: str
    fallen: Plan | None = None
    time: float = 0
    transferred: int = 0


class _Surveyor(Observer):
    only_looks = True

    def __init__(self, coverage: Coverage) -> None:
        self.coverage, self.costs = coverage, list[_Cost]()
        self._open: _Cost | None = None  # of the call under way, if that fell back
        self._moving = _Cost(None, "")  # of the transfers since the last kernel

    def on_call(self, plan: Plan, operands: Sequence[Any], proceed: Callable[[], Any]) -> Any:
        fallen = getattr(observers.step.get(), "whole", None) or plan
        if self._open or not fallen.fallback:
            return proceed()
        node = _node()
        if not (self.costs and fallen is not plan and self._is_latest(node, fallen)):
            self.costs.append(_Cost(node, observers.layer(), fallen))
        self._open = cost = self.costs[-1]
        if node and self._moving.node is node:
            cost.time += self._moving.time
            cost.transferred += self._moving.transferred
        self._moving, start = _Cost(None, ""), perf_counter()
        try:
            return proceed()
        finally:
            cost.time += perf_counter() - start
            self._open = None

    def on_kernel(self, plan: Plan, start: float, end: float) -> None:
        self.coverage.native += plan.kernel.backend == self.coverage.backend

    def on_transform(self, transform: Transform, start: float, end: float) -> None:
        device, method = transform.target.device, _METHODS.get(transform.kind)
        if method and device != HOST and not (transform.is_transfer or device.defines(method)):
            self.coverage.through_host[method] = self.coverage.through_host.get(method, 0) + 1
        if self._open:
            self._open.transferred += transform.bytes * transform.is_transfer
        elif node := _node():
            if self._moving.node is not node:
                self._moving = _Cost(node, "")
            cost = self.costs[-1] if self.costs and self.costs[-1].node is node else self._moving
            cost.time += end - start
            cost.transferred += transform.bytes * transform.is_transfer

    def on_fallback(self, fallback: Fallback) -> None:
        if fallback.used == "torch" and fallback not in self.coverage.in_torch:
            self.coverage.in_torch.append(fallback)

    def _is_latest(self, node: Hashable, fallen: Plan) -> bool:
        return self.costs[-1].node is node and self.costs[-1].fallen is fallen


def _node() -> Hashable:
    return getattr(observers.step.get(), "node", None)


def _missing(costs: Sequence[_Cost]) -> list[Missing]:
    found: dict[tuple[str, str], Missing] = {}
    studied: set[Plan] = set()
    for cost in costs:
        plan = cost.fallen
        assert plan and plan.fallback
        scope, call, fallback = plan.planner.scope(), plan.call, plan.fallback
        name, dtype, stub = _wanted(scope, call, fallback.backend)
        missing = found.setdefault((name, dtype), Missing(name, dtype, fallback.reason, stub))
        missing.calls += 1
        missing.time += cost.time
        missing.transferred += cost.transferred
        missing.layers += filter(None, [cost.layer])
        if plan not in studied:
            studied.add(plan)
            for part in _lacking_parts(Selection(scope, call, fallback.backend, None)):
                name, _, stub = _wanted(scope, part, fallback.backend)
                missing.parts.setdefault(name, stub)
    return sorted(found.values(), key=lambda each: -each.time)


def _lacking_parts(selection: Selection) -> Iterator[Call]:
    """The simplest calls that the op decomposes into, as far as they would fall back too."""
    if selection.call.op.decompose:
        with suppress(NotImplementedError):  # the op declines
            for part in selection.select_parts(selection.requested):
                if part.fallback or part.parts:
                    yield from [*_lacking_parts(part)] or [part.call] * bool(part.fallback)


def _wanted(scope: Scope, call: Call, backend: str) -> tuple[str, str, str]:
    """The op, the dtype and the stub of the kernel that would take a call."""
    held = scope.target(backend).device.held_as(call.dtype)
    op, name = call.op, scope.catalog.name_of(call.op)
    dtype = (call.dtype if held is None else held).name
    function = re.sub(r"\W|^(?=\d)", "_", op.name)
    stub = (
        f"@opreg.register_kernel({name!r}, {backend!r}, dtypes=[{dtype!r}])\n"
        f"def {function}({op.kernel_parameters}): ..."
    )
    return name, dtype, stub
