"""The primitives of the kernel language, as numba extensions that emit LLVM code."""

import operator
from typing import Any

import numpy as np
from llvmlite import ir

from opreg import bfloat16
from opreg.backends.cuda.language.arguments import REGISTERS
from opreg.backends.cuda.language.toolchain import (
    PrimitiveModel,
    as_dtype,
    cgutils,
    cuda,
    extending,
    from_dtype,
    next_of_iterator,
    types,
)
from opreg.dtypes import sum_dtype

Intrinsic = tuple[Any, Any] | None  # a signature, and the function that emits the code

BLOCK, WARP = 256, 32

inline = cuda.jit(device=True, forceinline=True)
intrinsic = extending.intrinsic

_I16, _I32, _I64, _F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
SHARED_SPACE = 3


class Pointer(types.Type):
    """Elements of `dtype` in global memory, shared memory or registers."""

    def __init__(self, dtype: Any, is_global: bool = True, is_narrow: bool = False) -> None:
        self.element, self.is_global, self.is_narrow = np.dtype(dtype), is_global, is_narrow
        self.value = from_dtype(sum_dtype(self.element))
        place = "narrow" if is_narrow else "global" if is_global else "near"
        super().__init__(f"{place}_{self.element.name}")

    @property
    def stored(self) -> Any:
        return types.uint16 if self.element in (np.float16, bfloat16) else self.value

    def read(self, context: Any, builder: ir.IRBuilder, address: Any) -> Any:
        raw = context.unpack_value(builder, self.stored, address)
        if self.element == np.float16:
            return ptx(builder, _F32, "cvt.f32.f16 $0, $1;", "=f,h", raw)
        if self.element == bfloat16:
            return builder.bitcast(builder.shl(builder.zext(raw, _I32), _I32(16)), _F32)
        return raw

    def write(
        self, context: Any, builder: ir.IRBuilder, address: Any, value: Any, kind: Any
    ) -> None:
        """Convert as `ndarray.astype` does."""
        if self.element.kind not in "cb" and isinstance(kind, types.Complex):
            value, kind = builder.extract_value(value, 0), kind.underlying_float
        if self.element.kind == "c" and kind == types.boolean:
            value, kind = builder.zext(value, _I32), types.int32
        if self.element == np.float16 and kind == types.float64:
            value = ptx(builder, _I16, "cvt.rn.f16.f64 $0, $1;", "=h,d", value)
        else:
            value = context.cast(builder, value, kind, self.value)
            if self.element == np.float16:
                value = ptx(builder, _I16, "cvt.rn.f16.f32 $0, $1;", "=h,f", value)
            elif self.element == bfloat16:
                value = _round_to_bfloat16(builder, value)
        context.pack_value(builder, self.stored, value, address)


@extending.register_model(Pointer)
class _PointerModel(PrimitiveModel):
    def __init__(self, manager: Any, pointer: Any) -> None:
        super().__init__(manager, pointer, manager[pointer.stored].get_data_type().as_pointer())


def ptx(builder: ir.IRBuilder, result: Any, text: str, constraints: str, *operands: Any) -> Any:
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    call = builder.asm(kind, text, constraints, operands, side_effect=False)
    call.attributes.add("readnone")
    call.attributes.add("nounwind")
    return call


def _round_to_bfloat16(builder: ir.IRBuilder, value: Any) -> Any:
    """In integers, since the instruction for it needs compute capability 8."""
    word = builder.bitcast(value, _I32)
    is_odd = builder.and_(builder.lshr(word, _I32(16)), _I32(1))
    rounded = builder.add(builder.add(word, _I32(0x7FFF)), is_odd)
    word = builder.select(builder.fcmp_unordered("uno", value, value), _I32(0x7FC00000), rounded)
    return builder.trunc(builder.lshr(word, _I32(16)), _I16)


@extending.type_callable(operator.add)
def _type_add(context: Any) -> Any:
    return lambda pointer, offset: pointer if isinstance(pointer, Pointer) else None


