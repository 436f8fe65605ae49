"""Giving each cell of an output image its own threads, for windows of any size."""

from typing import NamedTuple

from opreg import Spec
from opreg.backends.cuda.language import (
    VECTOR_BYTES,
    Divisor,
    Fixed,
    divisor,
    inline,
    split,
    vector_lanes,
)
from opreg.backends.cuda.tiles import planes_and_channels


class Cells(NamedTuple):
    """The size of the source image, and `team` threads for each cell and vector of channels."""

    height: int
    width: int
    channels: int
    lanes: Fixed
    team: Fixed
    groups: Divisor
    across: Divisor
    down: Divisor


def cells_over(
    source: Spec, out: Spec, *, team: int = 1, widest: int = VECTOR_BYTES
) -> tuple[int, Cells]:
    channels = planes_and_channels(source)[1]
    lanes = vector_lanes(source.dtype.itemsize, channels, most=widest)
    counts = map(divisor, (channels // lanes, out.shape[3], out.shape[2]))
    cells = Cells(source.shape[2], source.shape[3], channels, lanes, Fixed(team), *counts)
    return out.size // lanes * team, cells


@inline
def locate_cell(item: int, cells: Cells) -> tuple[int, ...]:
    """The offset of an item's plane in the source, its row and column, and its own offset."""
    cell, group = split(item // cells.team, cells.groups)
    rest, z = split(cell, cells.across)
    plane, y = split(rest, cells.down)
    start = plane * cells.height * cells.width * cells.channels + group * cells.lanes
    return start, y, z, cell * cells.channels + group * cells.lanes
