"""Recording what ran."""

from __future__ import annotations

import os
import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

from opreg.devices.core import Spec, outline
from opreg.dispatching.observing import Observer
from opreg.layouts import Layout
from opreg.observers import layer, observing
from opreg.tables import duration, render
from opreg.tensors.conversions import Transform
from opreg.tensors.core import Tensor

if TYPE_CHECKING:
    from opreg.dispatching.plan import Plan
    from opreg.dispatching.selection import Fallback


@dataclass(frozen=True, kw_only=True)
class _Timed:
    start: float  # seconds since the trace began
    time: float
    layer: str = ""  # of the source model
    thread: int = field(default_factory=threading.get_ident, repr=False)


@dataclass(frozen=True)
class CallRecord(_Timed):
    op: str
    backend: str
    kernel: str
    layout: Layout
    inputs: tuple[Spec, ...]

    def __str__(self) -> str:
        return f"{self.op}: {self.kernel} ({self.backend}, {self.layout})"


@dataclass(frozen=True)
class TransformRecord(Transform, _Timed):
    pass


class Trace(Observer):
    """The kernels, transforms, fallbacks and reads of a `with opreg.trace()` block, in order."""

    only_looks = True

    def __init__(self) -> None:
        self.calls: list[CallRecord] = []
        self.transforms: list[TransformRecord] = []
        self.fallbacks: list[Fallback] = []
        self.reads: list[Spec] = []
        self._began = perf_counter()

    def on_kernel(self, plan: Plan, start: float, end: float) -> None:
        kernel = plan.kernel
        record = CallRecord(
            op=kernel.op,
            backend=kernel.backend,
            kernel=kernel.name,
            layout=plan.site.placement.layout,
            inputs=tuple(plan.call.present),
            start=start - self._began,
            time=end - start,
            layer=layer(),
        )
        self.calls.append(record)

    def on_view(self, op: str, source: Spec, moment: float) -> None:
        where = op, source.device.partition(":")[0], "view", source.layout, (source,)
        self.calls.append(CallRecord(*where, start=moment - self._began, time=0.0, layer=layer()))

    def on_transform(self, transform: Transform, start: float, end: float) -> None:
        self.transforms.append(
            TransformRecord(
                **vars(transform), start=start - self._began, time=end - start, layer=layer()
            )
        )

    def on_fallback(self, fallback: Fallback) -> None:
        self.fallbacks.append(fallback)

    def on_read(self, tensor: Tensor) -> None:
        self.reads.append(tensor.spec)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file that Perfetto opens."""
        import json

        events = [
            {
                "name": event.op if isinstance(event, CallRecord) else str(event),
                "cat": _kind(event),
                "ph": "X",
                "ts": event.start * 1e6,
                "dur": event.time * 1e6,
                "pid": os.getpid(),
                "tid": event.thread,
                "args": {"what": str(event), "data": _data(event), "layer": event.layer},
            }
            for event in self._events()
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def __repr__(self) -> str:
        rows = [(_kind(e), e, _data(e), duration(e.time), e.layer) for e in self._events()]
        table = render(("step", "what", "data", "time", "layer"), rows, optional=["layer"])
        fallbacks = dict.fromkeys(map(str, self.fallbacks))
        return "\n".join((table, *fallbacks))

    def _events(self) -> list[CallRecord | TransformRecord]:
        events: list[CallRecord | TransformRecord] = [*self.calls, *self.transforms]
        return sorted(events, key=lambda event: event.start)


def trace() -> AbstractContextManager[Trace]:
    return observing(Trace())


def _kind(event: CallRecord | TransformRecord) -> str:
    return "kernel" if isinstance(event, CallRecord) else "transform"


def _data(event: CallRecord | TransformRecord) -> str:
    if isinstance(event, TransformRecord):
        return f"{event.bytes} bytes"
    return ", ".join(map(outline, event.inputs))
