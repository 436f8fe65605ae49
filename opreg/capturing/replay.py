"""Running a recording again: with buffers planned in advance, and as a graph where a device can."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from math import prod
from typing import Any, NamedTuple

from opreg import observers
from opreg.cache import BoundedCache
from opreg.capturing.buffers import Arena, Lease
from opreg.capturing.recording import Recording, Step, Unreplayable, Value
from opreg.devices.core import Array, Device
from opreg.dispatching.observing import run_fully
from opreg.dispatching.plan import Plan
from opreg.kernel.context import Context
from opreg.tensors.conversions import Conversion
from opreg.tensors.core import Tensor, as_tensor, outputs_of
from opreg.tensors.operands import arrays_of
from opreg.tensors.trees import flatten, map_leaves

MAX_STREAMS = 8

Values = dict[int, Tensor]  # by number, those that are alive
Instruction = Callable[[Values], None]


class Replayer:
    """Each replay under way has a program, with its buffers, to itself."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        results = [value for step in recording.steps for value in step.results]
        self._devices = list(dict.fromkeys(value.spec.device for value in results))
        self._is_plain = all(
            not step.action.checks for step in recording.steps if isinstance(step.action, Plan)
        )
        # By stream: work that is still queued on another may be using a program's buffers.
        self._idle: BoundedCache[Any, list[list[Instruction]]] = BoundedCache(MAX_STREAMS)

    def __call__(self, inputs: list[Tensor]) -> Any:
        recording = self.recording
        values = dict(enumerate(inputs))
        for value, operand in recording.outside:
            values[value.number] = as_tensor(operand)
        if observers.active.get() or not self._is_plain:
            for step in recording.steps:
                _run_in_full(step, values)
        else:
            self._run_program(values)
        return map_leaves(lambda leaf: _fetch(leaf, values), recording.result)

    def _run_program(self, values: Values) -> None:
        streams = tuple([device.stream for device in self._devices])
        idle = self._idle.get(streams)
        if idle is None:
            idle = self._idle.keep(streams, [])
        try:
            program = idle.pop()
        except IndexError:
            program = _compile(self.recording)
        for instruction in program:
            instruction(values)
        idle.append(program)


def _fetch(operand: Any, values: Values) -> Any:
    return values[operand.number]._view(operand.spec) if type(operand) is Value else operand


def _run_in_full(step: Step, values: Values) -> None:
    """As the dispatcher would, so that traces and checks see it."""
    operands = [_fetch(operand, values) for operand in step.operands]
    arrays = arrays_of(operands)
    if isinstance(step.action, Conversion):
        result = Tensor(step.action(arrays[0]), step.action.target)
    else:
        result = run_fully(step.action, operands, arrays)
    _store(result, step.results, values)


def _store(result: Any, expected: Sequence[Value], values: Values) -> None:
    outputs = outputs_of(result)
    if [output.spec for output in outputs] != [value.spec for value in expected]:
        raise Unreplayable("the shape of an op's result depends on the data")
    for value, output in zip(expected, outputs, strict=True):
        values[value.number] = output


class _Shortcut(NamedTuple):
    call: Callable[[], None]
    inputs: list[tuple[int, Array]]
    number: int
    result: Tensor

    def runs(self, values: Values) -> bool:
        for number, array in self.inputs:
            if values[number]._array is not array:  # its kernel passed over its buffer this time
                return False
        self.call()
        values[self.number] = self.result
        return True


@dataclass
class _Node:
    """One conversion or kernel. `device` is set if it can be part of a graph on that device."""

    reads: list[Value]
    writes: Sequence[Value]
    device: Device | None
    renames: bool = False  # so its result lives in its source's memory
    frees: list[int] = field(default_factory=list)


class _Convert(_Node):
    def __init__(self, conversion: Conversion, source: Value, target: Value) -> None:
        device = conversion.target.device
        is_local = conversion.source.device == device and device.can_record
        super().__init__(
            [source], [target], device if is_local else None, not conversion.transforms
        )
        self.conversion = conversion

    def __call__(self, values: Values) -> None:
        array = self.conversion(values[self.reads[0].number]._array)
        values[self.writes[0].number] = Tensor(array, self.conversion.target)
        for number in self.frees:
            del values[number]


