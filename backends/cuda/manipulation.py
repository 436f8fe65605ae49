"""Ops that only move elements, and casting."""

from collections.abc import Sequence
from itertools import accumulate
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from opreg import Context, Spec
from opreg.backends.cuda.copying import Turns, Walk, prepare_walk, turns_for, word_of
from opreg.backends.cuda.language import (
    VECTOR_BYTES,
    ZEROS,
    Divisor,
    Fixed,
    Pointer,
    divisor,
    fetch,
    inline,
    put,
    registers,
    split,
    team_for,
    unrolled,
)
from opreg.backends.cuda.launching import (
    AS_THE_INPUT,
    BUSY_THREADS,
    PLAIN_OR_NHWC,
    Run,
    as_they_lie,
    kernel,
    narrowed,
    prepare,
    raw,
    refuse_blocks,
    runner,
)
from opreg.backends.cuda.striding import broadcast_strides
from opreg.layouts import Shape, strides_of

MOST_PARTS = 8  # that one launch joins or cuts; with more, finding a word's part is the limit


class Part(NamedTuple):
    """The columns of the whole that one of its parts holds."""

    first: int
    width: int


@inline
def _join_or_cut(
    item: int,
    whole: Pointer,
    arrays: tuple[Pointer, ...],
    parts: tuple[Part, ...],
    columns: Divisor,
    width: int,
    is_joining: int,
    turns: Turns,
) -> None:
    """The whole is a matrix of `width`, and the parts make up `columns` of it."""
    values = registers(whole)
    for turn in unrolled(turns.each):
        word, is_real = word_of(item, turn, turns)
        own, place = _places(word, whole, arrays, parts, columns, width)
        fetch(values + turn, own if is_joining else place, 1, is_real, ZEROS)
    for turn in unrolled(turns.each):
        word, is_real = word_of(item, turn, turns)
        own, place = _places(word, whole, arrays, parts, columns, width)
        if is_real:
            put(place if is_joining else own, values + turn, 1)


@inline
def _places(
    word: int,
    whole: Pointer,
    arrays: tuple[Pointer, ...],
    parts: tuple[Part, ...],
    columns: Divisor,
    width: int,
) -> tuple[Pointer, Pointer]:
    """Where a word lies in its part, and where in the whole."""
    row, column = split(word, columns)
    column += parts[0].first
    array, part = arrays[0], parts[0]
    for at in unrolled(len(parts)):
        if column >= parts[at].first:
            array, part = arrays[at], parts[at]
    return array + (row * part.width + column - part.first), whole + (row * width + column)


def _prepare_parts(ctx: Context, whole: Spec, parts: Sequence[Spec], axis: int, joins: bool) -> Run:
    """A function `(whole, parts)` that copies the one to the other."""
    step = strides_of(whole.shape, whole.layout)[axis] * whole.dtype.itemsize
    word = gcd(VECTOR_BYTES, *(part.shape[axis] * step for part in parts))
    widths = [part.shape[axis] * step // word for part in parts]
    (*firsts, width), pointer = accumulate(widths, initial=0), raw(np.dtype(f"V{word}"))
    filled, launches = [at for at, each in enumerate(widths) if each], []
    most = MOST_PARTS * (2 if whole.nbytes // word < BUSY_THREADS else 1)
    for chosen in (filled[at : at + most] for at in range(0, len(filled), most)):
        columns = sum(widths[at] for at in chosen)
        chosen += chosen[-1:] * (team_for(len(chosen), most) - len(chosen))  # fewer compiles
        places = tuple(Part(firsts[at], widths[at]) for at in chosen)
        count, turns = turns_for(whole.nbytes // word // width * columns, word)
        form = (pointer,) * len(chosen), places, divisor(columns), width, Fixed(joins), turns
        config = narrowed(ctx, whole.nbytes // word)
        launches.append((chosen, prepare(ctx, _join_or_cut, count, pointer, *form, config=config)))

    def copy(whole: Any, parts: Sequence[Any]) -> None:
        for chosen, launch in launches:
            launch(whole, *[parts[at] for at in chosen])

    return copy


@kernel("concat", layout=PLAIN_OR_NHWC)
def concat(ctx: Context, x: list[Spec], *, axis: int) -> Run:
    join = _prepare_parts(ctx, ctx.outputs[0], x, axis, joins=True)

    def run(ctx: Context, parts: list[Any]) -> Any:
        join(out := ctx.output(), parts)
        return out

    return run


@kernel("split", name="split", layout=AS_THE_INPUT)
def cut_up(ctx: Context, x: Spec, *, sections: Shape, axis: int) -> Run:
    refuse_blocks(x)
    cut = _prepare_parts(ctx, x, ctx.outputs, axis, joins=False)

    def run(ctx: Context, x: Any) -> Any:
        cut(x, parts := tuple(map(ctx.output, range(len(sections)))))
        return parts if len(parts) > 1 else parts[0]

    return run


@kernel("cast", layout="ELEMENTWISE")
def cast(ctx: Context, x: Spec, *, dtype: np.dtype[Any]) -> Run:
    step = ctx.device.prepare_cast(x, dtype)
    return lambda ctx, x: step(x)


def _copying(ctx: Context, x: Spec, source: Walk) -> Run:
    (out,) = ctx.outputs
    target = Walk(strides_of(out.shape, out.layout))
    return runner(ctx, prepare_walk(ctx.device, out.shape, x.dtype, source, target, x.nbytes))


@kernel("reshape", args=as_they_lie("x"))
def reshape(ctx: Context, x: Spec, *, shape: Shape) -> Run:
    walks = Walk(strides_of(x.shape, x.layout)), Walk(strides_of(x.shape))
    return runner(ctx, prepare_walk(ctx.device, x.shape, x.dtype, *walks))


@kernel("transpose", args=as_they_lie("x"))
def transpose(ctx: Context, x: Spec, *, perm: Shape) -> Run:
    strides = strides_of(x.shape, x.layout)
    return _copying(ctx, x, Walk(tuple(strides[axis] for axis in perm)))


@kernel("slice", name="slice", layout=AS_THE_INPUT)
def sliced(ctx: Context, x: Spec, *, starts: Shape, steps: Shape, **attrs: Any) -> Run:
    refuse_blocks(x)
    strides = strides_of(x.shape, x.layout)
    start = sum(at * stride for at, stride in zip(starts, strides, strict=True))
    hops = tuple(step * stride for step, stride in zip(steps, strides, strict=True))
    return _copying(ctx, x, Walk(hops, start * x.dtype.itemsize))


@kernel("expand", args=as_they_lie("x"))
def expand(ctx: Context, x: Spec, *, shape: Shape) -> Run:
    return _copying(ctx, x, Walk(broadcast_strides(x.shape, x.layout, len(shape))))


@kernel("tile", args=as_they_lie("x"))
def tile(ctx: Context, x: Spec, *, repeats: Shape) -> Run:
    sizes = (1,) * (len(repeats) - x.ndim) + x.shape
    shape = tuple(size for pair in zip(repeats, sizes, strict=True) for size in pair)
    strides = broadcast_strides(x.shape, x.layout, len(repeats))
    walks = Walk(tuple(step for stride in strides for step in (0, stride))), Walk(strides_of(shape))
    return runner(ctx, prepare_walk(ctx.device, shape, x.dtype, *walks))
