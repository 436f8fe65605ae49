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
    """What it reads is copied to its `inputs`, but for state, which stays where it is."""

    def __init__(
        self, device: Device, steps: Sequence[Step], frees: Sequence[Sequence[int]], inputs: Live
    ) -> None:
        self._device, self._steps, self.inputs = device, steps, inputs
        self.reads, self.writes = boundary(steps, frees)
        self._frees = last_uses(steps, self.writes)
        self._state = [slot.number for slot in self.reads if slot.number not in inputs]
        self.outputs: Live = {}
        self.recordings = 0  # it is recorded anew when its state has moved
        self.replay: Callable[[], None] = lambda: None
        self._recorded_with: list[Any] = []
        self._forms: list[Any] = []

    def _empty(self, like: Tensor) -> Tensor:
        return Tensor(self._device.empty(like.spec.physical_shape, like.spec.held.dtype), like.spec)

    def __call__(self, live: Live) -> None:
        device = self._device
        for number, own in self.inputs.items():
            device.copy_into(own._array, live[number]._array)
        if not self.recordings:
            # Whatever is compiled, packed or tuned on first use must be so before it is recorded.
            results = self._launched(live)
            self._record(live)
        else:
            if not self.is_recorded_with(live):
                self._record(live)
            self.replay()
            results = self.outputs
        for number, own in results.items():
            if any(own._array is array for array in self._recorded_with):
                live[number] = own
            else:
                live[number] = fresh = self._empty(own)
                device.copy_into(fresh._array, own._array)

    def is_recorded_with(self, given: Live) -> bool:
        """Whether `replay` works on the state among these inputs."""
        state = [given[number]._array for number in self._state]
        return all(map(is_, state, self._recorded_with))

    def _record(self, live: Live) -> None:
        # The graph has their addresses, so they must outlive their place in a constant's cache.
        constants = [x for step in self._steps for x in getattr(step, "constants", ())]
        self._forms = [list(each._forms.values()) for each in constants]
        outputs: Live = {}
        self.replay = self._device.record(lambda: outputs.update(self._launched(live)))
        self.outputs, self.recordings = outputs, self.recordings + 1
        self._recorded_with = [live[number]._array for number in self._state]

    def _launched(self, outer: Live) -> Live:
        live = self.inputs | {number: outer[number] for number in self._state}
        run(self._steps, self._frees, live)
        return {slot.number: live[slot.number] for slot in self.writes}
