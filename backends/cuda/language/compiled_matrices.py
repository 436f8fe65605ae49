"""The primitives that feed and drive tensor cores, which need compute capability 8.

A fragment is a warp's share of a matrix of 16-bit floats, two to a word. Of each 8 by 8 block,
lane `4 * g + t` holds the columns `2 * t` and `2 * t + 1` of row `g`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from opreg import bfloat16
from opreg.backends.cuda.language.compiled import (
    SHARED_SPACE,
    Intrinsic,
    Pointer,
    if_fixed,
    intrinsic,
    ptx,
)
from opreg.backends.cuda.language.toolchain import cgutils, types

_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()


def _ordered(
    builder: ir.IRBuilder, text: str, constraints: Sequence[str], *operands: Any, result: Any = None
) -> Any:
    """An instruction that keeps its place among the accesses to memory."""
    kind = ir.FunctionType(result or ir.VoidType(), [operand.type for operand in operands])
    return builder.asm(kind, text, ",".join([*constraints, "~{memory}"]), operands, True)


def _in_shared(builder: ir.IRBuilder, address: Any) -> Any:
    own = builder.addrspacecast(address, address.type.pointee.as_pointer(SHARED_SPACE))
    return builder.ptrtoint(own, _I32)


def _each(builder: ir.IRBuilder, pointer: Any, count: int) -> list[Any]:
    return [builder.gep(pointer, [_I32(at)]) for at in range(count)]


def _store_all(builder: ir.IRBuilder, results: Any, pointer: Any) -> None:
    for at, address in enumerate(_each(builder, pointer, len(results.type))):
        builder.store(builder.extract_value(results, at), address)


def _name(example: Any) -> str:
    return "bf16" if example.element == bfloat16 else "f16"


@intrinsic
def stages(typing: Any, example: Any) -> Intrinsic:
    """The shared memory that the launch asked for, as elements that are stored like `example`'s."""
    near = Pointer(example.element, is_global=False)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        room = ir.ArrayType(ir.IntType(8), 0)
        if (variable := builder.module.globals.get("stages")) is None:
            variable = cgutils.add_global_variable(builder.module, room, "stages", SHARED_SPACE)
            variable.align, variable.linkage = 1024, "external"
        return builder.addrspacecast(variable, context.get_value_type(near))

    return near(example), emit


@intrinsic
def start_copy(typing: Any, stage: Any, source: Any, count: Any, wanted: Any) -> Intrinsic:
    """Begin to copy 2, 4 or 8 elements of an input to shared memory, or zeros unless `wanted`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        size = count.literal_value * source.element.itemsize
        read = builder.select(args[3], _I32(size), _I32(0))
        operands = _in_shared(builder, args[0]), builder.ptrtoint(args[1], _I64), read
        level = "cg" if size == 16 else "ca"
        text = f"cp.async.{level}.shared.global.L2::128B [$0], [$1], {size}, $2;"
        _ordered(builder, text, "rlr", *operands)

    return if_fixed(count, types.void(stage, source, count, types.boolean), emit)


@intrinsic
def commit_copies(typing: Any) -> Intrinsic:
    """Make one group of the copies that this thread began since the last."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        _ordered(builder, "cp.async.commit_group;", "")

    return types.void(), emit


