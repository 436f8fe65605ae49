"""Writing a function: its arguments, loops, variables and memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llvmlite import ir

from opreg.codegen import halves, machine
from opreg.codegen.instructions import I8, I32, I64, DType, call, type_of
from opreg.codegen.value import Number, Value
from opreg.dtypes import as_dtype, sum_dtype
from opreg.op.symbolic import BOOL

_ADDRESS, _VOID = I8.as_pointer(), ir.VoidType()
_INT64 = np.dtype(np.int64)
_REGISTERS = {32: "avx", 64: "avx512f"}  # by bytes; a kernel's vector may span several


class Code:
    """A function that does the tasks from `start` to `stop`. It is passed numbers and arrays, each
    in the order in which they are declared. A vector has `lanes` lanes, which may be changed."""

    def __init__(self) -> None:
        signature = ir.FunctionType(_VOID, [I64.as_pointer(), I64, I64, _ADDRESS.as_pointer()])
        function = ir.Function(ir.Module(), signature, "run")
        self._prologue = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._numbers, start, stop, self._arrays = function.args
        self.start, self.stop = (Value(self.builder, raw, _INT64) for raw in (start, stop))
        self.lanes = machine.vector_bytes() // 4
        self.keeps_nans = False  # whether those of 16-bit floats keep every bit, at some cost
        self.number_formats: list[str] = []
        self.array_count, self.takes_more_arrays = 0, False

    def array(self, dtype: Any) -> Pointer:
        """Declare the next array."""
        place = self._prologue.gep(self._arrays, [I64(self.array_count)])
        self.array_count += 1
        return Pointer(self, self._prologue.load(place), as_dtype(dtype))

    def array_at(self, position: Number, dtype: Any) -> Pointer:
        """For a function that takes any number of arrays after those that it declares."""
        self.takes_more_arrays = True
        place = self.builder.gep(self._arrays, [position.raw])
        return Pointer(self, self.builder.load(place), as_dtype(dtype))

    def number(self, dtype: Any = np.int64) -> Number:
        """Declare the next number."""
        dtype = sum_dtype(as_dtype(dtype))
        passed_as = np.dtype({"f": "d", "u": "Q"}.get(dtype.kind, "q"))
        place = self._prologue.gep(self._numbers, [I64(len(self.number_formats))])
        self.number_formats.append(passed_as.char)
        raw = self._prologue.bitcast(self._prologue.load(place), type_of(passed_as))
        return Value(self.builder, raw, passed_as).astype(dtype)

    def numbers(self, count: int) -> list[Number]:
        return [self.number() for _ in range(count)]

    def constant(self, number: Any, dtype: Any = np.int64) -> Number:
        """A scalar of `dtype`. A `Value` is converted."""
        dtype = sum_dtype(as_dtype(dtype))
        is_value = isinstance(number, Value)
        return number.astype(dtype) if is_value else Value.of(self.builder, number, dtype)

    def full(self, number: Any, dtype: Any = np.float32) -> Number:
        return self.constant(number, dtype).broadcast(self.lanes)

    def arange(self, dtype: Any = np.int32) -> Number:
        """The vector 0, 1, 2, ..."""
        dtype = as_dtype(dtype)
        raw = type_of(dtype, self.lanes)(np.arange(self.lanes, dtype=dtype).tolist())
        return Value(self.builder, raw, dtype)

    def first(self, count: Number) -> Number:
        """The mask of the first `count` lanes. Any count will do."""
        return self.arange() < np.clip(self.constant(count), 0, self.lanes).astype(np.int32)

    def variable(self, initial: Number) -> Variable:
        return Variable(self._prologue.alloca(initial.raw.type), initial)

    def stack(self, dtype: Any, count: int) -> Pointer:
        """Uninitialised memory of the running thread. Keep all of it under some 100 KB."""
        place = self._prologue.alloca(I8, I64(count * as_dtype(dtype).itemsize))
        place.align = 64
        return Pointer(self, place, as_dtype(dtype))

    def pointer(self, address: Number, dtype: Any) -> Pointer:
        """The inverse of `Pointer.address`."""
        return Pointer(self, self.builder.inttoptr(address.raw, _ADDRESS), as_dtype(dtype))

    @contextmanager
    def with_lanes(self, lanes: int) -> Iterator[None]:
        """Vectors of several registers interleave their instructions, which hides latency."""
        usual, self.lanes = self.lanes, lanes
        yield
        self.lanes = usual

    def passes(self, size: Number) -> Iterator[tuple[Number, Number, Number]]:
        """The tasks, in groups of `size`: each group's number, and the range that is in it."""
        return self.pieces(self.start, self.stop, size)

    def pieces(self, first: Number, stop: Number, size: Number) -> Iterator[Any]:
        """As `passes`, of any range."""
        for piece in self.range(first.unravel(size)[0], (stop + size - 1).unravel(size)[0]):
            yield piece, np.maximum(first - piece * size, 0), np.minimum(stop - piece * size, size)

    def tasks(self) -> Iterator[Number]:
        return self.range(self.start, self.stop)

    def range(self, start: Number, stop: Number = None, step: Number = 1) -> Iterator[Number]:
        """`for i in code.range(n)` writes a loop, so Python runs its body once. `step` is positive.

        What the body makes is not known after it: keep that in a `variable`.
        """
        start, stop = (0, start) if stop is None else (start, stop)
        builder, counter = self.builder, self.variable(self.constant(start))
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = counter.value
        builder.cbranch((index < stop).raw, body, after)
        builder.position_at_end(body)
        yield index
        counter.value = index + step
        builder.branch(test)
        builder.position_at_end(after)

    def vectors(self, count: Number) -> Iterator[tuple[Number, Number]]:
        """`for at, mask in code.vectors(n)` goes through `n` elements. Python runs the body twice:
        for the loop over whole vectors, where `mask` is None, and for the rest."""
        whole = self.constant(count) & -self.lanes
        for at in self.range(0, whole, self.lanes):
            yield at, None
        with self.when(whole < count):
            yield whole, self.arange() < (count - whole).astype(np.int32)

    @contextmanager
    def when(self, condition: Number, likely: bool | None = None) -> Iterator[None]:
        with self.builder.if_then(condition.raw, likely):
            yield

    def by_now(self, vector: Number) -> Number:
        """`vector`, computed before any later load.

        Left alone, LLVM may load far ahead of a tile's sums, and spill them.
        """
        feature = _REGISTERS.get(vector.lanes * vector.dtype.itemsize)
        if not (feature and machine.has(feature)):
            return vector
        kind = ir.FunctionType(vector.raw.type, [vector.raw.type])
        raw = self.builder.asm(kind, "", "=v,0", [vector.raw], side_effect=True)
        return Value(self.builder, raw, vector.dtype)

    def finish(self) -> str:
        self.builder.ret_void()
        self._prologue.branch(self.builder.function.blocks[1])
        return str(self.builder.module)


