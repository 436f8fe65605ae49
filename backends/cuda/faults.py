"""Indices out of range. A kernel reports one and goes on without it, and the host raises."""

from typing import Any, NamedTuple

import numpy as np

from opreg import InvalidArgumentError
from opreg.backends.cuda.language import Pointer, inline

REPORT, WORDS = np.dtype(np.int64), 4

_CHECKED = {
    **dict.fromkeys(("embedding", "gather", "gather_elements", "gather_nd"), "indices"),
    **dict.fromkeys(("scatter_elements", "scatter_nd"), "indices"),
    "update_slice": "start",
    "attention": "length",
    **dict.fromkeys(("lstm", "gru"), "lengths"),
}


class Bounds(NamedTuple):
    op: int
    least: int
    most: int


def bounds(op: str, least: int, most: int) -> Bounds:
    return Bounds(1 + list(_CHECKED).index(op), least, most)


@inline
def is_within(index: int, bounds: Bounds, report: Pointer) -> bool:
    if bounds.least <= index <= bounds.most:
        return True
    report[1], report[2], report[3] = bounds.least, bounds.most, index
    report[0] = bounds.op
    return False


def raise_any(report: Any, when: str = "") -> None:
    """Raise what a report holds, and clear it."""
    number, least, most, index = report
    if number:
        report[0], (op, name) = 0, list(_CHECKED.items())[number - 1]
        raise InvalidArgumentError(
            f"[{op}] expected {name} from {least} to {most}, got {index}{when}"
        )
