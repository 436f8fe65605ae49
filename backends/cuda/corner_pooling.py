"""Corner pools and their gradients, each in one pass.

Along the height, a thread walks down a vector of columns. Along the width, a team of threads
scans a row together. A gradient walks against its pool's direction, summing until it reaches the
winner; a line whose `max_map` no pool could have made is then done again, element by element.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from opreg import Context, Spec
from opreg.backends.cuda.language import (
    ONES,
    WARP,
    ZEROS,
    Divisor,
    Fixed,
    Pointer,
    Value,
    across_team,
    add,
    divisor,
    fetch,
    fill,
    inline,
    inside,
    like,
    put,
    registers,
    shuffle,
    split,
    sync_warp,
    team_for,
    unrolled,
    vector_lanes,
)
from opreg.backends.cuda.launching import Run, kernel, prepare, runner
from opreg.ops.corner_pooling import SCANS, Scan

INDEX = np.dtype(np.int32)
IN_FLIGHT = 16  # the elements that a thread loads before it looks at any
NOBODY = -1


class Lines(NamedTuple):
    length: int
    width: int
    threads: Divisor  # along the height, those over a plane; along the width, those on a row
    lanes: Fixed
    backwards: Fixed


@inline
def _place(step: int, length: int, backwards: int) -> int:
    return length - 1 - step if backwards else step


@inline
def _first_column(item: int, lines: Lines) -> int:
    plane, group = split(item, lines.threads)
    return plane * lines.length * lines.width + group * lines.lanes


@inline
def _fetch_rows(values: Pointer, column: Pointer, first: int, lines: Lines) -> None:
    for ahead in unrolled(IN_FLIGHT // lines.lanes):
        row = _place(first + ahead, lines.length, lines.backwards)
        is_real = inside(row, lines.length)
        fetch(values + ahead * lines.lanes, column + row * lines.width, lines.lanes, is_real, ONES)


@inline
def _pool_columns(item: int, x: Pointer, out: Pointer, max_map: Pointer, lines: Lines) -> None:
    start, lanes = _first_column(item, lines), lines.lanes
    values, best, winners = registers(x), registers(x), registers(max_map)
    fill(best, lanes, 0)
    fill(winners, lanes, 0)
    for first in range(0, lines.length, IN_FLIGHT // lanes):
        _fetch_rows(values, x + start, first, lines)
        for ahead in unrolled(IN_FLIGHT // lines.lanes):
            row = _place(first + ahead, lines.length, lines.backwards)
            for lane in unrolled(lanes):
                if (values[ahead * lanes + lane] > best[lane]) | (first + ahead == 0):
                    best[lane], winners[lane] = values[ahead * lanes + lane], row
            if inside(row, lines.length):
                put(out + (start + row * lines.width), best, lanes)
                put(max_map + (start + row * lines.width), winners, lanes)


@inline
def _vector_at(first: int, rank: int, lines: Lines) -> tuple[int, bool]:
    """The lowest column of a thread's vector, and whether that lies in the row."""
    step = first + rank * lines.lanes
    return lines.length - lines.lanes - step if lines.backwards else step, step < lines.length


@inline
def _pool_rows(item: int, x: Pointer, out: Pointer, max_map: Pointer, lines: Lines) -> None:
    row, rank = split(item, lines.threads)
    start, team, lanes = row * lines.length, lines.threads.value, lines.lanes
    values, winners = registers(x), registers(max_map)
    leader = like(max_map, _place(0, lines.length, lines.backwards))
    lead = x[start + leader]
    for first in range(0, lines.length, team * lanes):
        column, is_real = _vector_at(first, rank, lines)
        fetch(values, x + (start + column), lanes, is_real, ONES)
        best, winner = like(x, -math.inf), leader
        for step in unrolled(lanes):
            lane = _place(step, lanes, lines.backwards)
            if values[lane] > best:
                best, winner = values[lane], like(max_map, column + lane)
        distance = 1
        while distance < team:
            rival = shuffle(best, rank - distance, team)
            where = shuffle(winner, rank - distance, team)
            if (rank >= distance) & (rival >= best):
                best, winner = rival, where
            distance *= 2
        best, winner = shuffle(best, rank - 1, team), shuffle(winner, rank - 1, team)
        if (rank > 0) & (best > lead):
            lead, leader = best, winner
        for step in unrolled(lanes):
            lane = _place(step, lanes, lines.backwards)
            if values[lane] > lead:
                lead, leader = values[lane], like(max_map, column + lane)
            values[lane], winners[lane] = lead, leader
        if is_real:
            put(out + (start + column), values, lanes)
            put(max_map + (start + column), winners, lanes)
        lead, leader = shuffle(lead, team - 1, team), shuffle(leader, team - 1, team)


@inline
def _hand_on(
    total: Value, awaited: Value, grad: Value, index: Value, position: int
) -> tuple[Value, ...]:
    """One step of a gradient. `total` is on its way to the position `awaited`, if to any.

    Returns the gradient here, the two after this step, and whether the map broke that pattern.
    """
    is_broken = (index < like(index, 0)) | (awaited >= like(index, 0)) & (awaited != index)
    if index == like(index, position):
        return total + grad, like(grad, 0), like(index, NOBODY), is_broken
    return like(grad, 0), total + grad, index, is_broken


