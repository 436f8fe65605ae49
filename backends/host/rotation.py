"""Rotary position embedding, in any layout that has the last axis innermost."""

from typing import Any

from opreg import Arg, Context, Key, Spec, ops
from opreg.backends.host.kernel import AS_IT_LIES, PLAIN, Run, ends_with, kernel, strides
from opreg.backends.host.vectors import lanes_of
from opreg.codegen import Code, Number, Pointer, generated

_LEAST_AXES = 3  # so that the usual ranks share their code


def _rows_innermost(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    if not ends_with(spec, 1):
        return PLAIN
    return AS_IT_LIES if name in ("cos", "sin") else None


@kernel(ops.rotary_embedding, "rowwise", args=_rows_innermost)
def rotary_embedding(ctx: Context, x: Spec, cos: Spec, sin: Spec, *, interleaved: bool) -> Run:
    order = [axis - x.ndim for axis in x.layout.order or range(x.ndim) if axis != x.ndim - 1]
    axes = [(1, 0, 0)] * (_LEAST_AXES - len(order))
    axes += [(x.shape[axis], _step(cos, axis), _step(sin, axis)) for axis in order]
    function, width = _rotate(x.dtype, cos.dtype, len(axes), interleaved), x.shape[-1]
    numbers = [number for axis in axes for number in axis]
    return Run(ctx, function, x.size // width, x.size, width, cos.shape[-1], *numbers)


def _step(table: Spec, axis: int) -> int:
    """`axis` counts from the end."""
    return strides(table)[axis] if -axis <= table.ndim and table.shape[axis] > 1 else 0


@generated
def _rotate(code: Code, dtype: Any, table_dtype: Any, rank: int, interleaved: bool) -> None:
    code.lanes = lanes_of(dtype)
    x, *tables, out = map(code.array, (dtype, table_dtype, table_dtype, dtype))
    width, pairs = code.numbers(2)
    sizes, *steps = zip(*(code.numbers(3) for _ in range(rank)), strict=True)
    for row in code.tasks():
        index, source, target = row.unravel(*sizes[1:]), x + row * width, out + row * width
        rows = [
            table + sum(at * step for at, step in zip(index, own, strict=True))
            for table, own in zip(tables, steps, strict=True)
        ]
        for at, mask in code.vectors(pairs):
            cos, sin = (each.load(at, mask) for each in rows)
            if interleaved:
                _turn_neighbours(source + 2 * at, target + 2 * at, cos, sin, mask)
            else:
                a, b = source.load(at, mask), source.load(pairs + at, mask)
                target.store(at, a * cos - b * sin, mask)
                target.store(pairs + at, a * sin + b * cos, mask)
        for at, mask in code.vectors(width - 2 * pairs):
            target.store(2 * pairs + at, source.load(2 * pairs + at, mask), mask)


def _turn_neighbours(x: Pointer, out: Pointer, cos: Number, sin: Number, mask: Number) -> None:
    lanes = cos.lanes
    for start in (0, lanes):
        pairs = [(start + lane) // 2 for lane in range(lanes)]
        own = None if mask is None else mask.shuffle(pairs)
        signed = (-sin).shuffle([pair + lane % 2 * lanes for lane, pair in enumerate(pairs)], sin)
        values = x.load(start, own)
        partners = values.shuffle([lane ^ 1 for lane in range(lanes)])
        out.store(start, values * cos.shuffle(pairs) + partners * signed, own)
