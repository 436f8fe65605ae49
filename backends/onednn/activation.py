"""Activations, over the bytes of any layout."""

from collections.abc import Callable

from opreg import Context, Spec
from opreg.backends.onednn.kernel import Fitted, Operand, Run, kernel
from opreg.backends.onednn.library import INFERENCE, Algorithm, Slot
from opreg.backends.onednn.memory import Memory, flat
from opreg.backends.onednn.primitive import Eltwise, Primitive


def _leaky_relu(negative_slope: float = 0.01) -> Eltwise:
    return Eltwise(Algorithm.RELU, negative_slope)


def _hard_sigmoid(slope: float = 1 / 6, offset: float = 0.5) -> Eltwise:
    return Eltwise(Algorithm.HARD_SIGMOID, slope, offset)


# From an op's attributes, or its defaults, to the library's function.
ACTIVATIONS: dict[str, Callable[..., Eltwise]] = {
    "relu": lambda: Eltwise(Algorithm.RELU),
    "relu6": lambda: Eltwise(Algorithm.CLIP, 0, 6),
    "sigmoid": lambda: Eltwise(Algorithm.LOGISTIC),
    "tanh": lambda: Eltwise(Algorithm.TANH),
    "gelu": lambda: Eltwise(Algorithm.GELU),
    "swish": lambda: Eltwise(Algorithm.SWISH, 1),
    "hard_swish": lambda: Eltwise(Algorithm.HARD_SWISH, 1 / 6, 0.5),
    "leaky_relu": _leaky_relu,
    "hard_sigmoid": _hard_sigmoid,
}


def activation_of(op: str, x: Spec, **attrs: float) -> Fitted:
    algorithm, alpha, beta = ACTIVATIONS[op](**attrs)

    def describe(slots: list[int], memory: dict[int, Memory]) -> Primitive:
        src, dst = memory.values()
        return Primitive("eltwise_forward", slots, INFERENCE, algorithm, src, dst, alpha, beta)

    return Fitted(describe, [Operand(Slot.SRC, "x", flat(x))], flat(x))


def _register(op: str) -> None:
    @kernel(op, ["ELEMENTWISE"])
    def eltwise(ctx: Context, x: Spec, **attrs: float) -> Run:
        return activation_of(op, x, **attrs)


for _op in ACTIVATIONS:
    _register(_op)
