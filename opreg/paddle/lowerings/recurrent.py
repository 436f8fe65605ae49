"""Paddle's one op for stacks of LSTM and GRU layers."""

from typing import Any

import numpy as np

from opreg.errors import Declined
from opreg.graph import Builder, Value
from opreg.graph.idioms import Ints
from opreg.paddle.table import register_lowering as lowers

_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2)}  # where Paddle has each of ours


@lowers("rnn")
def rnn(
    call: Builder,
    x: Value,
    states: list[Value],
    weights: list[Value],
    lengths: Value | None = None,
    dropout_state: Any = None,
    *,
    mode: str,
    num_layers: int = 1,
    is_bidirec: bool = False,
) -> Any:
    """`weights` has two matrices for each layer and direction, and then two biases for each."""
    if mode not in _GATES:
        raise Declined(f"its cells are {mode}, and not LSTM or GRU")
    directions, gates = 1 + is_bidirec, _GATES[mode]
    attrs: dict[str, Any] = {"direction": "bidirectional" if is_bidirec else "forward"}
    attrs |= {"linear_before_reset": True} if mode == "GRU" else {}
    matrices, biases = (weights[n * 2 * directions * num_layers :] for n in (0, 1))
    lasts = []
    for layer in range(num_layers):
        first, end = layer * directions, (layer + 1) * directions
        own, bias = matrices[2 * first : 2 * end], biases[2 * first : 2 * end]
        stacked = (call.folded(_stacked, gates, *own[at::2]) for at in (0, 1))
        joined = (
            call("reshape", call.folded(_stacked, gates, *bias), (directions, -1)) if bias else None
        )
        initial = (call("slice", state, first, end) for state in states)
        out, *last = call(mode.lower(), x, *stacked, joined or None, lengths, *initial, **attrs)
        steps, _, batch, hidden = out.sizes
        x = call(
            "reshape", call("transpose", out, (0, 2, 1, 3)), (steps, batch, directions * hidden)
        )
        lasts.append(last)
    return x, None, [call("concat", each, 0) for each in zip(*lasts, strict=True)]


def _stacked(gates: Ints, *arrays: np.ndarray) -> np.ndarray:
    parts = [np.split(array, len(gates)) for array in arrays]
    return np.stack([np.concatenate([each[gate] for gate in gates]) for each in parts])
