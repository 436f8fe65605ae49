"""Copying between any two layouts."""

from collections.abc import Callable, Iterator
from itertools import pairwise, product
from math import prod
from typing import Any

import numpy as np

from opreg import Layout, Spec
from opreg.backends.host.copying import Axis, Box, Copy
from opreg.backends.host.kernel import ThreadedHost
from opreg.devices import Step
from opreg.layouts import PLAIN, strides_of

_ZERO = np.zeros(1, np.complex128)  # in every dtype


class Reorder:
    """A `Step` that can also fill an array that it is given. The layouts' blocks must nest."""

    def __init__(self, device: ThreadedHost, spec: Spec, layout: Layout) -> None:
        self._empty, self._shape = device.empty, layout.physical_shape(spec.shape)
        boxes = [*_boxes(spec, layout), *_padding(spec, layout)]
        self._copy = Copy(device.threads, spec.dtype, 3, boxes)

    def __call__(self, source: np.ndarray) -> np.ndarray:
        self.into(source, target := self._empty(self._shape, source.dtype))
        return target

    def into(self, source: np.ndarray, target: np.ndarray) -> None:
        self._copy(source, _ZERO, target)

    def bound(self, source: np.ndarray, target: np.ndarray) -> Callable[[], Any]:
        return self._copy.bound(source, _ZERO, target)


class ReorderingHost(ThreadedHost):
    def prepare_reorder(self, spec: Spec, layout: Layout) -> Step:
        if _blocks_nest(spec.layout, layout):
            return Reorder(self, spec, layout)
        unpack, pack = Reorder(self, spec, PLAIN), Reorder(self, spec.in_layout(PLAIN), layout)
        return lambda array: pack(unpack(array))

    def prepare_copy(self, spec: Spec) -> Step:
        return Reorder(self, Spec(spec.physical_shape, spec.dtype), PLAIN)


def _blocks_nest(source: Layout, target: Layout) -> bool:
    """Whether, on each axis, one layout's block is a whole number of the other's."""
    sizes = dict(target.blocks)
    return all(
        size % sizes.get(axis, 1) == 0 or sizes[axis] % size == 0 for axis, size in source.blocks
    )


def _boxes(spec: Spec, layout: Layout) -> Iterator[Box]:
    shape = spec.shape
    if not (spec.layout.blocks or layout.blocks):
        yield Box(
            zip(shape, strides_of(shape, spec.layout), strides_of(shape, layout), strict=True)
        )
        return
    for pieces in product(*(_pieces(spec, layout, axis) for axis in range(spec.ndim))):
        axes, sources, targets = zip(*pieces, strict=True)
        yield Box([axis for each in axes for axis in each], sum(sources), sum(targets))


def _padding(spec: Spec, layout: Layout) -> Iterator[Box]:
    for index in layout.spare_lanes(spec.shape):
        shape = layout.physical_shape(spec.shape)
        axes, start = [], 0
        for part, size, stride in zip(index, shape, strides_of(shape), strict=True):
            taken = range(size)[part if isinstance(part, slice) else slice(part, None)]
            axes.append((len(taken), 0, stride))
            start += taken.start * stride
        yield Box(axes, 0, start, source=1)


def _pieces(spec: Spec, layout: Layout, axis: int) -> Iterator[tuple[list[Axis], int, int]]:
    """Cut an axis into whole blocks and remainders, each evenly strided in both layouts."""

    def offsets(index: int) -> tuple[int, int]:
        source, target = (_offset(side, spec.shape, axis, index) for side in (spec.layout, layout))
        return source, target

    sizes = {1, *(dict(side.blocks).get(axis, 1) for side in (spec.layout, layout))}
    units, start = sorted(sizes, reverse=True), 0
    for level, unit in enumerate(units):
        if count := (spec.shape[axis] - start) // unit:
            within = [(big // small, *offsets(small)) for big, small in pairwise(units[level:])]
            yield [(count, *offsets(unit)), *within], *offsets(start)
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
