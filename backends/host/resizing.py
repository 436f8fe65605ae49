"""Resizing along one axis or two neighbouring ones, by tables of taps."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opreg import Context, Declined, Spec, ops
from opreg.backends.host.kernel import Run, kernel
from opreg.backends.host.lines import Extent
from opreg.backends.host.vectors import lanes_of
from opreg.codegen import Code, Number, Pointer, generated
from opreg.dtypes import FLOATS, sum_dtype
from opreg.ops.interpolation import linear_sources, nearest_sources
from opreg.ops.resizing import stretches, taps

_MOST_TAPS = 4  # they are unrolled
_LEAST_CHANNELS = 4  # to fill a vector from a pixel, and not by gathering along a row
_LONGEST_ROW = 2**31 - 1  # its offsets are kept in int32


class _Table(NamedTuple):
    """Each is `[taps, pixels]`."""

    sources: Any
    weights: Any


_UNCHANGED = _Table([[0]], [[1]])


class _Resize(Run):
    def __init__(self, ctx: Context, x: Spec, tables: Mapping[int, _Table]) -> None:
        out, axes = ctx.outputs[0], [a for a in x.layout.order or range(x.ndim) if a in tables]
        if not 1 <= len(axes) <= 2 or max(len(t.sources) for t in tables.values()) > _MOST_TAPS:
            raise Declined(f"is for one or two axes, with up to {_MOST_TAPS} taps")
        never_single = tuple([2 if at in axes else size for at, size in enumerate(x.shape)])
        outer, _, channels = Extent.along(x._replace(shape=never_single), axes)
        (height, width), (rows, _) = ([1, *(s.shape[a] for a in axes)][-2:] for s in (x, out))
        down, across = [_UNCHANGED, *map(tables.__getitem__, axes)][-2:]
        if width * channels > _LONGEST_ROW:
            raise Declined(f"is for rows of up to {_LONGEST_ROW} elements")
        sources, weights = np.multiply(across.sources, channels), across.weights
        if gathers := channels < _LEAST_CHANNELS:  # each channel of a pixel gets taps of its own
            sources = (sources[..., None] + np.arange(channels)).reshape(len(sources), -1)
            weights = np.repeat(weights, channels, axis=1)
        real = sum_dtype(x.dtype)
        parts = (down.sources, np.int64), (down.weights, real), (sources, np.int32), (weights, real)
        self._tables = [np.ascontiguousarray(*part) for part in parts]
        function = _resize(x.dtype, len(down.sources), len(sources), gathers)
        numbers = height, width * channels, rows, sources.shape[1], 1 if gathers else channels
        super().__init__(ctx, function, outer * rows, out.size * len(sources), *numbers)

    def arrays(self, *inputs: Any) -> list[np.ndarray]:
        return [*inputs, *self._tables]


@kernel(ops.resize, "by_taps", dtypes=FLOATS)
def resize(ctx: Context, x: Spec, **attrs: Any) -> Run:
    if attrs["roi"]:
        raise Declined("does not crop")
    found = {axis: taps(stretch) for axis, stretch in stretches(x, attrs).items()}
    return _Resize(ctx, x, {at: _Table(t.sources.T, t.weights.T) for at, t in found.items()})


@kernel(ops.nearest_interp, "by_taps")
def nearest_interp(ctx: Context, x: Spec, *, size: tuple[int, int]) -> Run:
    return _of_images(ctx, x, size, _nearest)


@kernel(ops.bilinear_interp, "by_taps")
def bilinear_interp(ctx: Context, x: Spec, *, size: tuple[int, int], align_corners: bool) -> Run:
    return _of_images(ctx, x, size, partial(_linear, align_corners=align_corners, dtype=x.dtype))


def _of_images(ctx: Context, x: Spec, size: tuple[int, int], table: Callable[..., _Table]) -> Run:
    return _Resize(ctx, x, dict(enumerate(map(table, x.shape[2:], size), 2)))


def _nearest(old: int, new: int) -> _Table:
    return _Table([nearest_sources(old, new)], np.ones((1, new)))


def _linear(old: int, new: int, **how: Any) -> _Table:
    first, second, weight = linear_sources(old, new, **how)
    return _Table([first, second], [1 - weight, weight])


@generated
def _resize(code: Code, dtype: np.dtype[Any], down: int, across: int, gathers: bool) -> None:
    """A task is a row of the result. `down` and `across` count taps."""
    code.lanes, real = lanes_of(dtype), sum_dtype(dtype)
    x, row_sources, row_weights, sources, weights, out = map(
        code.array, (dtype, np.int64, real, np.int32, real, dtype)
    )
    height, pitch, rows, columns, channels = code.numbers(5)
    for task in code.tasks():
        image, row = task.unravel(rows)
        lines = [x + (image * height + row_sources[n * rows + row]) * pitch for n in range(down)]
        blend = partial(_blend, lines, [row_weights[tap * rows + row] for tap in range(down)])
        target = out + task * columns * channels
        for at, mask in code.vectors(columns) if gathers else ():
            offsets, factors = (
                [table.load(tap * columns + at, mask) for tap in range(across)]
                for table in (sources, weights)
            )
            target.store(at, blend(partial(Pointer.gather, mask=mask), offsets, factors), mask)
        for column in code.range(columns) if not gathers else ():
            offsets, factors = (
                [table[tap * columns + column] for tap in range(across)]
                for table in (sources, weights)
            )
            for at, mask in code.vectors(channels):
                value = blend(partial(Pointer.load, mask=mask), [n + at for n in offsets], factors)
                target.store(column * channels + at, value, mask)


def _blend(
    lines: list[Pointer],
    row_factors: list[Number],
    read: Callable[..., Number],
    offsets: list[Number],
    factors: list[Number],
) -> Number:
    blended = [_weighted([read(line, at) for at in offsets], factors) for line in lines]
    return _weighted(blended, row_factors)


def _weighted(values: list[Number], factors: list[Number]) -> Number:
    total = values[0] * factors[0] if len(values) > 1 else values[0]
    for value, factor in zip(values[1:], factors[1:], strict=True):
        total = value.fma(factor, total)
    return total
