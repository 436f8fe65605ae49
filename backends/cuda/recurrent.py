"""LSTM and GRU: one product for all the inputs, and then a launch for each step in time.

A team works out one unit of one sequence. Steps take turns with two copies of the state, which
holds the time too, so that one prepared launch serves them all.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from opreg import Context, Spec
from opreg.backends.cuda.epilogues import Epilogue
from opreg.backends.cuda.faults import Bounds, bounds, is_within
from opreg.backends.cuda.language import (
    MATHS,
    Divisor,
    Fixed,
    Pointer,
    Value,
    across_block,
    add,
    divisor,
    fill,
    inline,
    like,
    registers,
    split,
    team_for,
    unrolled,
)
from opreg.backends.cuda.launching import Run, dtypes_of, kernel, prepare, prepare_checked
from opreg.backends.cuda.product_form import Product, matrix_element
from opreg.backends.cuda.products import prepare_product
from opreg.backends.cuda.striding import Dimension
from opreg.dtypes import sum_dtype

ACTIVATIONS = ("sigmoid", "tanh", "relu")
CLOCK = np.dtype(np.int64)

exp, tanh = MATHS["exp"], MATHS["tanh"]


class Layer(NamedTuple):
    steps: int
    ways: int
    first_backwards: int  # the directions from this one on run backwards
    batch: Divisor
    size: Divisor
    gates: Fixed
    team: Fixed
    activations: int  # two bits for each, three for a direction
    clip: Value
    is_variant: Fixed  # `input_forget`, or `linear_before_reset`


class Arrays(NamedTuple):
    """The states are as wide as sums. `cell`, `last_cell` and `peepholes` are an LSTM's."""

    clock: Pointer
    hidden: Pointer
    next_clock: Pointer
    next_hidden: Pointer
    cell: Pointer
    projected: Pointer
    recurrence: Pointer
    bias: Pointer
    lengths: Pointer
    peepholes: Pointer
    out: Pointer
    last_hidden: Pointer
    last_cell: Pointer


@inline
def _read(source: Pointer, at: int, example: Value) -> Value:
    if source is None:
        return like(example, 0)
    return like(example, source[at])


@inline
def _start(
    item: int,
    report: Pointer,
    initial: Pointer,
    lengths: Pointer,
    clock: Pointer,
    state: Pointer,
    last: Pointer,
    limits: Bounds,
    batch: int,
) -> None:
    state[item] = last[item] = _read(initial, item, state)
    if item == 0:
        clock[0] = 0
    if item < batch:
        is_within(_read(lengths, item, 0), limits, report)


@inline
def _locate(at: int, step: int, layer: Layer) -> tuple[int, int, int, int]:
    rest, position = split(at, layer.size)
    way, sequence = split(rest, layer.batch)
    return way, sequence, position, step if way < layer.first_backwards else layer.steps - 1 - step


@inline
def _activate(which: int, total: Value, way: int, layer: Layer) -> Value:
    name, zero, one = layer.activations >> 2 * (3 * way + which) & 3, like(total, 0), like(total, 1)
    if name == 0:
        return one / (one + exp(-total))
    return tanh(total) if name == 1 else zero if total < zero else total


@inline
def _gate(which: int, total: Value, way: int, layer: Layer) -> Value:
    clipped = layer.clip if total > layer.clip else -layer.clip if total < -layer.clip else total
    return _activate(which, clipped, way, layer)


