"""From the sums of an int8 layer to its result: scale, bias, epilogue and requantising."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opreg import Spec, ops
from opreg.backends.host.epilogue import Epilogue, Writer, epilogue_of
from opreg.backends.host.quantized.layer import DType, Reader, Term
from opreg.codegen import Code, Number
from opreg.op import Expr, lower
from opreg.ops.int8 import Layer

_ROUNDER = 1.5 * 2**23  # adding it leaves a whole number in the lowest bits
_QUANTIZE, _DEQUANTIZE = (
    vars(each)["op"] for each in (ops.quantize_per_tensor, ops.dequantize_per_tensor)
)


class Ending(NamedTuple):
    """All that its code depends on. Without a scale, the sums are stored as they are."""

    scale: Term
    epilogue: Epilogue
    requantizes_to: DType | None


Ended = tuple[Ending, list[Any]]  # with the numbers that a `Finisher` declares


def ending_of(out: Spec, layer: Layer, expression: Expr, axis: int) -> Ended:
    """The columns lie along `axis`. A last `quantize_per_tensor` gets shorter code here."""
    scale, dtype, numbers = layer.scale, None, []
    if expression.op is _QUANTIZE:
        (real,), attrs = expression.args, expression.attrs
        dtypes = tuple(each.dtype for each in (scale, *layer.operands))
        if type(real) is Expr and lower(real, dtypes).dtype == np.float32:
            expression, dtype = _in_floats(real, dtypes), out.dtype
            numbers = [1 / attrs["scale"], _ROUNDER - attrs["zero_point"], _ROUNDER, 2.0**23]
    sums = scale and scale.dtype
    epilogue, more = epilogue_of(out, layer.bias, layer.operands, expression, axis, sums)
    return Ending(Term.of(scale), epilogue, dtype), [*numbers, *more]


def _in_floats(part: Any, dtypes: tuple[DType, ...]) -> Any:
    """What is quantised only to be dequantised again, as before a residual, is just rounded."""
    if type(part) is not Expr or not part.op:
        return part
    inner: Any = part.args[0]
    attrs = part.attrs
    if part.op is _DEQUANTIZE and getattr(inner, "op", None) is _QUANTIZE:
        (real,), limits = inner.args, np.iinfo(inner.attrs["dtype"])
        is_float32 = type(real) is Expr and lower(real, dtypes).dtype == np.float32
        if is_float32 and inner.attrs["zero_point"] == attrs["zero_point"]:
            steps = Expr.apply(ops.multiply, _in_floats(real, dtypes), 1 / inner.attrs["scale"])
            for test, limit in ((ops.greater, limits.min), (ops.less, limits.max)):
                bound = float(limit - attrs["zero_point"])
                steps = Expr.apply(ops.where, Expr.apply(test, steps, bound), steps, bound)
            return Expr.apply(ops.multiply, Expr.apply(ops.round, steps), attrs["scale"])
    return Expr.apply(part.op, *[_in_floats(each, dtypes) for each in part.args], **attrs)


class Finisher:
    """Declares the last numbers and arrays of a function: `Layer.last`, and the result."""

    def __init__(self, code: Code, ending: Ending, width: Number) -> None:
        self._ending, self._scale = ending, Reader(code, ending.scale)
        if ending.requantizes_to:
            # Constants would be loaded again for each vector.
            numbers = (code.number(np.float32) for _ in range(4))
            self._gain, self._origin, self._rounder, self._least = numbers
        self._writer = Writer(code, ending.epilogue, width, ending.requantizes_to)

    def __call__(self, sums: Number, row: Number, column: Number, mask: Number) -> None:
        self.at(column, mask)(sums, row)

    def at(self, column: Number, mask: Number) -> Callable[[Number, Number], None]:
        """What finishes the sums of a row. It reads now what a loop over rows would read again."""
        last = self._requantized if self._ending.requantizes_to else None
        terms = None
        if self._ending.scale:
            terms = self._scale(np.float32, column, mask), self._writer.bias(column, mask)

        def finish(sums: Number, row: Number) -> None:
            sums = sums.astype(np.float32).fma(*terms) if terms else sums.astype(np.int32)
            self._writer.store(sums, row, column, mask, last)

        return finish

    def _requantized(self, real: Number) -> Number:
        """The bits of a positive float grow with it, so all that is too large saturates."""
        rounded, limits = real.fma(self._gain, self._rounder), np.iinfo(self._ending.requantizes_to)
        bits: Number = np.where(rounded > self._least, rounded, self._least).view(np.int32)
        steps = bits - self._origin.broadcast(bits.lanes).view(np.int32)
        return np.clip(steps, limits.min, limits.max)
