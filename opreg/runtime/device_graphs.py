"""Steps in a row that a device replays at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

from opreg.devices.core import Device
from opreg.runtime.steps import Live, Slot, Step, boundary, last_uses, run
from opreg.tensors.core import Tensor

MOST_COPIED = 4 << 20  # for each launch: the bytes that a GPU copies in the time which that saves


def is_worth_recording(
    steps: Sequence[Step], frees: Sequence[Sequence[int]], state: Sequence[Slot]
) -> bool:
    """A few launches on large arrays are not, since a graph copies its inputs and results."""
    in_place, (reads, writes) = {slot.number for slot in state}, boundary(steps, frees)
    copied = [slot for slot in (*reads, *writes) if slot.number not in in_place]
    launches = sum(not step.is_alias for step in steps)
    return sum(slot.spec.nbytes for slot in copied) < launches * MOST_COPIED


class DeviceGraph(Step):
    """It reads and writes buffers of its own, but `state` stays where the caller has it."""

    def __init__(
        self,
        device: Device,
        steps: Sequence[Step],
        frees: Sequence[Sequence[int]],
        state: Sequence[Slot],
    ) -> None:
        self._device, self._steps = device, steps
        self.reads, self.writes = boundary(steps, frees)
        self._frees = last_uses(steps, self.writes)
        in_place = {slot.number for slot in state}
        self._state = [slot.number for slot in self.reads if slot.number in in_place]
        self._inputs = {x.number: self._empty(x) for x in self.reads if x.number not in in_place}
        self._outputs: Live = {}
        self._recorded_with: list[Any] | None = None
        self._replay: Callable[[], None] = lambda: None
        self._forms: list[Any] = []

    def _empty(self, like: Tensor) -> Tensor:
        return Tensor(self._device.empty(like.spec.physical_shape, like.spec.held.dtype), like.spec)

    def __call__(self, live: Live) -> None:
        device = self._device
        for number, own in self._inputs.items():
            device.copy_into(own._array, live[number]._array)
        state = [live[number]._array for number in self._state]
        if self._recorded_with is None:
            # Whatever is compiled, packed or tuned on first use must be so before it is recorded.
            self._outputs = self._launched(live)
            self._record(live, state)
        else:
            if not all(map(is_, state, self._recorded_with)):
                self._outputs = self._moved_outputs(self._recorded_with, state)
                self._record(live, state)
            self._replay()
        for number, own in self._outputs.items():
            if any(own._array is array for array in state):
                live[number] = own
            else:
                live[number] = fresh = self._empty(own)
                device.copy_into(fresh._array, own._array)

    def _moved_outputs(self, old_state: list[Any], state: list[Any]) -> Live:
        """Those that were the old state are the new. Any other might be a view of the old."""
        successors = dict(zip(map(id, old_state), state, strict=True))
        return {
            number: Tensor(successors[id(own._array)], own.spec)
            if id(own._array) in successors
            else self._empty(own)
            for number, own in self._outputs.items()
        }

    def _record(self, live: Live, state: list[Any]) -> None:
        def launch() -> None:
            for number, result in self._launched(live).items():
                if result._array is not self._outputs[number]._array:
                    self._device.copy_into(self._outputs[number]._array, result._array)

        # The graph has their addresses, so they must outlive their place in a constant's cache.
        constants = [x for step in self._steps for x in getattr(step, "constants", ())]
        self._forms = [list(each._forms.values()) for each in constants]
        self._replay, self._recorded_with = self._device.record(launch), state

    def _launched(self, outer: Live) -> Live:
        live = self._inputs | {number: outer[number] for number in self._state}
        run(self._steps, self._frees, live)
        return {slot.number: live[slot.number] for slot in self.writes}
