"""Strided copies between any number of arrays, in one launch."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from opreg.backends.host.vectors import joined, transposed
from opreg.codegen import Code, Number, Pointer, Threads, generated, vector_bytes

Axis = tuple[int, int, int]  # its length, and its step in the source and in the target

_SHARES = 1024  # a task is one share of every box, so a thread keeps to its own rows of all of them
_TILE = 2048  # elements
_SIDE = 8  # of a square that is transposed in registers
_TRANSPOSED_TILE = 64, 32
_MOST_STRANDS = 4  # that are woven in registers, as colours and shuffled channels are
_NO_AXIS = (1, 0, 0)


class Box(NamedTuple):
    """Elements to copy. Arrays are known by their positions; starts and steps count elements."""

    axes: Iterable[Axis]
    source_start: int = 0
    target_start: int = 0
    source: int = 0
    target: int = -1


class _Record(NamedTuple):
    """A box in the table. It is a matrix for each index into the outer axes, which follow it."""

    target_start: Number
    source_start: Number
    target: Number
    source: Number
    tiles: Number
    outer_axes: Number
    tile_height: Number
    tile_width: Number
    height: Number
    source_pitch: Number
    target_pitch: Number
    width: Number
    source_step: Number
    target_step: Number


class Copy:
    """Called with `arrays` arrays of one dtype. Where boxes overlap, they must agree."""

    def __init__(self, threads: Threads, dtype: np.dtype[Any], arrays: int, boxes: Iterable[Box]):
        size = min(dtype.itemsize, 8)
        self._words = words = dtype.itemsize // size
        numbers, weaves, count, work = [], set(), 0, 0
        for axes, source_start, target_start, source, target in boxes:
            if words > 1:
                axes = [(words, 1, 1), *((n, a * words, b * words) for n, a, b in axes)]
            merged = _merged(axes)
            if elements := prod([length for length, _, _ in merged]):
                starts = target_start * words, source_start * words
                numbers += [*starts, 1 + target % arrays, 1 + source % arrays, *_tiled(merged)]
                weaves.add(_weave(merged))
                count, work = count + 1, work + elements
        self._table = np.array(numbers, np.int64)
        function = _copy(size, tuple(sorted(weaves - {0})))
        self._launch = function.prepare(threads, _SHARES, work * size // 4, count)

    def __call__(self, *arrays: np.ndarray) -> None:
        self._launch(self._table, *arrays)

    def bound(self, *arrays: np.ndarray) -> Callable[[], Any]:
        return self._launch.bound(self._table, *arrays)

    def movable(self, *arrays: np.ndarray) -> Callable[[int], None]:
        """As `bound`, for a single box, but each call says where it starts in the target."""
        launch, words = self._launch.bound(table := self._table.copy(), *arrays), self._words

        def copy_to(start: int) -> None:
            table[:1] = start * words
            launch()

        return copy_to


def _merged(axes: Iterable[Axis]) -> list[Axis]:
    """From the target's innermost axis out, joined where they run on into each other."""
    merged: list[Axis] = []
    for axis in sorted([axis for axis in axes if axis[0] != 1], key=itemgetter(2)):
        length, source, target = merged[-1] if merged else _NO_AXIS
        if merged and axis[1] == source * length and axis[2] == target * length:
            merged[-1] = length * axis[0], source, target
        else:
            merged.append(axis)
    return merged


def _weave(axes: Sequence[Axis]) -> int:
    """How many dense runs of the source are interleaved in the target. The reverse is negative."""
    if len(axes) < 2 or axes[0][2] != 1:
        return 0
    (length, step, _), rows = axes[0], next((axis for axis in axes[1:] if axis[1] == 1), _NO_AXIS)
    if length <= _MOST_STRANDS and rows[0] >= _SIDE and rows[2] == length:
        return length
    return -step if 1 < step == rows[0] <= _MOST_STRANDS and length >= _SIDE else 0


