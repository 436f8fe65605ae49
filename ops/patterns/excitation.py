"""Squeeze-and-excitation from its pieces, for whoever brings a kernel for the whole.

Without one the pieces stay, since they then fuse with their neighbours too.
"""

from itertools import product
from typing import Any

from opreg.graph import Builder, Value
from opreg.ops.patterns.common import AFTER_QUANTIZING, Find, meant, replaces
from opreg.ops.pooling import window_bounds

_AVERAGES: list[Find] = [
    lambda call, x, **attrs: call("pool2d", x, pooling_type="avg", data_format="NCHW", **attrs),
    lambda call, x, **attrs: call("reduce_mean", x, (2, 3), keepdims=True),
]


def _is_global(pool: Any) -> bool:
    sides = pool.inputs[0].shape[2:]
    windows = [each.tolist() for each in window_bounds(sides, pool.attrs)]
    return windows == [[[0, side, side]] for side in sides]


def _register(average: Find, activation: str, gate: str) -> None:
    def in_pieces(
        call: Any, x: Any, squeeze: Any, excite: Any, first: Any, second: Any, **attrs: Any
    ) -> Any:
        hidden = call(activation, call("fused_conv2d", average(call, x, **attrs), squeeze, first))
        return call("multiply", x, call(gate, call("fused_conv2d", hidden, excite, second)))

    @replaces(in_pieces, priority=AFTER_QUANTIZING)
    def _squeeze_excite(
        call: Builder,
        x: Value,
        squeeze: Value,
        excite: Value,
        first: Value,
        second: Value,
        **attrs: Any,
    ) -> Any:
        meant(call.has_users_kernel_for("squeeze_excite"))
        if pool := average(call, x, **attrs).made_by("pool2d"):
            meant(call.decide(_is_global, pool.sized_call(call.known.guards)))
        return call("squeeze_excite", x, squeeze, excite, first, second, activation, gate)


for _form in product(_AVERAGES, ("relu", "swish"), ("sigmoid", "hard_sigmoid")):
    _register(*_form)
