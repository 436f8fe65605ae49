"""A costly part of an expression that reads only one byte has 256 results, so it is looked up."""

from collections.abc import Sequence
from typing import NamedTuple

from opreg.op import Step

_LEAST_COST = 32  # in instructions, since a gather is slow
_NUMBERS = ("constant", "parameter")


class Lookup(NamedTuple):
    """Positions among the steps. Of the `part`, later steps read only the last."""

    byte: int
    part: tuple[int, ...]


def numbers_in(steps: Sequence[Step]) -> set[int]:
    """The steps that read no input."""
    numbers: set[int] = set()
    for at, step in enumerate(steps):
        if step.primitive in _NUMBERS or (step.operands and numbers.issuperset(step.operands)):
            numbers.add(at)
    return numbers


def lookups_in(steps: Sequence[Step], costs: Sequence[int]) -> list[Lookup]:
    numbers, found = numbers_in(steps), list[Lookup]()
    for byte, step in enumerate(steps):
        is_byte = step.dtype.kind in "iu" and step.dtype.itemsize == 1 and byte not in numbers
        if is_byte and not any(byte in each.part for each in found):
            part = _followers(steps, byte, numbers)
            read = {x for at, other in enumerate(steps) if at not in part for x in other.operands}
            if sum(costs[at] for at in part) >= _LEAST_COST and read.isdisjoint(part[:-1]):
                found.append(Lookup(byte, part))
    return found


def _followers(steps: Sequence[Step], source: int, numbers: set[int]) -> tuple[int, ...]:
    """The steps that depend on `source` and on nothing else that varies."""
    known = [source]
    for at, step in enumerate(steps):
        varying = set(step.operands) - numbers
        if varying and varying.issubset(known):
            known.append(at)
    return tuple(known[1:])
