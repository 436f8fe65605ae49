"""Layouts: an axis order plus blocking. They say where bytes lie and never change a result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np

from opreg.cache import cached_property
from opreg.errors import RegistrationError, UnknownNameError, unknown

Shape = tuple[int, ...]
Blocks = tuple[tuple[int, int], ...]

_LETTERS = "abcdefghijklmnopqrstuvwxyz"


class Layout(str):
    """How an array's axes lie in memory. A layout is equal to its name.

    `order` lists the axes from outermost to innermost, or is None where any rank will do.
    `blocks` holds `(axis, size)` pairs: the axis is cut into runs of that size, and the runs become
    the innermost axes.
    """

    order: Shape | None
    blocks: Blocks

    def __new__(cls, name: str, order: Shape | None = None, blocks: Blocks = ()) -> Layout:
        self = super().__new__(cls, name)
        self.order, self.blocks = order, blocks
        return self

    @cached_property
    def is_plain(self) -> bool:
        return not self.blocks and (self.order is None or list(self.order) == sorted(self.order))

    @cached_property
    def _permuted(self) -> Any:
        return itemgetter(*self.order or ())

    def fits(self, rank: int) -> bool:
        return self.order is None or len(self.order) == rank

    def physical_shape(self, shape: Shape) -> Shape:
        """The shape of the C-contiguous array that holds a tensor of `shape`."""
        if self.is_plain:
            return shape
        if not self.blocks:
            return self._permuted(shape)
        assert self.order
        sizes = dict(self.blocks)
        outer = [-(-shape[axis] // sizes.get(axis, 1)) for axis in self.order]
        return (*outer, *sizes.values())

    def spare_lanes(self, shape: Shape) -> list[tuple[int | slice, ...]]:
        """Indices into the physical array of the lanes that pad a last, partial block."""
        order = self.order or ()
        indices = []
        for position, (axis, size) in enumerate(self.blocks):
            if used := shape[axis] % size:
                index: list[int | slice] = [slice(None)] * (len(order) + len(self.blocks))
                index[order.index(axis)] = -1
                index[len(order) + position] = slice(used, None)
                indices.append(tuple(index))
        return indices

    def same_bytes(self, other: Layout, shape: Shape) -> bool:
        """Whether a tensor of `shape` is stored alike in both layouts, as when C or H*W is 1."""
        if self is other or (self.is_plain and other.is_plain):
            return True
        if not (self.blocks or other.blocks):
            return self._long_axes(shape) == other._long_axes(shape)
        if self.spare_lanes(shape) or other.spare_lanes(shape):
            return (self.order, self.blocks) == (other.order, other.blocks)
        return self._runs(shape) == other._runs(shape)

    def _long_axes(self, shape: Shape) -> list[int]:
        return [axis for axis in self.order or range(len(shape)) if shape[axis] != 1]

    def _runs(self, shape: Shape) -> list[tuple[int, int]]:
        """The logical axis and size of each physical axis, but for sizes of 1 and needless cuts."""
        axes = [*(self.order or range(len(shape))), *(axis for axis, _ in self.blocks)]
        sized = [
            pair for pair in zip(axes, self.physical_shape(shape), strict=True) if pair[1] != 1
        ]
        return [
            (axis, prod(size for _, size in run)) for axis, run in groupby(sized, itemgetter(0))
        ]

    def transposed(self, perm: Shape) -> Layout:
        """The layout that the same bytes have once their axes are renamed as by `np.transpose`."""
        order = tuple(perm.index(axis) for axis in self.order or range(len(perm)))
        return _layout_of(order, tuple((perm.index(axis), size) for axis, size in self.blocks))

    def reshaped(self, old: Shape, new: Shape) -> tuple[Layout, Layout]:
        """The nearest layout whose bytes a reshape leaves in place, and what they then lie in."""
        if self.is_plain or self.blocks or 0 in old:
            return PLAIN, PLAIN
        place = (self.order or ()).index
        groups = sorted(_groups(old, new), key=lambda group: max(map(place, group[0])))
        before, after = ([axis for group in groups for axis in group[side]] for side in (0, 1))
        # Axes of size 1 may lie anywhere. They go where an image's would, if that leaves an image.
        taken, left = _completed(before, old), _completed(after, new)
        return self if self.same_bytes(taken, old) else taken, left

    def pack(self, plain: np.ndarray) -> np.ndarray:
        """A new physical array with the values of `plain`, padded with zeros."""
        sizes = dict(self.blocks)
        spare = [(0, -extent % sizes.get(axis, 1)) for axis, extent in enumerate(plain.shape)]
        if any(after for _, after in spare):
            plain = np.pad(plain, spare)
        physical = np.empty(self.physical_shape(plain.shape), plain.dtype)
        split = self._in_logical_order(physical)
        split[...] = plain.reshape(split.shape)
        return physical

    def unpack(self, physical: np.ndarray, shape: Shape) -> np.ndarray:
        """The values that `physical` holds, as an array of `shape`: a strided view if possible."""
        sizes = dict(self.blocks)
        padded = [extent + -extent % sizes.get(axis, 1) for axis, extent in enumerate(shape)]
        whole = self._in_logical_order(physical).reshape(padded)
        return whole[tuple(map(slice, shape))] if self.blocks else whole

    def _in_logical_order(self, physical: np.ndarray) -> np.ndarray:
        """View `physical` with its axes in logical order, each block axis after its outer part."""
        if self.order is None:
            return physical
        logical_axes = [*self.order, *(axis for axis, _ in self.blocks)]
        return physical.transpose(np.argsort(logical_axes, kind="stable"))


class _PlainImage(Layout):
    """NCHW is what PLAIN is called at rank 4, so it answers to both strings.

    As a key it is "NCHW", and so it differs from every other layout, `PLAIN` included.
    """

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True or (type(other) is str and other == "PLAIN")

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


PLAIN = Layout("PLAIN")
ELEMENTWISE = Layout("ELEMENTWISE")
BROADCAST = Layout("BROADCAST")
NCHW = _PlainImage("NCHW", (0, 1, 2, 3))
NHWC = Layout("NHWC", (0, 2, 3, 1))
HWC = Layout("HWC", (1, 2, 0))

_named = {layout.lower(): layout for layout in (PLAIN, ELEMENTWISE, BROADCAST, NCHW, NHWC, HWC)}
_named["all_layout"] = PLAIN


def plain(rank: int) -> Layout:
    return NCHW if rank == 4 else PLAIN


def strides_of(shape: Shape, layout: Layout = PLAIN) -> Shape:
    """The strides in elements of each logical axis, for a layout without blocks."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(layout.order or range(len(shape))):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def as_layout(name: Any) -> Layout:
    """Look a layout up by its name, in any letter case."""
    if isinstance(name, Layout):
        return name
    if layout := _named.get(str(name).lower()):
        return layout
    raise UnknownNameError(f"{unknown('layout', name, _named.values())} (register_layout adds one)")


