"""Pointers and vectors for compiled loops.

A vector is a cache line of numbers, which LLVM maps to whatever registers the CPU has. It takes
Python's arithmetic and comparisons, with a scalar on either side standing for every lane. Nothing
here checks bounds, and a negative index does not wrap around.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from opreg.backends.cpu.jit import inline
from opreg.backends.cpu.numba_internals import cgutils

Pointer = Any
Vector = Any

TILE = 8  # the side of the square that `transpose_tile` moves

_INT32 = ir.IntType(32)


def lanes_of(dtype: np.dtype[Any]) -> int:
    return min(64 // dtype.itemsize, 16)


class _VectorType(types.Type):
    def __init__(self, dtype: Any, lanes: int | None = None) -> None:
        self.dtype, self.lanes = dtype, lanes or lanes_of(np.dtype(dtype.name))
        super().__init__(f"opreg.Vector({dtype}, {self.lanes})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _vector_like(like: Any) -> _VectorType:
    return like if isinstance(like, _VectorType) else _VectorType(like.dtype)


def _shuffle(builder: Any, first: Any, second: Any, picks: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(picks))(list(picks)))


def _broadcast(context: Any, builder: Any, value: Any, given: Any, vector: _VectorType) -> Any:
    if isinstance(given, _VectorType):
        return value
    blank = context.get_value_type(vector)(ir.Undefined)
    scalar = context.cast(builder, value, given, vector.dtype)
    one = builder.insert_element(blank, scalar, _INT32(0))
    return _shuffle(builder, one, blank, [0] * vector.lanes)


def _call_llvm(builder: Any, name: str, overloads: Sequence[Any], result: Any, *args: Any) -> Any:
    def mangled(kind: Any) -> str:
        if isinstance(kind, ir.VectorType):
            return f"v{kind.count}{kind.element.intrinsic_name}"
        return "p0" if isinstance(kind, ir.PointerType) else kind.intrinsic_name

    full_name = ".".join(("llvm", name, *map(mangled, overloads)))
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, full_name), args)


def _pointing_at(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.bitcast(pointer, kind.as_pointer())


# Addresses


@intrinsic
def at(typing: Any, base: Any, *indices: Any) -> Any:
    """The address of `base[indices]`, for a C-contiguous array or a pointer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, args[1]), signature.args[1], strict=True)
        offsets = [context.cast(builder, value, kind, types.intp) for value, kind in given]
        if isinstance(base, types.CPointer):
            return builder.gep(args[0], offsets)
        array = context.make_array(base)(context, builder, args[0])
        offsets += [cgutils.intp_t(0)] * (base.ndim - len(offsets))
        return cgutils.get_item_pointer(context, builder, base, array, offsets)

    return types.CPointer(base.dtype)(base, types.StarArgTuple.from_types(indices)), emit


@intrinsic
def lane_buffer(typing: Any, like: Any) -> Any:
    """Room on the stack for one vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        slot = cgutils.alloca_once(builder, context.get_value_type(_VectorType(like.dtype)))
        return builder.bitcast(slot, context.get_value_type(signature.return_type))

    return types.CPointer(like.dtype)(like), emit


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Ask for a cache line, where the pattern is one that the CPU would not guess."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.bitcast(args[0], cgutils.voidptr_t)
        reading, second_level, data = _INT32(0), _INT32(2), _INT32(1)
        operands = (pointer, reading, second_level, data)
        _call_llvm(builder, "prefetch", [pointer.type], ir.VoidType(), *operands)

    return types.void(address), emit


@intrinsic
def call_generated(typing: Any, addresses: Any, start: Any, stop: Any) -> Any:
    """Do some tasks of a launch, given its `by_address`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        entry, numbers, arrays = cgutils.unpack_tuple(builder, args[0])
        kind = ir.FunctionType(ir.VoidType(), [entry.type] * 4).as_pointer()
        builder.call(builder.inttoptr(entry, kind), (numbers, args[1], args[2], arrays))

    return types.void(addresses, types.int64, types.int64), emit


# Making vectors


@intrinsic
def lanes(typing: Any, like: Any) -> Any:
    """The length of a vector of the elements of `like`: an array, a pointer or a vector."""
    return types.intp(like), lambda *_: cgutils.intp_t(_vector_like(like).lanes)


