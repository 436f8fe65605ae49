"""Products of narrow integers, summed into the lanes of an int32 vector."""

import numpy as np

from opreg.codegen import machine
from opreg.codegen.instructions import call, type_of
from opreg.codegen.value import Number, Value

_INT16 = np.dtype(np.int16)

# By the lanes of the sums, a feature and its instruction.
_OF_PAIRS = {
    4: ("sse2", "sse2.pmadd.wd"),
    8: ("avx2", "avx2.pmadd.wd"),
    16: ("avx512bw", "avx512.pmaddw.d.512"),
}
_OF_BYTES = {8: ("avxvnni", "avx512.vpdpbusd.256"), 16: ("avx512vnni", "avx512.vpdpbusd.512")}
_OF_BYTE_PAIRS = {8: ("avx2", "avx2.pmadd.ub.sw"), 16: ("avx512bw", "avx512.pmaddubs.w.512")}


def has_byte_dots() -> bool:
    """Whether `dot` of bytes is one instruction, as it is with VNNI."""
    return bool(_instruction(_OF_BYTES, machine.vector_bytes() // 4))


def has_saturating_dots() -> bool:
    """Whether `saturating_dot` is faster than `dot` of bytes."""
    return not has_byte_dots() and bool(_instruction(_OF_BYTE_PAIRS, machine.vector_bytes() // 4))


def saturating_dot(x: Number, y: Number, sums: Number) -> Number:
    """`dot` of uint8 and int8, which is right only where each pair in `y` adds up to within 128."""
    if not (name := _instruction(_OF_BYTE_PAIRS, sums.lanes)):
        return dot(x, y, sums)
    kind = type_of(_INT16, x.lanes // 2)
    pairs = Value(sums.builder, call(sums.builder, name, kind, [x.raw, y.raw]), _INT16)
    return dot(pairs, pairs.constant(1, _INT16).broadcast(pairs.lanes), sums)


def dot(x: Number, y: Number, sums: Number) -> Number:
    """`sums` plus the products of the elements that share the bits of each lane, exactly.

    `x` and `y` are both int16, or they are uint8 and int8.
    """
    builder, kind, count = sums.builder, sums.raw.type, x.lanes // sums.lanes
    if count == 2 and (name := _instruction(_OF_PAIRS, sums.lanes)):
        return sums + Value(builder, call(builder, name, kind, [x.raw, y.raw]), sums.dtype)
    if count == 4 and (name := _instruction(_OF_BYTES, sums.lanes)):
        operands = [each.view(np.int32).raw for each in (sums, x, y)]
        return Value(builder, call(builder, name, kind, operands), sums.dtype)
    products = x.astype(np.int32) * y.astype(np.int32)
    return sum((products.shuffle(range(at, x.lanes, count)) for at in range(count)), sums)


def _instruction(table: dict[int, tuple[str, str]], lanes: int) -> str | None:
    feature, name = table.get(lanes, (None, None))
    return f"llvm.x86.{name}" if feature and machine.has(feature) else None
