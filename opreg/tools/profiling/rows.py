"""The lines of a profile: summed, and put into words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from opreg.errors import InvalidArgumentError, unknown
from opreg.tables import duration, quantity

_LABELS = {
    "op": ("op",),
    "kernel": ("op", "kernel"),
    "call": ("op", "kernel", "inputs"),
    "layer": ("layer", "op", "kernel"),
}
_KINDS = ("kernel", "conversion", "transfer", "other")
_SUMMED = ("calls", "time", "flops", "bytes", "least_time")

Grouping = Literal["op", "kernel", "call", "layer"]
Table = tuple[Sequence[str], list[Sequence[object]]]  # a header and its rows


@dataclass(frozen=True)
class Row:
    """One step, or the sum of several."""

    kind: str  # "kernel", "conversion", "transfer", or "other" for the time between them
    op: str
    kernel: str = ""
    inputs: str = ""
    backend: str = ""
    calls: int = 0
    time: float = 0
    flops: int = 0
    bytes: int = 0
    least_time: float = 0  # at the device's peaks; 0 if they are not known
    layer: str = ""  # what it stands for in the source model

    @property
    def rank(self) -> tuple[int, float]:
        """Kernels first, and the slowest first of each kind."""
        return _KINDS.index(self.kind), -self.time


def total(rows: Iterable[Row]) -> float:
    return sum(row.time for row in rows)


def summed(steps: Iterable[Row], by: str) -> list[Row]:
    if by not in _LABELS:
        raise InvalidArgumentError(unknown("grouping", by, _LABELS))
    groups: dict[tuple[str, ...], list[Row]] = {}
    for step in steps:
        groups.setdefault(tuple(getattr(step, name) for name in _LABELS[by]), []).append(step)
    return sorted(map(_sum, groups.values()), key=lambda row: row.rank)


def _sum(steps: list[Row]) -> Row:
    totals: dict[str, Any] = {name: sum(getattr(step, name) for step in steps) for name in _SUMMED}
    labels = ("kernel", "inputs", "backend", "layer")
    mixed = [name for name in labels if len({getattr(step, name) for step in steps}) > 1]
    totals.update(dict.fromkeys(mixed, ""))
    return replace(steps[0], **totals)


def tabulated(steps: Sequence[Row], by: str) -> Table:
    whole, rows = total(steps), summed(steps, by)
    header = (*_LABELS[by], "calls", "time", "share", "FLOP/s", "bytes/s", "of limit")
    return header, [
        (
            *(getattr(row, name) for name in _LABELS[by]),
            row.calls or "",
            duration(row.time),
            f"{row.time / whole:.1%}",
            *(quantity(n / row.time) if n and row.time else "" for n in (row.flops, row.bytes)),
            f"{row.least_time / row.time:.0%}" if row.least_time and row.time else "",
        )
        for row in rows
    ]


def compared(before: Sequence[Row], after: Sequence[Row]) -> Table:
    old, new = (
        {row.op: row.time for row in summed(steps, "op")} | {"all": total(steps)}
        for steps in (before, after)
    )
    ops = sorted(old | new, key=lambda op: -max(old.get(op, 0), new.get(op, 0)))
    return ("op", "before", "after", "speed-up"), [
        (
            op,
            *(duration(times[op]) if op in times else "" for times in (old, new)),
            f"{old[op] / new[op]:.2f}x" if op in old and new.get(op) else "",
        )
        for op in ops
    ]