class _Launch(_Node):
    """A kernel, with whatever never changes converted for it in advance."""

    def __init__(self, plan: Plan, operands: list[Any], writes: Sequence[Value]) -> None:
        reads = [operand for operand in operands if type(operand) is Value]
        device = plan.site.device
        records = device.can_record and plan.kernel.capturable and plan.has_fixed_outputs
        is_local = all(v.spec.device == device and not v.spec.constant for v in (*reads, *writes))
        super().__init__(reads, writes, device if records and is_local else None)
        self.plan, self.operands = plan, operands
        self.arrays = [each._array if isinstance(each, Tensor) else each for each in operands]
        self.changing = [(at, o.number) for at, o in enumerate(operands) if type(o) is Value]
        self.converters = []
        for at, convert in plan.converters:
            if type(operands[at]) is not Value:
                self.arrays[at] = convert(self.arrays[at], operands[at])
            elif operands[at].spec.constant:
                self.converters.append((at, convert))
        self.site = copy.copy(plan.site)
        self.site.allocations = dict(plan.site.allocations)
        self.leases: list[Lease] = []
        self.arena: Arena | None = None  # until the kernel has been asked for a shortcut
        self.shortcut: _Shortcut | None = None

    def __call__(self, values: Values) -> None:
        if not (self.shortcut and self.shortcut.runs(values)):
            self._launch(values)
        for number in self.frees:
            del values[number]

    def _launch(self, values: Values) -> None:
        operands, arrays = self.operands.copy(), self.arrays.copy()
        for at, number in self.changing:
            operands[at] = tensor = values[number]
            arrays[at] = tensor._array
        for at, convert in self.converters:
            arrays[at] = convert(arrays[at], operands[at])
        for lease in self.leases:
            lease.is_free = True
        plan = self.plan
        result = plan.finish(plan.launch(Context(self.site, operands, arrays), *arrays), arrays)
        if plan.has_fixed_outputs and type(result) is Tensor:
            values[self.writes[0].number] = result
        else:
            _store(result, self.writes, values)
        if arena := self.arena:
            self.arena = None
            self.shortcut = self._shortcut(arena, operands, arrays, result)

    def _shortcut(
        self, arena: Arena, operands: list[Any], arrays: list[Any], result: Any
    ) -> _Shortcut | None:
        """What a kernel offers for inputs and an output that lie where they lay last time."""
        offer = getattr(self.plan.launch, "for_replay", None)
        inputs = [(number, arrays[at]) for at, number in self.changing]
        if not offer or type(result) is not Tensor or result.layout.spare_lanes(result.shape):
            return None
        if not all(map(arena.holds, [result._array, *(array for _, array in inputs)])):
            return None
        self.leases[0].is_free = True
        call = offer(Context(self.site, operands, arrays), arena.scratch(), *arrays)
        return call and _Shortcut(call, inputs, self.writes[0].number, result)


def _compile(recording: Recording) -> list[Instruction]:
    nodes = list(_nodes(recording))
    flatten(recording.result, leaves := list[Any]())
    returned = {leaf.number for leaf in leaves if type(leaf) is Value}
    last_use = {v.number: node for node in nodes for v in (*node.reads, *node.writes)}
    for number, node in last_use.items():
        if number not in returned:
            node.frees.append(number)
    _plan_buffers(nodes, returned)
    program: list[Instruction] = []
    for device, run in groupby(nodes, lambda node: node.device):
        members = list(run)
        program += [_Graph(device, members)] if device else members
    return program


