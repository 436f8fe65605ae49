"""A table from primitive to LLVM instructions."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

DType = np.dtype[Any]

I1, I8, I32, I64 = map(ir.IntType, (1, 8, 32, 64))

_COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}
_COMPARISONS |= {"greater": ">", "greater_equal": ">="}
_OF_FLOATS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_OF_FLOATS |= {"negative": "fneg", "fmod": "frem"}
_OF_INTEGERS = {"add": "add", "subtract": "sub", "multiply": "mul", "negative": "neg"}
_OF_INTEGERS |= {"bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor"}
_OF_INTEGERS |= {"invert": "not_", "left_shift": "shl", "udiv": "udiv", "sdiv": "sdiv"}
_INTRINSICS = {name: name for name in ("floor", "ceil", "rint", "trunc", "sqrt", "copysign")}
_INTRINSICS |= {"absolute": "fabs", "fma": "fmuladd"}
_LIBM = {"sin": "sin", "cos": "cos", "tan": "tan", "arctan": "atan", "power": "pow"}


@cache
def type_of(dtype: DType, lanes: int = 1) -> Any:
    if dtype.kind == "f":
        element = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    else:
        element = I1 if dtype.kind == "b" else ir.IntType(8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def call(builder: Any, name: str, result: Any, operands: Sequence[Any], *overloads: Any) -> Any:
    """`overloads` are the types that complete an intrinsic's name."""
    name = ".".join([name, *map(_mangled, overloads)])
    if not (function := builder.module.globals.get(name)):
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, operands)


def frozen(builder: Any, raw: Any) -> Any:
    builder._insert(freeze := ir.Instruction(builder.block, raw.type, "freeze", [raw]))
    return freeze


def _mangled(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_mangled(kind.element)}"
    return "p0" if isinstance(kind, ir.PointerType) else kind.intrinsic_name


def instruction(builder: Any, primitive: str, dtype: DType, operands: Sequence[Any]) -> Any:
    """The operands have one number of lanes, and the last has `dtype`."""
    kind = operands[-1].type
    if primitive == "where":
        return builder.select(*operands)
    if primitive in _COMPARISONS:
        return _comparison(builder, primitive, dtype)(_COMPARISONS[primitive], *operands)
    if primitive == "right_shift":
        return (builder.ashr if dtype.kind == "i" else builder.lshr)(*operands)
    if dtype.kind != "f":
        return getattr(builder, _OF_INTEGERS[primitive])(*operands)
    if primitive in _OF_FLOATS:
        return getattr(builder, _OF_FLOATS[primitive])(*operands, flags=["contract"])
    if primitive in _INTRINSICS:
        return call(builder, f"llvm.{_INTRINSICS[primitive]}", kind, operands, kind)
    return _lane_by_lane(builder, _LIBM[primitive] + "f" * (dtype.itemsize == 4), operands)


def _comparison(builder: Any, primitive: str, dtype: DType) -> Any:
    if dtype.kind == "f":
        return builder.fcmp_unordered if primitive == "not_equal" else builder.fcmp_ordered
    return builder.icmp_signed if dtype.kind == "i" else builder.icmp_unsigned


def _lane_by_lane(builder: Any, name: str, operands: Sequence[Any]) -> Any:
    result = operands[0]
    if not isinstance(result.type, ir.VectorType):
        return call(builder, name, result.type, operands)
    for lane in map(I32, range(result.type.count)):
        numbers = [builder.extract_element(operand, lane) for operand in operands]
        result = builder.insert_element(result, _lane_by_lane(builder, name, numbers), lane)
    return result


def conversion(builder: Any, raw: Any, source: DType, target: DType, lanes: int) -> Any:
    """C's conversion, but not to bool. A float must lie in the range of an integer target."""
    grows = source.kind == "b" or target.itemsize > source.itemsize
    if source.kind == "f":
        name = ("fpext" if grows else "fptrunc") if target.kind == "f" else "fptosi"
    elif target.kind == "f":
        name = "sitofp" if source.kind == "i" else "uitofp"
    else:
        name = ("sext" if source.kind == "i" else "zext") if grows else "trunc"
    return getattr(builder, name)(raw, type_of(target, lanes))
