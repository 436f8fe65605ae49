"""Paddle's one op for stacks of recurrent layers."""

from typing import Any

import numpy as np

from opreg.graph import Builder, Value
from opreg.paddle.table import register_lowering as lowers

# For each mode, our op, its attributes, and where Paddle has each of its gates. A plain cell is a
# GRU whose update gate is shut and whose reset gate is open.
_SHUT, _OPEN = -1e4, 1e4  # biases that saturate a sigmoid
_CELLS: dict[str, tuple[str, dict[str, Any], tuple[float, ...]]] = {
    "LSTM": ("lstm", {}, (0, 3, 1, 2)),
    "GRU": ("gru", {"linear_before_reset": True}, (1, 0, 2)),
    "RNN_TANH": ("gru", {}, (_SHUT, _OPEN, 0)),
    "RNN_RELU": ("gru", {"activations": ("sigmoid", "relu")}, (_SHUT, _OPEN, 0)),
}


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
    (op, attrs, gates), directions = _CELLS[mode], 1 + is_bidirec
    attrs = attrs | {"direction": "bidirectional" if is_bidirec else "forward"}
    all_biases, lasts = weights[2 * directions * num_layers :], []
    for layer in range(num_layers):
        first, end = layer * directions, (layer + 1) * directions
        matrices, biases = weights[2 * first : 2 * end], all_biases[2 * first : 2 * end]
        stacked = (call.folded(_stacked, gates, *matrices[at::2]) for at in (0, 1))
        bias = call("reshape", call.folded(_stacked, gates, *biases), (directions, -1))
        initial = (call("slice", state, first, end) for state in states)
        out, *last = call(op, x, *stacked, bias, lengths, *initial, **attrs)
        shape = *x.sizes[:2], directions * out.sizes[3]
        x = call("reshape", call("transpose", out, (0, 2, 1, 3)), shape)
        lasts.append(last)
    return x, None, [call("concat", each, 0) for each in zip(*lasts, strict=True)]


def _stacked(gates: tuple[Any, ...], *arrays: np.ndarray) -> np.ndarray:
    def reordered(array: np.ndarray) -> np.ndarray:
        if _SHUT in gates:
            fills = gates[:2] if array.ndim == 1 else (0, 0)
            return np.concatenate([*(np.full_like(array, fill) for fill in fills), array])
        parts = np.split(array, len(gates))
        return np.concatenate([parts[gate] for gate in gates])

    return np.stack(list(map(reordered, arrays)))
