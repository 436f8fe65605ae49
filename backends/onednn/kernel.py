"""What the kernels share: registration, and fitting a call to the library's fastest primitive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from opreg import Context, Layout, Spec, register_kernel
from opreg.backends.host.kernel import Call, Chain, Scratch, Step, allocate
from opreg.backends.onednn.library import Refused, Slot, dnnl
from opreg.backends.onednn.memory import Memory
from opreg.backends.onednn.primitive import Primitive, reorder
from opreg.dtypes import INTEGERS
from opreg.layouts import NHWC, as_layout
from opreg.tensors import Transform

Run = Callable[..., np.ndarray]
Prepare = Callable[..., Run]
Describe = Callable[[list[int], dict[int, Memory]], Primitive]

DTYPES = ("float32", "bfloat16")
MODEL_DTYPES = (*DTYPES, "bool", *INTEGERS)  # masks and indices too
ARRANGED = ("NHWC", "nChw8c", "nChw16c")
EVERY_LAYOUT = ("PLAIN", *ARRANGED)
FAST_LAYOUTS = (as_layout("nChw8c"), NHWC)

_FLOAT32 = np.dtype(np.float32)
_MAX_WINDOW_NUMBER = 2**15
_MAX_IMAGE_BYTES = 2**31 - 1


def kernel(
    op: str,
    layouts: Sequence[str],
    dtypes: Sequence[str] = DTYPES,
    *,
    follows_option: bool = False,
    needs_openmp: bool = False,
    **properties: Any,
) -> Callable[[Prepare], Prepare]:
    """Register a preparing function, which declines a call by raising `Refused`.

    With `follows_option`, it takes images only in the layout that the option `layout` forces.
    With `needs_openmp`, it leaves a build with other threads to the library's own kernels.
    """
    supports = (
        partial(_objection, follows_option, needs_openmp)
        if follows_option or needs_openmp
        else None
    )
    return register_kernel(
        op, "onednn", layouts, dtypes, supports=supports, prepares=True, **properties
    )


def _objection(
    follows_option: bool, needs_openmp: bool, /, ctx: Context, *specs: Any, **attrs: Any
) -> str | None:
    if needs_openmp and not dnnl.has_openmp:
        return "needs a build of oneDNN that uses OpenMP"
    forced, out = ctx.options.layout, ctx.outputs[0]
    if follows_option and out.ndim == 4 and forced not in ("auto", out.layout):
        return f"is passed over, since the option `layout` is {forced}"
    return None


class Role(Enum):
    DATA = auto()  # is reordered through another layout or float32 where that is faster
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
    is_part: bool = False  # of the input `name`

    def widens(self, widened: bool) -> bool:
        return self.spec.dtype != _FLOAT32 and (widened or self.role is Role.FLOAT32)

    def memory(self, layout: Layout | None, widened: bool) -> Memory:
        """What to ask a primitive for."""
        spec = self.spec._replace(dtype=_FLOAT32) if self.widens(widened) else self.spec
        if self.role is Role.WEIGHTS:
            return Memory.unarranged(spec)
        # Plain data is a first layer's few colours, and would fill a block with padding.
        if layout and self.role is Role.DATA and not (layout.blocks and spec.layout.is_plain):
            spec = spec.in_layout(layout)
        return Memory.of(spec)

    def repacking(self, needed: Memory, widened: bool) -> Step | None:
        """The way from the array as it is to what the primitive needs."""
        steps, spec = [self.rearrange] if self.rearrange else [], self.spec
        if self.widens(widened):
            steps, spec = [*steps, _widen], spec._replace(dtype=_FLOAT32)
        if (given := Memory.of(spec)) != needed:
            steps.append(reorder(given, needed))
        return Chain(tuple(steps)) if len(steps) > 1 else next(iter(steps), None)

    def repacked(self, repack: Step, ctx: Context, array: np.ndarray) -> np.ndarray:
        if self.is_part:
            return Transform("derive", self.spec, self.spec, self.name).apply(repack, array)
        return ctx.derived(self.name, repack) if self.name else repack(array)


def _widen(array: np.ndarray) -> np.ndarray:
    """On a CPU without bfloat16 the library's own cast is scalar code, far slower than NumPy's."""
    np.copyto(wide := allocate(array.shape, _FLOAT32), array)
    return wide


class PreparedPrimitive:
    """A primitive, with the reorders between the kernel's arrays and what it needs.

    `describe(slots, memories)` creates the primitive, given a descriptor by slot. It is asked for
    the arrays as they lie, then in float32 (most CPUs have no bfloat16), then in each of
    `other_layouts` (nChw16c needs AVX-512), until the library answers with optimised code. With
    `in_float32`, it is never asked for bfloat16.
    """

    def __init__(
        self,
        describe: Describe,
        inputs: Sequence[Operand | None],
        out: Spec,
        other_layouts: Sequence[Layout] = (),
        in_float32: bool = False,
    ) -> None:
        present = [(at, operand) for at, operand in enumerate(inputs) if operand]
        operands = [*(operand for _, operand in present), Operand(Slot.DST, "out", out)]
        self.primitive, memories, widened = _fastest(describe, operands, other_layouts, in_float32)
        for operand in operands:
            if operand.role is Role.WEIGHTS:
                memories[operand.slot] = self.primitive.memory(operand.slot)
        self._inputs = [
            (at, operand, operand.repacking(memories[operand.slot], widened))
            for at, operand in present
        ]
        self._narrows = operands[-1].widens(widened)
        left, wanted = memories[Slot.DST], operands[-1].memory(None, widened)
        self._reorder_back = left != wanted and ((left.nbytes,), reorder(left, wanted).into)

    @property
    def reorders_data(self) -> bool:
        return bool(self._reorder_back or self._narrows)

    def __call__(self, ctx: Context, *arrays: Any) -> np.ndarray:
        return self.into(ctx.output(), ctx, arrays)

    def for_replay(self, ctx: Context, scratch: Scratch, *arrays: Any) -> Call | None:
        return self.bound(ctx.output(), ctx, scratch, arrays) if self.can_bind(ctx) else None

    def can_bind(self, ctx: Context) -> bool:
        repacked = (ctx.inputs[at] for at, _, repack in self._inputs if repack)
        return not self.reorders_data and all(spec.constant for spec in repacked)

    def bound(self, out: np.ndarray, ctx: Context, scratch: Scratch, arrays: Sequence[Any]) -> Call:
        return self.primitive.bound(scratch, *self.buffers(ctx, arrays), out)

    def buffers(self, ctx: Context, arrays: Sequence[Any]) -> list[np.ndarray]:
        """The inputs as the primitive needs them."""
        return [
            operand.repacked(repack, ctx, arrays[at]) if repack else arrays[at]
            for at, operand, repack in self._inputs
        ]

    def into(self, out: np.ndarray, ctx: Context, arrays: Sequence[Any]) -> np.ndarray:
        buffers = self.buffers(ctx, arrays)
        sums = allocate(out.shape, _FLOAT32) if self._narrows else out
        if self._reorder_back:
            size, come_back = self._reorder_back
            self.primitive(*buffers, elsewhere := ctx.empty(size, np.uint8))
            come_back(elsewhere, sums)
        else:
            self.primitive(*buffers, sums)
        if self._narrows:
            np.copyto(out, sums, casting="unsafe")
        return out


def require_modest(images: Sequence[Spec], *numbers: Sequence[int]) -> None:
    """The library's generated code addresses one image, and works out windows, in 32 bits."""
    if max(map(max, numbers)) > _MAX_WINDOW_NUMBER:
        raise Refused(f"takes strides, paddings and windows up to {_MAX_WINDOW_NUMBER}")
    for spec in images:
        if spec.nbytes // spec.shape[0] > _MAX_IMAGE_BYTES:
            raise Refused("takes images below 2 GiB each")


def _fastest(
    describe: Describe,
    operands: Sequence[Operand],
    other_layouts: Sequence[Layout],
    in_float32: bool,
) -> tuple[Primitive, dict[int, Memory], bool]:
    """The first fast primitive, what it was asked for, and whether its operands were widened."""
    is_narrow = any(operand.spec.dtype != _FLOAT32 for operand in operands)
    widenings = (False, True) if is_narrow and not in_float32 else (in_float32,)
    slow, refusals = [], []
    for layout, widened in product((None, *other_layouts), widenings):
        try:
            memories = {operand.slot: operand.memory(layout, widened) for operand in operands}
            primitive = describe(list(memories), memories)
        except Refused as refusal:
            refusals.append(refusal)
            continue
        if primitive.is_fast:
            return primitive, memories, widened
        slow.append((primitive, memories, widened))
    if not slow:
        raise refusals[0]
    return slow[0]