def _tiled(axes: Sequence[Axis]) -> list[int]:
    """The rest of a `_Record`, and its outer axes."""
    columns, *outer = axes or [(1, 1, 1)]
    is_dense = columns[1] in (0, 1) and columns[2] == 1
    dense = [] if is_dense else [at for at, axis in enumerate(outer) if axis[1] == 1]
    rows = outer.pop(dense[0] if dense else 0) if outer else _NO_AXIS
    if not is_dense and columns[0] < min(rows[0], _SIDE):
        rows, columns = columns, rows  # element by element, the longer loop goes inside
    if dense and min(rows[0], columns[0]) >= _SIDE:
        height, width = _TRANSPOSED_TILE
    else:
        width = min(columns[0], _TILE if is_dense else _TILE // _SIDE)
        height = _TILE // width
    tiles = prod([axis[0] for axis in outer]) * -(-rows[0] // height) * -(-columns[0] // width)
    return [tiles, len(outer), height, width, *rows, *columns, *[n for axis in outer for n in axis]]


@generated
def _copy(code: Code, size: int, weaves: tuple[int, ...]) -> None:
    table, boxes, fields = code.array(np.int64), code.number(), len(_Record._fields)
    cursor = code.variable(code.constant(0))
    for number in code.range(boxes):
        record = table + cursor.value
        box = _Record(*(record[at] for at in range(fields)))
        cursor.value += fields + 3 * box.outer_axes
        x, out = (code.array_at(at, f"u{size}") for at in (box.source, box.target))
        down = _quotient(box.height + box.tile_height - 1, box.tile_height)
        across = _quotient(box.width + box.tile_width - 1, box.tile_width)
        dither = number * 633 & _SHARES - 1  # so that small boxes fall to different threads
        first, stop = ((box.tiles * at + dither) // _SHARES for at in (code.start, code.stop))
        for tile in code.range(first, stop):
            plane, row, column = tile.unravel(down, across)
            rest, source, target = map(code.variable, (plane, box.source_start, box.target_start))
            for at in code.range(fields, fields + 3 * box.outer_axes, 3):
                rest.value, index = rest.value.unravel(record[at])
                source.value += index * record[at + 1]
                target.value += index * record[at + 2]
            corner = row * box.tile_height, column * box.tile_width
            _copy_tile(code, box, x + source.value, out + target.value, *corner, weaves)


def _quotient(dividend: Number, divisor: Number) -> Number:
    return dividend.unravel(divisor)[0]


def _copy_tile(
    code: Code,
    box: _Record,
    x: Pointer,
    out: Pointer,
    top: Number,
    left: Number,
    weaves: Sequence[int],
) -> None:
    bottom = np.minimum(top + box.tile_height, box.height)
    width = np.minimum(box.tile_width, box.width - left)
    is_dense = (box.target_step == 1) & box.source_step.is_index_of(2)
    is_transposing = (box.target_step == 1) & (box.source_pitch == 1) & ~is_dense
    is_transposing &= np.minimum(box.height, box.width) >= _SIDE

    def corners(row: Number, column: Number) -> tuple[Pointer, Pointer]:
        return (
            x + (row * box.source_pitch + column * box.source_step),
            out + (row * box.target_pitch + column * box.target_step),
        )

    code.lanes = _SIDE
    with code.when(is_transposing):
        for row in code.range(top, bottom, _SIDE):
            for column in code.range(left, left + width, _SIDE):
                # A last square overlaps the one before.
                source, target = corners(
                    np.minimum(row, box.height - _SIDE), np.minimum(column, box.width - _SIDE)
                )
                square = transposed([source.load(at * box.source_step) for at in range(_SIDE)])
                for at, vector in enumerate(square):
                    target.store(at * box.target_pitch, vector)
    code.lanes = vector_bytes() // x.dtype.itemsize
    has_masks = x.dtype.itemsize >= 4 and vector_bytes() > 16  # that are single instructions
    is_vectorised = is_dense if has_masks else is_dense & (box.width >= code.lanes)
    for is_filling in (False, True):
        with code.when(is_vectorised & (box.source_step == 1 - is_filling)):
            for row in code.range(top, bottom):
                source, target = corners(row, left)
                for at, mask in code.vectors(width):
                    if mask is not None and not has_masks:
                        at, mask = width - code.lanes, None
                    target.store(at, source[0] if is_filling else source.load(at, mask), mask)
    is_done, code.lanes = is_vectorised | is_transposing, _SIDE
    for weave in weaves:  # each strand is a row, and all of them are in the tile
        strands, sides = (
            abs(weave),
            [(box.source_pitch, box.source_step), (box.target_pitch, box.target_step)],
        )
        (_, dense), (pitch, step) = sides if weave > 0 else sides[::-1]
        is_woven = (dense == 1) & (pitch == 1) & (step == strands) & (box.height == strands)
        is_woven &= (box.width >= _SIDE) & (bottom - top == strands) & ~is_done
        with code.when(is_woven):
            for column in code.range(left, left + width, _SIDE):
                _copy_woven(box, *corners(0, np.minimum(column, box.width - _SIDE)), weave)
        is_done |= is_woven
    with code.when(~is_done):
        for row in code.range(top, bottom):
            source, target = corners(row, left)
            for at in code.range(width):
                target[at * box.target_step] = source[at * box.source_step]


def _copy_woven(box: _Record, source: Pointer, target: Pointer, weave: int) -> None:
    """A vector of each strand."""
    strands, pitches = (
        abs(weave),
        (box.source_pitch, _SIDE) if weave > 0 else (_SIDE, box.target_pitch),
    )
    vectors = [source.load(at * pitches[0]) for at in range(strands)]
    whole = joined(vectors + vectors[: strands % 2])
    order = np.arange(strands * _SIDE).reshape((strands, -1) if weave > 0 else (-1, strands)).T
    for at, lanes in enumerate(order.reshape(strands, -1).tolist()):
        target.store(at * pitches[1], whole.shuffle(lanes))
