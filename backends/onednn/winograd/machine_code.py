"""Straight-line vector code, compiled by LLVM and run on the library's own threads.

numba would take seconds and 100 MB for this, and its threads would fight those of OpenMP, which
spin for a while after each primitive.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir

from opreg.backends.onednn.library import dnnl, ffi
from opreg.backends.onednn.primitive import Call

_INT, _INT32, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
_MAY_FUSE = ["contract"]


@dataclass(frozen=True)
class Int:
    """An integer, an address or a truth value that is known only when the code runs."""

    builder: ir.IRBuilder
    value: Any

    def __add__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.add(self.value, _raw(other)))

    def __sub__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.sub(self.value, _raw(other)))

    def __mul__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.mul(self.value, _raw(other)))

    def __floordiv__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.udiv(self.value, _raw(other)))

    def __mod__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.urem(self.value, _raw(other)))

    def __and__(self, other: Int) -> Int:
        return Int(self.builder, self.builder.and_(self.value, other.value))

    def is_index_of(self, size: Int) -> Int:
        return Int(self.builder, self.builder.icmp_unsigned("<", self.value, size.value))

    def choose(self, if_true: Int, if_false: Int) -> Int:
        return Int(self.builder, self.builder.select(self.value, if_true.value, if_false.value))


def _raw(number: Int | int) -> Any:
    return number.value if isinstance(number, Int) else _INT(number)


class Code:
    """Writes a function that every thread runs. It takes integers, and works on float32 vectors."""

    def __init__(self, lanes: int, argument_count: int) -> None:
        self._vector = ir.VectorType(_FLOAT, lanes)
        kind = ir.FunctionType(ir.VoidType(), [_INT.as_pointer()])
        function = ir.Function(ir.Module(), kind, "run")
        self._builder = builder = ir.IRBuilder(function.append_basic_block())
        places = (builder.gep(function.args[0], [_INT(at)]) for at in range(argument_count))
        self.arguments = [Int(builder, builder.load(place)) for place in places]

    def splat(self, number: float) -> Any:
        return self._vector([float(number)] * self._vector.count)

    def local(self, vector: Any) -> Int:
        """The address of a copy of `vector` on the stack. Call it outside any loop."""
        self._builder.store(vector, place := self._builder.alloca(self._vector))
        return Int(self._builder, self._builder.ptrtoint(place, _INT))

    def load(self, address: Int) -> Any:
        return self._builder.load(self._pointer(address), align=4)

    def store(self, address: Int, vector: Any) -> None:
        self._builder.store(vector, self._pointer(address), align=4)

    def combine(self, factors: Sequence[float], vectors: Sequence[Any]) -> Any:
        """The sum of `factor * vector`, with no work spent on a factor of 0 or 1."""
        builder, total = self._builder, None
        terms = [pair for pair in zip(factors, vectors, strict=True) if pair[0]]
        for factor, vector in sorted(terms, key=lambda term: term[0] != 1):
            if factor != 1:
                vector = builder.fmul(vector, self.splat(factor), flags=_MAY_FUSE)
            total = vector if total is None else builder.fadd(total, vector, flags=_MAY_FUSE)
        return total

    def add(self, *vectors: Any) -> Any:
        return self.combine([1] * len(vectors), vectors)

    def relu(self, vector: Any) -> Any:
        is_positive = self._builder.fcmp_ordered(">", vector, zero := self.splat(0))
        return self._builder.select(is_positive, vector, zero)

    @contextmanager
    def if_not_finite(self, vector: Any) -> Iterator[None]:
        builder, mask = self._builder, ir.IntType(self._vector.count)
        difference = builder.fsub(vector, vector)
        lanes = builder.bitcast(builder.fcmp_unordered("!=", difference, self.splat(0)), mask)
        with builder.if_then(builder.icmp_unsigned("!=", lanes, mask(0)), likely=False):
            yield

    @contextmanager
    def loop(self, start: Int | int, stop: Int) -> Iterator[Int]:
        builder, before = self._builder, self._builder.block
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = builder.phi(_INT)
        index.add_incoming(_raw(start), before)
        builder.cbranch(builder.icmp_signed("<", index, stop.value), body, after)
        builder.position_at_end(body)
        yield Int(builder, index)
        index.add_incoming(builder.add(index, _INT(1)), builder.block)
        builder.branch(test)
        builder.position_at_end(after)

    @contextmanager
    def shared_loop(self, count: Int) -> Iterator[Int]:
        """A loop of which each thread takes an equal stretch."""
        thread, threads = map(self._ask, ("omp_get_thread_num", "omp_get_num_threads"))
        with self.loop(count * thread // threads, count * (thread + 1) // threads) as index:
            yield index

    def compile(self) -> Callable[..., Call]:
        """A function that takes the arguments, and returns a call with them."""
        self._builder.ret_void()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
        )
        module = llvm.parse_assembly(str(self._builder.module))
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        return _Compiled(engine)

    def _pointer(self, address: Int) -> Any:
        return self._builder.inttoptr(address.value, self._vector.as_pointer())

    def _ask(self, function: str) -> Int:
        builder, address = self._builder, int(ffi.cast("intptr_t", getattr(dnnl.c, function)))
        callee = builder.inttoptr(_INT(address), ir.FunctionType(_INT32, []).as_pointer())
        return Int(builder, builder.zext(builder.call(callee, []), _INT))


class _Compiled:
    def __init__(self, engine: Any) -> None:
        self._engine = engine  # it owns the code
        self._entry = ffi.cast("void *", engine.get_function_address("run"))

    def __call__(self, *arguments: int) -> Call:
        return partial(dnnl.c.GOMP_parallel, self._entry, ffi.new("int64_t[]", arguments), 0, 0)