@inline
def _scatter_line(
    max_map: Pointer, out_grad: Pointer, x_grad: Pointer, start: int, length: int, stride: int
) -> None:
    for at in range(length):
        x_grad[start + at * stride] = 0
    for at in range(length):
        index = max_map[start + at * stride]
        if inside(index, length):
            x_grad[start + index * stride] += out_grad[start + at * stride]


@inline
def _grad_columns(
    item: int, max_map: Pointer, out_grad: Pointer, x_grad: Pointer, lines: Lines
) -> None:
    start, lanes = _first_column(item, lines), lines.lanes
    indices, grads = registers(max_map), registers(out_grad)
    totals, awaited, is_broken = registers(out_grad), registers(max_map), False
    fill(totals, lanes, 0)
    fill(awaited, lanes, NOBODY)
    for first in range(0, lines.length, IN_FLIGHT // lanes):
        _fetch_rows(indices, max_map + start, first, lines)
        _fetch_rows(grads, out_grad + start, first, lines)
        for ahead in unrolled(IN_FLIGHT // lines.lanes):
            row = _place(first + ahead, lines.length, lines.backwards)
            if inside(row, lines.length):
                grad, index = grads + ahead * lanes, indices + ahead * lanes
                for lane in unrolled(lanes):
                    grad[lane], totals[lane], awaited[lane], breaks = _hand_on(
                        totals[lane], awaited[lane], grad[lane], index[lane], row
                    )
                    is_broken |= breaks
                put(x_grad + (start + row * lines.width), grad, lanes)
    for lane in unrolled(lanes):
        is_broken |= awaited[lane] != NOBODY
    if is_broken:
        for lane in range(lanes):
            _scatter_line(max_map, out_grad, x_grad, start + lane, lines.length, lines.width)


@inline
def _grad_rows(
    item: int, max_map: Pointer, out_grad: Pointer, x_grad: Pointer, lines: Lines
) -> None:
    row, rank = split(item, lines.threads)
    start, team, lanes = row * lines.length, lines.threads.value, lines.lanes
    indices, grads, is_broken = registers(max_map), registers(out_grad), False
    total, awaited = like(out_grad, 0), like(max_map, NOBODY)
    for first in range(0, lines.length, team * lanes):
        column, is_real = _vector_at(first, rank, lines)
        fetch(indices, max_map + (start + column), lanes, is_real, ONES)
        fetch(grads, out_grad + (start + column), lanes, is_real, ZEROS)
        # What leaves this thread, and whether a winner in it stops what the earlier ones hand on.
        leaving, target, stops = like(out_grad, 0), awaited, like(max_map, 0)
        for step in unrolled(lanes):
            lane = _place(step, lanes, lines.backwards)
            _, leaving, target, _ = _hand_on(
                leaving, target, grads[lane], indices[lane], column + lane
            )
            stops = like(max_map, 1) if target == NOBODY else stops
        distance = 1
        while distance < team:
            earlier = shuffle(leaving, rank - distance, team)
            stopped_earlier = shuffle(stops, rank - distance, team)
            if (rank >= distance) & (stops == 0):
                leaving, stops = earlier + leaving, stopped_earlier
            distance *= 2
        leaving = leaving if stops else total + leaving
        leaving, target = shuffle(leaving, rank - 1, team), shuffle(target, rank - 1, team)
        if rank > 0:
            total, awaited = leaving, target
        if is_real:
            for step in unrolled(lanes):
                lane = _place(step, lanes, lines.backwards)
                grads[lane], total, awaited, breaks = _hand_on(
                    total, awaited, grads[lane], indices[lane], column + lane
                )
                is_broken |= breaks
            put(x_grad + (start + column), grads, lanes)
            is_broken |= (first + (rank + 1) * lanes == lines.length) & (awaited != NOBODY)
        total, awaited = shuffle(total, team - 1, team), shuffle(awaited, team - 1, team)
    broken = across_team(add, like(max_map, is_broken), rank, team)
    sync_warp()
    if (broken > 0) & (rank == 0):
        _scatter_line(max_map, out_grad, x_grad, start, lines.length, 1)


def _prepare(ctx: Context, scan: Scan, bodies: tuple[Any, Any], *pointers: Any) -> Run:
    x, along_width = ctx.outputs[0], scan.axis == 3
    length, width = x.shape[scan.axis], x.shape[3]
    lanes = vector_lanes(x.dtype.itemsize, width)
    team = team_for(width // lanes) if along_width else 1
    threads = divisor(team if along_width else width // lanes)
    if team == WARP:  # the common case, in which the scans unroll
        threads = divisor(Fixed(team))
    lines = Lines(length, width, threads, lanes, Fixed(scan.backwards))
    count = math.prod(x.shape[: scan.axis]) * threads.value
    return prepare(ctx, bodies[along_width], count, *pointers, lines, together=team)


def _register(op: str, scan: Scan) -> None:
    @kernel(op, name="scan")
    def pool(ctx: Context, x: Spec) -> Run:
        bodies = _pool_columns, _pool_rows
        return runner(ctx, _prepare(ctx, scan, bodies, x.dtype, x.dtype, INDEX))

    @kernel(f"{op}_grad", name="scan")
    def gradient(ctx: Context, x: Spec, max_map: Spec, out_grad: Spec) -> Run:
        against, bodies = scan._replace(backwards=not scan.backwards), (_grad_columns, _grad_rows)
        return runner(ctx, _prepare(ctx, against, bodies, INDEX, x.dtype, x.dtype), unread=1)


for _op, _scan in SCANS.items():
    _register(_op, _scan)
