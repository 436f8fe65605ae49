"""Copying between any two layouts, as strided copies with a tiled transposition at their heart."""

from collections.abc import Callable, Iterator
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

import numpy as np

from opreg import Layout, Spec
from opreg.backends.cpu.jit import Input, Loop, Output, subroutine
from opreg.backends.cpu.precision import as_bits
from opreg.backends.cpu.simd import TILE, Pointer, at, lanes, load, store, transpose_tile

_STRIP = 64  # the rows of one task


class Steps(NamedTuple):
    """An axis of a strided copy: its length, and its stride in elements on either side."""

    length: int
    source: int
    target: int


class _Box(NamedTuple):
    """A strided copy: a matrix of `rows` and `columns` for each index into the `outer` axes."""

    source: int
    target: int
    outer: np.ndarray
    rows: Steps
    columns: Steps


@subroutine
def copy_matrix(source: Pointer, target: Pointer, rows: Steps, columns: Steps) -> None:
    """Fastest where `columns` is dense in the target, and either axis in the source."""
    done_rows = done_columns = 0
    if columns.target == 1 and columns.source == 1:
        done_rows, done_columns = rows.length, columns.length - columns.length % lanes(source)
        for row in range(done_rows):
            for column in range(0, done_columns, lanes(source)):
                values = load(at(source, row * rows.source + column))
                store(at(target, row * rows.target + column), values)
    elif columns.target == 1 and rows.source == 1 and min(rows.length, columns.length) >= TILE:
        for next_column in range(0, columns.length, 2 * TILE):  # a whole cache line of the target
            for next_row in range(0, rows.length, TILE):
                row = min(next_row, rows.length - TILE)  # a last tile overlaps the one before
                for half in range(next_column, min(next_column + 2 * TILE, columns.length), TILE):
                    column = min(half, columns.length - TILE)
                    tile = at(source, column * columns.source + row)
                    flipped = at(target, row * rows.target + column)
                    transpose_tile(tile, columns.source, flipped, rows.target)
        return
    if columns.length - done_columns < TILE:
        for column in range(done_columns, columns.length):
            reading = at(source, column * columns.source)
            writing = at(target, column * columns.target)
            for row in range(rows.length):
                writing[row * rows.target] = reading[row * rows.source]
    else:
        for row in range(rows.length):
            reading, writing = at(source, row * rows.source), at(target, row * rows.target)
            for column in range(done_columns, columns.length):
                writing[column * columns.target] = reading[column * columns.source]


@Loop
def _copy_box(
    start: int, stop: int, x: Input, out: Output, outer: Input, rows: Steps, columns: Steps
) -> None:
    strips = -(-rows.length // _STRIP)
    for task in range(start, stop):
        rest, first = task // strips, task % strips * _STRIP
        source, target = first * rows.source, first * rows.target
        for axis in range(len(outer) - 1, -1, -1):
            rest, index = divmod(rest, outer[axis, 0])
            source += index * outer[axis, 1]
            target += index * outer[axis, 2]
        strip = Steps(min(_STRIP, rows.length - first), rows.source, rows.target)
        copy_matrix(at(x, source), at(out, target), strip, columns)


def blocks_nest(source: Layout, target: Layout) -> bool:
    """Whether, on each axis, one layout's block is a whole number of the other's."""
    sizes = dict(target.blocks)
    return all(
        size % sizes.get(axis, 1) == 0 or sizes[axis] % size == 0 for axis, size in source.blocks
    )


def prepare_copy(spec: Spec, layout: Layout) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """`copy(x, out)` from `spec` to `layout`, whose blocks must nest. Spare lanes are skipped."""
    words = max(spec.dtype.itemsize // 8, 1)
    pieces = [list(_pieces(spec, layout, axis, words)) for axis in range(spec.ndim)]
    boxes = [
        _box(
            sum(source for source, _, _ in choice),
            sum(target for _, target, _ in choice),
            [Steps(words, 1, 1), *(steps for _, _, axes in choice for steps in axes)],
        )
        for choice in product(*pieces)
    ]
    tasks = [prod(box.outer[:, 0].tolist()) * -(-box.rows.length // _STRIP) for box in boxes]

    def copy(x: np.ndarray, out: np.ndarray) -> np.ndarray:
        source, target = as_bits(x.reshape(-1)), as_bits(out.reshape(-1))
        for count, (read, write, outer, rows, columns) in zip(tasks, boxes, strict=True):
            work = count * min(rows.length, _STRIP) * columns.length
            _copy_box(count, work, source[read:], target[write:], outer, rows, columns)
        return out

    return copy


def _pieces(
    spec: Spec, layout: Layout, axis: int, words: int
) -> Iterator[tuple[int, int, list[Steps]]]:
    """Cut an axis into whole blocks and remainders, each evenly strided in both layouts."""

    def offsets(index: int) -> tuple[int, int]:
        source, target = (_offset(side, spec.shape, axis, index) for side in (spec.layout, layout))
        return source * words, target * words

    sizes = {1, *(dict(side.blocks).get(axis, 1) for side in (spec.layout, layout))}
    units, start = sorted(sizes, reverse=True), 0
    for level, unit in enumerate(units):
        if count := (spec.shape[axis] - start) // unit:
            within = [
                Steps(big // small, *offsets(small)) for big, small in pairwise(units[level:])
            ]
            yield *offsets(start), [Steps(count, *offsets(unit)), *within]
            start += count * unit


def _offset(layout: Layout, shape: tuple[int, ...], axis: int, index: int) -> int:
    """How many elements lie before the one at `index` on `axis` and 0 on the others."""
    physical = layout.physical_shape(shape)
    meanings = [*(layout.order or range(len(shape))), *(blocked for blocked, _ in layout.blocks)]
    positions = [position for position, meaning in enumerate(meanings) if meaning == axis]
    digits = divmod(index, dict(layout.blocks).get(axis, 1))
    return sum(
        digit * prod(physical[position + 1 :])
        for position, digit in zip(positions, digits, strict=False)
    )


def _box(source: int, target: int, axes: list[Steps]) -> _Box:
    """Merge the axes that run on into each other, and pick the densest two for the matrix."""
    merged: list[Steps] = []
    for axis in sorted((axis for axis in axes if axis.length > 1), key=lambda axis: axis.target):
        inner = merged[-1] if merged else None
        if inner and axis[1:] == (inner.source * inner.length, inner.target * inner.length):
            merged[-1] = inner._replace(length=inner.length * axis.length)
        else:
            merged.append(axis)
    columns, *others = merged or [Steps(1, 1, 1)]
    densest = min(others, key=lambda axis: axis.source, default=Steps(1, 0, 0))
    rows = others[0] if others and columns.source == 1 else densest
    outer = [axis for axis in reversed(others) if axis is not rows]
    return _Box(source, target, np.array(outer, np.intp).reshape(-1, 3), rows, columns)
