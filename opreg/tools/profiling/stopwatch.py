"""Timing each step of one run, and disturbing it as little as can be."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, count, groupby, pairwise
from time import perf_counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from opreg import observers
from opreg.devices.core import HOST, Device, Event
from opreg.dispatching.observing import Observer
from opreg.dispatching.plan import Plan
from opreg.runtime.scheduling import Schedule
from opreg.runtime.steps import Convert, Launch, Mark, Step
from opreg.tensors.conversions import Transform
from opreg.tools.profiling.host_events import HostEvent

Work = Plan | tuple[Transform, ...]

_SHORTEST = 1e-7  # seconds, for a step that is lost in the difference between two runs


class Lap(NamedTuple):
    work: Work
    time: float
    step: Step | None  # if a graph ran it


class Stopwatch(Observer):
    """A graph runs as it does unwatched, but for a mark after each step. Other calls are timed.

    With several `turns`, only the steps whose `turn` it is get one. Their laps then include the
    steps since the last mark, and those have a time of 0.
    """

    only_looks = True

    def __init__(self, turn: int = 0, turns: int = 1) -> None:
        self._turn = turn, turns
        self.schedules: dict[Schedule, None] = {}
        self._log: list[list[Lap]] = []
        self._unread: dict[_Marked, list[Lap]] = {}
        self._outermost: list[tuple[float, float]] = []

    @property
    def saw_one_device_graph(self) -> bool:
        devices = {step.device for schedule in self.schedules for step in schedule.steps}
        return len(self._log) == len(devices) == 1 and None not in devices

    def laps(self) -> list[Lap]:
        """Ask before the next run, which records the same events again."""
        for marked in list(self._unread):
            self._read(marked)
        return [lap for laps in self._log for lap in laps]

    def on_schedule(self, schedule: Schedule, run: Callable[[Schedule], None]) -> None:
        self.schedules[schedule] = None
        if not (marked := _marked(schedule, *self._turn)):
            return run(schedule)
        if marked in self._unread:
            self._read(marked)
        start = perf_counter()
        with observers.unobserved():
            run(marked.schedule)
        self._outermost.append((start, perf_counter()))
        return self._log.append(self._unread.setdefault(marked, []))

    def on_kernel(self, plan: Plan, start: float, end: float) -> None:
        self._note(plan, start, end)

    def on_transform(self, transform: Transform, start: float, end: float) -> None:
        self._note((transform,), start, end)

    def _note(self, work: Work, start: float, end: float) -> None:
        own = end - start
        while self._outermost and self._outermost[-1][0] >= start:  # such as packing, in a kernel
            began, ended = self._outermost.pop()
            own -= ended - began
        self._outermost.append((start, end))
        self._log.append([Lap(work, own, observers.step.get())])

    def _read(self, marked: _Marked) -> None:
        self._unread.pop(marked).extend(marked.laps())


def work_of(step: Step) -> Work:
    """Empty for a step that neither computes nor moves anything."""
    if isinstance(step, Launch):
        return step.plan
    return step.conversion.transforms if isinstance(step, Convert) else ()


class _Marked:
    """All its events are on one device, so that its steps lie on one timeline."""

    def __init__(self, schedule: Schedule, clock: Device, turn: int, turns: int) -> None:
        self._events: list[tuple[Event, list[Step]]] = []  # each with the steps that it ends
        steps: list[Step] = []
        new_event, numbers = HostEvent if clock == HOST else clock.event, count()

        def mark(ended: list[Step], device: Device | None) -> None:
            self._events.append((event := new_event(), ended))
            steps.append(Mark(event, device))

        for device, group in groupby(schedule.steps, lambda step: step.device):
            if working := list(filter(work_of, members := list(group))):
                mark([], device)  # a device graph first copies its inputs
            ended = []
            for step in members:
                steps.append(step)
                if work_of(step):
                    ended.append(step)
                    if next(numbers) % turns == turn or step is working[-1]:
                        mark(ended, device)
                        ended = []
        self.schedule = replace(schedule, steps=steps)

    def laps(self) -> Iterator[Lap]:
        for (start, _), (end, steps) in pairwise(self._events):
            for step in steps:
                yield Lap(work_of(step), end.since(start) if step is steps[-1] else 0, step)


def stitched(turns: Sequence[Sequence[Lap]]) -> list[Lap]:
    """From the laps of a run for each turn, each of which tells when its own steps had ended."""
    ends = [list(accumulate(lap.time for lap in laps)) for laps in turns]
    laps, before = [], 0.0
    for at, lap in enumerate(turns[0]):
        laps.append(lap._replace(time=max(ends[at % len(turns)][at] - before, _SHORTEST)))
        before += laps[-1].time
    return laps


# Kept while the schedule is, so that profiling again binds no more programs.
_twins: WeakKeyDictionary[Schedule, dict[tuple[int, int], _Marked | None]] = WeakKeyDictionary()


def _marked(schedule: Schedule, turn: int, turns: int) -> _Marked | None:
    twins = _twins.setdefault(schedule, {})
    if (turn, turns) not in twins:
        clock = _clock(schedule)
        twins[turn, turns] = _Marked(schedule, clock, turn, turns) if clock else None
    return twins[turn, turns]


def _clock(schedule: Schedule) -> Device | None:
    """None if marks cannot time it, or would count a transfer as part of a kernel."""
    plans = [step.plan for step in schedule.steps if isinstance(step, Launch)]
    if any(plan.is_decomposition or plan.home not in (None, plan.site.device) for plan in plans):
        return None
    clock, *others = [device for device in schedule.devices if device != HOST] or [HOST]
    return None if others or (clock.can_record and not clock.defines("event")) else clock