@inline
def _terms(
    given: Pointer, past: Pointer, hidden: Pointer, item: int, arrays: Arrays, layer: Layer
) -> None:
    """For each gate of a unit, what comes of the input and what of `hidden`, with their biases."""
    at, rank = divmod(item, layer.team)
    way, sequence, position, time = _locate(at, arrays.clock[0], layer)
    size, rows = layer.size.value, layer.gates * layer.size.value
    weights = arrays.recurrence + (way * rows + position) * size
    fill(past, layer.gates, 0)
    for k in range(rank, size, layer.team):
        for gate in unrolled(layer.gates):
            past[gate] += weights[gate * size * size + k] * hidden[at - position + k]
    across_block(add, past, layer.gates, item, 1, layer.team)
    start = ((time * layer.batch.value + sequence) * layer.ways + way) * rows
    for gate in unrolled(layer.gates):
        row = gate * size + position
        given[gate] = arrays.projected[start + row] + _read(arrays.bias, 2 * way * rows + row, past)
        past[gate] += _read(arrays.bias, (2 * way + 1) * rows + row, past)


@inline
def _is_running(lengths: Pointer, sequence: int, time: int) -> bool:
    if lengths is None:
        return True
    return time < lengths[sequence]


@inline
def _advance(at: int, hidden: Value, arrays: Arrays, layer: Layer) -> bool:
    """Store a unit's result, and say whether its sequence was still running."""
    _, sequence, _, time = _locate(at, arrays.clock[0], layer)
    is_running = _is_running(arrays.lengths, sequence, time)
    units = layer.ways * layer.batch.value * layer.size.value
    arrays.out[time * units + at] = hidden if is_running else like(hidden, 0)
    arrays.next_hidden[at] = arrays.last_hidden[at] = hidden if is_running else arrays.hidden[at]
    if at == 0:
        arrays.next_clock[0] = arrays.clock[0] + 1
    return is_running


@inline
def _peeped(total: Value, peepholes: Pointer, at: int, cell: Value) -> Value:
    if peepholes is None:
        return total
    return total + peepholes[at] * cell


@inline
def _lstm_step(item: int, arrays: Arrays, layer: Layer) -> None:
    given, past = registers(arrays.hidden), registers(arrays.hidden)
    _terms(given, past, arrays.hidden, item, arrays, layer)
    at, rank = divmod(item, layer.team)
    if rank == 0:
        way, _, position, _ = _locate(at, 0, layer)
        size, cell, peepholes = layer.size.value, arrays.cell[at], arrays.peepholes
        own = 3 * way * size + position
        written = _gate(0, _peeped(given[0] + past[0], peepholes, own, cell), way, layer)
        kept = _gate(0, _peeped(given[2] + past[2], peepholes, own + 2 * size, cell), way, layer)
        kept = like(cell, 1) - written if layer.is_variant else kept
        cell = kept * cell + written * _gate(1, given[3] + past[3], way, layer)
        shown = _gate(0, _peeped(given[1] + past[1], peepholes, own + size, cell), way, layer)
        if _advance(at, shown * _activate(2, cell, way, layer), arrays, layer):
            arrays.cell[at] = arrays.last_cell[at] = cell


@inline
def _gru_reset(item: int, arrays: Arrays, layer: Layer) -> None:
    """Leaves in `cell` the state times the reset gate."""
    given, past = registers(arrays.hidden), registers(arrays.hidden)
    _terms(given, past, arrays.hidden, item, arrays, layer)
    at, rank = divmod(item, layer.team)
    if rank == 0:
        reset = _gate(0, given[1] + past[1], _locate(at, 0, layer)[0], layer)
        arrays.cell[at] = reset * arrays.hidden[at]


@inline
def _gru_step(item: int, arrays: Arrays, layer: Layer) -> None:
    given, past = registers(arrays.hidden), registers(arrays.hidden)
    _terms(given, past, arrays.hidden, item, arrays, layer)
    at, rank = divmod(item, layer.team)
    way = _locate(at, 0, layer)[0]
    kept = _gate(0, given[0] + past[0], way, layer)
    if layer.is_variant:
        past[2] *= _gate(0, given[1] + past[1], way, layer)
    else:
        _terms(given, past, arrays.cell, item, arrays, layer)
    if rank == 0:
        proposed = _gate(1, given[2] + past[2], way, layer)
        _advance(at, kept * arrays.hidden[at] + (like(kept, 1) - kept) * proposed, arrays, layer)


