"""The memory that one run after another works in, shared out by the lifetimes of slots."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from opreg.devices.core import HOST, Array, Device
from opreg.runtime.scheduling import Schedule
from opreg.runtime.steps import Convert, Launch, Live, Slot, boundary
from opreg.tensors.core import Tensor

ALIGNMENT = 256
MOST_STAGED = 16 << 10  # bytes, which are copied sooner than a kernel is called unbound
GROWTH = 1.5  # so that ever larger shapes leave few smaller arenas behind


class _Tenant(NamedTuple):
    slot: Slot
    device: Device
    first: int
    last: int
    copied_for: range | None = None

    @property
    def size(self) -> int:
        return self.slot.spec.held.nbytes


class Arenas:
    """A block on each device, and scratch memory. Programs that never run at once share them."""

    def __init__(self) -> None:
        self._blocks: dict[Device, tuple[int, Callable[..., Array]]] = {}
        self._scratch: dict[int, np.ndarray] = {}

    def buffers(
        self, schedule: Schedule, recorded: Iterable[range], state: Sequence[Slot]
    ) -> tuple[dict[int, Array], dict[range, Live]]:
        """By slot number. Results get fresh memory, and so are among them only if `is_staged`.

        Each span of `recorded` steps also gets its own copy of what it reads, but for `state`.
        """
        placed: dict[Device, list[tuple[_Tenant, int]]] = defaultdict(list)
        for tenant, offset in _offsets(_tenants(schedule, recorded, state), len(schedule.steps)):
            placed[tenant.device].append((tenant, offset))
        buffers, copies = {}, defaultdict[range, Live](dict)
        for device, tenants in placed.items():
            array_at = self._block(device, max(at + tenant.size for tenant, at in tenants))
            for (slot, *_, copied_for), offset in tenants:
                array = array_at(offset, slot.spec.physical_shape, slot.spec.held.dtype)
                if copied_for:
                    copies[copied_for][slot.number] = Tensor(array, slot.spec)
                else:
                    buffers[slot.number] = array
        return buffers, copies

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


def _tenants(
    schedule: Schedule, recorded: Iterable[range], state: Sequence[Slot]
) -> Iterator[_Tenant]:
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
    for at, step in enumerate(schedule.steps):
        for slot, device in _planned(step):
            if slot.number not in escaping:
                yield _Tenant(slot, device, at, last_use[slot.number])
    in_place = {slot.number for slot in state}
    for span in recorded:
        for slot in boundary(schedule.steps[span.start : span.stop], ())[0]:
            if slot.number not in in_place:
                last = min(last_use[owners.get(slot.number, slot.number)], span[-1])
                yield _Tenant(slot, slot.device, span.start, last, span)


def _offsets(tenants: Iterable[_Tenant], steps: int) -> Iterator[tuple[_Tenant, int]]:
    """Largest first, each takes the lowest gap that is free for all of its life."""
    taken: dict[Any, list[list[tuple[int, int]]]]  # at each step, the starts and ends in use
    taken = defaultdict(lambda: [[] for _ in range(steps + 1)])
    for tenant in sorted(tenants, key=lambda each: -each.size):
        _, device, first, last, _ = tenant
        size, offset = -(-max(tenant.size, 1) // ALIGNMENT) * ALIGNMENT, 0
        lifetime = taken[device][first : last + 1]
        for start, end in sorted(set().union(*lifetime)):
            if start - offset >= size:
                break
            offset = max(offset, end)
        for spans in lifetime:
            spans.append((offset, offset + size))
        yield tenant, offset


def _planned(step: Any) -> Iterator[tuple[Slot, Device]]:
    """The outputs that a kernel leaves as they are returned, and those of reorders."""
    if isinstance(step, Convert) and step.conversion.reorder:
        yield step.writes[0], step.writes[0].device
    if isinstance(step, Launch) and step.plan.outputs and step.overwrites is None:
        for slot, left in zip(step.writes, step.plan.site.placement.outputs or (), strict=True):
            if (slot.spec.held.dtype, slot.device) == (left.dtype, left.device):
                yield slot, left.device
