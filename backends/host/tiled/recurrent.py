"""LSTM and GRU: one product for the inputs of all steps, and then generated code that scans them.

A task takes a few sequences through time in one direction. A panel of the recurrent weights holds
every gate of one vector of units, so that a tile's sums are all that those units need.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opreg import Context, Declined, Spec, ops
from opreg.backends.host.epilogue import NO_EPILOGUE
from opreg.backends.host.kernel import kernel, threads_of
from opreg.backends.host.tiled import product
from opreg.backends.host.tiled.rows import Segment
from opreg.codegen import Code, Number, generated, vector_bytes
from opreg.op import Attrs
from opreg.ops import checks

_LSTM_GATES, _GRU_GATES = 4, 3


@kernel(ops.lstm, "tiled", "PLAIN", ["float32"], args=None)
def lstm(ctx: Context, *specs: Spec | None, input_forget: bool, **attrs: Any) -> Callable[..., Any]:
    if input_forget or specs[-1]:
        raise Declined("has no peepholes, and does not couple gates")
    return _layer(ctx, "lstm", ("sigmoid", "tanh", "tanh"), attrs)


@kernel(ops.gru, "tiled", "PLAIN", ["float32"], args=None)
def gru(
    ctx: Context, *specs: Spec | None, linear_before_reset: bool, **attrs: Any
) -> Callable[..., Any]:
    if not linear_before_reset:
        raise Declined("needs linear_before_reset")
    return _layer(ctx, "gru", ("sigmoid", "tanh"), attrs)


def _layer(ctx: Context, op: str, activations: tuple[str, ...], attrs: Attrs) -> Callable[..., Any]:
    (steps, ways, batch, size), width = ctx.outputs[0].shape, ctx.inputs[0].shape[2]
    if attrs["clip"] or attrs["activations"] != activations * ways:
        raise Declined("has only the usual activations, unclipped")
    if not steps:
        raise Declined("needs a step")
    gates, lanes = _LSTM_GATES if op == "lstm" else _GRU_GATES, vector_bytes() // 4
    panels = product.panels_of(1, ways * gates * size)
    threads = threads_of(ctx)
    project = product.prepare(threads, panels, steps * batch, width, NO_EPILOGUE)
    pack_weight, pack_recurrence = product.PackColumns(panels), _ByUnit(gates, lanes)
    height = 1 if batch == 1 else 4 if lanes == 16 else 2
    tasks, work = ways * -(-batch // height), ctx.outputs[0].size * size
    numbers = steps, ways, batch, size, attrs["direction"] == "reverse"
    scan = _scan(gates, height).prepare(threads, tasks, work, *numbers)
    no_bias, whole = np.zeros(2 * panels.columns, np.float32), np.full(batch, steps, np.int64)

    def run(
        ctx: Context, x: Any, weight: Any, recurrence: Any, bias: Any, lengths: Any, *initial: Any
    ) -> Any:
        if lengths is not None:
            checks.within(op, "lengths", lengths, 0, steps)
        out, *states = map(ctx.output, range(len(ctx.outputs)))
        for state, given in zip(states, initial, strict=False):
            state[...] = 0 if given is None else given
        projected = ctx.empty(steps * batch * panels.columns, np.float32)
        project(x, ctx.derived("weight", pack_weight), projected)
        bias = no_bias if bias is None else bias
        lengths = whole if lengths is None else lengths.astype(np.int64)
        scan(projected, ctx.derived("recurrence", pack_recurrence), bias, lengths, out, *states)
        return out, *states

    return run


@dataclass(frozen=True)
class _ByUnit:
    """Packs `[ways, gates * size, size]` as `[ways, vectors, size, gates, lanes]`."""

    gates: int
    lanes: int

    def __call__(self, recurrence: np.ndarray) -> np.ndarray:
        ways, _, size = recurrence.shape
        by_gate = recurrence.reshape(ways, self.gates, size, size)
        padded = np.pad(by_gate, [(0, 0), (0, 0), (0, -size % self.lanes), (0, 0)])
        vectors = padded.reshape(ways, self.gates, -1, self.lanes, size)
        return product.aligned(vectors.transpose(0, 2, 4, 1, 3))


@generated
def _scan(code: Code, gates: int, height: int) -> None:
    projected, packed, biases = (code.array(np.float32) for _ in range(3))
    lengths, out, hidden = code.array(np.int64), code.array(np.float32), code.array(np.float32)
    cell = code.array(np.float32) if gates == _LSTM_GATES else None
    (steps, ways, batch, size, is_reversed), lanes = code.numbers(5), code.lanes
    sums, padded = code.stack(np.float32, height * gates * lanes), (size + lanes - 1) & -lanes
    for task in code.tasks():
        tile, way = task.unravel(ways)
        first, bias = tile * height, biases + way * size * (2 * gates)
        count, states = np.minimum(batch - first, height), (way * batch + first) * size
        rows = [hidden + states + np.minimum(at, count - 1) * size for at in range(height)]
        for step in code.range(steps):
            time = np.where(way + is_reversed > 0, steps - 1 - step, step)
            outputs = out + time * ways * batch * size + states
            for unit in code.range(0, size, lanes):
                mask, panel = code.first(size - unit), packed + (way * padded + unit) * size * gates
                starts = [bias.load((gates + at) * size + unit, mask) for at in range(gates)]
                totals = list(map(code.variable, starts * height))
                product.multiply(code, totals, Segment(0, size, rows), panel)
                for at, total in enumerate(totals):
                    sums.store(at * lanes, total.value)
                for row in code.range(count):
                    given = projected + ((time * batch + first + row) * ways + way) * size * gates
                    places = [at * size + unit for at in range(gates)]
                    new = [given.load(at, mask) + bias.load(at, mask) for at in places]
                    old = [sums.load((row * gates + at) * lanes) for at in range(gates)]
                    place, is_running = row * size + unit, time < lengths[first + row]
                    if cell:
                        result, kept = _lstm_step(new, old, cell.load(states + place, mask))
                        cell.store(states + place, kept, mask & is_running)
                    else:
                        result = _gru_step(new, old, hidden.load(states + place, mask))
                    outputs.store(place, np.where(is_running, result, 0), mask)
            for row in code.range(count):
                with code.when(time < lengths[first + row]):
                    for at, mask in code.vectors(size):
                        place = row * size + at
                        hidden.store(states + place, outputs.load(place, mask), mask)


def _lstm_step(new: list[Number], old: list[Number], cell: Number) -> tuple[Number, Number]:
    """From each gate's sums over the input and over the state, to the hidden and cell states."""
    written, shown, kept, proposed = map(np.add, new, old)
    cell = _sigmoid(kept) * cell + _sigmoid(written) * np.tanh(proposed)
    return _sigmoid(shown) * np.tanh(cell), cell


def _gru_step(new: list[Number], old: list[Number], hidden: Number) -> Number:
    kept, reset = _sigmoid(new[0] + old[0]), _sigmoid(new[1] + old[1])
    return kept * hidden + (1 - kept) * np.tanh(new[2] + reset * old[2])


def _sigmoid(x: Number) -> Number:
    return 1 / (1 + np.exp(-x))
