"""A reduction that keeps its axes leaves its result in its input's layout, whichever that is."""

from typing import Any

from opreg.graph import Builder, Value
from opreg.layouts import Shape
from opreg.ops.patterns.common import LAST_RESORT, meant, replaces


def _register(op: str) -> None:
    @replaces(lambda call, x, *, axes: call(op, x, axes), priority=LAST_RESORT)
    def _axes_dropped_afterwards(call: Builder, x: Value, *, axes: Shape) -> Any:
        """Fewer than three axes are left in order by the layouts that models come to."""
        meant(x.ndim - len(axes) >= 3)
        sizes = [size for axis, size in enumerate(x.sizes) if axis not in axes]
        return call("reshape", call(op, x, axes, keepdims=True), sizes)


for _op in ("reduce_sum", "reduce_mean", "reduce_max", "reduce_min"):
    _register(_op)