def register_layout(
    name: str,
    *,
    axes: str = "NCHW",
    order: str | None = None,
    block: Mapping[str, int] | None = None,
) -> Layout:
    """Name a layout, as in `register_layout("nChw32c", block={"C": 32})`.

    `axes` has a letter for each axis, in logical order, such as "MN" for a matrix.
    Transforms on the host are derived from the description. Layouts are shared by all registries.
    """
    block = dict(block or {})
    order = axes if order is None else order
    if not 0 < len(set(axes)) == len(axes) <= len(_LETTERS):
        raise RegistrationError(f"[{name}] expected a letter for each of its axes, got {axes!r}")
    if sorted(order) != sorted(axes):
        raise RegistrationError(f"[{name}] expected an order of the letters {axes}, got {order!r}")
    for letter, size in block.items():
        if letter not in tuple(axes) or type(size) is not int or size < 1:
            raise RegistrationError(
                f"[{name}] expected blocks like {{'C': 32}}, got {{{letter!r}: {size!r}}}"
            )
    blocks = tuple((axes.index(letter), size) for letter, size in block.items())
    layout = Layout(name, tuple(map(axes.index, order)), blocks)
    known = _named.setdefault(name.lower(), layout)
    if (known.order, known.blocks) != (layout.order, layout.blocks):
        raise RegistrationError(f"the layout {known} exists already, with another order or block")
    _layout_of.cache_clear()
    return known


@lru_cache(256)
def _layout_of(order: Shape, blocks: Blocks) -> Layout:
    for layout in list(_named.values()):
        if (layout.order, layout.blocks) == (order, blocks):
            return layout
    layout = Layout(_tag(order, dict(blocks)), order, blocks)
    return PLAIN if layout.is_plain else layout


def _groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The runs of axes, but for those of size 1, that a reshape turns into one another."""
    before, after = ([axis for axis, size in enumerate(s) if size != 1] for s in (old, new))
    while before:
        taken, made = [before.pop(0)], [after.pop(0)]
        while gap := prod(old[axis] for axis in taken) - prod(new[axis] for axis in made):
            run, rest = (taken, before) if gap < 0 else (made, after)
            run.append(rest.pop(0))
        yield taken, made


def _completed(order: list[int], shape: Shape) -> Layout:
    units = [axis for axis, size in enumerate(shape) if size == 1]
    layout = _layout_of((*units, *order), ())
    usual = (PLAIN, NHWC) if len(shape) == 4 else (PLAIN,)
    return next((each for each in usual if each.same_bytes(layout, shape)), layout)


def _tag(order: Sequence[int], blocks: Mapping[int, int]) -> str:
    """Spell a layout that has no name as oneDNN would: `adbc`, `aDbc16d`."""
    outer = (_LETTERS[a].upper() if a in blocks else _LETTERS[a] for a in order)
    inner = (f"{size}{_LETTERS[axis]}" for axis, size in blocks.items())
    return "".join((*outer, *inner))


register_layout("nChw8c", block={"C": 8})
register_layout("nChw16c", block={"C": 16})