def _nodes(recording: Recording) -> Iterator[_Convert | _Launch]:
    """Conversions become nodes of their own, since one from the host cannot be in a graph."""
    numbers = count(recording.value_count)
    for action, given, results in recording.steps:
        if isinstance(action, Conversion):
            yield _Convert(action, given[0], results[0])
            continue
        operands = list(given)
        for at, conversion in action.conversions.items():
            if type(given[at]) is Value and not given[at].spec.constant:
                operands[at] = Value(next(numbers), conversion.target)
                yield _Convert(conversion, given[at], operands[at])
        yield _Launch(action, operands, results)


def _plan_buffers(nodes: Sequence[_Convert | _Launch], returned: set[int]) -> None:
    """Give each kernel output a buffer that no living value is in. Results get fresh memory."""
    free: defaultdict[Any, list[Array]] = defaultdict(list)
    tenants: list[tuple[set[int], Any, Array]] = []
    escaping, arena = _with_sources(returned, nodes), Arena()
    for node in nodes:
        if node.renames:
            for numbers, _, _ in tenants:
                if node.reads[0].number in numbers:
                    numbers.add(node.writes[0].number)
        written = {value.number for value in node.writes}
        if isinstance(node, _Launch) and not written & escaping:
            for index, (_, shape, dtype) in node.plan.site.allocations.items():
                device = (node.site.placement.outputs or ())[index].device
                kind = (device, dtype, prod(shape))
                buffer = free[kind].pop() if free[kind] else device.empty(shape, dtype)
                node.leases.append(lease := Lease(buffer.reshape(shape), device))
                node.site.allocations[index] = (lease, shape, dtype)
                tenants.append((set(written), kind, buffer))
                arena.add(lease.buffer)
                node.arena = arena
        for numbers, kind, buffer in tenants:
            numbers.difference_update(node.frees)
            if not numbers:
                free[kind].append(buffer)
        tenants = [tenant for tenant in tenants if tenant[0]]


def _with_sources(numbers: set[int], nodes: Sequence[_Convert | _Launch]) -> set[int]:
    """`numbers`, and the values whose memory they may share."""
    shared = set(numbers)
    for node in reversed(nodes):
        if node.renames and node.writes[0].number in shared:
            shared.add(node.reads[0].number)
    return shared


class _Graph:
    """A run of nodes that the device replays at once. It reads and writes buffers of its own."""

    def __init__(self, device: Device, nodes: list[_Convert | _Launch]) -> None:
        def own(value: Value) -> Tensor:
            return Tensor(device.empty(value.spec.physical_shape, value.spec.dtype), value.spec)

        written = {value.number: value for node in nodes for value in node.writes}
        read = {value.number: value for node in nodes for value in node.reads}
        freed = {number for node in nodes for number in node.frees}
        self.device, self.nodes, self.frees = device, nodes, freed - written.keys()
        self.inputs = {n: own(value) for n, value in read.items() if n not in written}
        self.outputs = {n: own(value) for n, value in written.items() if n not in freed}
        self.replay: Callable[[], None] | None = None
        self.forms: list[Any] = []

    def __call__(self, values: Values) -> None:
        device = self.device
        for number, own in self.inputs.items():
            device.copy_into(own._array, values[number]._array)
        if self.replay is None:
            self._launch()  # whatever is compiled, packed or tuned on first use must be so by now
            self.forms = self._forms_in_use()
            self.replay = device.record(self._launch)
        self.replay()
        for number, own in self.outputs.items():
            fresh = device.empty(own._array.shape, own.dtype)
            device.copy_into(fresh, own._array)
            values[number] = Tensor(fresh, own.spec)
        for number in self.frees:
            del values[number]

    def _launch(self) -> None:
        values = dict(self.inputs)
        for node in self.nodes:
            node(values)
        for number, own in self.outputs.items():
            self.device.copy_into(own._array, values[number]._array)

    def _forms_in_use(self) -> list[Any]:
        """The graph has their addresses, so they must outlive their place in a constant's cache."""
        launches = [node for node in self.nodes if isinstance(node, _Launch)]
        tensors = [o for node in launches for o in node.operands if isinstance(o, Tensor)]
        return [list(each._forms.values()) for each in tensors if each.spec.constant]
