"""A graph as a drawing: a row for each step, and beside them a lane for each live value."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from opreg.devices.core import outline
from opreg.runtime.scheduling import Schedule
from opreg.runtime.steps import Step
from opreg.tools.profiling.rows import Row


class Box(NamedTuple):
    row: Row
    result: str
    fused: tuple[str, ...]  # the layers that it computes, if it is more than one
    sources: tuple[int, ...]  # the positions of the boxes whose results it reads


Picture = list[Box]


def picture(schedule: Schedule, rows: Mapping[Step, Row]) -> Picture:
    """Views are no boxes: their readers are joined to what they view."""
    boxes: Picture = []
    makers: dict[int, int] = {}  # by slot
    written = {slot.number for step in schedule.steps for slot in step.writes}
    given = {s.number: s for step in schedule.steps for s in step.reads if s.number not in written}
    for number, slot in sorted(given.items()):
        makers[number] = len(boxes)
        boxes.append(Box(Row("input", f"input {number}"), str(slot.spec), (), ()))
    for step in schedule.steps:
        sources = tuple(dict.fromkeys(makers[s.number] for s in step.reads if s.number in makers))
        if row := rows.get(step):
            names = step.node.names if step.node and row.kind == "kernel" else ()
            result = ", ".join(f"{outline(slot.spec)} {slot.layout}" for slot in step.writes)
            makers |= {slot.number: len(boxes) for slot in step.writes}
            boxes.append(Box(row, result, names if len(names) > 1 else (), sources))
        elif sources:
            makers |= {slot.number: sources[0] for slot in step.writes}
    return boxes


def lanes(boxes: Picture) -> list[int]:
    """Each box takes the leftmost lane that no result is still travelling down."""
    last_reader = {source: at for at, box in enumerate(boxes) for source in box.sources}
    busy_until: list[int] = []
    chosen = []
    for at in range(len(boxes)):
        lane = next((n for n, until in enumerate(busy_until) if until <= at), len(busy_until))
        busy_until[lane : lane + 1] = [last_reader.get(at, at)]
        chosen.append(lane)
    return chosen
