"""Keeping the instruction that saturates from doing so, by what is known of the input.

It is exact for two neighbours that add up to at most 256, as nearly all do after a ReLU. Staging
halves any other pair and puts the other half, its excess, in a second plane of the same form.
"""

from collections.abc import Callable, Iterator
from functools import reduce

import numpy as np

from opreg.backends.host.quantized.tiles import MOST_ROWS
from opreg.codegen import Code, Number, Pointer

MOST_CHUNKS = 256  # in a row; each is a vector of words
_WORD = 4


def store_split(target: Pointer, plane: Number, at: Number, values: Number, mask: Number) -> None:
    pairs = values.view(np.uint16)
    excess = np.where((pairs & 0xFF) + (pairs >> 8) > 0xFF, pairs >> 1 & 0x7F7F, 0)
    target.store(at, (pairs - excess).view(np.uint8), mask)
    (target + plane).store(at, excess.view(np.uint8), mask)


class Excess:
    """For each tile of a block, the words in which any of its rows has an excess.

    `starts()` loops over the offsets of a row's runs, each of `run` bytes.
    """

    def __init__(
        self, code: Code, height: int, run: Number, starts: Callable[[], Iterator[Number]]
    ) -> None:
        self._code, self._height, self._words, self._starts = code, height, run >> 2, starts
        tiles = -(-MOST_ROWS // height)
        self._bits, self._any = (code.stack(np.int32, tiles * n) for n in (MOST_CHUNKS, 1))

    def find(self, rows: Number, plane: Pointer, offsets: Pointer) -> None:
        code = self._code
        for top in code.range(0, rows, self._height):
            lines = [plane + offsets[np.minimum(top + at, rows - 1)] for at in range(self._height)]
            tile, seen = top.unravel(self._height)[0], code.variable(code.constant(0, np.int32))
            chunk = code.variable(tile * MOST_CHUNKS)
            for start in self._starts():
                for at, mask in code.vectors(self._words):
                    words = [(line + start).view(np.int32).load(at, mask) for line in lines]
                    is_set = reduce(np.bitwise_or, words) != 0
                    self._bits[chunk.value] = bits = np.where(is_set, 1 << code.arange(), 0).sum()
                    seen.value, chunk.value = seen.value | bits, chunk.value + 1
            self._any[tile] = seen.value

    def of_tile(self, top: Number) -> Iterator[tuple[Number, Number]]:
        """Each such word's offset in a row, and its number among the row's words."""
        code, tile = self._code, top.unravel(self._height)[0]
        with code.when(self._any[tile] != 0):
            chunk, before = code.variable(tile * MOST_CHUNKS), code.variable(code.constant(0))
            for start in self._starts():
                for first in code.range(0, self._words, code.lanes):
                    bits, chunk.value = self._bits[chunk.value], chunk.value + 1
                    for lane in code.range(np.where(bits != 0, code.lanes, 0)):
                        with code.when((bits >> lane.astype(np.int32) & 1) != 0):
                            yield start + (first + lane) * _WORD, before.value + first + lane
                before.value += self._words
