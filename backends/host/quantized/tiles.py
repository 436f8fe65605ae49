"""How a product is cut up. The weights lie in panels, and a task takes a block of rows through one,
a tile at a time, with the tile's sums in registers.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opreg.codegen import Code, Number, Pointer, vector_bytes
from opreg.devices import HOST

MOST_ROWS = 96  # in a block
_BLOCK_BYTES = 3 * 2**17  # a block stays in the cache while the panels pass


class Panels(NamedTuple):
    """What the code and the packed weights depend on."""

    height: int  # of a tile
    lanes: int
    vectors: int
    stored_lanes: int  # of the vectors that the epilogue works on
    is_ragged: bool  # whether those leave columns over
    last_vectors: int  # that are multiplied in a group's last panel

    @classmethod
    def of(cls, columns: int, height: int = 6) -> "Panels":
        lanes = vector_bytes() // 4
        vectors = 4 if lanes == 16 and columns > 2 * lanes else 2
        # Two vectors at once take fewer shuffles on their way to bytes.
        stored_lanes = lanes if columns % (2 * lanes) else 2 * lanes
        return cls(height, lanes, vectors, stored_lanes, columns % lanes > 0, vectors)

    def narrowing(self, columns: int) -> "Panels":
        """These, with code of its own for a last panel that would be mostly padding."""
        last = (columns - 1) // self.lanes % self.vectors + 1
        return self._replace(last_vectors=last) if 2 * last <= self.vectors else self

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    def packed(self, matrices: np.ndarray) -> np.ndarray:
        """`[groups, depth, columns]` as `[groups, panels, depth, width]`."""
        groups, depth, columns = matrices.shape
        packed = HOST.empty((groups, -(-columns // self.width), depth, self.width), matrices.dtype)
        packed[:, -1] = 0
        for at in range(packed.shape[1]):
            part = matrices[..., at * self.width : (at + 1) * self.width]
            packed[:, at, :, : part.shape[-1]] = part
        return packed

    def tasks(
        self, rows: int, row_bytes: int, groups: int, columns: int, blocks: int = 1
    ) -> tuple[int, list[int]]:
        """How many there are, and the numbers that `Tiles` declares. `blocks` is the least."""
        tiles, panels = -(-rows // self.height), -(-columns // self.width)
        most = min(max(_BLOCK_BYTES // (row_bytes * self.height), 4), MOST_ROWS // self.height)
        block = -(-tiles // max(-(-tiles // most), blocks)) * self.height
        return -(-rows // block) * groups * panels, [rows, block, groups, columns, panels]


class Task(NamedTuple):
    first: Number  # row
    rows: Number
    has_new_rows: Number  # unless the task before it had the same, of the same group
    group: Number
    panel: Number  # among those of all groups
    column: Number  # of the result
    columns: Number


Multiply = Callable[[Number, int, int, Pointer], None]  # a tile's top, height, vectors and sums
Store = Callable[[Number, Number], Callable[..., None]]  # of a column and mask, takes sums and row


class Tiles:
    def __init__(self, code: Code, panels: Panels, dtype: type) -> None:
        self._code, self._panels = code, panels
        self._rows, self._block, self._groups, self._columns, self._count = code.numbers(5)
        self.all_columns = self._groups * self._columns
        self._sums = code.stack(dtype, MOST_ROWS * panels.width)

    def tasks(self) -> Iterator[Task]:
        for task in self._code.tasks():
            block, group, panel = task.unravel(self._groups, self._count)
            first, left = block * self._block, panel * self._panels.width
            yield Task(
                first,
                np.minimum(self._rows - first, self._block),
                (task == self._code.start) | (panel == 0),
                group,
                group * self._count + panel,
                group * self._columns + left,
                np.minimum(self._columns - left, self._panels.width),
            )

    def run(self, task: Task, multiply: Multiply, store: Store) -> None:
        """A tile may be a row higher than what is left of the block."""
        code, panels = self._code, self._panels
        lower = (0, 1, *range(2, panels.height, 2))
        ends = {panels.vectors: (end := task.rows - lower[-1])}
        if panels.last_vectors < panels.vectors:
            narrow = np.where(task.columns <= panels.last_vectors * panels.lanes, end, 0)
            ends = {panels.vectors: end - narrow, panels.last_vectors: narrow}
        for vectors, end in ends.items():
            for top in code.range(0, end, panels.height):
                multiply(top, panels.height, vectors, self._sums + top * panels.width)
        top = (task.rows + 1).unravel(panels.height)[0] * panels.height
        for fewer, height in pairwise(lower):
            with code.when((task.rows > top + fewer) & (task.rows <= top + height)):
                multiply(top, height, panels.vectors, self._sums + top * panels.width)
        code.lanes = panels.stored_lanes
        for at, mask in self._vectors(task.columns):
            store_row = store(task.column + at, mask)
            for row in code.range(task.rows):
                store_row(self._sums.load(row * panels.width + at), task.first + row)
        code.lanes = panels.lanes

    def _vectors(self, count: Number) -> Iterator[tuple[Number, Number]]:
        if self._panels.is_ragged:
            return self._code.vectors(count)
        return ((at, None) for at in self._code.range(0, count, self._code.lanes))
