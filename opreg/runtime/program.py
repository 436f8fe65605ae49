"""A schedule in planned buffers, with its kernels bound to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import is_
from typing import Any

import numpy as np

from opreg.devices.core import Array, Device
from opreg.kernel.context import Context
from opreg.runtime.buffers import Arenas, is_staged
from opreg.runtime.device_graphs import DeviceGraph, is_worth_recording
from opreg.runtime.scheduling import Schedule
from opreg.runtime.steps import Convert, Launch, Live, Mark, Step, Update, boundary, last_uses, run
from opreg.tensors.core import Tensor


class Program:
    """One thread runs it at a time. Its first run shows which kernels keep to their buffers."""

    def __init__(self, schedule: Schedule, arenas: Arenas) -> None:
        self._outputs, self._arenas = schedule.outputs, arenas
        self._state = [step.reads[1] for step in schedule.steps if type(step) is Update]
        recorded = dict(_recorded(schedule))
        buffers, entries = arenas.buffers(schedule, recorded, self._state)
        self._steps = [_with_buffers(step, buffers) for step in schedule.steps]
        for span, device in reversed(recorded.items()):
            part = slice(span.start, span.stop)
            graph = DeviceGraph(device, self._steps[part], schedule.frees[part], entries[span])
            self._steps[part] = [graph]
        self._frees = last_uses(self._steps, self._outputs)
        self._buffers, self._unbound = buffers, (self._steps, self._frees)
        self._bound_to: list[Array] = []  # the arrays of the state
        self._last_state: list[Array] = []
        self._run_steps: Callable[[Live], None] = self._run_and_bind
        given = boundary(schedule.steps, schedule.frees)[0]
        state = {slot.number for slot in self._state}
        self._staged_inputs = {
            x.number: Tensor(np.empty(x.spec.physical_shape, x.dtype), x.spec)
            for x in given
            if is_staged(x) and x.number not in state
        }
        self._staged_outputs = list(filter(is_staged, schedule.outputs))

    @property
    def sole_graph(self) -> DeviceGraph | None:
        """The device graph that does all of its work, if there is one."""
        match self._steps:
            case [DeviceGraph() as graph] if graph.recordings:
                return graph
        return None

    def run(self, live: Live) -> None:
        for number, own in self._staged_inputs.items():
            own._array[...], live[number] = live[number]._array, own
        self._run_steps(live)
        for slot in self._staged_outputs:
            live[slot.number] = Tensor(live[slot.number]._array.copy(), slot.spec)

    def _run(self, live: Live) -> None:
        if self._state and self._has_moved([live[slot.number]._array for slot in self._state]):
            return self._run_and_bind(live)
        return run(self._steps, self._frees, live)

    def _has_moved(self, state: list[Array]) -> bool:
        """For good, as when a new text has a new cache. Callers that take turns have not."""
        last, self._last_state = self._last_state, state
        return not all(map(is_, state, self._bound_to)) and all(map(is_, state, last))

    def _run_and_bind(self, live: Live) -> None:
        self._steps, self._frees = self._unbound
        self._bound_to = self._last_state = [live[slot.number]._array for slot in self._state]
        steady = {slot.number: live[slot.number] for slot in self._state} | self._staged_inputs
        calls: dict[Step, Callable[[], None] | None] = {}  # None for a view of a steady tensor
        for step, frees in zip(self._steps, self._frees, strict=True):
            step(live)
            is_steady = all(slot.number in steady for slot in step.reads)
            if step.is_alias and is_steady:
                calls[step] = None
                steady[step.writes[0].number] = live[step.writes[0].number]
            elif type(step) is Mark:
                calls[step] = step.event.record
            elif type(step) is _Reorder:
                steady[step.writes[0].number] = live[step.writes[0].number]
                if is_steady:
                    calls[step] = step.bound(live)
            elif type(step) is _Planned:
                if is_steady and (call := step.bound(live, self._arenas)):
                    calls[step] = call
                    step.move_to_its_buffers(live)
                if step.kept_to_its_buffers(live):
                    steady |= {slot.number: live[slot.number] for slot in step.writes}
            for number in frees:
                del live[number]
        self._steps = list(self._with_bound_runs(calls, steady))
        self._frees = last_uses(self._steps, self._outputs)
        self._run_steps = self._run

    def _with_bound_runs(self, calls: dict[Step, Any], steady: Live) -> Iterator[Step]:
        frees = iter(self._frees)
        for is_bound, group in groupby(self._steps, calls.__contains__):
            members = list(group)
            freed = [next(frees) for _ in members]
            bound = [calls[step] for step in members if is_bound and calls[step]]
            yield from [_Bound(members, freed, bound, steady)] if is_bound else members


def _recorded(schedule: Schedule) -> Iterator[tuple[range, Device]]:
    """The steps in a row that become device graphs."""
    steps, start = schedule.steps, 0
    updated = [slot for step in steps if type(step) is Update for slot in step.reads]
    for device, group in groupby(steps, lambda step: step.device):
        members = list(group)
        span = range(start, start := start + len(members))
        if device and is_worth_recording(members, schedule.frees[span.start : start], updated):
            yield span, device


def _with_buffers(step: Step, buffers: dict[int, Array]) -> Step:
    if type(step) is Convert and step.writes[0].number in buffers:
        return _Reorder(step, buffers[step.writes[0].number])
    return _Planned(step, buffers) if type(step) is Launch else step


class _Reorder(Step):
    """A change of layout that has its buffer."""

    def __init__(self, convert: Convert, buffer: Array) -> None:
        self.reads, self.writes = convert.reads, convert.writes
        self._reorder = convert.conversion.reorder
        self._result = Tensor(buffer, self.writes[0].spec)

    def __call__(self, live: Live) -> None:
        self._reorder.into(live[self.reads[0].number]._array, self._result._array)
        live[self.writes[0].number] = self._result

    def bound(self, live: Live) -> Callable[[], None]:
        return self._reorder.bound(live[self.reads[0].number]._array, self._result._array)


class _Planned(Step):
    """A launch that has its buffers, and whatever never changes converted for it in advance."""

    def __init__(self, launch: Launch, buffers: dict[int, Array]) -> None:
        self._launch, self.reads, self.writes = launch, launch.reads, launch.writes
        allocations = launch.plan.site.allocations
        self._buffers = {}
        for at, slot in enumerate(launch.writes):
            if slot.number in buffers:
                self._buffers[at] = buffers[slot.number].reshape(allocations[at][1])
        self._arrays = [getattr(each, "_array", each) for each in launch.operands]
        changing = dict(launch.changing)
        self._converters = [each for each in launch.plan.converters if each[0] in changing]
        for at, convert in launch.plan.converters:
            if at not in changing:
                self._arrays[at] = convert(self._arrays[at], launch.operands[at])

    @property
    def device(self) -> Any:
        return self._launch.device

    @property
    def constants(self) -> list[Tensor]:
        return [x for x in self._launch.operands if type(x) is Tensor]

    def __call__(self, live: Live) -> None:
        launch = self._launch
        launch.store(launch.launch(*self._arguments(live), self._buffers.copy()), live)

    def _arguments(self, live: Live) -> tuple[list[Any], list[Any]]:
        operands, arrays = self._launch.operands.copy(), self._arrays.copy()
        for at, number in self._launch.changing:
            operands[at] = tensor = live[number]
            arrays[at] = tensor._array
        for at, convert in self._converters:
            arrays[at] = convert(arrays[at], operands[at])
        return operands, arrays

    def kept_to_its_buffers(self, live: Live) -> bool:
        buffers = self._own_buffers(live)
        return all(live[x.number]._array is buffers.get(at) for at, x in enumerate(self.writes))

    def move_to_its_buffers(self, live: Live) -> None:
        for at, buffer in self._own_buffers(live).items():
            if (result := live[number := self.writes[at].number])._array is not buffer:
                result.device.copy_into(buffer, result._array)
                live[number] = Tensor(buffer, result.spec)

    def _own_buffers(self, live: Live) -> dict[int, Array]:
        at = self._launch.overwrites
        return self._buffers if at is None else {0: live[self._launch.operands[at].number]._array}

    def bound(self, live: Live, arenas: Arenas) -> Callable[[], None] | None:
        """What the kernel offers for inputs and outputs that stay where they are."""
        plan, buffers = self._launch.plan, self._own_buffers(live)
        offer = len(buffers) == len(self.writes) and getattr(plan.launch, "for_replay", None)
        if not offer or any(slot.layout.spare_lanes(slot.shape) for slot in self.writes):
            return None
        operands, arrays = self._arguments(live)
        context = Context(plan.site, operands, arrays, buffers.copy())
        return offer(context, arenas.scratch(), *arrays)


class _Bound(Step):
    """Launches and views in a row that need no Python between them but the calls themselves."""

    def __init__(
        self,
        steps: Sequence[Step],
        frees: Sequence[Sequence[int]],
        calls: Sequence[Callable[[], None]],
        steady: Live,
    ) -> None:
        self.reads, self.writes = boundary(steps, frees)
        self._steps, self._calls = steps, list(_joined(calls))
        self._inputs = [(slot.number, steady[slot.number]._array) for slot in self.reads]
        self._results = {slot.number: steady[slot.number] for slot in self.writes}
        self._frees = last_uses(steps, (*self.reads, *self.writes))

    def __call__(self, live: Live) -> None:
        for number, array in self._inputs:
            if live[number]._array is not array:  # its kernel passed over its buffer this time
                return run(self._steps, self._frees, live)
        for call in self._calls:
            call()
        return live.update(self._results)


def _joined(calls: Sequence[Callable[[], None]]) -> Iterator[Callable[[], None]]:
    """Calls in a row that have the same `join` become one. A mark goes along with any."""
    latest = None

    def join_of(call: Any) -> Any:
        nonlocal latest
        return (latest := getattr(call, "join", latest if hasattr(call, "job") else None))

    flat = [call for each in calls for call in (each if isinstance(each, list) else [each])]
    for join, group in groupby(flat, join_of):
        members = list(group)
        yield from [join(members)] if join and len(members) > 1 else members