def _layer(out: Spec, gates: int, is_variant: bool, attrs: Any) -> Layer:
    (steps, ways, batch, size), names = out.shape, attrs["activations"]
    places = (divmod(at, len(names) // ways) for at in range(len(names)))
    codes = sum(
        ACTIVATIONS.index(name) << 2 * (3 * way + which)
        for name, (way, which) in zip(names, places, strict=True)
    )
    with np.errstate(over="ignore"):
        clip = sum_dtype(out.dtype).type(attrs["clip"] or math.inf)
    counts = divisor(batch), divisor(size), Fixed(gates), Fixed(team_for(size))
    first_backwards = int(attrs["direction"] != "reverse")
    return Layer(steps, ways, first_backwards, *counts, codes, clip, Fixed(is_variant))


def _prepare_projection(ctx: Context, x: Spec, weight: Spec) -> Run:
    (steps, batch, depth), columns = x.shape, weight.shape[0] * weight.shape[1]
    sums = Spec((steps * batch, columns), sum_dtype(x.dtype))
    if not sums.size:
        return lambda ctx, x, weight: ctx.empty(0, sums.dtype)
    product = Product(steps * batch, columns, depth, 1, depth, columns, sums.size, depth)
    left = matrix_element, (depth, Fixed(1))
    multiply = prepare_product(ctx, x, left, product, [Dimension(1, 0, 0)], Epilogue(sums))
    return lambda ctx, x, weight: multiply(ctx, x, weight, out=ctx.empty(sums.shape, sums.dtype))


def _prepare(ctx: Context, op: str, bodies: list[Any], layer: Layer) -> Run:
    x, weight, recurrence, bias, lengths, *rest = ctx.inputs
    wide, units, count = sum_dtype(x.dtype), ctx.outputs[1].size, len(ctx.outputs) - 1
    project, limits = _prepare_projection(ctx, x, weight), bounds(op, 0, layer.steps)
    shared = CLOCK, wide, x.dtype, limits, layer.batch.value
    starts = [
        prepare_checked(ctx, _start, units, *dtypes_of(initial, lengths), *shared)
        for initial in rest[:count]
    ]
    weights = dtypes_of(recurrence, bias, lengths, (*rest, None, None)[2])
    arrays = Arrays._make((CLOCK, wide, CLOCK, *[wide] * 3, *weights, *[x.dtype] * 3))
    team = int(layer.team)
    launches = [prepare(ctx, body, units * team, arrays, layer, together=team) for body in bodies]

    def run(ctx: Context, x: Any, weight: Any, recurrence: Any, bias: Any, *others: Any) -> Any:
        (lengths, *initial), results = others, tuple(map(ctx.output, range(1 + count)))
        now, later = ((ctx.empty(1, CLOCK), ctx.empty(units, wide)) for _ in range(2))
        cell, projected = ctx.empty(units, wide), project(ctx, x, weight)
        for at, start in enumerate(starts):
            start(initial[at], lengths, now[0], (now[1], cell)[at], results[1 + at])
        read = cell, projected, recurrence, bias, lengths, (*initial, None, None)[2]
        for _ in range(layer.steps):
            for launch in launches:
                launch(*now, *later, *read, *results[:2], results[-1])
            now, later = later, now
        return results

    return run


@kernel("lstm", name="stepwise")
def lstm(ctx: Context, *inputs: Spec | None, input_forget: bool, **attrs: Any) -> Run:
    return _prepare(ctx, "lstm", [_lstm_step], _layer(ctx.outputs[0], 4, input_forget, attrs))


@kernel("gru", name="stepwise")
def gru(ctx: Context, *inputs: Spec | None, linear_before_reset: bool, **attrs: Any) -> Run:
    bodies = [_gru_step] if linear_before_reset else [_gru_reset, _gru_step]
    return _prepare(ctx, "gru", bodies, _layer(ctx.outputs[0], 3, linear_before_reset, attrs))
