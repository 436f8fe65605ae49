"""`coverage`: the kernels that a backend still lacks for a model, the most rewarding first."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from opreg.dispatching.backend_table import AUTO
from opreg.dispatching.dispatcher import Dispatcher
from opreg.dispatching.observing import Observer
from opreg.dispatching.plan import Plan
from opreg.dispatching.selection import Fallback
from opreg.errors import InvalidArgumentError
from opreg.observers import observing
from opreg.tables import duration, quantity, render
from opreg.tensors.conversions import Transform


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


@dataclass
class Coverage:
    backend: str
    native: int = 0  # the kernel calls that ran on the backend
    missing: list[Missing] = field(default_factory=list)
    in_torch: list[Fallback] = field(default_factory=list)  # what no kernel would take from torch

    @property
    def is_complete(self) -> bool:
        return bool(self.native) and not self.missing and not self.in_torch

    def __repr__(self) -> str:
        total = self.native + sum(each.calls for each in self.missing)
        parts = [f"{self.native} of {total} calls ran on {self.backend}"]
        if rows := [
            (m.op, m.dtype, m.calls, duration(m.time), quantity(m.transferred, "B"), m.reason)
            for m in self.missing
        ]:
            parts.append(render(("missing", "dtype", "calls", "time", "transfers", "why"), rows))
        parts += map(str, self.in_torch)
        return "\n\n".join((*parts, *(each.stub for each in self.missing)))


def coverage(dispatcher: Dispatcher, run: Callable[[], Any], backend: str) -> Coverage:
    dispatcher.scope().require(backend)
    if (name := dispatcher.scope().resolve(backend)[0]) == AUTO:
        raise InvalidArgumentError("[coverage] expected one backend, such as 'cpu', got 'auto'")
    with dispatcher.use(backend), dispatcher.options(fallback="allow"):
        run()  # compiling and packing are not what a kernel would save
        with observing(_Surveyor(Coverage(name))) as surveyor:
            run()
    surveyor.coverage.missing = sorted(surveyor.missing.values(), key=lambda each: -each.time)
    return surveyor.coverage


class _Surveyor(Observer):
    def __init__(self, coverage: Coverage) -> None:
        self.coverage = coverage
        self.missing: dict[tuple[str, str], Missing] = {}
        self._transferred = 0

    def on_call(self, plan: Plan, operands: Sequence[Any], proceed: Callable[[], Any]) -> Any:
        if not (fallback := plan.fallback):
            return proceed()
        start, transferred = perf_counter(), self._transferred
        result = proceed()
        time = perf_counter() - start
        key = plan.planner.scope().catalog.name_of(plan.call.op), fallback.dtype
        if key not in self.missing:
            self.missing[key] = Missing(*key, fallback.reason, _stub(plan, key[0], fallback))
        missing = self.missing[key]
        missing.calls += 1
        missing.time += time
        missing.transferred += self._transferred - transferred
        return result

    def on_kernel(self, plan: Plan, start: float, end: float) -> None:
        self.coverage.native += plan.kernel.backend == self.coverage.backend

    def on_transform(self, transform: Transform, start: float, end: float) -> None:
        self._transferred += transform.bytes * (transform.source.device != transform.target.device)

    def on_fallback(self, fallback: Fallback) -> None:
        if fallback.used == "torch" and fallback not in self.coverage.in_torch:
            self.coverage.in_torch.append(fallback)


def _stub(plan: Plan, name: str, fallback: Fallback) -> str:
    op = plan.call.op
    function = re.sub(r"\W|^(?=\d)", "_", op.name)
    return (
        f"@opreg.register_kernel({name!r}, {fallback.backend!r}, dtypes=[{fallback.dtype!r}])\n"
        f"def {function}({op.kernel_parameters}): ..."
    )
