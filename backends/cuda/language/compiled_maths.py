"""The language's mathematical functions. Each gives the type of its operands, which are alike."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from opreg import bfloat16
from opreg.backends.cuda.language.compiled import Intrinsic, Pointer, intrinsic, ptx
from opreg.backends.cuda.language.toolchain import cgutils, types

_LIBDEVICE = {
    **{name: name for name in ("floor", "ceil", "rint", "trunc", "sqrt", "erf", "erfc", "tanh")},
    **{name: name for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tan")},
    "arctan": "atan",
}

# A fit of log2(erfc(x) * exp(x * x) / t) in t = 1 / (1 + x / 2), highest power first.
_ERFC_FIT = (
    *(-0.27183408, 1.087816, -1.4496199, 0.50893027),
    *(-0.058897212, 0.56865996, 1.4406426, -1.8256987),
)

Emit = Callable[..., Any]  # takes the builder, the operands' numba type, and the operands


def _unary(code: Emit) -> Any:
    def function(typing: Any, x: Any) -> Intrinsic:
        return x(x), lambda context, builder, signature, args: code(builder, x, *args)

    return intrinsic(function)


def _binary(code: Emit) -> Any:
    def function(typing: Any, x: Any, y: Any) -> Intrinsic:
        return x(x, x), lambda context, builder, signature, args: code(builder, x, *args)

    return intrinsic(function)


def _libdevice(name: str, builder: ir.IRBuilder, kind: Any, *operands: Any) -> Any:
    form = ir.FunctionType(operands[0].type, [each.type for each in operands])
    name = f"__nv_{name}{'f' * (kind == types.float32)}"
    return builder.call(cgutils.get_or_insert_function(builder.module, form, name), operands)


def _safe_divisor(builder: ir.IRBuilder, kind: Any, y: Any) -> tuple[Any, Any]:
    """Whether `y` is 0 or -1, by which LLVM need not divide, and then 1 in its place."""
    is_special = builder.icmp_unsigned("==", y, y.type(0))
    if kind.signed:
        is_special = builder.or_(is_special, builder.icmp_signed("==", y, y.type(-1)))
    return is_special, builder.select(is_special, y.type(1), y)


def _quotient(builder: ir.IRBuilder, kind: Any, x: Any, y: Any) -> Any:
    is_special, divisor = _safe_divisor(builder, kind, y)
    divide = builder.sdiv if kind.signed else builder.udiv
    return builder.select(is_special, builder.mul(x, y), divide(x, divisor))


def _fmod(builder: ir.IRBuilder, kind: Any, x: Any, y: Any) -> Any:
    if isinstance(kind, types.Float):
        return _libdevice("fmod", builder, kind, x, y)
    return (builder.srem if kind.signed else builder.urem)(x, _safe_divisor(builder, kind, y)[1])


def _quick_divide(builder: ir.IRBuilder, kind: Any, x: Any, y: Any) -> Any:
    """Within two units in the last place, in a third of the instructions."""
    if kind != types.float32:
        return builder.fdiv(x, y)
    return ptx(builder, x.type, "div.full.f32 $0, $1, $2;", "=f,f,f", x, y)


def _rough_divide(builder: ir.IRBuilder, kind: Any, x: Any, y: Any) -> Any:
    """Of float32, in two instructions. A divisor past 2**126 counts as infinite."""
    return ptx(builder, x.type, "div.approx.ftz.f32 $0, $1, $2;", "=f,f,f", x, y)


def _extreme(name: str, builder: ir.IRBuilder, kind: Any, x: Any, y: Any) -> Any:
    """Of float32, and NaN if either is. It needs compute capability 8."""
    return ptx(builder, x.type, f"{name}.NaN.f32 $0, $1, $2;", "=f,f,f", x, y)


def _quick_exp(builder: ir.IRBuilder, kind: Any, x: Any) -> Any:
    """For shares of a sum: an error that grows with `-x` is no matter, nor a flush to zero."""
    if kind != types.float32:
        return _libdevice("exp", builder, kind, x)
    power = builder.fmul(x, x.type(math.log2(math.e)))
    return ptx(builder, x.type, "ex2.approx.ftz.f32 $0, $1;", "=f,f", power)


def _quick_erfc(builder: ir.IRBuilder, kind: Any, x: Any) -> Any:
    """Of a float32, to five digits, in a third of the instructions."""
    number, size = x.type, _libdevice("fabs", builder, kind, x)

    def fma(*operands: Any) -> Any:
        return _libdevice("fma", builder, kind, *operands)

    def approximate(instruction: str, operand: Any) -> Any:
        return ptx(builder, number, f"{instruction}.approx.ftz.f32 $0, $1;", "=f,f", operand)

    t, fit = approximate("rcp", fma(size, number(0.5), number(1))), number(_ERFC_FIT[0])
    for coefficient in _ERFC_FIT[1:]:
        fit = fma(fit, t, number(coefficient))
    exponent = fma(builder.fmul(x, number(-math.log2(math.e))), x, fit)
    tail = builder.fmul(t, approximate("ex2", exponent))
    is_negative = builder.fcmp_ordered("<", x, number(0))
    return builder.select(is_negative, builder.fsub(number(2), tail), tail)


def _rounding(dtype: Any) -> Any:
    pointer = Pointer(dtype)

    def rounded(typing: Any, x: Any) -> Intrinsic:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
            room = cgutils.alloca_once(builder, ir.IntType(16))
            pointer.write(context, builder, room, args[0], x)
            return pointer.read(context, builder, room)

        return types.float32(x), emit

    return intrinsic(rounded)


MATHS = {name: _unary(partial(_libdevice, theirs)) for name, theirs in _LIBDEVICE.items()} | {
    "copysign": _binary(partial(_libdevice, "copysign")),
    "power": _binary(partial(_libdevice, "pow")),
    "quotient": _binary(_quotient),
    "fmod": _binary(_fmod),
    "quick_divide": _binary(_quick_divide),
    "rough_divide": _binary(_rough_divide),
    "quick_exp": _unary(_quick_exp),
    "fmax": _binary(partial(_libdevice, "fmax")),
    "quick_maximum": _binary(partial(_extreme, "max")),
    "quick_minimum": _binary(partial(_extreme, "min")),
    "quick_erfc": _unary(_quick_erfc),
    # As for a pointer, these round to 16 bits and give a float32.
    "float16": _rounding(np.float16),
    "bfloat16": _rounding(bfloat16),
}
