"""Reading and writing at positions that are data.

Each op pairs the elements of a dense array, its result or its updates, with places in `x`. A walk
over the dense one gives the part of the place that is regular, and where its indices lie.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from opreg import Context, Spec
from opreg.backends.cuda.copying import Walk, prepare_walk
from opreg.backends.cuda.faults import Bounds, bounds, is_within
from opreg.backends.cuda.language import (
    ZEROS,
    Divisor,
    Formula,
    Pointer,
    Value,
    add,
    divisor,
    fetch,
    inline,
    like,
    put,
    registers,
    split,
    vector_lanes,
)
from opreg.backends.cuda.launching import (
    Run,
    as_they_lie,
    in_memory,
    kernel,
    prepare_checked,
    raw,
    runner,
)
from opreg.backends.cuda.reduction import maximum, minimum, multiply
from opreg.backends.cuda.striding import Counters, Dimension, counters, merged, offsets
from opreg.dtypes import sum_dtype
from opreg.layouts import strides_of


class Indexed(NamedTuple):
    """An axis of `x` that an index selects along."""

    bounds: Bounds
    size: int
    stride: int


class Pairing(NamedTuple):
    dimensions: list[Dimension]  # with their strides in `x` and in the indices
    indexed: tuple[Indexed, ...]
    chosen: range  # the dimensions along which two elements can have the same place


@inline
def _place(
    own: int, indices: Pointer, walk: Counters, indexed: tuple[Indexed, ...], report: Pointer
) -> tuple[int, bool]:
    at, where = offsets(own, walk)
    is_real = True
    for axis in indexed:
        index = like(0, indices[where])
        is_real &= is_within(index, axis.bounds, report)
        at, where = at + (index + axis.size if index < 0 else index) * axis.stride, where + 1
    return at, is_real


@inline
def _gather(
    item: int,
    report: Pointer,
    x: Pointer,
    indices: Pointer,
    out: Pointer,
    walk: Counters,
    indexed: tuple[Indexed, ...],
    lanes: int,
) -> None:
    at, is_real = _place(item, indices, walk, indexed, report)
    values = registers(x)
    fetch(values, x + at, lanes, is_real, ZEROS)
    put(out + item * lanes, values, lanes)


@inline
def _update(
    item: int,
    report: Pointer,
    update: Pointer,
    start: Pointer,
    out: Pointer,
    walk: Counters,
    indexed: tuple[Indexed, ...],
    lanes: int,
) -> None:
    at, is_real = _place(item, start, walk, indexed, report)
    values = registers(update)
    fetch(values, update + item * lanes, lanes, True, ZEROS)
    if is_real:
        put(out + at, values, lanes)


@inline
def _scatter(
    item: int,
    report: Pointer,
    indices: Pointer,
    updates: Pointer,
    out: Pointer,
    walk: Counters,
    indexed: tuple[Indexed, ...],
    combine: Formula,
    rivals: int,
    inner: Divisor,
) -> None:
    """One thread takes in turn all the updates that could meet, so the last one stays."""
    outer, position = split(item, inner)
    for rival in range(rivals):
        own = (outer * rivals + rival) * inner.value + position
        at, is_real = _place(own, indices, walk, indexed, report)
        if is_real:
            out[at] = combine(out[at], like(out, updates[own]))


@inline
def _replace(old: Value, new: Value) -> Value:
    return new


_COMBINATIONS = {"none": _replace, "add": add, "mul": multiply, "max": maximum, "min": minimum}


def _indexed(op: str, x: Spec, axes: Sequence[int]) -> tuple[Indexed, ...]:
    strides, sizes = strides_of(x.shape, x.layout), x.shape
    least = {axis: 0 if op == "embedding" else -sizes[axis] for axis in axes}
    return tuple(Indexed(bounds(op, least[a], sizes[a] - 1), sizes[a], strides[a]) for a in axes)


def _along_axis(op: str, x: Spec, indices: Spec, axis: int = 0) -> Pairing:
    own = [Dimension(*each, 0) for each in zip(x.shape, strides_of(x.shape, x.layout), strict=True)]
    own[axis] = Dimension(indices.size, 0, 1)
    return Pairing(own, _indexed(op, x, [axis]), range(axis, axis + 1))


def _by_element(op: str, x: Spec, indices: Spec, axis: int) -> Pairing:
    strides = [step * (at != axis) for at, step in enumerate(strides_of(x.shape, x.layout))]
    own = list(map(Dimension, indices.shape, strides, strides_of(indices.shape)))
    return Pairing(own, _indexed(op, x, [axis]), range(axis, axis + 1))


def _by_tuple(op: str, x: Spec, indices: Spec, batch_dims: int = 0) -> Pairing:
    (*places, depth), strides = indices.shape, strides_of(x.shape, x.layout)
    end, regular = batch_dims + depth, [*strides[:batch_dims], *[0] * len(places)]
    own = list(map(Dimension, places, regular, strides_of(indices.shape)))
    own += [Dimension(*each, 0) for each in zip(x.shape[end:], strides[end:], strict=True)]
    return Pairing(own, _indexed(op, x, range(batch_dims, end)), range(batch_dims, len(places)))


def _in_vectors(ctx: Context, body: Any, pairing: Pairing, dtype: Any, index: Any) -> Run:
    """A launch on `(source, indices, target)`, which moves the widest vectors that it can."""
    *outer, inner = merged(pairing.dimensions)
    strides = (*(each.first for each in outer), *(axis.stride for axis in pairing.indexed))
    lanes = vector_lanes(dtype.itemsize, inner.size if inner[1:] == (1, 0) else 1, *strides)
    walk = [*outer, Dimension(inner.size // lanes, inner.first * lanes, inner.second)]
    arguments = raw(dtype), index, raw(dtype), counters(walk), pairing.indexed, lanes
    return prepare_checked(ctx, body, prod(each.size for each in walk), *arguments)


def _register_gather(op: str, pair: Callable[..., Pairing]) -> None:
    @kernel(op, name="gather", args=as_they_lie("x"))
    def gather(ctx: Context, x: Spec, indices: Spec, **attrs: Any) -> Run:
        pairing = pair(op, x, indices, **attrs)
        return runner(ctx, _in_vectors(ctx, _gather, pairing, x.dtype, indices.dtype))


def _register_scatter(op: str, pair: Callable[..., Pairing]) -> None:
    @kernel(op, name="scatter")
    def scatter(
        ctx: Context, x: Spec, indices: Spec, updates: Spec, *, reduction: str, **attrs: Any
    ) -> Run:
        own, indexed, chosen = pair(op, x, indices, **attrs)
        rivals = prod(own[at].size for at in chosen)
        inner = prod(each.size for each in own[chosen.stop :])
        held = x.dtype if reduction == "none" else sum_dtype(x.dtype)  # so as to round once
        form = counters(own), indexed, _COMBINATIONS[reduction], rivals, divisor(inner)
        count = updates.size // max(rivals, 1)
        launch = prepare_checked(ctx, _scatter, count, indices.dtype, x.dtype, held, *form)
        widen = ctx.device.prepare_copy(x) if held == x.dtype else ctx.device.prepare_cast(x, held)
        narrow = held != x.dtype and ctx.device.prepare_cast(x._replace(dtype=held), x.dtype)

        def run(ctx: Context, x: Any, indices: Any, updates: Any) -> Any:
            launch(indices, updates, out := widen(x))
            return narrow(out) if narrow else out

        return run


_register_gather("gather", _along_axis)
_register_gather("gather_elements", _by_element)
_register_gather("gather_nd", _by_tuple)
_register_scatter("scatter_elements", _by_element)
_register_scatter("scatter_nd", _by_tuple)


@kernel("embedding", name="gather", args=as_they_lie("weight"))
def embedding(ctx: Context, indices: Spec, weight: Spec) -> Run:
    pairing = _along_axis("embedding", weight, indices)
    launch = _in_vectors(ctx, _gather, pairing, weight.dtype, indices.dtype)
    return runner(ctx, lambda indices, weight, out: launch(weight, indices, out))


@kernel("update_slice", args=as_they_lie("update"))
def update_slice(ctx: Context, x: Spec, update: Spec, start: Spec, *, axis: int) -> Run:
    strides, room = strides_of(x.shape), x.shape[axis] - update.shape[axis]
    own = [Dimension(update.shape[at], strides[at], 0) for at in in_memory(update)]
    indexed = (Indexed(bounds("update_slice", 0, room), 0, strides[axis]),)
    launch = _in_vectors(ctx, _update, Pairing(own, indexed, range(0)), x.dtype, start.dtype)
    copy = prepare_walk(ctx.device, (x.size,), x.dtype, Walk((1,)), Walk((1,)))

    def run(ctx: Context, x: Any, update: Any, start: Any) -> Any:
        out = ctx.output()
        if not ctx.device.overlaps(x, out):  # a cache that is written in place is its own result
            copy(x, out)
        launch(update, start, out)
        return out

    return run