@intrinsic
def await_copies(typing: Any, pending: Any) -> Intrinsic:
    """Wait for all of this thread's groups but the latest `pending`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        _ordered(builder, f"cp.async.wait_group {pending.literal_value};", "")

    return if_fixed(pending, types.void(pending), emit)


def _loader(modifier: str) -> Any:
    text = f"ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {{$0, $1, $2, $3}}, [$4];"

    def load(typing: Any, words: Any, row: Any) -> Intrinsic:
        """Four blocks from shared memory. Lane `8 * b + r` points at row `r` of block `b`."""

        def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
            four, address = ir.LiteralStructType([_I32] * 4), _in_shared(builder, args[1])
            loaded = _ordered(builder, text, ["=r"] * 4 + ["r"], address, result=four)
            _store_all(builder, loaded, args[0])

        return types.void(words, row), emit

    return intrinsic(load)


load_blocks, load_transposed_blocks = _loader(""), _loader(".trans")


def _multiplier(depth: int, registers: str) -> Any:
    def multiply(typing: Any, totals: Any, left: Any, right: Any, example: Any) -> Intrinsic:
        """A warp's `totals += left @ right.T`, of 16 and 8 rows of elements like `example`'s.

        The blocks of `left` go down first. `totals` is the upper block and then the lower.
        """
        kind = _name(example)
        text = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32 {registers};"

        def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
            places = _each(builder, args[1], depth // 4) + _each(builder, args[2], depth // 8)
            operands = list(map(builder.load, places + _each(builder, args[0], 4)))
            form = ir.FunctionType(ir.LiteralStructType([_F32] * 4), [x.type for x in operands])
            constraints = ",".join(["=f"] * 4 + ["r"] * len(places) + ["f"] * 4)
            _store_all(builder, builder.asm(form, text, constraints, operands, True), args[0])

        return types.void(totals, left, right, example), emit

    return intrinsic(multiply)


multiply_fragments = _multiplier(16, "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13}")
multiply_half_fragments = _multiplier(8, "{$0,$1,$2,$3}, {$4,$5}, {$6}, {$7,$8,$9,$10}")


@intrinsic
def pairs(typing: Any, pointer: Any) -> Intrinsic:
    """The same 16-bit elements, as words."""
    words = Pointer(np.uint32, pointer.is_global)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(words))

    return words(pointer), emit


@intrinsic
def paired(typing: Any, first: Any, second: Any, half: Any) -> Intrinsic:
    """A word made of the lower half of each of two, or of their upper halves if `half` is 1."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        order = builder.select(args[2], _I32(0x7632), _I32(0x5410))
        return ptx(builder, _I32, "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", *args[:2], order)

    return types.uint32(types.uint32, types.uint32, types.boolean), emit


@intrinsic
def take_pair(typing: Any, values: Any, example: Any) -> Intrinsic:
    """Two float32, rounded like `example`'s elements, as a word. `values` keeps the remainders."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        places = _each(builder, args[0], 2)
        given = list(map(builder.load, places))
        word = ptx(builder, _I32, f"cvt.rn.{_name(example)}x2.f32 $0, $2, $1;", "=r,f,f", *given)
        room = cgutils.alloca_once_value(builder, word)
        halves = _each(builder, builder.bitcast(room, args[1].type), 2)
        for place, value, half in zip(places, given, halves, strict=True):
            builder.store(builder.fsub(value, example.read(context, builder, half)), place)
        return word

    return types.uint32(values, example), emit


# What follows is Hopper's alone. Its tiles are rows of 64 elements in shared memory, in which
# vector `v` of row `r` lies at `v ^ r % 8`.
_SWIZZLED_TILE = 1 << 62 | (1024 >> 4) << 32 | 1 << 16


@intrinsic
def publish_copies(typing: Any) -> Intrinsic:
    """Let `start_tile_product` see the copies that this thread has awaited."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        _ordered(builder, "fence.proxy.async.shared::cta;", "")

    return types.void(), emit


def _on_totals(builder: ir.IRBuilder, text: str, totals: Any, count: int, *words: Any) -> None:
    """An instruction that changes `count` totals, its first operands, and then takes `words`."""
    constraints = ["=f"] * count + ["l"] * len(words) + list(map(str, range(count)))
    given, kind = map(builder.load, _each(builder, totals, count)), [_F32] * count
    results = _ordered(
        builder, text, constraints, *words, *given, result=ir.LiteralStructType(kind)
    )
    _store_all(builder, results, totals)


@intrinsic
def start_tile_product(typing: Any, totals: Any, left: Any, right: Any, columns: Any) -> Intrinsic:
    """Four warps begin `totals += left @ right.T`, for tiles of 64 and of `columns` rows.

    Each warp gets 16 rows, which lie in `totals` as after `multiply_fragments`, side by side.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        count, kind, tiles = columns.literal_value // 2, _name(left), []
        for step in range(4):
            for tile in args[1:3]:
                start = builder.zext(builder.lshr(_in_shared(builder, tile), _I32(4)), _I64)
                tiles.append(builder.add(start, _I64(_SWIZZLED_TILE + 2 * step)))
        sums = ", ".join(f"${at}" for at in range(count))
        products = "".join(
            f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind} "
            f"{{{sums}}}, ${at}, ${at + 1}, 1, 1, 1, 0, 0; "
            for at in range(count, count + 8, 2)
        )
        text = f"wgmma.fence.sync.aligned; {products}wgmma.commit_group.sync.aligned;"
        _on_totals(builder, text, args[0], count, *tiles)

    return if_fixed(columns, types.void(totals, left, right, columns), emit)


@intrinsic
def await_tile_product(typing: Any, totals: Any, columns: Any) -> Intrinsic:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        _on_totals(builder, "wgmma.wait_group.sync.aligned 0;", args[0], columns.literal_value // 2)

    return if_fixed(columns, types.void(totals, columns), emit)