@extending.type_callable(operator.getitem)
def _type_getitem(context: Any) -> Any:
    return lambda pointer, index: pointer.value if isinstance(pointer, Pointer) else None


@extending.type_callable(operator.setitem)
def _type_setitem(context: Any) -> Any:
    return lambda pointer, index, value: types.void if isinstance(pointer, Pointer) else None


@extending.lower_builtin(operator.add, Pointer, types.Integer)
def _address(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
    offset = context.cast(builder, args[1], signature.args[1], types.int64)
    if signature.args[0].is_narrow:
        offset = builder.trunc(offset, _I32)
    return builder.gep(args[0], [offset], inbounds=True)


@extending.lower_builtin(operator.getitem, Pointer, types.Integer)
def _getitem(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
    return signature.args[0].read(context, builder, _address(context, builder, signature, args))


@extending.lower_builtin(operator.setitem, Pointer, types.Integer, types.Any)
def _setitem(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
    pointer, _, kind = signature.args
    pointer.write(context, builder, _address(context, builder, signature, args), args[2], kind)


def if_fixed(count: Any, signature: Any, emit: Any) -> Intrinsic:
    """numba offers plain integer types first, and literal ones once those are refused."""
    return (signature, emit) if isinstance(count, types.IntegerLiteral) else None


def _value_type(example: Any) -> Any:
    return example.value if isinstance(example, Pointer) else types.unliteral(example)


@intrinsic
def like(typing: Any, example: Any, number: Any) -> Intrinsic:
    """`number` in the type of `example`, a value or a pointer. Left alone, numba would widen."""
    kind = _value_type(example)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return context.cast(builder, args[1], number, kind)

    return kind(example, number), emit


@intrinsic
def bits(typing: Any, pointer: Any) -> Intrinsic:
    """The same memory as unsigned integers, through which a NaN keeps its payload."""
    raw = Pointer(f"u{pointer.element.itemsize}", pointer.is_global)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(raw))

    return raw(pointer), emit


@intrinsic
def registers(typing: Any, example: Any) -> Intrinsic:
    """Room for values like `example`. It stays in registers if every index is a constant."""
    near = Pointer(as_dtype(_value_type(example)), is_global=False)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(near)
        room = cgutils.alloca_once(builder, ir.ArrayType(kind.pointee, REGISTERS))
        return builder.bitcast(room, kind)

    return near(example), emit


@intrinsic
def shared(typing: Any, example: Any, count: Any) -> Intrinsic:
    """Shared memory for `count` values like `example`."""
    near = Pointer(as_dtype(_value_type(example)), is_global=False)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(near)
        room = ir.ArrayType(kind.pointee, count.literal_value)
        name = f"shared_{near.element.name}_{count.literal_value}"
        variable = cgutils.add_global_variable(builder.module, room, name, SHARED_SPACE)
        variable.align, variable.initializer, variable.linkage = 16, room(ir.Undefined), "internal"
        return builder.addrspacecast(variable, kind)

    return if_fixed(count, near(example, count), emit)


class _Vector:
    """`count` elements, and the same bytes as the words that one load or store moves."""

    def __init__(self, builder: ir.IRBuilder, pointer: Any, address: Any, count: int) -> None:
        self.size = count * pointer.element.itemsize
        self.word = ir.IntType(8 * min(self.size, 4))
        self.words = 8 * self.size // self.word.width
        self.register, self.letter = (_I32, "r") if self.size > 2 else (_I16, "h")
        self.suffix = f"{f'.v{self.words}' * (self.words > 1)}.b{self.word.width}"
        self.type = ir.VectorType(self.word, self.words) if self.words > 1 else self.word
        room = cgutils.alloca_once(builder, ir.ArrayType(self.word, self.words))
        room.align = 16
        self.each_word = [builder.gep(room, [_I32(0), _I32(at)]) for at in range(self.words)]
        self.elements = builder.bitcast(room, address.type)
        self.memory = builder.bitcast(address, self.type.as_pointer())

    def load(self, builder: ir.IRBuilder) -> Any:
        vector = builder.load(self.memory, align=self.size)
        if self.words == 1:
            return [vector]
        return [builder.extract_element(vector, _I32(at)) for at in range(self.words)]

    def load_if(self, builder: ir.IRBuilder, wanted: Any, blank: Any) -> Any:
        """One predicated load with no branch, so that many can be in flight together."""
        count, register, letter = self.words, self.register, self.letter
        targets = ", ".join(f"${at}" for at in range(count))
        shape = f"{self.suffix} {{{targets}}}"
        text = (
            f"{{ .reg .pred p; setp.ne.b32 p, ${count + 1}, 0; @p ld.global{shape}, [${count}]; }}"
        )
        constraints = ",".join([f"={letter}"] * count + ["l", "r", *map(str, range(count))])
        operands = [builder.ptrtoint(self.memory, _I64), builder.zext(wanted, _I32)]
        operands += [builder.trunc(blank, register)] * count
        if count == 1:
            return [builder.trunc(ptx(builder, register, text, constraints, *operands), self.word)]
        words = ptx(builder, ir.LiteralStructType([_I32] * count), text, constraints, *operands)
        return [builder.extract_value(words, at) for at in range(count)]

    def store_if(self, builder: ir.IRBuilder, wanted: Any) -> None:
        sources = ", ".join(f"${at + 2}" for at in range(self.words))
        store = f"@p st.global{self.suffix} [$0], {{{sources}}};"
        operands = [builder.ptrtoint(self.memory, _I64), builder.zext(wanted, _I32)]
        operands += [builder.zext(builder.load(each), self.register) for each in self.each_word]
        kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        text = f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; {store} }}"
        builder.asm(kind, text, ",".join(["l", "r", *self.letter * self.words]), operands, True)

    def store(self, builder: ir.IRBuilder) -> None:
        words = [builder.load(address) for address in self.each_word]
        vector = self.type(ir.Undefined) if self.words > 1 else words.pop()
        for at, word in enumerate(words):
            vector = builder.insert_element(vector, word, _I32(at))
        builder.store(vector, self.memory, align=self.size)


