"""Going along an axis, so that one kernel serves whichever way its lines lie in memory.

An array is seen as `[outer, length, inner]`. If `inner` is 1 a task is one line, with vectors along
it. Otherwise it is a vector of neighbouring lines.
"""

from collections.abc import Callable, Collection, Iterator
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from opreg import Declined, Spec
from opreg.backends.host.vectors import lanes_of
from opreg.codegen import Code, Number, Pointer

_CHAINS = 4  # of additions, which hide each other's latency
_RUN = 128  # steps that are summed in float32, before the sum goes on in float64
_WIDE = 4  # registers that a task takes of a long row, so that it reads neighbouring cache lines


class Walk(NamedTuple):
    """What is compiled in."""

    lanes: int
    is_across: bool = False
    is_ragged: bool = False


class Extent(NamedTuple):
    outer: int
    length: int
    inner: int

    @classmethod
    def along(cls, spec: Spec, axes: Collection[int]) -> "Extent":
        sizes, part = [1, 1, 1], 0
        for axis in spec.layout.order or range(spec.ndim):
            if spec.shape[axis] != 1:
                if axis in axes and part == 2:
                    raise Declined("is for axes that lie next to each other")
                part = 1 if axis in axes else 2 * bool(part)
                sizes[part] *= spec.shape[axis]
        return cls(*sizes) if part else cls(1, 1, prod(sizes))

    def walk(self, dtype: np.dtype[Any]) -> tuple[Walk, int]:
        """With the number of tasks."""
        lanes = lanes_of(dtype)
        if self.inner == 1:
            return Walk(lanes), self.outer
        lanes *= _WIDE if self.inner >= 4 * _WIDE * lanes else 1
        return Walk(lanes, True, self.inner % lanes > 0), self.outer * -(-self.inner // lanes)


class Place(NamedTuple):
    """A vector's offset in the array, its position along the line, and the lanes that exist."""

    at: Number
    position: Number
    mask: Number

    def load(self, array: Pointer) -> Number:
        return array.load(self.at, self.mask)

    def store(self, array: Pointer, value: Number) -> None:
        array.store(self.at, value, self.mask)


Term = Callable[[Place], Number]


class Lines:
    """Those of a task. What is folded comes as a scalar for one line, and as a vector for many."""

    def __init__(self, code: Code, walk: Walk, task: Number, length: Number, inner: Number) -> None:
        self._code, self._is_across, self._inner, self.length = code, walk.is_across, inner, length
        self._step, self._number, self._start, self._mask = code.lanes, task, task * length, None
        if walk.is_across:
            outer, vector = task.unravel((inner + code.lanes - 1) // code.lanes)
            first = vector * code.lanes
            self._step, self._number = 1, outer * inner + first
            self._start = outer * length * inner + first
            self._mask = code.first(inner - first) if walk.is_ragged else None

    def places(self, first: Number = 0, stop: Number = None) -> Iterator[Place]:
        stop = self.length if stop is None else stop
        if self._is_across:
            yield from map(self._place, self._code.range(first, stop))
        else:
            for at, mask in self._code.vectors(stop - first):
                yield Place(self._start + first + at, first + at, mask)

    def positions(self, place: Place) -> Number:
        """Of each lane along its line, in int32."""
        along = 0 if self._is_across else self._code.arange()
        return place.position.astype(np.int32) + along

    def fold(self, combine: Callable[..., Any], identity: Number, term: Term) -> Number:
        folded = self._folded(combine, identity, term, 0, self.length)
        return folded if self._is_across else folded.reduce(combine)

    def sum(self, term: Term, dtype: np.dtype[Any]) -> Number:
        """In float64, of terms in `dtype`."""
        code, run = self._code, _RUN * self._step
        total = code.variable(code.full(0, np.float64))
        for first in code.range(0, self.length, run):
            stop = np.minimum(first + run, self.length)
            total.value += self._folded(np.add, code.full(0, dtype), term, first, stop)
        return total.value if self._is_across else total.value.sum()

    def put(self, array: Pointer, value: Number) -> None:
        """Store a result for each line, in an array of `[outer, inner]`."""
        if self._is_across:
            array.store(self._number, value, self._mask)
        else:
            array[self._number] = value

    def _place(self, position: Number) -> Place:
        offset = position * self._inner if self._is_across else position
        return Place(self._start + offset, position, self._mask)

    def _folded(
        self, combine: Callable[..., Any], identity: Number, term: Term, first: Number, stop: Number
    ) -> Number:
        code, step = self._code, self._step
        count = 1 if self._is_across and code.lanes > lanes_of(identity.dtype) else _CHAINS
        chains = [code.variable(identity) for _ in range(count)]
        unrolled = first + ((stop - first) & -(count * step)) if count > 1 else first
        for position in code.range(first, unrolled, count * step) if count > 1 else ():
            for at, chain in enumerate(chains):
                chain.value = combine(chain.value, term(self._place(position + at * step)))
        for place in self.places(unrolled, stop):
            value = term(place)
            if place.mask is not None and not self._is_across:
                value = np.where(place.mask, value, identity)
            chains[0].value = combine(chains[0].value, value)
        return reduce(combine, [chain.value for chain in chains])


def lines(code: Code, walk: Walk) -> Iterator[Lines]:
    """The loop over tasks. It declares the numbers `length` and `inner`."""
    code.lanes = walk.lanes
    length, inner = code.numbers(2)
    for task in code.tasks():
        yield Lines(code, walk, task, length, inner)
