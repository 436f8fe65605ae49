"""What the convolutions share: their primitive, and the layout that the library prefers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg import Spec
from opreg.backends.onednn.kernel import (
    ARRANGED,
    Describe,
    Operand,
    Prepare,
    Role,
    kernel,
    require_modest,
)
from opreg.backends.onednn.library import INFERENCE, Algorithm, Slot
from opreg.backends.onednn.memory import Memory
from opreg.backends.onednn.primitive import Binary, Primitive
from opreg.layouts import as_layout
from opreg.op import Attrs


def describer(kind: str, attrs: Attrs) -> Describe:
    """Creates a "convolution" or a "deconvolution" with the window that `attrs` describe."""
    gaps = tuple(dilation - 1 for dilation in attrs["dilations"])
    window = attrs["strides"], gaps, attrs["paddings"][::2], attrs["paddings"][1::2]

    def describe(slots: list[int], memory: dict[int, Memory]) -> Primitive:
        residual = memory.get(Slot.FIRST_POST_OP)
        adding = [Binary(Algorithm.ADD, residual)] if residual else []
        operands = map(memory.get, (Slot.SRC, Slot.WEIGHTS, Slot.BIAS, Slot.DST))
        arguments = INFERENCE, Algorithm[kind.upper()], *operands, *window
        return Primitive(f"{kind}_forward", slots, *arguments, post_ops=adding)

    return describe


def grouped(filter: Spec, groups: int) -> Spec:
    """The library wants the groups, if there are several, as an axis of their own."""
    shape = (groups, filter.shape[0] // groups, *filter.shape[1:])
    return filter if groups == 1 else Spec(shape, filter.dtype)


def operands_for(
    input: Spec, filter: Spec, bias: Spec | None, out: Spec, attrs: Attrs
) -> list[Operand | None]:
    require_modest([input, out], attrs["strides"], attrs["paddings"], attrs["dilations"])
    return [
        Operand(Slot.SRC, "input", input),
        Operand(Slot.WEIGHTS, "filter", grouped(filter, attrs["groups"]), Role.WEIGHTS),
        bias and Operand(Slot.BIAS, "bias", bias, Role.FLOAT32),
    ]


def _preferred_layout() -> str:
    """Ask the library how it would have the images of an everyday convolution on this CPU."""
    image, filter = Spec((1, 64, 56, 56), np.dtype("f")), Spec((64, 64, 3, 3), np.dtype("f"))
    specs = {Slot.SRC: image, Slot.WEIGHTS: filter, Slot.DST: image}
    window = {"strides": (1, 1), "dilations": (1, 1), "paddings": (1, 1, 1, 1)}
    free: dict[int, Memory] = {slot: Memory.unarranged(spec) for slot, spec in specs.items()}
    chosen = describer("convolution", window)([], free).memory(Slot.DST)
    matches = (name for name in ARRANGED if Memory.of(image.in_layout(as_layout(name))) == chosen)
    return next(matches, "NHWC")


PREFERRED_LAYOUT = _preferred_layout()


def convolution_kernel(
    op: str, layouts: Sequence[str] = ARRANGED, **properties: Any
) -> Callable[[Prepare], Prepare]:
    """Register in each layout. Under `layout: auto` the library's own choice outranks the rest."""

    def register(prepare: Prepare) -> Prepare:
        for layout in layouts:
            priority = 0 if layout == PREFERRED_LAYOUT else -1
            kernel(op, [layout], follows_option=True, priority=priority, **properties)(prepare)
        return prepare

    return register
