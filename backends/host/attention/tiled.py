"""Attention for many queries, which lie along the lanes.

So the softmax needs no sums across a vector, and keys and values are only ever broadcast. A task is
a vector of queries. Up to three make a tile, and a few tiles share each block of keys that is
copied to the stack. Everything that belongs to a tile has a row for each key or unit of depth.
"""

from collections.abc import Callable, Iterator

import numpy as np

from opreg.backends.host.attention.heads import (
    Arguments,
    DType,
    Head,
    Matrix,
    masked,
    rebased,
    share_of,
)
from opreg.backends.host.vectors import larger, transposed
from opreg.codegen import Code, Number, Pointer, generated, vector_bytes

_VECTORS = 3  # in a tile
_KEYS = 64  # in a block
_TILES_BYTES = 96 << 10  # for the queries of the tiles that share a block
_UNROLLED = 4


@generated
def tiled(code: Code, dtype: DType, mask_dtype: DType | None, is_capped: bool, room: int) -> None:
    """`room` is at least either depth."""
    given = Arguments(code, dtype, mask_dtype)
    work, lanes = _Workspace(code, given, room), code.lanes
    vectors = (given.queries + lanes - 1) // lanes
    for number in code.range(code.start // vectors, (code.stop + vectors - 1) // vectors):
        head = given.head(number)
        start = np.maximum(code.start - number * vectors, 0) * lanes
        stop = np.minimum((code.stop - number * vectors) * lanes, given.queries)
        for first in code.range(start, stop, work.queries):
            work.attend(head, first, np.minimum(first + work.queries, stop), is_capped)


class _Workspace:
    def __init__(self, code: Code, given: Arguments, room: int) -> None:
        self._code, self._given, self._room = code, given, room
        self._width = width = _VECTORS * code.lanes
        self._rows = 8 if vector_bytes() == 64 else 4  # of sums in registers
        self.queries = width * max(_TILES_BYTES // (room * width * given.real.itemsize), 1)

        def stack(count: int) -> Pointer:
            return code.stack(given.real, count)

        pitch = room + code.lanes  # not a power of two, whose rows would evict each other
        self._keys, self._values = (Matrix(stack(_KEYS * pitch), pitch) for _ in range(2))
        self._queries, self._sums = stack(self.queries * room), stack(self.queries * room)
        self._tops, self._totals = stack(self.queries), stack(self.queries)
        self._scores, self._factors = stack(_KEYS * width), stack(width)
        self._staged = Matrix(stack(code.lanes * pitch), pitch)

    def attend(self, head: Head, first: Number, stop: Number, is_capped: bool) -> None:
        """For the queries from `first` to `stop`."""
        code, given, width = self._code, self._given, self._width
        for at, offset in self._vectors(stop - first):
            self._begin(head, first + at, stop, at, offset)
        seen = head.seen_before(stop)
        for key in code.range(0, seen, _KEYS):
            copied = np.minimum(seen - key, _KEYS)
            self._copy(head.key, key, seen, self._keys, copied + 7 & -8, given.depth)
            self._copy(head.value, key, seen, self._values, copied, given.value_depth)
            for at in code.range(0, stop - first, width):
                queries = np.minimum(stop - first - at, width)
                count = np.minimum(head.seen_before(first + at + queries) - key, _KEYS)
                with code.when(count > 0):
                    self._score(at, queries, count)
                    for lane in code.range(0, queries, code.lanes):
                        scores = self._scores + lane
                        self._adjust(head, scores, first + at + lane, key, count, is_capped)
                        self._factors.store(lane, self._weigh(scores, at + lane, count))
                    self._add_values(at, queries, count)
        for at, offset in self._vectors(stop - first):
            self._finish(head, first + at, stop, at, offset)

    def _vectors(self, queries: Number) -> Iterator[tuple[Number, Number]]:
        """Each one's first query, and where it begins among the tiles."""
        for at in self._code.range(0, queries, self._code.lanes):
            tile, lane = at.unravel(self._width)
            yield at, tile * self._width * self._room + lane

    def _copy(
        self,
        source: Matrix,
        first: Number,
        stop: Number,
        target: Matrix,
        rows: Number,
        width: Number,
    ) -> None:
        """The row before `stop` stands in for later ones, and zeros fill the last vector."""
        for row in self._code.range(rows):
            reading, writing = source.row(np.minimum(first + row, stop - 1)), target.row(row)
            for at, mask in self._code.vectors(width):
                writing.store(at, reading.load(at, mask))

    def _columns(
        self, source: Matrix, first: Number, stop: Number, count: Number
    ) -> Iterator[tuple[Number, Number]]:
        """A vector of rows, column by column."""
        lanes = self._code.lanes
        self._copy(source, first, stop, self._staged, lanes, count)
        for at in self._code.range(0, count, lanes):
            rows = [self._staged.row(row).load(at) for row in range(lanes)]
            for column, vector in enumerate(transposed(rows)):
                yield at + column, vector

    def _begin(self, head: Head, query: Number, stop: Number, at: Number, offset: Number) -> None:
        given = self._given
        for unit, vector in self._columns(head.query, query, stop, given.depth):
            self._queries.store(offset + unit * self._width, vector * given.scale)
        for unit in self._code.range(given.value_depth + 15 & -16):
            self._sums.store(offset + unit * self._width, 0)
        self._tops.store(at, -np.inf)
        self._totals.store(at, 0)

    def _finish(self, head: Head, query: Number, stop: Number, at: Number, offset: Number) -> None:
        code, depth, lanes = self._code, self._given.value_depth, self._code.lanes
        share = share_of(self._totals.load(at))
        for unit in code.range(0, depth, lanes):
            sums = self._sums + (offset + unit * self._width)
            columns = [sums.load(column * self._width) * share for column in range(lanes)]
            for row, vector in enumerate(transposed([np.where(share == 0, 0, x) for x in columns])):
                self._staged.row(row).store(unit, vector)
        for row in code.range(np.minimum(stop - query, lanes)):
            for unit, mask in code.vectors(depth):
                head.out.row(query + row).store(unit, self._staged.row(row).load(unit), mask)

    def _score(self, at: Number, queries: Number, count: Number) -> None:
        def store(rows: Pointer, offset: int, lane: int, total: Number) -> None:
            rows.store(offset + lane, total)

        left, tile = (self._keys.start, self._keys.pitch, 1), self._queries + at * self._room
        self._multiply(left, tile, self._scores, count, self._given.depth, queries, store)

    def _add_values(self, at: Number, queries: Number, count: Number) -> None:
        def store(rows: Pointer, offset: int, lane: int, total: Number) -> None:
            rows.store(offset + lane, rows.load(offset + lane).fma(self._factors.load(lane), total))

        left, sums = (self._values.start, 1, self._values.pitch), self._sums + at * self._room
        self._multiply(left, self._scores, sums, self._given.value_depth, count, queries, store)

    def _multiply(
        self,
        left: tuple[Pointer, int, int],
        right: Pointer,
        out: Pointer,
        rows: Number,
        depth: Number,
        queries: Number,
        store: Callable[..., None],
    ) -> None:
        """`left` comes with its steps by row and by depth. Rows are rounded up."""
        code, (scalars, row_step, depth_step) = self._code, left
        for vectors in range(1, _VECTORS + 1):
            lanes = range(0, vectors * code.lanes, code.lanes)
            with code.when((queries > lanes[-1]) & (queries <= lanes.stop)):
                for first in code.range(0, rows, self._rows):
                    zero = code.full(0, out.dtype)
                    totals = [[code.variable(zero) for _ in lanes] for _ in range(self._rows)]
                    for unit in code.range(depth):
                        factors = [(right + unit * self._width).load(lane) for lane in lanes]
                        column = scalars + (first * row_step + unit * depth_step)
                        for row, own in enumerate(totals):
                            scalar = column[row * row_step].broadcast(code.lanes)
                            for factor, total in zip(factors, own, strict=True):
                                total.value = factor.fma(scalar, total.value)
                    target = out + first * self._width
                    for row, own in enumerate(totals):
                        for lane, total in zip(lanes, own, strict=True):
                            store(target, row * self._width, lane, total.value)

    def _adjust(
        self,
        head: Head,
        scores: Pointer,
        query: Number,
        key: Number,
        count: Number,
        is_capped: bool,
    ) -> None:
        """Cap and mask the scores of a vector of queries, and hide the keys past `count`."""
        code, width = self._code, self._width

        def change(row: Number, function: Callable[..., Number], *more: Number) -> None:
            scores.store(row * width, function(scores.load(row * width), *more))

        for row in code.range(count) if is_capped else ():
            change(row, self._given.capped)
        if head.mask:
            mask = Matrix(head.mask.start + key, head.mask.pitch)
            with code.when(mask.pitch == 0):
                for row in code.range(count):
                    change(row, masked, mask.start[row], mask.start.dtype)
            with code.when(mask.pitch != 0):
                for row, vector in self._columns(mask, query, self._given.queries, count):
                    change(row, masked, vector, mask.start.dtype)
        last = head.diagonal + query - key  # that the first lane sees
        for row in code.range(np.maximum(last + 1, 0), count):
            change(row, masked, ~code.first(row - last), np.dtype(bool))
        for row in code.range(count, count + _UNROLLED - 1 & -_UNROLLED):
            scores.store(row * width, -np.inf)

    def _weigh(self, scores: Pointer, at: Number, count: Number) -> Number:
        """Turn scores into weights. Returns the factor for the earlier sums."""
        code, width = self._code, self._width
        old_top, offsets = self._tops.load(at), range(0, _UNROLLED * width, width)
        tops = [code.variable(old_top) for _ in offsets]
        for first in code.range(0, count * width, offsets.stop):
            for offset, top in zip(offsets, tops, strict=True):
                top.value = larger(top.value, scores.load(first + offset))
        a, b, c, d = (top.value for top in tops)
        self._tops.store(at, top := larger(larger(a, b), larger(c, d)))
        (weigh, factor), total = rebased(old_top, top), code.variable(code.full(0, top.dtype))
        for first in code.range(0, count * width, offsets.stop):
            a, b, c, d = weights = [weigh(scores.load(first + offset)) for offset in offsets]
            for offset, weight in zip(offsets, weights, strict=True):
                scores.store(first + offset, weight)
            total.value += (a + b) + (c + d)
        self._totals.store(at, self._totals.load(at).fma(factor, total.value))
        return factor
