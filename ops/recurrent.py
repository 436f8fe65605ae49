"""Recurrent layers over whole sequences, with ONNX's layouts and order of gates."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS
from opreg.op import Attrs, Choice
from opreg.ops import checks
from opreg.ops.precision import in_float64
from opreg.ops.sampling import DType, Rng, values
from opreg.tensors import TensorLike

State = tuple[np.ndarray, ...]

_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
}
_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _normalize(
    count: int, *specs: Spec | None, direction: Any, activations: Any, clip: Any, **flags: Any
) -> Attrs:
    """There are `count` activations for each direction."""
    directions = len(_BACKWARDS[checks.choice("direction", direction, _BACKWARDS)])
    names = tuple(
        checks.choice("activations", name, _ACTIVATIONS) for name in checks.items(activations)
    )
    checks.expect(
        len(names) in (count, count * directions), f"{count} activations for a direction", names
    )
    checks.expect(clip is None or checks.number("clip", clip) > 0, "a clip above 0", clip)
    checked = {name: checks.flag(name, value) for name, value in flags.items()}
    return {"activations": names * (count * directions // len(names)), **checked}


def _specs(
    gates: int,
    x: Spec,
    weight: Spec,
    recurrence: Spec,
    bias: Spec | None,
    lengths: Spec | None,
    *rest: Spec | None,
    direction: str,
    **_: Any,
) -> list[Spec]:
    checks.rank("x", x, 3)
    checks.rank("recurrence", recurrence, 3)
    (steps, batch, width), size, directions = (
        x.shape,
        recurrence.shape[2],
        len(_BACKWARDS[direction]),
    )
    state = (directions, batch, size)
    shapes = {
        "weight": (directions, gates * size, width),
        "recurrence": (directions, gates * size, size),
        "bias": (directions, 2 * gates * size),
        "initial_hidden": state,
        "initial_cell": state,
        "peepholes": (directions, 3 * size),
    }
    for (name, shape), spec in zip(shapes.items(), (weight, recurrence, bias, *rest), strict=False):
        checks.shape(name, spec, shape)
        checks.dtype(name, spec, x.dtype)
    checks.shape("lengths", lengths, (batch,))
    checks.index("lengths", lengths)
    return [Spec((steps, *state), x.dtype), *[Spec(state, x.dtype)] * len(rest[:2])]


def _scan(
    op: str,
    step: Callable[..., State],
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    lengths: np.ndarray | None,
    initial: Sequence[Any],
    size: int,
    direction: str,
) -> State:
    """Run `step(direction, projected input, *state)`, whose first state is also its output."""
    (steps, batch, width), (directions, rows, _) = x.shape, weight.shape
    if lengths is not None:
        checks.within(op, "lengths", lengths, 0, steps)
    projected = x.reshape(steps * batch, width) @ weight.reshape(directions * rows, width).T
    projected = projected.reshape(steps, batch, directions, rows)
    if bias is not None:
        projected += bias
    shape = (directions, batch, size)
    states = np.array([np.zeros(shape, x.dtype) if given is None else given for given in initial])
    out = np.zeros((steps, *shape), x.dtype)
    for way, backwards in enumerate(_BACKWARDS[direction]):
        state = states[:, way]
        for time in range(steps)[:: -1 if backwards else 1]:
            running = True if lengths is None else (time < lengths)[:, None]
            np.copyto(state, step(way, projected[time, :, way], *state), where=running)
            np.copyto(out[time, way], state[0], where=running)
    return out, *states


def _clipped(x: np.ndarray, clip: float | None) -> np.ndarray:
    return x if clip is None else x.clip(-clip, clip)


def run_lstm(
    x: np.ndarray,
    weight: np.ndarray,
    recurrence: np.ndarray,
    bias: Any,
    lengths: Any,
    hidden: Any,
    cell: Any,
    peepholes: Any,
    *,
    direction: str,
    activations: Sequence[str],
    clip: float | None,
    input_forget: bool,
) -> State:
    size, functions = recurrence.shape[2], [_ACTIVATIONS[name] for name in activations]

    def step(way: int, projected: np.ndarray, hidden: np.ndarray, cell: np.ndarray) -> State:
        def gate(at: int, cell: np.ndarray) -> np.ndarray:
            part = np.s_[at * size : (at + 1) * size]
            total = (
                sums[:, part] if peepholes is None else sums[:, part] + peepholes[way, part] * cell
            )
            return squash(_clipped(total, clip))

        squash, propose, reveal = functions[3 * way : 3 * way + 3]
        sums = projected + hidden @ recurrence[way].T
        written = gate(0, cell)
        kept = 1 - written if input_forget else gate(2, cell)
        cell = kept * cell + written * propose(_clipped(sums[:, 3 * size :], clip))
        return gate(1, cell) * reveal(cell), cell

    both = None if bias is None else bias[:, : 4 * size] + bias[:, 4 * size :]
    return _scan("lstm", step, x, weight, both, lengths, (hidden, cell), size, direction)


def run_gru(
    x: np.ndarray,
    weight: np.ndarray,
    recurrence: np.ndarray,
    bias: Any,
    lengths: Any,
    hidden: Any,
    *,
    direction: str,
    activations: Sequence[str],
    clip: float | None,
    linear_before_reset: bool,
) -> State:
    size, functions = recurrence.shape[2], [_ACTIVATIONS[name] for name in activations]
    gates, candidate = np.s_[: 2 * size], np.s_[2 * size :]

    def step(way: int, projected: np.ndarray, hidden: np.ndarray) -> State:
        def recur(state: np.ndarray, part: slice) -> np.ndarray:
            total = state @ recurrence[way, part].T
            return total if bias is None else total + bias[way, 3 * size :][part]

        squash, propose = functions[2 * way : 2 * way + 2]
        opened = squash(_clipped(projected[:, gates] + recur(hidden, gates), clip))
        kept, reset = opened[:, :size], opened[:, size:]
        past = (
            reset * recur(hidden, candidate)
            if linear_before_reset
            else recur(reset * hidden, candidate)
        )
        return (
            kept * hidden + (1 - kept) * propose(_clipped(projected[:, candidate] + past, clip)),
        )

    first = None if bias is None else bias[:, : 3 * size]
    return _scan("gru", step, x, weight, first, lengths, (hidden,), size, direction)


def _samples(gates: int, flag: str, rng: Rng, dtype: DType) -> Iterator[Sample]:
    def inputs(ways: int, steps: int, lengths: Any = None) -> list[Any]:
        shapes = [(steps, 3, 4), (ways, gates * 5, 4), (ways, gates * 5, 5), (ways, gates * 10)]
        shapes += [(ways, 3, 5), (ways, 3, 5), (ways, 15)] if gates == 4 else [(ways, 3, 5)]
        arrays = [(values(rng, dtype, *shape) / 2).astype(dtype) for shape in shapes]
        return [*arrays[:4], lengths, *arrays[4:]]

    yield Sample(*inputs(1, 0))
    yield Sample(*inputs(1, 3)[:3])
    yield Sample(*inputs(1, 4), direction="reverse", clip=0.7, **{flag: True})
    usual = {"linear_before_reset": True} if gates == 3 else {}
    yield Sample(
        *inputs(2, 4, np.array([2, 4, 0]))[: 3 + gates], direction="bidirectional", **usual
    )
    yield Sample(*inputs(2, 5, np.array([5, 1, 3], np.int32)), direction="bidirectional")


@define_op(
    inputs=[
        "x",
        "weight",
        "recurrence",
        "bias",
        "lengths",
        "initial_hidden",
        "initial_cell",
        "peepholes",
    ],
    outputs=["out", "hidden", "cell"],
    dtypes=FLOATS,
    normalize=partial(_normalize, 3),
    infer=partial(_specs, 4),
    reference=in_float64(run_lstm),
    samples=partial(_samples, 4, "input_forget"),
)
def lstm(
    x: TensorLike,
    weight: TensorLike,
    recurrence: TensorLike,
    bias: TensorLike | None = None,
    lengths: TensorLike | None = None,
    initial_hidden: TensorLike | None = None,
    initial_cell: TensorLike | None = None,
    peepholes: TensorLike | None = None,
    direction: str = "forward",
    activations: Sequence[str] = ("sigmoid", "tanh", "tanh"),
    clip: float | None = None,
    input_forget: bool = False,
    **choice: Unpack[Choice],
) -> tuple[Tensor, Tensor, Tensor]:
    """ONNX's LSTM on `x` of `[T, N, I]`: every output `[T, D, N, H]`, and the last two states.

    `direction` is "forward", "reverse", or "bidirectional" for `D = 2`. `weight` is `[D, 4H, I]`,
    `recurrence` `[D, 4H, H]`, and `bias` `[D, 8H]` for one and then the other, with gates in the
    order input, output, forget, cell. States are `[D, N, H]` and `peepholes` `[D, 3H]`. Past its
    length, a sequence gives zeros and keeps its state. Activations are sigmoid, tanh or relu.
    """


@define_op(
    inputs=["x", "weight", "recurrence", "bias", "lengths", "initial_hidden"],
    outputs=["out", "hidden"],
    dtypes=FLOATS,
    normalize=partial(_normalize, 2),
    infer=partial(_specs, 3),
    reference=in_float64(run_gru),
    samples=partial(_samples, 3, "linear_before_reset"),
)
def gru(
    x: TensorLike,
    weight: TensorLike,
    recurrence: TensorLike,
    bias: TensorLike | None = None,
    lengths: TensorLike | None = None,
    initial_hidden: TensorLike | None = None,
    direction: str = "forward",
    activations: Sequence[str] = ("sigmoid", "tanh"),
    clip: float | None = None,
    linear_before_reset: bool = False,
    **choice: Unpack[Choice],
) -> tuple[Tensor, Tensor]:
    """ONNX's GRU, laid out as `lstm` with three gates: update, reset, candidate.

    With `linear_before_reset`, as in torch and Paddle, the reset gate scales the recurrent product.
    """
