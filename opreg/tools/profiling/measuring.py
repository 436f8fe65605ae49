"""From runs of a model to its profile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from opreg.devices.core import Device, outline
from opreg.dispatching.dispatcher import Dispatcher
from opreg.dispatching.plan import Plan
from opreg.observers import observing, unobserved
from opreg.runtime.steps import Step
from opreg.tables import abridged
from opreg.tools.profiling.costs import bytes_of, flops_of
from opreg.tools.profiling.peaks import Peak, measure_peak
from opreg.tools.profiling.picture import picture
from opreg.tools.profiling.profile import Profile
from opreg.tools.profiling.rows import Row, total
from opreg.tools.profiling.stopwatch import Lap, Stopwatch, Work, stitched

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 1, 3, 30
_TOLERATED = 0.02  # what marks may add to a run's time
_TURNS = 4, 24  # the runs that otherwise share them out: these if that is enough, or else those


class _Watched(NamedTuple):
    time: float
    laps: list[Lap]
    stopwatch: Stopwatch


def profile(dispatcher: Dispatcher, run: Callable[[], Any]) -> Profile:
    """The fastest of several runs, which take turns with runs that nobody watches."""

    def seconds() -> float:
        start = perf_counter()
        run()
        for device in devices:
            device.synchronize()
        return perf_counter() - start

    def fastest(turn: int, turns: int) -> _Watched:
        with observing(Stopwatch(turn, turns)):
            seconds()  # a graph binds its kernels when a shape returns
        watched, end = list[_Watched](), perf_counter() + 2 * _SECONDS / turns
        while len(watched) < _FEWEST_RUNS or (len(watched) < _MOST_RUNS and perf_counter() < end):
            plain.append(seconds())
            with observing(Stopwatch(turn, turns)) as stopwatch:
                watched.append(_Watched(seconds(), stopwatch.laps(), stopwatch))
        return min(watched, key=lambda each: each.time)

    plain: list[float] = []
    with unobserved():
        with observing(Stopwatch()) as first:
            run()
        devices = {_device(lap.work) for lap in first.laps()}
        time, laps, stopwatch = fastest(0, 1)
        if stopwatch.saw_one_device_graph and (cost := time / min(plain) - 1) > _TOLERATED:
            turns = min(_TURNS[cost > _TURNS[0] * _TOLERATED], len(laps))
            runs = [fastest(turn, turns) for turn in range(turns)]
            time, laps = runs[(len(laps) - 1) % turns].time, stitched([x.laps for x in runs])
        peaks = _peaks(dispatcher, [lap.work for lap in laps if isinstance(lap.work, Plan)])
    rows = [_limited(_row(lap), lap.work, peaks) for lap in laps]
    by_step = _by_step(laps, rows)
    pictures = [picture(schedule, by_step) for schedule in stopwatch.schedules]
    return Profile(rows, time, min(plain), peaks, pictures)


def _device(work: Work) -> Device:
    return work.site.device if isinstance(work, Plan) else work[-1].target.device


def _peaks(dispatcher: Dispatcher, plans: list[Plan]) -> dict[tuple[str, str], Peak]:
    """For each dtype of a device's products, or if it ran none, for float32."""
    products = [plan for plan in plans if flops_of(plan.call)]
    wanted = {(p.site.device, p.call.dtype.name): p.kernel.backend for p in products}
    for plan in plans:
        if all(device != plan.site.device for device, _ in wanted):
            wanted[plan.site.device, "float32"] = plan.kernel.backend
    return {key: measure_peak(dispatcher, backend, *key) for key, backend in wanted.items()}


def _row(lap: Lap) -> Row:
    work, time, step = lap
    layer = abridged(step.node.names) if step and step.node else ""
    if isinstance(work, Plan):
        call, kernel = work.call, work.kernel
        inputs = ", ".join(map(outline, call.present))
        names = kernel.op, str(kernel), inputs, kernel.backend
        return Row("kernel", *names, 1, time, flops_of(call), bytes_of(call), layer=layer)
    change = ", ".join(transform.change for transform in work)
    inputs = outline(work[0].source)
    if moved := sum(transform.bytes for transform in work if transform.is_transfer):
        return Row("transfer", "(transfer)", change, inputs, "", 1, time, 0, moved, layer=layer)
    moved = sum(transform.source.nbytes + transform.bytes for transform in work)
    return Row("conversion", f"({work[-1].kind})", change, inputs, "", 1, time, 0, moved, 0, layer)


def _limited(row: Row, work: Work, peaks: dict[tuple[str, str], Peak]) -> Row:
    own = {dtype: peak for (device, dtype), peak in peaks.items() if device == _device(work)}
    bandwidth = max((peak.bytes for peak in own.values()), default=0)
    rate = own[work.call.dtype.name].flops if row.flops and isinstance(work, Plan) else 1
    if row.kind == "transfer" or not bandwidth or not rate:
        return row
    return replace(row, least_time=max(row.flops / rate, row.bytes / bandwidth))


def _by_step(laps: Sequence[Lap], rows: Sequence[Row]) -> dict[Step, Row]:
    """A step is named by its kernel, if it has one, and has the time of all that it did."""
    parts: dict[Step, list[Row]] = defaultdict(list)
    for lap, row in zip(laps, rows, strict=True):
        if lap.step:
            parts[lap.step].append(row)
    return {
        step: replace(min(each, key=lambda row: row.rank), time=total(each))
        for step, each in parts.items()
    }
