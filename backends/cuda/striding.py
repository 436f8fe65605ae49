"""Walking two arrays side by side, whatever their strides."""

from collections.abc import Sequence
from typing import NamedTuple

from opreg import Layout
from opreg.backends.cuda.language import Divisor, divisor, inline, split
from opreg.layouts import Shape, strides_of


class Dimension(NamedTuple):
    """An axis, and how far a step along it goes in each of two arrays."""

    size: int
    first: int
    second: int


class Counter(NamedTuple):
    """A dimension as a kernel takes it."""

    size: Divisor
    first: int
    second: int


Counters = tuple[Counter, ...]


def broadcast_strides(shape: Shape, layout: Layout, rank: int) -> Shape:
    own = (s * (size > 1) for size, s in zip(shape, strides_of(shape, layout), strict=True))
    return (0,) * (rank - len(shape)) + tuple(own)


def merged(dimensions: Sequence[Dimension]) -> list[Dimension]:
    """The same walk in the fewest dimensions, outermost first. There is always one."""
    result: list[Dimension] = []
    for inner in (each for each in dimensions if each.size != 1):
        if result and result[-1][1:] == (inner.size * inner.first, inner.size * inner.second):
            inner = inner._replace(size=inner.size * result.pop().size)
        result.append(inner)
    return result or [Dimension(1, 0, 0)]


def counters(dimensions: Sequence[Dimension]) -> Counters:
    """What `offsets` takes: innermost first."""
    return tuple(Counter(divisor(size), *steps) for size, *steps in reversed(merged(dimensions)))


@inline
def offsets(item: int, counters: Counters) -> tuple[int, int]:
    first = second = 0
    for counter in counters:
        item, index = split(item, counter.size)
        first, second = first + index * counter.first, second + index * counter.second
    return first, second
