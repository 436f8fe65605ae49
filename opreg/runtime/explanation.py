"""What `explain` of a model or of a captured function returns."""

from __future__ import annotations

from typing import NamedTuple

from opreg.devices.core import outline
from opreg.dispatching.selection import Fallback
from opreg.graph.core import Node
from opreg.kernel.definition import Kernel
from opreg.runtime.scheduling import Schedule
from opreg.runtime.steps import Convert, Launch
from opreg.tables import abridged, render
from opreg.tensors.conversions import Transform


class Row(NamedTuple):
    """One launch, or with `kernel` None one view. `names` are of all that was fused into it."""

    op: str
    kernel: Kernel | None
    names: tuple[str, ...]
    result: str
    transforms: tuple[Transform, ...]  # that come before it, in each call
    node: Node | None


class ModelExplanation:
    """`graph` is what the passes left, `rows` what a call runs, and `notes` what they declined."""

    def __init__(self, schedule: Schedule) -> None:
        self.graph, self.notes = schedule.graph, list(schedule.graph.notes)
        self.rows: list[Row] = []
        self.transforms: list[Transform] = []
        self.fallbacks: list[Fallback] = []
        told = 0
        for step in schedule.steps:
            if isinstance(step, Launch):
                op, kernel = step.plan.call.op.name, step.plan.kernel
                self.fallbacks += filter(None, [(step.whole or step.plan).fallback])
            elif isinstance(step, Convert) and step.view:
                op, kernel = step.view, None
            else:
                self.transforms += step.conversion.transforms if isinstance(step, Convert) else ()
                continue
            result = ", ".join(f"{outline(slot.spec)} {slot.layout}" for slot in step.writes)
            names, before = step.node.names if step.node else (), tuple(self.transforms[told:])
            self.rows.append(Row(op, kernel, names, result, before, step.node))
            told = len(self.transforms)

    def __repr__(self) -> str:
        rows = [
            (
                abridged(row.names),
                _described(row),
                f"{row.kernel.name} ({row.kernel.backend})" if row.kernel else "view",
                row.result,
                "; ".join(map(str, row.transforms)),
            )
            for row in self.rows
        ]
        table = render(("source", "op", "kernel", "result", "transforms"), rows)
        return "\n".join((table, *dict.fromkeys(map(str, self.fallbacks)), *self.notes))


def _described(row: Row) -> str:
    attrs = row.node.attrs if row.node and row.node.op.name == row.op else {}
    fused = attrs.get("epilogue") or attrs.get("expression") or attrs.get("activation")
    return f"{row.op}: {fused}" if fused else row.op