@intrinsic
def full(typing: Any, like: Any, value: Any) -> Any:
    vector = _vector_like(like)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _broadcast(context, builder, args[1], value, vector)

    return vector(like, value), emit


@intrinsic
def lane_numbers(typing: Any, like: Any) -> Any:
    """0, 1, 2... in int32, with as many lanes as a vector of the elements of `like`."""
    vector = _VectorType(types.int32, _vector_like(like).lanes)
    return vector(like), lambda *_: ir.VectorType(_INT32, vector.lanes)(list(range(vector.lanes)))


# Loads and stores


def _loading(vector: _VectorType) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(vector)
        return builder.load(_pointing_at(builder, args[-1], kind), align=1, typ=kind)

    return emit


@intrinsic
def load(typing: Any, source: Any) -> Any:
    vector = _VectorType(source.dtype)
    return vector(source), _loading(vector)


@intrinsic
def _load_like(typing: Any, like: Any, source: Any) -> Any:
    vector = _VectorType(source.dtype, _vector_like(like).lanes)
    return vector(like, source), _loading(vector)


@intrinsic
def store(typing: Any, target: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], _pointing_at(builder, args[0], args[1].type), align=1)

    return types.void(target, vector), emit


@intrinsic
def load_where(typing: Any, mask: Any, source: Any, otherwise: Any) -> Any:
    """Memory under a false lane is not touched, so it need not exist."""
    vector = _VectorType(source.dtype, mask.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fill = _broadcast(context, builder, args[2], otherwise, vector)
        pointer = _pointing_at(builder, args[1], fill.type)
        operands = (pointer, _INT32(1), args[0], fill)
        return _call_llvm(builder, "masked.load", [fill.type, pointer.type], fill.type, *operands)

    return vector(mask, source, otherwise), emit


@intrinsic
def store_where(typing: Any, mask: Any, target: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _pointing_at(builder, args[1], args[2].type)
        operands = (args[2], pointer, _INT32(1), args[0])
        _call_llvm(builder, "masked.store", [args[2].type, pointer.type], ir.VoidType(), *operands)

    return types.void(mask, target, vector), emit


@inline
def load_first_like(like: Any, source: Pointer, count: int) -> Vector:
    """Up to `count` elements, then zeros, in as many lanes as `like` has."""
    if count >= lanes(like):
        return _load_like(like, source)
    return load_where(lane_numbers(like) < count, source, 0)


@inline
def load_first(source: Pointer, count: int) -> Vector:
    return load_first_like(source, source, count)


@inline
def store_first(target: Pointer, vector: Vector, count: int) -> None:
    if count >= lanes(vector):
        store(target, vector)
    else:
        store_where(lane_numbers(vector) < count, target, vector)


@inline
def fill(target: Pointer, value: float, count: int) -> None:
    for index in range(0, count, lanes(target)):
        store_first(at(target, index), full(target, value), count - index)


# Moving lanes


def permutation(source_of: Callable[[int, int], int]) -> Any:
    """A function of a vector, whose result takes each lane from `source_of(lane, lanes)`."""

    @intrinsic
    def permute(typing: Any, vector: Any) -> Any:
        picks = [source_of(lane, vector.lanes) for lane in range(vector.lanes)]

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _shuffle(builder, args[0], args[0], picks)

        return vector(vector), emit

    return permute


@intrinsic
def even_lanes(typing: Any, low: Any, high: Any) -> Any:
    """Every other lane of two vectors laid end to end."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _shuffle(builder, args[0], args[1], range(0, 2 * low.lanes, 2))

    return low(low, high), emit


@intrinsic
def interleave(typing: Any, evens: Any, odds: Any) -> Any:
    """Two vectors that, laid end to end, take a lane from `evens` and from `odds` in turn."""
    count = evens.lanes
    picks = [lane // 2 + lane % 2 * count for lane in range(2 * count)]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves = [
            _shuffle(builder, args[0], args[1], half) for half in (picks[:count], picks[count:])
        ]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(evens, 2)(evens, odds), emit


@intrinsic
def transpose_tile(typing: Any, source: Any, source_pitch: Any, target: Any, pitch: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = context.get_value_type(_VectorType(source.dtype, TILE))

        def row(base: Any, step: Any, number: int) -> Any:
            offset = builder.mul(step, step.type(number))
            return _pointing_at(builder, builder.gep(base, [offset]), kind)

        rows = [builder.load(row(args[0], args[1], i), align=1, typ=kind) for i in range(TILE)]
        for bit in (4, 2, 1):  # swap this bit of the row's number with that of the lane's
            low = [TILE + lane - bit if lane & bit else lane for lane in range(TILE)]
            high = [pick + bit for pick in low]
            rows = [
                _shuffle(builder, rows[i & ~bit], rows[i | bit], high if i & bit else low)
                for i in range(TILE)
            ]
        for i, value in enumerate(rows):
            builder.store(value, row(args[2], args[3], i), align=1)

    return types.void(source, types.intp, target, types.intp), emit


# Arithmetic


def _lanewise(function: Any, arity: int, emit: Callable[..., Any], compares: bool = False) -> None:
    """Teach numba `function` of operands of which one at least is a vector."""

    def vector_among(kinds: Sequence[Any]) -> Any:
        return next((kind for kind in kinds if isinstance(kind, _VectorType)), None)

    def result(*kinds: Any) -> Any:
        vector = vector_among(kinds)
        return _VectorType(types.boolean, vector.lanes) if vector and compares else vector

    typers = (lambda a: result(a), lambda a, b: result(a, b), lambda a, b, c: result(a, b, c))
    type_callable(function)(lambda context: typers[arity - 1])

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = vector_among(signature.args)
        pairs = zip(args, signature.args, strict=True)
        operands = [_broadcast(context, builder, value, kind, vector) for value, kind in pairs]
        return emit(builder, isinstance(vector.dtype, types.Float), *operands)

    for scalars in range(arity):
        kinds = [*[types.Number] * scalars, _VectorType, *[types.Any] * (arity - scalars - 1)]
        lower_builtin(function, *kinds)(lower)


def _instruction(for_floats: str, for_integers: str) -> Callable[..., Any]:
    return lambda builder, real, a, b: getattr(builder, for_floats if real else for_integers)(a, b)


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, real, a, b: (builder.fcmp_ordered if real else builder.icmp_signed)(
        symbol, a, b
    )


def _llvm_function(name: str) -> Callable[..., Any]:
    return lambda builder, _, *args: _call_llvm(builder, name, [args[0].type], args[0].type, *args)


def multiply_add(a: Vector, b: Vector, c: Vector) -> Vector:
    """`a * b + c`, rounded once where the CPU can."""


def below(index: Vector, limit: int) -> Vector:
    """`0 <= index < limit` as one comparison, which makes a cheaper mask than two."""


_lanewise(below, 2, lambda builder, _, a, b: builder.icmp_unsigned("<", a, b), compares=True)
_lanewise(operator.add, 2, _instruction("fadd", "add"))
_lanewise(operator.sub, 2, _instruction("fsub", "sub"))
_lanewise(operator.mul, 2, _instruction("fmul", "mul"))
_lanewise(operator.truediv, 2, _instruction("fdiv", "sdiv"))
_lanewise(operator.and_, 2, _instruction("and_", "and_"))
_lanewise(operator.eq, 2, _comparison("=="), compares=True)
_lanewise(operator.lt, 2, _comparison("<"), compares=True)
_lanewise(operator.gt, 2, _comparison(">"), compares=True)
_lanewise(operator.ge, 2, _comparison(">="), compares=True)
_lanewise(abs, 1, _llvm_function("fabs"))
_lanewise(multiply_add, 3, _llvm_function("fmuladd"))


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    vector = chosen if isinstance(chosen, _VectorType) else otherwise

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = _broadcast(context, builder, args[1], chosen, vector)
        second = _broadcast(context, builder, args[2], otherwise, vector)
        return builder.select(args[0], first, second)

    return vector(mask, chosen, otherwise), emit


@intrinsic
def any_lane(typing: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call_llvm(builder, "vector.reduce.or", [args[0].type], ir.IntType(1), args[0])

    return types.boolean(mask), emit
