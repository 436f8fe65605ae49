"""What the kernels share: registration, and fitting a call to the library's fastest primitive."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import wraps
from typing import Any

import numpy as np

from opreg import Context, Layout, Spec, register_kernel
from opreg.backends.onednn.library import Refused, Slot
from opreg.backends.onednn.memory import Memory
from opreg.backends.onednn.primitive import Primitive, reorder
from opreg.layouts import NHWC, as_layout

Run = Callable[..., np.ndarray]
Prepare = Callable[..., Run]
Describe = Callable[[list[int], dict[int, Memory]], Primitive]
Step = Callable[[np.ndarray], np.ndarray]

DTYPES = ("float32", "bfloat16")
ARRANGED = ("NHWC", "nChw8c", "nChw16c")
EVERY_LAYOUT = ("PLAIN", *ARRANGED)
DETOURS = (NHWC, as_layout("nChw8c"))

_FLOAT32 = np.dtype(np.float32)
_MAX_WINDOW_NUMBER = 2**15
_MAX_IMAGE_BYTES = 2**31 - 1


def kernel(
    op: str, layouts: Sequence[str], *, follows_option: bool = False, **properties: Any
) -> Callable[[Prepare], Prepare]:
    """Register a preparing function, which declines a call by raising `Refused`.

    With `follows_option`, it takes images only in the layout that the option `layout` forces.
    """

    def register(prepare: Prepare) -> Prepare:
        @wraps(prepare)
        def supports(ctx: Context, *specs: Any, **attrs: Any) -> str | None:
            forced, out = ctx.options.layout, ctx.outputs[0]
            if follows_option and out.ndim == 4 and forced not in ("auto", out.layout):
                return f"is passed over, since the option `layout` is {forced}"
            try:
                prepare(ctx, *specs, **attrs)  # cheap: nothing is compiled before it runs
            except Refused as reason:
                return str(reason)
            return None

        return register_kernel(
            op, "onednn", layouts, DTYPES, supports=supports, prepares=True, **properties
        )(prepare)

    return register


class Role(Enum):
    DATA = auto()  # takes a detour through another layout or float32 where that is faster
    WEIGHTS = auto()  # packed as the primitive likes
    FLOAT32 = auto()  # always in float32


@dataclass(frozen=True)
class Operand:
    """An array that a primitive reads in `slot`: its bytes, after `rearrange`, are a `spec`.

    `name` is that of the kernel's input, or empty for an array that the kernel made.
    """

    slot: int
    name: str
    spec: Spec
    role: Role = Role.DATA
    rearrange: Step | None = None

    def repacking(self, needed: Memory) -> Step | None:
        given, rearrange = Memory.of(self.spec), self.rearrange
        if given == needed:
            return rearrange
        repack = reorder(given, needed)
        return (lambda array: repack(rearrange(array))) if rearrange else repack

    def memory(self, layout: Layout | None, widened: bool) -> Memory:
        spec = self.spec
        if widened or self.role is Role.FLOAT32:
            spec = spec._replace(dtype=_FLOAT32)
        if self.role is Role.WEIGHTS:
            return Memory.unarranged(spec)
        return Memory.of(spec.in_layout(layout) if layout and self.role is Role.DATA else spec)


class Fitted:
    """A primitive, with the reorders between the kernel's arrays and what it needs.

    `describe(slots, memories)` creates the primitive, given a descriptor by slot. It is asked for
    the arrays as they lie, then in float32 (most CPUs have no bfloat16), then in each of `detours`
    (nChw16c needs AVX-512), until the library answers with optimised code.
    """

    def __init__(
        self,
        describe: Describe,
        inputs: Sequence[Operand | None],
        out: Spec,
        detours: Sequence[Layout] = (),
    ) -> None:
        present = [(at, operand) for at, operand in enumerate(inputs) if operand]
        operands = [*(operand for _, operand in present), Operand(Slot.DST, "out", out)]
        self.primitive = _fastest(_primitives(describe, operands, detours))
        self._inputs = [
            (at, operand.name, operand.repacking(self.primitive.memory(operand.slot)))
            for at, operand in present
        ]
        left, wanted = self.primitive.memory(Slot.DST), Memory.of(out)
        self._detour = left != wanted and (left.nbytes, reorder(left, wanted).into)

    def __call__(self, ctx: Context, *arrays: Any) -> np.ndarray:
        return self.into(ctx.output(), ctx, arrays)

    def into(self, out: np.ndarray, ctx: Context, arrays: Sequence[Any]) -> np.ndarray:
        buffers = []
        for at, name, repack in self._inputs:
            if not repack:
                buffers.append(arrays[at])
            else:
                buffers.append(ctx.derived(name, repack) if name else repack(arrays[at]))
        if not self._detour:
            self.primitive(*buffers, out)
            return out
        size, come_back = self._detour
        self.primitive(*buffers, result := ctx.empty(size, np.uint8))
        come_back(result, out)
        return out


def require_modest(images: Sequence[Spec], *numbers: Sequence[int]) -> None:
    """The library's generated code addresses one image, and works out windows, in 32 bits."""
    if max(map(max, numbers)) > _MAX_WINDOW_NUMBER:
        raise Refused(f"takes strides, paddings and windows up to {_MAX_WINDOW_NUMBER}")
    if any(spec.nbytes // spec.shape[0] > _MAX_IMAGE_BYTES for spec in images):
        raise Refused("takes images below 2 GiB each")


def _primitives(
    describe: Describe, operands: Sequence[Operand], detours: Sequence[Layout]
) -> Iterator[Primitive | Refused]:
    is_narrow = any(operand.spec.dtype != _FLOAT32 for operand in operands)
    slots = [operand.slot for operand in operands]
    for layout in (None, *detours):
        for widened in (False, True) if is_narrow else (False,):
            try:
                yield describe(slots, {o.slot: o.memory(layout, widened) for o in operands})
            except Refused as refusal:
                yield refusal


def _fastest(answers: Iterator[Primitive | Refused]) -> Primitive:
    seen = []
    for answer in answers:
        if isinstance(answer, Primitive) and answer.is_fast:
            return answer
        seen.append(answer)
    for answer in seen:
        if isinstance(answer, Primitive):
            return answer
    raise Refused(str(seen[0]))
