"""How broadcast operands in any layout line up with the elements of a result."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from opreg.devices.core import Spec
from opreg.layouts import strides_of

Steps = tuple[int, ...]  # in elements: one for each operand, and last the result's


class Axis(NamedTuple):
    size: int
    steps: Steps


class Box(NamedTuple):
    """Elements in the order in which the result holds them, on as few axes as will do."""

    starts: Steps
    axes: list[Axis]


def boxes(operands: Sequence[Spec], out: Spec) -> Iterator[Box]:
    """Boxes that cover the result. There are several only to keep out of channel padding.

    An operand may have no blocks, or those of the result.
    """
    specs = [*operands, out]
    steps = (*[int(_lies_as(spec, out)) for spec in operands], 1)
    if all(steps) or all(step or spec.size == 1 for step, spec in zip(steps, specs, strict=True)):
        yield Box((0,) * len(specs), [Axis(prod(out.physical_shape), steps)])
        return
    columns = zip(*(_steps(spec, out) for spec in specs), strict=True)
    axes = list(map(Axis, out.physical_shape, columns))
    for parts in product(*_parts_of_blocked_axes(out)):
        starts, box = [0] * len(specs), list(axes)
        for outer, inner, first, count, used in parts:
            starts = [at + first * step for at, step in zip(starts, axes[outer].steps, strict=True)]
            box[outer], box[inner] = Axis(count, axes[outer].steps), Axis(used, axes[inner].steps)
        yield Box(tuple(starts), _merged(box))


def _lies_as(spec: Spec, out: Spec) -> bool:
    return spec.shape == out.shape and spec.layout.same_bytes(out.layout, out.shape)


def _steps(spec: Spec, out: Spec) -> list[int]:
    """Its step along each axis of the result's array."""
    missing, blocks = out.ndim - spec.ndim, dict(out.layout.blocks)
    order = out.layout.order or range(out.ndim)
    if spec.layout.blocks:
        if (spec.layout.order, spec.layout.blocks) != (out.layout.order, out.layout.blocks):
            raise ValueError(f"expected an operand without blocks or in {out.layout}, got {spec}")
        pairs = zip((*order, *blocks), strides_of(spec.physical_shape), strict=True)
        return [step * (spec.shape[axis] > 1) for axis, step in pairs]
    pairs = zip(spec.shape, strides_of(spec.shape, spec.layout), strict=True)
    steps = [0] * missing + [step * (size > 1) for size, step in pairs]
    return [steps[axis] * blocks.get(axis, 1) for axis in order] + [steps[axis] for axis in blocks]


def _parts_of_blocked_axes(out: Spec) -> Iterator[list[tuple[int, int, int, int, int]]]:
    """The whole blocks and the partial one: their two axes, first block, count and used lanes."""
    for inner, (axis, size) in enumerate(out.layout.blocks, out.ndim):
        outer, (whole, rest) = (out.layout.order or ()).index(axis), divmod(out.shape[axis], size)
        parts = (outer, inner, 0, whole, size), (outer, inner, whole, 1, rest)
        yield [part for part in parts if all(part[3:])]


def _merged(axes: list[Axis]) -> list[Axis]:
    """The last axis stays one along which the result is contiguous."""
    merged = [axes[-1]]
    for size, steps in reversed(axes[:-1]):
        inner = merged[0]
        if inner.size == 1 and steps[-1] == inner.steps[-1]:
            merged[0] = Axis(size, steps)
        elif steps == tuple([step * inner.size for step in inner.steps]):
            merged[0] = Axis(size * inner.size, inner.steps)
        elif size > 1:
            merged.insert(0, Axis(size, steps))
    return merged
