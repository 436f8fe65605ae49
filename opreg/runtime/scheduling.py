"""From a graph to the steps for one shape of call. Nothing runs unless a size depends on it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import Any
from weakref import proxy

import numpy as np

from opreg import observers
from opreg.cache import BoundedCache, cached_property, freeze
from opreg.config.schema import Passes
from opreg.devices.core import Device, Spec
from opreg.dispatching.plan import Plan
from opreg.errors import OpregError
from opreg.graph.core import TO, Graph, Node, Stage, Value
from opreg.graph.favourites import is_favoured_on
from opreg.graph.requests import Request
from opreg.op.definition import Attrs, Op
from opreg.runtime.sizing import Sizing
from opreg.runtime.steps import (
    Check,
    Convert,
    Launch,
    Live,
    Slot,
    Step,
    Tap,
    Update,
    last_uses,
    run,
)
from opreg.tensors.conversions import Conversion
from opreg.tensors.core import Tensor, as_constant, constant, outputs_of
from opreg.tensors.operands import is_literal

Plans = BoundedCache[Hashable, Any]  # a plan, the forms of a view, or a dropped node's call


class Mismatch(Exception):
    """The graph was built for other calls than this one."""


@dataclass(eq=False)
class Schedule:
    """The slots of the inputs have their positions as numbers."""

    graph: Graph
    steps: list[Step]
    outputs: list[Slot]
    runs: int = 0

    @cached_property
    def frees(self) -> list[list[int]]:
        return last_uses(self.steps, self.outputs)

    @cached_property
    def devices(self) -> list[Device]:
        return list(dict.fromkeys(slot.device for step in self.steps for slot in step.writes))


class Scheduler:
    """`plans` are shared by a model's nodes and shapes. With `passes` None, every node is one
    plain call.
    """

    def __init__(
        self, graph: Graph, inputs: Sequence[Any], plans: Plans, passes: Passes | None
    ) -> None:
        self._graph, self._plans, self._passes = graph, plans, passes
        # A cycle would keep the inputs alive.
        self._sizing = Sizing(graph, inputs, proxy(self), plans)
        self._live: Live = {at: x for at, x in enumerate(inputs) if isinstance(x, Tensor)}
        self._operands: dict[Any, Tensor] = dict(graph.constants.items())
        self._operands |= {graph.inputs[at]: Slot(at, x.spec) for at, x in self._live.items()}
        self._numbers = count(len(inputs))
        self._converted: dict[Hashable, Slot] = {}
        self._steps: list[Step] = []
        self._tap(graph.inputs)
        self._scheduled = self._ran = 0  # how many nodes, and how many steps

    def schedule(self) -> Schedule:
        if not self._graph.guards.hold(self._sizing):
            raise Mismatch
        self._advance(len(self._graph.nodes))
        outputs = self._fresh([self._operand(value) for value in self._graph.outputs])
        self._update_inputs(outputs)
        return Schedule(self._graph, self._steps, outputs)

    def finish(self, schedule: Schedule) -> Live:
        """Run what has not run yet."""
        run(self._steps[self._ran :], schedule.frees[self._ran :], self._live)
        return self._live

    def operand(self, value: Value) -> Tensor | None:
        """None for a value that the graph no longer has."""
        if value not in self._operands and value in self._graph.positions:
            self._advance(self._graph.positions[value] + 1)
        return self._operands.get(value)

    def read(self, value: Value) -> np.ndarray:
        operand = self._operand(value)
        if type(operand) is not Slot:
            return operand.numpy()
        self._catch_up()
        contents = self._live[operand.number].numpy().copy()
        self._steps.append(Check(operand, contents))
        self._ran += 1
        return contents

    def _advance(self, end: int) -> None:
        while self._scheduled < end:
            node = self._graph.nodes[self._scheduled]
            operands = [self._operand(x) if type(x) is Value else x for x in node.inputs]
            try:
                results = self._call(
                    node, node.op, operands, *self._sizing.attrs(node), node.request
                )
            except OpregError as error:
                error.args = (f"{error} (in {node.label})",) if node.names else error.args
                raise
            if len(results) != len(node.outputs):
                raise Mismatch
            self._operands.update(zip(node.outputs, results, strict=True))
            self._scheduled += 1
            if self._graph.taps:
                self._tap(node.outputs)

    def _tap(self, values: Sequence[Any]) -> None:
        for value, look in self._graph.taps:
            if any(value is x for x in values) and type(slot := self._operands[value]) is Slot:
                self._steps.append(Tap(slot, look))

    def _operand(self, value: Value) -> Tensor:
        operand = self.operand(value)
        if operand is None:
            assert value.stage is Stage.SIZES
            operand = self._operands[value] = constant(self._sizing.contents(value))
        return operand

    def _call(
        self, node: Node, op: Op, operands: list[Any], attrs: Attrs, key: Hashable, request: Request
    ) -> Sequence[Tensor]:
        passes, x = self._passes, operands[0]
        if op is TO:
            return [self._convert(node, x, Conversion(x.spec, x._spec_in(**attrs), "tensor"))]
        specs: list[Any] = [x.spec if isinstance(x, Tensor) else type(x) for x in operands]
        key = (op, request.key, key, *specs)
        may_view = passes and passes.views and op.view and isinstance(x, Tensor)
        if may_view and (forms := self._view_forms(key, op, operands, attrs, request)):
            return [self._renamed(node, self._convert(node, x, forms[0]), forms[1], op.name)]
        plan = self._plans.get(key) or self._plans.keep(key, request.plan(op, operands, attrs))
        for conversion in plan.conversions.values():
            conversion.announce()
        if passes and plan.is_inlined:
            return self._inlined(node, plan, operands, request)
        if passes and plan.conversions:
            for at, conversion in plan.conversions.items():
                if type(operands[at]) is Slot and not conversion.source.constant:
                    operands[at] = self._convert(node, operands[at], conversion)
            plan = plan.without_conversions
        launch = Launch(node, plan, operands)
        if plan.outputs:
            launch.writes = list(map(self._slot, plan.outputs))
        else:
            self._catch_up(launch.reads)
            with observers.within(launch):
                results = outputs_of(launch.result(self._live))
            launch.writes = [self._slot(result.spec) for result in results]
            launch.store(results, self._live)
            self._ran += 1
        self._steps.append(launch)
        return launch.writes

    def _view_forms(
        self, key: Hashable, op: Op, operands: list[Any], attrs: Attrs, request: Request
    ) -> tuple[Conversion, Conversion] | None:
        """The way to the form in which the input must lie, and from there to the result."""
        known: Any = self._plans.get(key := (key, "view"))
        if known is None:
            spec = operands[0].spec
            known = (None,)
            if not is_favoured_on(request, op, operands, attrs) and op.view:
                normal = op.normalize(spec, **attrs) if op.normalize else attrs
                if forms := op.view(spec, **attrs | dict(normal)):
                    taken, result = forms[0], forms[1]._replace(constant=False)
                    known = ((Conversion(spec, taken, op.inputs[0]), _alias(result)),)
            self._plans.keep(key, known)
        return known[0]

    def _inlined(
        self, node: Node, plan: Plan, operands: list[Any], request: Request
    ) -> Sequence[Tensor]:
        """A decomposition's parts get planned buffers and device graphs, as any node does."""
        whole, dispatcher = plan.call, request.dispatcher

        def call(name: str | Op, /, *args: Any, **kwargs: Any) -> Any:
            op = dispatcher.op(name, caller=whole.op)
            inputs, values, backend, kernel = op.arguments(*args, **kwargs)
            parts = [
                x if is_literal(x) or isinstance(x, Tensor) else constant(x)
                for x in op.flatten(inputs)
            ]
            asked = request._replace(backend=backend or plan.parts_backend, kernel=kernel)
            attrs = dict(zip(op.attrs, values, strict=True))
            results = self._call(node, op, parts, attrs, freeze(values), asked)
            return results[0] if len(results) == 1 else tuple(results)

        inputs = [
            spec and self._viewed(node, constant(x, dtype=spec.dtype) if is_literal(x) else x, spec)
            for x, spec in zip(operands, whole.inputs, strict=True)
        ]
        results, first = [], len(self._steps)
        parts = outputs_of(plan.kernel.function(call, *whole.op.regroup(inputs), **whole.attrs))
        for step in self._steps[first:] if plan.fallback else ():
            if type(step) is Launch:
                step.whole = plan
        for at, part in enumerate(parts):
            home = part.spec._replace(device=plan.home or part.device)
            part = self._convert(node, part, Conversion(part.spec, home, whole.op.output_name(at)))
            results.append(self._viewed(node, part, whole.as_returned(at, part.spec)))
        return results

    def _viewed(self, node: Node, x: Tensor, spec: Spec) -> Tensor:
        if (x.shape, x.layout) == (spec.shape, spec.layout):
            return x
        return self._renamed(node, x, _alias(spec._replace(constant=False)))

    def _renamed(self, node: Node | None, x: Tensor, alias: Conversion, view: str = "") -> Tensor:
        if type(x) is not Slot:
            return as_constant(Tensor(alias(x._array), alias.target))
        self._steps.append(Convert(node, alias, x, slot := self._slot(alias.target), view))
        return slot

    def _convert(self, node: Node | None, x: Tensor, conversion: Conversion) -> Tensor:
        if conversion.source == conversion.target and not conversion.transforms:
            return x
        target = conversion.target._replace(constant=False)
        if type(x) is not Slot:
            return as_constant(Tensor(conversion(x._array), target))
        key = (x.number, conversion.source, target, bool(conversion.transforms))
        if key not in self._converted or not (self._passes and self._passes.layouts):
            conversion.announce()
            self._converted[key] = self._slot(target)
            self._steps.append(Convert(node, conversion, x, self._converted[key]))
        return self._converted[key]

    def _slot(self, spec: Spec) -> Slot:
        return Slot(next(self._numbers), spec)

    def _catch_up(self, also_kept: Sequence[Tensor] = ()) -> None:
        graph, pending = self._graph, self._steps[self._ran :]
        later = [x for node in graph.nodes[self._scheduled :] for x in node.values]
        kept = [
            self._operands[x] for x in (*later, *graph.roots, *graph.updates) if x in self._operands
        ]
        run(pending, last_uses(pending, (*kept, *also_kept)), self._live)
        self._ran = len(self._steps)
        self._converted.clear()

    def _fresh(self, results: Sequence[Tensor]) -> list[Slot]:
        """No result shares its memory with an input, a constant or another result."""
        owners = self._owners()
        taken, slots = set(range(len(self._graph.inputs))), []
        for result in results:
            if type(result) is not Slot:
                self._steps.append(fetch := _Fetch(result, self._slot(result.spec)))
                taken.add((result := fetch.writes[0]).number)
            owner = owners.get(result.number, result.number)
            if owner in taken:
                spec = result.spec._replace(constant=False)
                copying = Conversion(result.spec, spec, "result", copies=True)
                self._steps.append(Convert(None, copying, result, result := self._slot(spec)))
            taken.add(owner)
            slots.append(result)
        return slots

    def _owners(self) -> dict[int, int]:
        """For each view, the slot whose memory it is in."""
        owners: dict[int, int] = {}
        for step in filter(attrgetter("is_alias"), self._steps):
            source = step.reads[0].number
            owners[step.writes[0].number] = owners.get(source, source)
        return owners

    def _update_inputs(self, outputs: Sequence[Slot]) -> None:
        graph, pairs = self._graph, []
        owners = self._owners() if graph.updates else {}
        returned = {owners.get(slot.number, slot.number) for slot in outputs}
        may_rerun = bool(self._ran)
        for old, new in graph.updates.items():
            target: Any = self._operands[old]
            (source,) = self._fresh([made := self._operand(new)])
            if source is made and not may_rerun and source.number not in returned:
                _overwrite_in_place(self._steps, source, target)
            pairs.append(Update(source, target))
        self._steps += pairs


class _Fetch(Step):
    reads = ()

    def __init__(self, tensor: Tensor, slot: Slot) -> None:
        self._tensor, self.writes = tensor, (slot,)

    @property
    def device(self) -> Device | None:
        return self._tensor.device if self._tensor.device.can_record else None

    def __call__(self, live: Live) -> None:
        live[self.writes[0].number] = self._tensor


def _alias(spec: Spec) -> Conversion:
    return Conversion(spec, spec, "view")


def _overwrite_in_place(steps: Sequence[Step], source: Slot, target: Slot) -> None:
    """If the kernel that makes `source` is the only one to read `target`, and can write over it."""
    readers = [step for step in steps if any(slot is target for slot in step.reads)]
    if len(readers) == 1 and isinstance(launch := readers[0], Launch):
        call = launch.plan.call
        positions = [at for at, x in enumerate(launch.operands) if x is target]
        is_named = [call.names[at] for at in positions] == [call.op.overwrites]
        if is_named and launch.writes[0] is source and source.spec == target.spec:
            launch.overwrites = positions[0]
