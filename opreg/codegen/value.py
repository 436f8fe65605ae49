"""Numbers and vectors that are known only when the code runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from opreg.codegen import halves, machine
from opreg.codegen.formulas import formula_for
from opreg.codegen.instructions import I32, DType, call, conversion, frozen, instruction, type_of
from opreg.dtypes import as_dtype, sum_dtype
from opreg.op.symbolic import BOOL, Symbolic

_BEYOND_FORMULAS = {"left_shift", "right_shift", "fma"}
_FREQUENT = {"add", "subtract", "multiply", "fma"}

Number = Any  # a `Value`; the annotations of NumPy do not know that its functions take one


class Value(Symbolic):
    """A scalar or a vector. It takes the operators and NumPy functions that a formula may use, and
    shifts. A scalar broadcasts against a vector. 16-bit floats are held in float32."""

    def __init__(self, builder: Any, raw: Any, dtype: DType) -> None:
        self.builder, self.raw, self.dtype = builder, raw, dtype
        self.lanes: int = getattr(raw.type, "count", 1)

    @classmethod
    def of(cls, builder: Any, number: Any, dtype: DType) -> Number:
        if (
            type(number) is int
            and dtype.kind == "i"
            and abs(number) < 2 ** (8 * dtype.itemsize - 1)
        ):
            return cls(builder, type_of(dtype)(number), dtype)
        with np.errstate(over="ignore"):
            return cls(builder, type_of(dtype)(dtype.type(number).item()), dtype)

    def constant(self, value: Any, dtype: DType) -> Number:
        return Value.of(self.builder, value, dtype)

    def apply(self, name: str, *operands: Any) -> Any:
        # Every process writes its loops anew, and these are most of what they consist of.
        is_frequent = name in _FREQUENT and self.dtype.kind in "if"
        if is_frequent and all(type(x) is int or _has_dtype(x, self.dtype) for x in operands):
            alike = [self.constant(x, self.dtype) if type(x) is int else x for x in operands]
            return self.instruction(name, alike, self.dtype)
        if name not in _BEYOND_FORMULAS:
            return super().apply(name, *operands)
        alike = self._alike(operands)
        return self.emit(name, alike, alike[0].dtype)

    def emit(self, primitive: str, operands: Sequence[Value], dtype: DType) -> Number:
        if formula := formula_for(primitive, operands[-1].dtype):
            return formula(*operands)
        return self.instruction(primitive, operands, dtype)

    def instruction(self, primitive: str, operands: Sequence[Value], dtype: DType) -> Number:
        lanes = max(operand.lanes for operand in operands)
        raws = [operand.broadcast(lanes).raw for operand in operands]
        return self._new(instruction(self.builder, primitive, operands[-1].dtype, raws), dtype)

    def astype(self, dtype: Any) -> Number:
        """As NumPy's. A float that an integer type cannot hold becomes some number of that type."""
        dtype = as_dtype(dtype)
        if dtype == self.dtype:
            return self
        if dtype != sum_dtype(dtype):
            return halves.widened(halves.narrowed(self, dtype), dtype)
        if dtype == BOOL:
            return self != 0
        if self.dtype.kind != "f" or dtype.kind == "f":
            return self.converted(dtype)
        if dtype == np.uint64:
            high = (self - 2.0**64).astype(np.int64)
            return self.apply("where", self < 2.0**63, self.astype(np.int64), high).view(dtype)
        if dtype.itemsize == 1:  # out of range, LLVM leaves the result undefined until it is frozen
            whole = self.converted(np.dtype(np.int32))
            return whole._new(frozen(self.builder, whole.raw)).astype(dtype)
        wide = np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
        limit = 2.0 ** (8 * wide.itemsize - 1)
        return self.apply("where", abs(self) < limit, self, -limit).converted(wide).astype(dtype)

    def converted(self, dtype: DType) -> Number:
        return self._new(conversion(self.builder, self.raw, self.dtype, dtype, self.lanes), dtype)

    def view(self, dtype: Any) -> Number:
        """The same bits. A dtype of another size gives another number of lanes."""
        dtype = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self._new(self.builder.bitcast(self.raw, type_of(dtype, lanes)), dtype)

    def broadcast(self, lanes: int) -> Number:
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"expected a scalar or {lanes} lanes, got {self.lanes}")
        kind = type_of(self.dtype, lanes)
        if isinstance(self.raw, ir.Constant):
            return self._new(kind([self.raw] * lanes))
        first = self.builder.insert_element(kind(ir.Undefined), self.raw, I32(0))
        return self._new(first).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Number:
        """Those lanes of this vector, followed by `other`."""
        if len(lanes) == 1:
            return self[lanes[0]]
        second = self if other is None else other
        order = ir.VectorType(I32, len(lanes))(list(lanes))
        return self._new(self.builder.shuffle_vector(self.raw, second.raw, order))

    def __getitem__(self, lane: int | Value) -> Number:
        at = lane.raw if isinstance(lane, Value) else I32(range(self.lanes)[lane])
        return self._new(self.builder.extract_element(self.raw, at))

    def fma(self, factor: Any, addend: Any) -> Number:
        """`self * factor + addend` of floats. Written so, it is fused only where LLVM sees fit."""
        return self.apply("fma", self, factor, addend)

    def ldexp(self, exponent: Value) -> Number:
        """`self * 2**exponent`, for a whole float of at most twice the dtype's largest exponent."""
        size = self.lanes * self.dtype.itemsize
        if size > 64 and self.lanes.bit_count() == 1 and machine.has("avx512f"):
            low, high = map(Value.ldexp, self._halves(), exponent._halves())
            return low.shuffle(range(self.lanes), high)
        if size == 64 and machine.has("avx512f"):
            name = f"llvm.x86.avx512.mask.scalef.p{'s' if self.lanes == 16 else 'd'}.512"
            every_lane, usual_rounding = ir.IntType(self.lanes)(-1), I32(4)
            operands = self.raw, exponent.raw, self.raw, every_lane, usual_rounding
            return self._new(call(self.builder, name, self.raw.type, operands))
        info = np.finfo(self.dtype)
        digits, bias = int(info.nmant), int(info.maxexp) - 1
        biased = (exponent + (2.0**digits + 2 * bias)).view(f"u{info.bits // 8}")  # in its low bits
        half = biased >> 1 << digits  # two factors reach infinity and the subnormals
        return self * half.view(self.dtype) * ((biased << digits) - half).view(self.dtype)

    def reduce(self, function: Callable[[Any, Any], Any]) -> Number:
        """Combine the lanes pairwise into a scalar."""
        return self if self.lanes == 1 else function(*self._halves()).reduce(function)

    def _halves(self) -> tuple[Value, Value]:
        middle = self.lanes // 2
        return self.shuffle(range(middle)), self.shuffle(range(middle, self.lanes))

    def sum(self) -> Number:
        return self.reduce(np.add)

    def max(self) -> Number:
        return self.reduce(np.maximum)

    def min(self) -> Number:
        return self.reduce(np.minimum)

    def any(self) -> Number:
        bits = self.builder.bitcast(self.astype(BOOL).raw, ir.IntType(self.lanes))
        return self._new(self.builder.icmp_unsigned("!=", bits, bits.type(0)), BOOL)

    def unless(self, condition: Value, compute: Callable[[], Any]) -> Number:
        """`np.where(condition, compute(), self)`, computed only if some lane needs it."""
        builder, is_needed = self.builder, condition.any()
        before = builder.block
        with builder.if_then(is_needed.raw):
            other, after = self.apply("where", condition, compute(), self), builder.block
        result = builder.phi(self.raw.type)
        result.add_incoming(self.raw, before)
        result.add_incoming(other.raw, after)
        return self._new(result)

    def is_index_of(self, size: Any) -> Number:
        """`0 <= self < size`, in one comparison."""
        index, size = (x.view(f"u{x.dtype.itemsize}") for x in self._alike([self, size]))
        return index < size

    def unravel(self, *sizes: Any) -> list[Number]:
        """As `np.unravel_index` in the shape `(any, *sizes)`, where no size is 0.

        `//` and `%` are NumPy's too, and slower, since they allow for negative numbers.
        """
        if not sizes:
            return [self]
        index, size = self._alike([self, sizes[-1]])
        outer = self.instruction("udiv", [index, size], index.dtype)
        return [*outer.unravel(*sizes[:-1]), index - outer * size]

    def __bool__(self) -> bool:
        raise TypeError("Python cannot branch on a value; use np.where or `with code.when(...)`")

    def _new(self, raw: Any, dtype: DType | None = None) -> Number:
        return Value(self.builder, raw, self.dtype if dtype is None else dtype)


def _has_dtype(x: Any, dtype: DType) -> bool:
    return type(x) is Value and x.dtype == dtype
