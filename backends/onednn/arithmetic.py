"""Arithmetic. An input of the output's shape keeps its layout; a broadcast one is plain."""

import numpy as np

from opreg import Arg, Context, Key, Spec
from opreg.backends.onednn.kernel import EVERY_LAYOUT, Describe, Fitted, Operand, Run, kernel
from opreg.backends.onednn.library import Algorithm, Refused, Slot
from opreg.backends.onednn.memory import Memory, flat
from opreg.backends.onednn.primitive import Primitive
from opreg.op import Attrs

_ALGORITHMS = {
    "add": Algorithm.ADD,
    "subtract": Algorithm.SUBTRACT,
    "multiply": Algorithm.MULTIPLY,
    "divide": Algorithm.DIVIDE,
}
_COMMUTATIVE = (Algorithm.ADD, Algorithm.MULTIPLY)


def describe_binary(algorithm: Algorithm) -> Describe:
    def describe(slots: list[int], memory: dict[int, Memory]) -> Primitive:
        operands = memory[Slot.SRC], memory[Slot.SRC_1], memory[Slot.DST]
        return Primitive("binary", slots, algorithm, *operands)

    return describe


def _over_bytes(algorithm: Algorithm, out: Spec, names: tuple[str, str] = ("x", "y")) -> Fitted:
    inputs = [Operand(Slot.SRC, names[0], flat(out)), Operand(Slot.SRC_1, names[1], flat(out))]
    return Fitted(describe_binary(algorithm), inputs, flat(out))


def _broadcasting(algorithm: Algorithm, x: Spec, y: Spec, out: Spec) -> Fitted | None:
    """The library has fast code for some ways of broadcasting its second operand."""
    slots = [Slot.SRC, Slot.SRC_1]
    if x.shape != out.shape:
        if y.shape != out.shape or algorithm not in _COMMUTATIVE:
            return None
        slots.reverse()
    inputs = [
        Operand(slot, name, spec._replace(shape=(1,) * (out.ndim - spec.ndim) + spec.shape))
        for slot, name, spec in zip(slots, "xy", (x, y), strict=True)
    ]
    try:
        fitted = Fitted(describe_binary(algorithm), inputs, out)
    except Refused:
        return None
    return fitted if fitted.primitive.is_fast else None


def _expanding(algorithm: Algorithm, x: Spec, y: Spec, out: Spec) -> Run:
    fitted = _over_bytes(algorithm, out, ("", ""))

    def expand(spec: Spec, array: np.ndarray) -> np.ndarray:
        if (spec.shape, spec.layout) == (out.shape, out.layout):
            return array
        return out.layout.pack(np.broadcast_to(spec.layout.unpack(array, spec.shape), out.shape))

    def run(ctx: Context, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        result = fitted(ctx, expand(x, first), expand(y, second))
        for lanes in out.layout.spare_lanes(out.shape):
            result[lanes] = 0  # 0 / 0 is not
        return result

    return run


def _small_ones_plain(name: str, spec: Spec, attrs: Attrs, key: Key) -> Arg | None:
    is_per_channel = name != "out" and spec.shape[-2:] == (1, 1)
    return Arg(layout="PLAIN") if is_per_channel else None


def _register(op: str, algorithm: Algorithm) -> None:
    @kernel(op, ["ELEMENTWISE"])
    def binary(ctx: Context, x: Spec, y: Spec) -> Run:
        return _over_bytes(algorithm, ctx.outputs[0])

    @kernel(op, EVERY_LAYOUT, args=_small_ones_plain, priority=-1)
    def broadcast(ctx: Context, x: Spec, y: Spec) -> Run:
        out = ctx.outputs[0]
        return _broadcasting(algorithm, x, y, out) or _expanding(algorithm, x, y, out)


for _op, _algorithm in _ALGORITHMS.items():
    _register(_op, _algorithm)
