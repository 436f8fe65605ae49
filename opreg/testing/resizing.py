"""Changing one size of a call together with those that are tied to it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, combinations, islice
from typing import NamedTuple

from opreg.dtypes import is_inexact
from opreg.op.definition import Attrs
from opreg.testing.trials import Operand, Trial

_MOST_SUBSETS = 30


class Slot(NamedTuple):
    """An axis of the input at a position, or an integer in the attribute of a name."""

    owner: int | str
    position: int


Sizes = dict[Slot, int]


def axes(trial: Trial) -> Sizes:
    """Those that can change: not the ones that fixed offsets or a permutation reach across."""
    fixed = [x.values() for x in trial.operands.values() if not x.draw and x.dtype.kind in "iu"]
    spanned = {int(x.max(initial=0)) + step for x in fixed for step in (0, 1)}
    shapes = {at: x.shape for at, x in trial.operands.items() if x.draw}
    sizes = {Slot(at, axis): n for at, shape in shapes.items() for axis, n in enumerate(shape)}
    return {slot: size for slot, size in sizes.items() if size not in spanned}


def integers(attrs: Attrs) -> Sizes:
    sizes: Sizes = {}
    for name, value in attrs.items():
        items = value if type(value) in (tuple, list) else [value]
        sizes |= {Slot(name, at): n for at, n in enumerate(items) if type(n) is int}
    return sizes


def resizings(trial: Trial, slot: Slot, size: int) -> Iterator[Trial]:
    """Guesses at the call in which `slot` has about that size, likely ones first."""
    for sizes in _guesses(trial, slot, size):
        if min(sizes.values()) > 0:
            yield resized(trial, sizes)


def resized(trial: Trial, sizes: Sizes) -> Trial:
    def operand(at: int, x: Operand) -> Operand:
        shape = tuple(sizes.get(Slot(at, axis), n) for axis, n in enumerate(x.shape))
        return x if shape == x.shape else x.resized(shape)

    attrs = dict(trial.attrs)
    for (name, index), size in sizes.items():
        if isinstance(name, str):
            old = attrs[name]
            attrs[name] = size if type(old) is int else (*old[:index], size, *old[index + 1 :])
    return trial.mapped(operand).but(attrs=attrs)


def with_indices_up_to(trial: Trial, old: int, new: int) -> Trial:
    """Let the integers that may index or measure an axis of size `old` span one of size `new`."""

    def operand(_: int, x: Operand) -> Operand:
        if not x.draw or is_inexact(x.dtype) or x.dtype.itemsize < 4:
            return x
        low, high = x.draw.arguments
        if not -old <= low < high <= old + 1:
            return x
        bounds = -new if low < 0 else min(low, 1, new - 1), new + (high > old)
        return replace(x, draw=x.draw._replace(arguments=bounds), given=None)

    return trial.mapped(operand)


def _guesses(trial: Trial, slot: Slot, size: int) -> Iterator[Sizes]:
    others = axes(trial)
    old = others.pop(slot)
    # The same axis of the other inputs, as in a batch.
    ranks = {at: len(x.shape) for at, x in trial.operands.items()}
    peers = [s for s in others if ranks[int(s.owner)] == ranks[int(slot.owner)]]
    aligned = [s for s in peers if s.position == slot.position]
    if twins := [s for s in aligned if others[s] == old]:
        # Alone it might be valid by broadcasting, of which only a shape rule can approve.
        yield from [{slot: size}] * (bool(trial.op.infer) or 1 not in (old, size))
        yield dict.fromkeys((slot, *twins), size)
    else:
        yield {slot: size}
    others |= {s: n for s, n in integers(trial.non_default_attrs).items() if n > 1}
    equal = sorted((s for s in others if others[s] == old), key=lambda s: s.owner == slot.owner)
    foreign = [s for s in equal if s.owner != slot.owner]
    for tied in chain([foreign, equal] * bool(equal), _subsets(equal)):
        yield dict.fromkeys((slot, *tied), size)
    # A window's input and output, which are a stride apart.
    for stride in (1, 2, 3) * bool(aligned):
        steps = (size - old) // stride
        for moving in (aligned, [s for s in aligned if s.owner == aligned[-1].owner]):
            yield {slot: old + steps * stride} | {s: others[s] + steps for s in moving}
    # Multiples, such as the channels of groups.
    if old and size > old:
        related = [s for s, n in others.items() if n > 1 and not (n % old and old % n)]
        for tied in _subsets(related):
            yield {slot: -(-size // old) * old} | {s: -(-size // old) * others[s] for s in tied}


def _subsets(slots: list[Slot]) -> Iterator[tuple[Slot, ...]]:
    every = chain.from_iterable(combinations(slots, n + 1) for n in range(len(slots)))
    return islice(every, _MOST_SUBSETS)