def _convert(
    context: Any, builder: ir.IRBuilder, target: Any, to: Any, source: Any, start: Any, count: int
) -> None:
    for at in map(_I32, range(count)):
        value = source.read(context, builder, builder.gep(start, [at]))
        target.write(context, builder, builder.gep(to, [at]), value, source.value)


@intrinsic
def fetch(typing: Any, values: Any, source: Any, count: Any, wanted: Any, blank: Any) -> Intrinsic:
    """Read `count` aligned elements of an input or of shared memory, in the fewest accesses.

    Unless `wanted`, an input is not touched, and the values have the bits of `blank`.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        width = min(count.literal_value, 16 // source.element.itemsize)
        for first in map(_I32, range(0, count.literal_value, width)):
            vector = _Vector(builder, source, builder.gep(args[1], [first]), width)
            words = vector.load_if(builder, *args[3:]) if source.is_global else vector.load(builder)
            for word, address in zip(words, vector.each_word, strict=True):
                builder.store(word, address)
            own = builder.gep(args[0], [first])
            _convert(context, builder, values, own, source, vector.elements, width)

    return if_fixed(count, types.void(values, source, count, types.boolean, types.int64), emit)


@intrinsic
def put(typing: Any, target: Any, values: Any, count: Any) -> Intrinsic:
    """Write `count` aligned elements in one access."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        vector = _Vector(builder, target, args[0], count.literal_value)
        _convert(context, builder, target, vector.elements, values, args[1], count.literal_value)
        vector.store(builder)

    return if_fixed(count, types.void(target, values, count), emit)