class Variable:
    """Its `value` may be set inside a loop or a branch. It keeps its first dtype and lanes."""

    def __init__(self, place: Any, initial: Number) -> None:
        self._place, self._initial = place, initial
        self.value = initial

    @property
    def value(self) -> Number:
        builder = self._initial.builder
        return Value(builder, builder.load(self._place), self._initial.dtype)

    @value.setter
    def value(self, value: Any) -> None:
        like = self._initial
        value = value if isinstance(value, Value) else like.constant(value, like.dtype)
        like.builder.store(value.astype(like.dtype).broadcast(like.lanes).raw, self._place)


@dataclass(frozen=True)
class Pointer:
    """Offsets count elements. Reading widens 16-bit floats, and writing converts to `dtype`.

    Memory is not touched in the lanes where a mask is false; those read as `fill`.
    """

    code: Code
    raw: Any
    dtype: DType

    def __add__(self, offset: Number) -> Pointer:
        builder, size = self.code.builder, self.dtype.itemsize
        if isinstance(offset, Value):
            distance = builder.mul(offset.astype(_INT64).raw, I64(size))
        elif offset:
            distance = I64(int(offset) * size)
        else:
            return self
        return Pointer(self.code, builder.gep(self.raw, [distance]), self.dtype)

    @property
    def address(self) -> Number:
        return Value(self.code.builder, self.code.builder.ptrtoint(self.raw, I64), _INT64)

    def where(self, condition: Number, otherwise: Pointer) -> Pointer:
        return replace(self, raw=self.code.builder.select(condition.raw, self.raw, otherwise.raw))

    def view(self, dtype: Any) -> Pointer:
        return replace(self, dtype=as_dtype(dtype))

    def __getitem__(self, at: Number) -> Number:
        return self._decoded(self.code.builder.load(self._typed(at, 1), align=1))

    def __setitem__(self, at: Number, value: Any) -> None:
        self.code.builder.store(self._encoded(value, 1), self._typed(at, 1), align=1)

    def load(self, at: Number = 0, mask: Number = None, fill: float = 0) -> Number:
        place = self._typed(at, self.code.lanes)
        if mask is None:
            return self._decoded(self.code.builder.load(place, align=1))
        return self._masked_read("load", place, mask, fill)

    def store(self, at: Number, value: Any, mask: Number = None) -> None:
        builder, lanes = self.code.builder, self.code.lanes
        raw, place = self._encoded(value, lanes), self._typed(at, lanes)
        if mask is None:
            builder.store(raw, place, align=1)
        else:
            operands = raw, place, I32(1), mask.broadcast(lanes).raw
            call(builder, "llvm.masked.store", _VOID, operands, raw.type, place.type)

    def gather(self, offsets: Number, mask: Number = None, fill: float = 0) -> Number:
        builder, lanes = self.code.builder, offsets.lanes
        addresses = self.address + offsets.astype(_INT64) * self.dtype.itemsize
        kind = ir.VectorType(type_of(self._stored).as_pointer(), lanes)
        mask = self.code.constant(True, BOOL) if mask is None else mask
        return self._masked_read("gather", builder.inttoptr(addresses.raw, kind), mask, fill)

    def prefetch(self, at: Number = 0) -> None:
        for_reading_into_every_cache = I32(0), I32(3), I32(1)
        operands = (self + at).raw, *for_reading_into_every_cache
        call(self.code.builder, "llvm.prefetch", _VOID, operands, _ADDRESS)

    @property
    def _stored(self) -> DType:
        is_as_bits = self.dtype == BOOL or self.dtype != sum_dtype(self.dtype)
        return np.dtype(f"u{self.dtype.itemsize}") if is_as_bits else self.dtype

    def _typed(self, at: Number, lanes: int) -> Any:
        return self.code.builder.bitcast((self + at).raw, type_of(self._stored, lanes).as_pointer())

    def _masked_read(self, kind: str, place: Any, mask: Number, fill: float) -> Number:
        lanes = self.code.lanes
        filler = self._encoded(fill, lanes)
        operands = place, I32(1), mask.broadcast(lanes).raw, filler
        name, overloads = f"llvm.masked.{kind}", (filler.type, place.type)
        return self._decoded(call(self.code.builder, name, filler.type, operands, *overloads))

    def _decoded(self, raw: Any) -> Number:
        value = Value(self.code.builder, raw, self._stored)
        is_half = self.dtype != sum_dtype(self.dtype)
        return (
            halves.widened(value, self.dtype, self.code.keeps_nans)
            if is_half
            else value.astype(self.dtype)
        )

    def _encoded(self, value: Any, lanes: int) -> Any:
        value = value if isinstance(value, Value) else self.code.constant(value, self.dtype)
        is_half = self.dtype != sum_dtype(self.dtype)
        value = (
            halves.narrowed(value, self.dtype, self.code.keeps_nans)
            if is_half
            else value.astype(self.dtype)
        )
        return value.astype(self._stored).broadcast(lanes).raw
