"""What a graph comes to for one shape of call: launches, conversions and checks, over slots."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from opreg import observers
from opreg.devices.core import Array, Device, Event, Spec
from opreg.dispatching.observing import run_fully
from opreg.dispatching.plan import Plan
from opreg.graph.core import Node
from opreg.kernel.context import Context
from opreg.tensors.conversions import Conversion
from opreg.tensors.core import Tensor, outputs_of

Live = dict[int, Tensor]  # by slot number, the tensors that a run still needs


class DataChanged(Exception):
    """The data gave another size, or took another branch, than when the steps were scheduled."""


class Slot(Tensor):
    """A tensor that each run makes anew. Any other operand of a step is the same in every run."""

    __slots__ = ("number",)

    def __init__(self, number: int, spec: Spec) -> None:
        self.number, self.spec = number, spec


class Step:
    reads: Sequence[Slot]
    writes: Sequence[Slot] = ()
    node: Node | None = None
    is_alias = False  # whether it writes the bytes that it reads, under another spec

    @property
    def device(self) -> Device | None:
        """The device that could record it in a graph."""
        return None

    def __call__(self, live: Live) -> None:
        raise NotImplementedError


class Launch(Step):
    """`writes` are filled in by the first run, if the plan cannot tell them."""

    overwrites: int | None = None  # the position of the operand whose memory its output takes
    whole: Plan | None = None  # the decomposition that it is a part of, if that one fell back

    def __init__(self, node: Node, plan: Plan, operands: list[Any]) -> None:
        self.node, self.plan, self.operands = node, plan, operands
        self.changing = [(at, x.number) for at, x in enumerate(operands) if type(x) is Slot]
        self.reads = [operands[at] for at, _ in self.changing]

    @property
    def device(self) -> Device | None:
        plan, slots = self.plan, (*self.reads, *self.writes)
        device = plan.site.device
        records = device.can_record and plan.kernel.capturable and plan.outputs
        is_local = all(slot.device == device and not slot.spec.constant for slot in slots)
        return device if records and is_local else None

    def __call__(self, live: Live) -> None:
        self.store(self.result(live), live)

    def result(self, live: Live) -> Any:
        plan, operands = self.plan, self.operands.copy()
        for at, number in self.changing:
            operands[at] = live[number]
        arrays = [each._array if isinstance(each, Tensor) else each for each in operands]
        if observers.active.get() or not plan.is_simple:
            return run_fully(plan, operands, arrays)
        plan.convert(operands, arrays)
        return self.launch(operands, arrays, {})

    def launch(self, operands: list[Any], arrays: list[Any], buffers: dict[int, Array]) -> Any:
        plan, foreign = self.plan, arrays
        if (at := self.overwrites) is not None:
            buffers[0], foreign = arrays[at], arrays[:at] + arrays[at + 1 :]
        returned = plan.launch(Context(plan.site, operands, arrays, buffers), *arrays)
        return plan.finish(returned, foreign)

    def store(self, result: Any, live: Live) -> None:
        if type(result) is Tensor and self.plan.outputs:
            live[self.writes[0].number] = result
            return
        results = outputs_of(result)
        if not self.plan.outputs and [x.spec for x in results] != [x.spec for x in self.writes]:
            raise DataChanged
        for slot, tensor in zip(self.writes, results, strict=True):
            live[slot.number] = tensor


class Convert(Step):
    """With no transforms it is a view, and `view` may name the op that it stands for."""

    def __init__(
        self, node: Node | None, conversion: Conversion, source: Slot, target: Slot, view: str = ""
    ) -> None:
        self.node, self.conversion, self.view = node, conversion, view
        self.reads, self.writes = (source,), (target,)
        self.is_alias = not conversion.transforms

    @property
    def device(self) -> Device | None:
        source, target = self.reads[0].device, self.conversion.target.device
        return target if source == target and target.can_record else None

    def __call__(self, live: Live) -> None:
        (source,), (target,) = self.reads, self.writes
        live[target.number] = Tensor(self.conversion(live[source.number]._array), target.spec)
        for watcher in observers.active.get() if self.view else ():
            watcher.on_view(self.view, source.spec, perf_counter())


class Check(Step):
    """Some data decided a size or a branch."""

    def __init__(self, slot: Slot, expected: np.ndarray) -> None:
        self.reads, self._expected = (slot,), expected.tobytes()

    def __call__(self, live: Live) -> None:
        if live[self.reads[0].number].numpy().tobytes() != self._expected:
            raise DataChanged


class Tap(Step):
    """Shows a tensor, which is overwritten later, to a function."""

    def __init__(self, slot: Slot, look: Callable[[Tensor], None]) -> None:
        self.reads, self._look = (slot,), look

    def __call__(self, live: Live) -> None:
        self._look(live[self.reads[0].number])


class Update(Step):
    """Leaves a result in one of the inputs, unless its kernel wrote it there."""

    def __init__(self, source: Slot, target: Slot) -> None:
        self.reads = source, target
        self._conversion = Conversion(source.spec, target.spec, "update")

    @property
    def device(self) -> Device | None:
        source, target = (slot.device for slot in self.reads)
        return target if source == target and target.can_record else None

    def __call__(self, live: Live) -> None:
        source, target = (live[slot.number]._array for slot in self.reads)
        if source is not target:
            self.reads[1].device.copy_into(target, self._conversion(source))


class Mark(Step):
    """Notes when a run gets this far. It splits no device graph, and no run of bound launches."""

    reads = ()

    def __init__(self, event: Event, device: Device | None) -> None:
        self.event, self._device = event, device

    @property
    def device(self) -> Device | None:
        return self._device

    def __call__(self, live: Live) -> None:
        self.event.record()


def last_uses(steps: Sequence[Step], kept: Iterable[Tensor]) -> list[list[int]]:
    """For each step, the slots that are needed no more once it has run."""
    last = {
        slot.number: at for at, step in enumerate(steps) for slot in (*step.reads, *step.writes)
    }
    for slot in kept:
        last.pop(getattr(slot, "number", -1), None)
    frees: list[list[int]] = [[] for _ in steps]
    for number, at in last.items():
        frees[at].append(number)
    return frees


def run(steps: Sequence[Step], frees: Sequence[Sequence[int]], live: Live) -> None:
    is_watched = observers.active.get()
    for step, numbers in zip(steps, frees, strict=True):
        if is_watched:
            with observers.within(step):
                step(live)
        else:
            step(live)
        for number in numbers:
            del live[number]


def boundary(
    steps: Sequence[Step], frees: Sequence[Sequence[int]]
) -> tuple[list[Slot], list[Slot]]:
    """What some steps in a row read from before them, and what they leave for later ones."""
    written = {slot.number: slot for step in steps for slot in step.writes}
    read = {slot.number: slot for step in steps for slot in step.reads}
    freed = {number for numbers in frees for number in numbers}
    return (
        [slot for number, slot in read.items() if number not in written],
        [slot for number, slot in written.items() if number not in freed],
    )
