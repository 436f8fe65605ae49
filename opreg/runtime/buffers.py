"""The memory that one run after another works in, shared out by the lifetimes of slots."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np

from opreg.devices.core import HOST, Array, Device
from opreg.runtime.scheduling import Schedule
from opreg.runtime.steps import Convert, Launch, Slot

ALIGNMENT = 256
MOST_STAGED = 16 << 10  # bytes, which are copied sooner than a kernel is called unbound
GROWTH = 1.5  # so that ever larger shapes leave few smaller arenas behind


class Arenas:
    """A block on each device, and scratch memory. Programs that never run at once share them."""

    def __init__(self) -> None:
        self._blocks: dict[Device, tuple[int, Callable[..., Array]]] = {}
        self._scratch: dict[int, np.ndarray] = {}

    def buffers(self, schedule: Schedule) -> dict[int, Array]:
        """By slot number. Results get fresh memory, and so are among them only if `is_staged`."""
        placed: dict[Device, list[tuple[Slot, int]]] = defaultdict(list)
        for slot, device, offset in _offsets(schedule):
            placed[device].append((slot, offset))
        buffers = {}
        for device, tenants in placed.items():
            array_at = self._block(device, max(at + slot.spec.held.nbytes for slot, at in tenants))
            for slot, offset in tenants:
                buffers[slot.number] = array_at(
                    offset, slot.spec.physical_shape, slot.spec.held.dtype
                )
        return buffers

    def _block(self, device: Device, size: int) -> Callable[..., Array]:
        if not device.defines("reserve"):
            return device.reserve(size)
        capacity, array_at = self._blocks.get(device, (-1, None))
        if size > capacity or not array_at:
            capacity = max(size, int(capacity * GROWTH))
            self._blocks[device] = capacity, (array_at := device.reserve(capacity))
        return array_at

    def scratch(self) -> Callable[[int], np.ndarray]:
        """An allocator for one kernel, whose blocks of bytes are the next kernel's too."""
        turns = count()

        def take(size: int) -> np.ndarray:
            turn = next(turns)
            if turn not in self._scratch or len(self._scratch[turn]) < size:
                self._scratch[turn] = HOST.empty((size,), np.dtype(np.uint8))
            return self._scratch[turn][:size]

        return take


def is_staged(slot: Slot) -> bool:
    """Whether an input or a result is copied, so that the kernels next to it can be bound."""
    return slot.device == HOST and slot.spec.nbytes <= MOST_STAGED and not slot.spec.constant


def _offsets(schedule: Schedule) -> Iterator[tuple[Slot, Device, int]]:
    """Largest first, each slot takes the lowest gap that is free for all of its life."""
    owners: dict[int, int] = {}  # a view keeps its source alive
    last_use: dict[int, int] = {}
    for at, step in enumerate(schedule.steps):
        if step.is_alias:
            source = step.reads[0].number
            owners[step.writes[0].number] = owners.get(source, source)
        for slot in (*step.reads, *step.writes):
            last_use[owners.get(slot.number, slot.number)] = at
    results = {owners.get(slot.number, slot.number): slot for slot in schedule.outputs}
    last_use |= dict.fromkeys(results, len(schedule.steps))
    escaping = {number for number, slot in results.items() if not is_staged(slot)}
    tenants = [
        (slot, device, at, last_use[slot.number])
        for at, step in enumerate(schedule.steps)
        for slot, device in _planned(step)
        if slot.number not in escaping
    ]
    taken: dict[Any, list[list[tuple[int, int]]]]  # at each step, the starts and ends in use
    taken = defaultdict(lambda: [[] for _ in range(len(schedule.steps) + 1)])
    for slot, device, first, last in sorted(tenants, key=lambda each: -each[0].spec.held.nbytes):
        size, offset = -(-max(slot.spec.held.nbytes, 1) // ALIGNMENT) * ALIGNMENT, 0
        lifetime = taken[device][first : last + 1]
        for start, end in sorted(set().union(*lifetime)):
            if start - offset >= size:
                break
            offset = max(offset, end)
        for spans in lifetime:
            spans.append((offset, offset + size))
        yield slot, device, offset


def _planned(step: Any) -> Iterator[tuple[Slot, Device]]:
    """The outputs that a kernel leaves as they are returned, and those of reorders."""
    if isinstance(step, Convert) and step.conversion.reorder:
        yield step.writes[0], step.writes[0].device
    if isinstance(step, Launch) and step.plan.outputs and step.overwrites is None:
        for slot, left in zip(step.writes, step.plan.site.placement.outputs or (), strict=True):
            if (slot.spec.held.dtype, slot.device) == (left.dtype, left.device):
                yield slot, left.device
