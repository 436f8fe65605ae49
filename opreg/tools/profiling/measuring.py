"""Timing a model step by step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import Any

from opreg.devices.core import Device, outline
from opreg.dispatching.dispatcher import Dispatcher
from opreg.dispatching.observing import Observer
from opreg.dispatching.plan import Plan
from opreg.observers import observing, unobserved
from opreg.tensors.conversions import Transform
from opreg.tools.profiling.costs import bytes_of, flops_of
from opreg.tools.profiling.peaks import Peak, measure_peak
from opreg.tools.profiling.profile import Profile
from opreg.tools.profiling.rows import Row

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 1, 2, 30

Event = tuple[Plan | Transform, float]  # and its seconds


class _Stopwatch(Observer):
    """It does as little as it can while the model runs."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._outermost: list[tuple[float, float]] = []

    def on_kernel(self, plan: Plan | Transform, start: float, end: float) -> None:
        own = end - start
        while self._outermost and self._outermost[-1][0] >= start:  # such as packing, in a kernel
            began, ended = self._outermost.pop()
            own -= ended - began
        self._outermost.append((start, end))
        self.events.append((plan, own))

    on_transform = on_kernel  # type: ignore[assignment]


def profile(dispatcher: Dispatcher, run: Callable[[], Any]) -> Profile:
    """The fastest of several runs, which take turns with runs that nobody watches."""
    with observing(_Stopwatch()) as warm_up:
        run()
    devices = {_device(subject) for subject, _ in warm_up.events}

    def seconds() -> float:
        start = perf_counter()
        run()
        for device in devices:
            device.synchronize()
        return perf_counter() - start

    plain: list[float] = []
    watched: list[tuple[float, list[Event]]] = []
    with unobserved():
        while len(plain) < _FEWEST_RUNS or (len(plain) < _MOST_RUNS and sum(plain) < _SECONDS):
            plain.append(seconds())
            with observing(_Stopwatch()) as stopwatch:
                watched.append((seconds(), stopwatch.events))
        time, events = min(watched, key=lambda each: each[0])
        peaks = _peaks(dispatcher, [each for each, _ in events if isinstance(each, Plan)])
    steps = [_limited(_step(*event), event[0], peaks) for event in events]
    return Profile(steps, time, min(plain), peaks)


def _device(subject: Plan | Transform) -> Device:
    return subject.site.device if isinstance(subject, Plan) else subject.target.device


def _peaks(dispatcher: Dispatcher, plans: list[Plan]) -> dict[tuple[str, str], Peak]:
    """For each dtype of a device's products, or if it ran none, for float32."""
    products = [plan for plan in plans if flops_of(plan.call)]
    wanted = {(p.site.device, p.call.dtype.name): p.kernel.backend for p in products}
    for plan in plans:
        if all(device != plan.site.device for device, _ in wanted):
            wanted[plan.site.device, "float32"] = plan.kernel.backend
    return {key: measure_peak(dispatcher, backend, *key) for key, backend in wanted.items()}


def _step(subject: Plan | Transform, time: float) -> Row:
    if isinstance(subject, Plan):
        call, kernel = subject.call, subject.kernel
        inputs = ", ".join(map(outline, call.present))
        names = kernel.op, str(kernel), inputs, kernel.backend
        return Row("kernel", *names, 1, time, flops_of(call), bytes_of(call))
    source, target = subject.source, subject.target
    is_transfer = source.device != target.device
    op = "transfer" if is_transfer else subject.kind
    change = str(subject).removeprefix(f"{subject.argument}: ")
    moved = target.nbytes + (0 if is_transfer else source.nbytes)
    kind = "transfer" if is_transfer else "conversion"
    return Row(kind, f"({op})", change, outline(source), "", 1, time, 0, moved)


def _limited(step: Row, subject: Plan | Transform, peaks: dict[tuple[str, str], Peak]) -> Row:
    own = {dtype: peak for (device, dtype), peak in peaks.items() if device == _device(subject)}
    bandwidth = max((peak.bytes for peak in own.values()), default=0)
    rate = own[subject.call.dtype.name].flops if step.flops and isinstance(subject, Plan) else 1
    if step.kind == "transfer" or not bandwidth or not rate:
        return step
    return replace(step, least_time=max(step.flops / rate, step.bytes / bandwidth))