@intrinsic
def put_if(typing: Any, target: Any, values: Any, count: Any, wanted: Any) -> Intrinsic:
    """`put` to an output, with no branch that would keep other work from going between."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        vector = _Vector(builder, target, args[0], count.literal_value)
        _convert(context, builder, target, vector.elements, values, args[1], count.literal_value)
        vector.store_if(builder, args[3])

    return if_fixed(count, types.void(target, values, count, types.boolean), emit)


@intrinsic
def inside(typing: Any, index: Any, size: Any) -> Intrinsic:
    """`0 <= index < size` in one comparison, along an image's axis: both must fit 32 bits."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return builder.icmp_unsigned("<", *(builder.trunc(arg, _I32) for arg in args))

    return types.boolean(types.int64, types.int64), emit


@intrinsic
def held(typing: Any, number: Any) -> Intrinsic:
    """A number of 32 bits, or a pointer to shared memory, in a register.

    Short of registers, a loop would work it out in each turn.
    """

    def hold(builder: ir.IRBuilder, word: Any) -> Any:
        return builder.asm(ir.FunctionType(_I32, [_I32]), "mov.b32 $0, $1;", "=r,r", [word], True)

    def emit_pointer(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        near = args[0].type.pointee.as_pointer(SHARED_SPACE)
        word = hold(builder, builder.ptrtoint(builder.addrspacecast(args[0], near), _I32))
        return builder.addrspacecast(builder.inttoptr(word, near), args[0].type)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return hold(builder, builder.trunc(args[0], _I32))

    if isinstance(number, Pointer):
        return number(number), emit_pointer
    return types.int32(types.int64), emit


@intrinsic
def quotient(typing: Any, number: Any, by: Any) -> Intrinsic:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        if isinstance(by[0], types.IntegerLiteral):
            return builder.udiv(args[0], _I64(by[0].literal_value))
        _, magic, shift = cgutils.unpack_tuple(builder, args[1])
        twice = builder.shl(args[0], _I64(1))
        if by[0] == types.int32:
            magic = builder.add(builder.lshr(magic, _I64(32)), _I64(1))
            factors = (builder.trunc(each, _I32) for each in (twice, magic))
            high = ptx(builder, _I32, "mul.hi.u32 $0, $1, $2;", "=r,r,r", *factors)
            return builder.zext(builder.lshr(high, shift), _I64)
        return builder.lshr(
            ptx(builder, _I64, "mul.hi.u64 $0, $1, $2;", "=l,l,l", twice, magic), shift
        )

    return types.int64(types.int64, by), emit


class _Loop(types.SimpleIteratorType):
    def __init__(self, is_unrolled: bool) -> None:
        self.is_unrolled = is_unrolled
        super().__init__("unrolled" if is_unrolled else "stepping", types.int64)


@extending.register_model(_Loop)
class _LoopModel(PrimitiveModel):
    def __init__(self, manager: Any, loop: Any) -> None:
        super().__init__(manager, loop, ir.ArrayType(_I64, 3).as_pointer())


def _loop(builder: ir.IRBuilder, *bounds: Any) -> Any:
    state = cgutils.alloca_once(builder, ir.ArrayType(_I64, 3))
    for at, value in enumerate(bounds):
        builder.store(value, builder.gep(state, [_I32(0), _I32(at)]))
    return state


@intrinsic
def unrolled(typing: Any, count: Any) -> Intrinsic:
    """`range(count)` under `#pragma unroll`. The count must follow from `Fixed` values."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return _loop(builder, _I64(0), args[0], _I64(1))

    return _Loop(is_unrolled=True)(types.int64), emit


@intrinsic
def stepping(typing: Any, start: Any, stop: Any, step: Any) -> Intrinsic:
    """`range` for a positive step that is not `Fixed`, by which numba would first divide."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return _loop(builder, *args)

    return _Loop(is_unrolled=False)(*[types.int64] * 3), emit


@extending.lower_builtin("iternext", _Loop)
@next_of_iterator
def _next(context: Any, builder: ir.IRBuilder, signature: Any, args: Any, result: Any) -> None:
    if signature.args[0].is_unrolled:
        _unroll_loop_headed_here(builder)
    counter, end, step = (builder.gep(args[0], [_I32(0), _I32(at)]) for at in range(3))
    index = builder.load(counter)
    builder.store(builder.add(index, builder.load(step), flags=["nsw"]), counter)
    result.set_valid(builder.icmp_signed("<", index, builder.load(end)))
    result.yield_(index)


def _unroll_loop_headed_here(builder: ir.IRBuilder) -> None:
    """LLVM reads the request off the jumps back to a loop's head, which numba has yet to emit."""
    module, plain_branch = builder.module, builder.branch
    # A long loop begins with an EXTENDED_ARG, which gets a block that only jumps on.
    heads = [
        block
        for block in builder.function.blocks
        if block is builder.block
        or (len(block.instructions) == 1 and builder.block in block.instructions[0].operands)
    ]
    request = module.add_metadata(["llvm.loop.unroll.full"])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, request)

    def branch(target: Any) -> Any:
        jump = plain_branch(target)
        if target in heads:
            jump.set_metadata("llvm.loop", loop)
        return jump

    builder.branch = branch


