"""LSTM and GRU."""

from collections.abc import Sequence
from typing import Any

from opreg.errors import Declined
from opreg.graph import Builder, Value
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
_register("GRU", ("sigmoid", "tanh"), states=1)
