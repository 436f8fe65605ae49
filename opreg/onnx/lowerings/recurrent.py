"""RNN, LSTM and GRU."""

from collections.abc import Sequence
from typing import Any

from opreg.errors import Declined
from opreg.graph import Builder, Value
from opreg.graph.idioms import filled
from opreg.onnx.table import register_lowering as lowers
from opreg.runtime.lowerings import Lowering


def _register(op_type: str, usual: tuple[str, ...], states: int) -> Lowering:
    @lowers(op_type)
    def recurrent(
        call: Builder,
        *inputs: Any,
        activations: Sequence[str] = usual,
        activation_alpha: Sequence[float] = (),  # only for activations that our ops refuse
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int = 0,
        layout: int = 0,
        **flags: int,
    ) -> Any:
        def swapped(x: Value | None) -> Any:
            return call("transpose", x, (1, 0, 2)) if x and layout else x

        names = tuple(name.lower() for name in activations)
        if names[len(usual) :] not in ((), names[: len(usual)]):
            raise Declined("its two directions have different activations")
        by_batch = (0, *range(5, 5 + states))
        out, *last = call(
            op_type.lower(),
            *(swapped(x) if at in by_batch else x for at, x in enumerate(inputs)),
            direction=direction,
            activations=names[: len(usual)],
            clip=clip,
            **{name: bool(flags.pop(name)) for name in _FLAGS if name in flags},
        )
        if flags:
            raise Declined(f"the attributes {sorted(flags)} are unknown")
        return call("transpose", out, (2, 0, 1, 3)) if layout else out, *map(swapped, last)

    return recurrent


_FLAGS = ("input_forget", "linear_before_reset")
lstm = _register("LSTM", ("sigmoid", "tanh", "tanh"), states=2)
gru = _register("GRU", ("sigmoid", "tanh"), states=1)


@lowers("RNN")
def rnn(
    call: Builder,
    x: Value,
    weight: Value,
    recurrence: Value,
    bias: Value | None = None,
    *rest: Any,
    activations: Sequence[str] = ("tanh",),
    clip: float | None = None,
    **attrs: Any,
) -> Any:
    """A GRU whose update gate is relu(0), and whose reset gate is relu(1)."""
    directions, size, _ = recurrence.sizes

    def after_gates(candidate: Value) -> Value:
        return call("pad", candidate, (0, 0, 2 * size, 0, 0, 0))

    zeros, ones = (filled(call, (directions, size), each, x.dtype) for each in (0, 1))
    first, second = call("split", bias, (size, size), 1) if bias else (zeros, zeros)
    if clip and clip < 1:  # which holds the reset gate down too
        recurrence = call("divide", recurrence, clip)
    return gru(
        call,
        x,
        after_gates(weight),
        after_gates(recurrence),
        call("concat", [zeros, ones, first, zeros, zeros, second], 1),
        *rest,
        activations=[name for each in activations for name in ("relu", each)],
        clip=clip,
        **attrs,
    )
