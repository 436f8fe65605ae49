"""Ops that move blocks of elements. Each is one strided copy, and keeps its input's layout."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, product
from math import prod
from operator import mul
from typing import Any

import numpy as np

from opreg import Context, Declined, Spec, ops
from opreg.backends.host.copying import Box, Copy
from opreg.backends.host.kernel import kernel, strides, threads_of
from opreg.layouts import Shape
from opreg.ops import checks

_MOST_BOXES = 256


class _Copying:
    """Its boxes number the inputs, then the `constants`, then the outputs."""

    def __init__(self, ctx: Context, boxes: Iterable[Box], *constants: np.ndarray) -> None:
        self._constants, self._outputs = constants, range(len(ctx.outputs))
        count = len(_flattened(ctx.inputs)) + len(constants) + len(ctx.outputs)
        self._copy = Copy(threads_of(ctx), ctx.outputs[0].dtype, count, boxes)

    def __call__(self, ctx: Context, *inputs: Any) -> Any:
        outputs = tuple(map(ctx.output, self._outputs))
        self._copy(*_flattened(inputs), *self._constants, *outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def for_replay(self, ctx: Context, scratch: Any, *inputs: Any) -> Callable[[], Any]:
        outputs = map(ctx.output, self._outputs)
        return self._copy.bound(*_flattened(inputs), *self._constants, *outputs)


def _flattened(inputs: Sequence[Any]) -> Sequence[Any]:
    return inputs[0] if type(inputs[0]) is list else inputs


def _box(shape: Shape, source: Iterable[int], target: Iterable[int], *rest: int) -> Box:
    return Box(zip(shape, source, target, strict=True), *rest)


def _offset(index: Iterable[int], steps: Shape) -> int:
    return sum(map(mul, index, steps))


@kernel(ops.reshape, "copy", "PLAIN", args=None)
def reshape(ctx: Context, x: Spec, *, shape: Shape) -> _Copying:
    return _Copying(ctx, [Box([(x.size, 1, 1)])])


@kernel(ops.transpose, "tiled", "PLAIN", args=None)
def transpose(ctx: Context, x: Spec, *, perm: Shape) -> _Copying:
    out, steps = ctx.outputs[0], strides(x)
    return _Copying(ctx, [_box(out.shape, [steps[axis] for axis in perm], strides(out))])


@kernel(ops.slice, "copy")
def slice_(ctx: Context, x: Spec, *, starts: Shape, steps: Shape, **_: Any) -> _Copying:
    out, own = ctx.outputs[0], strides(x)
    box = _box(out.shape, map(mul, steps, own), strides(out), _offset(starts, own))
    return _Copying(ctx, [box])


@kernel(ops.split, "copy")
def split(ctx: Context, x: Spec, *, sections: Shape, axis: int) -> _Copying:
    own, parts = strides(x), zip(ctx.outputs, accumulate(sections, initial=0), strict=False)
    boxes = [
        _box(out.shape, own, strides(out), start * own[axis], 0, 0, at)
        for at, (out, start) in enumerate(parts, 1)
    ]
    return _Copying(ctx, boxes)


@kernel(ops.concat, "copy")
def concat(ctx: Context, x: list[Spec], *, axis: int) -> _Copying:
    joined, starts = strides(ctx.outputs[0]), accumulate([p.shape[axis] for p in x], initial=0)
    boxes = [
        _box(part.shape, strides(part), joined, 0, start * joined[axis], at)
        for at, (part, start) in enumerate(zip(x, starts, strict=False))
    ]
    return _Copying(ctx, boxes)


@kernel(ops.expand, "copy")
def expand(ctx: Context, x: Spec, *, shape: Shape) -> _Copying:
    return _repeating(ctx, x)


@kernel(ops.tile, "copy")
def tile(ctx: Context, x: Spec, *, repeats: Shape) -> _Copying:
    return _repeating(ctx, x)


def _repeating(ctx: Context, x: Spec) -> _Copying:
    out, axes = ctx.outputs[0], []
    sizes, own = (1,) * (out.ndim - x.ndim) + x.shape, (0,) * (out.ndim - x.ndim) + strides(x)
    for size, source, total, target in zip(sizes, own, out.shape, strides(out), strict=True):
        axes += [(size, source, target), (total // size, 0, size * target)]
    return _Copying(ctx, [Box(axes)])


@kernel(ops.pad, "copy")
def pad(ctx: Context, x: Spec, *, paddings: Shape, mode: str, value: Any, **_: Any) -> _Copying:
    out, pairs = ctx.outputs[0], list(zip(paddings[::2], paddings[1::2], strict=True))
    own, padded = strides(x), strides(out)
    kept = tuple([n + min(a, 0) + min(b, 0) for n, (a, b) in zip(x.shape, pairs, strict=True)])
    start = _offset([max(-before, 0) for before, _ in pairs], own)
    added = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if mode != "constant":
        return _Copying(ctx, _extensions(kept, added, mode, own, padded, start))
    boxes, inside = [], 0
    for axis, (before, after) in enumerate(added):
        for first, count in ((0, before), (before + kept[axis], after)):
            if count:
                shape = (*kept[:axis], count, *out.shape[axis + 1 :])
                boxes.append(_box(shape, [0] * x.ndim, padded, 0, inside + first * padded[axis], 1))
        inside += before * padded[axis]
    with np.errstate(all="ignore"):
        filler = np.full(1, value, x.dtype)
    return _Copying(ctx, [_box(kept, own, padded, start, inside), *boxes], filler)


def _extensions(
    kept: Shape, added: Sequence[tuple[int, int]], mode: str, own: Shape, padded: Shape, start: int
) -> Iterator[Box]:
    if any(mode != "edge" and max(pads) > n - 1 for n, pads in zip(kept, added, strict=True)):
        raise Declined("is for paddings that are shorter than their axes")
    segments = [_segments(size, *pads, mode) for size, pads in zip(kept, added, strict=True)]
    if prod(map(len, segments)) > _MOST_BOXES:
        raise Declined("is for fewer padded axes")
    for choice in product(*segments):
        targets, shape, sources, steps = zip(*choice, strict=True) if choice else [()] * 4
        starts = start + _offset(sources, own), _offset(targets, padded)
        yield _box(shape, map(mul, steps, own), padded, *starts)


def _segments(size: int, before: int, after: int, mode: str) -> list[tuple[int, int, int, int]]:
    """The parts of a padded axis: start and length, then start and step in the source."""
    first, last, step = {
        "edge": (0, size - 1, 0),
        "reflect": (before, size - 2, -1),
        "wrap": (size - before, 0, 1),
    }[mode]
    parts = (0, before, first, step), (before, size, 0, 1), (before + size, after, last, step)
    return [part for part in parts if part[1]]


@kernel(ops.update_slice, "copy")
class UpdateSlice:
    """If the output is `x` itself, as a graph's cache is, only the update is copied."""

    def __init__(self, ctx: Context, x: Spec, update: Spec, start: Spec, *, axis: int) -> None:
        threads, own = threads_of(ctx), strides(x)
        self._whole = Copy(threads, x.dtype, 2, [Box([(x.size, 1, 1)])])
        self._part = Copy(threads, x.dtype, 2, [_box(update.shape, strides(update), own)])
        self._step, self._last = own[axis], x.shape[axis] - update.shape[axis]

    def __call__(self, ctx: Context, x: np.ndarray, update: np.ndarray, start: np.ndarray) -> Any:
        offset, out = self._offset(start), ctx.output()
        if out is not x:
            self._whole(x, out)
        self._part(update, out.reshape(-1)[offset:])
        return out

    def for_replay(
        self, ctx: Context, scratch: Any, x: np.ndarray, update: np.ndarray, start: np.ndarray
    ) -> Callable[[], Any]:
        copy_to = self._part.movable(update, out := ctx.output())
        if out is x:
            return lambda: copy_to(self._offset(start))
        copy_all = self._whole.bound(x, out)
        return lambda: (copy_all(), copy_to(self._offset(start)))

    def _offset(self, start: np.ndarray) -> int:
        if not 0 <= (first := start.item()) <= self._last:
            checks.within("update_slice", "start", np.array(first), 0, self._last)
        return first * self._step