@intrinsic
def _signed(typing: Any, value: Any) -> Intrinsic:
    """numba shuffles no unsigned integers."""
    kind = types.int64 if value == types.uint64 else value
    return kind(value), lambda context, builder, signature, args: args[0]


@inline
def shuffle(value: Any, rank: int, team: int) -> Any:
    """The `value` of the thread that has `rank` in this team, a power of two within a warp."""
    lane = (cuda.laneid & -team) | (rank & (team - 1))
    return like(value, cuda.shfl_sync(0xFFFFFFFF, _signed(value), like(np.int32(0), lane)))


@inline
def sync_warp() -> None:
    cuda.syncwarp(0xFFFFFFFF)


@inline
def sync_block() -> None:
    cuda.syncthreads()


@intrinsic
def sync_cluster(typing: Any) -> Intrinsic:
    """It orders a block's own shared memory alone, since waiting for global memory is slow.

    So a read of another block's is sure to have ended only if its value has been stored in ours.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        fence = "fence.release.sync_restrict::shared::cta.cluster;"
        text = f"{fence} barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
        builder.asm(ir.FunctionType(ir.VoidType(), []), text, "~{memory}", [], True)

    return types.void(), emit


@intrinsic
def in_block(typing: Any, room: Any, block: Any) -> Intrinsic:
    """The same shared memory in a block of this cluster. All its threads must ask together."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        operands = builder.ptrtoint(args[0], _I64), builder.trunc(args[1], _I32)
        address = ptx(builder, _I64, "mapa.u64 $0, $1, $2;", "=l,l,r", *operands)
        return builder.inttoptr(address, args[0].type)

    return room(room, types.int64), emit


@intrinsic
def prefetch(typing: Any, pointer: Any, byte: Any) -> Intrinsic:
    """Into the cache that all processors share, so that a later write is still seen."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        address = builder.add(builder.ptrtoint(args[0], _I64), args[1])
        kind = ir.FunctionType(ir.VoidType(), [_I64])
        builder.asm(kind, "prefetch.global.L2 [$0];", "l", [address], True)

    return types.void(pointer, types.int64), emit


@intrinsic
def take_turn(typing: Any, admits_next: Any) -> Intrinsic:
    """Wait for the kernel before this one, and then perhaps let the next be made ready.

    No load may be `ld.global.nc`, which the assembler would feel free to move ahead of this.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [])
        builder.asm(kind, "griddepcontrol.wait;", "~{memory}", [], True)
        with builder.if_then(args[0]):
            builder.asm(kind, "griddepcontrol.launch_dependents;", "~{memory}", [], True)

    return types.void(types.boolean), emit
