"""To and from integers, with one scale or one for each index along an axis."""

from typing import Any

import numpy as np

from opreg import Arg, Context, Declined, Key, Spec, ops
from opreg.backends.host.kernel import PLAIN, Run, kernel
from opreg.backends.host.lines import Extent
from opreg.codegen import Code, Number, generated, vector_bytes
from opreg.dtypes import sum_dtype

DType = np.dtype[Any]

_GRAIN = 256  # elements in a task


def _terms_plain(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    return PLAIN if spec.layout.blocks or name in ("scale", "zero_point") else None


@kernel(ops.quantize_linear, "vectorised", args=_terms_plain)
def quantize_linear(ctx: Context, x: Spec, scale: Spec, zero_point: Any, **attrs: Any) -> Run:
    return _prepare(ctx, x, scale, zero_point, _quantized, sum_dtype(x.dtype), attrs)


@kernel(ops.dequantize_linear, "vectorised", args=_terms_plain)
def dequantize_linear(ctx: Context, x: Spec, scale: Spec, zero_point: Any, **attrs: Any) -> Run:
    real = np.promote_types(sum_dtype(scale.dtype), x.dtype)  # holds every difference exactly
    return _prepare(ctx, x, scale, zero_point, _dequantized, real, attrs)


def _quantized(x: Number, scale: Number, zero_point: Number, dtype: DType) -> Number:
    steps, limits = np.rint(x / scale), np.iinfo(dtype)
    steps = np.where(steps == steps, steps, 0).astype(np.promote_types(x.dtype, dtype))
    steps = np.clip(steps + zero_point, int(limits.min), int(limits.max))
    return steps.astype(np.int32)


def _dequantized(x: Number, scale: Number, zero_point: Number, dtype: DType) -> Number:
    return (x - zero_point) * scale


def _prepare(
    ctx: Context, x: Spec, scale: Spec, zero_point: Any, formula: Any, real: DType, attrs: Any
) -> Run:
    if attrs["block_size"]:
        raise Declined("is not for blocks")
    _, length, inner = Extent.along(x, [attrs["axis"]] if scale.size > 1 else [])
    varies = inner == 1 and length > 1
    dtypes = x.dtype, scale.dtype, zero_point and zero_point.dtype, ctx.outputs[0].dtype
    function, width = _convert(dtypes, formula, real, varies), length if varies else inner
    return Run(ctx, function, -(-x.size // _GRAIN), x.size, x.size, width, length)


@generated
def _convert(code: Code, dtypes: tuple[Any, ...], formula: Any, real: DType, varies: bool) -> None:
    """If the scale `varies`, it does so along a row of `width`, and else from row to row."""
    code.lanes = vector_bytes() // real.itemsize
    x, *terms, out = (None if dtype is None else code.array(dtype) for dtype in dtypes)
    assert x and out
    size, width, scales = code.numbers(3)
    first, stop = code.start * _GRAIN, np.minimum(code.stop * _GRAIN, size)
    for row in code.range(first // width, (stop + width - 1) // width):
        left, own = np.maximum(first - row * width, 0), row.unravel(scales)[1]
        start, values = (
            row * width + left,
            [term[own].astype(real) if term else 0 for term in terms],
        )
        for at, mask in code.vectors(np.minimum(stop - row * width, width) - left):
            if varies:
                values = [term.load(left + at, mask).astype(real) if term else 0 for term in terms]
            value = x.load(start + at, mask).astype(real)
            out.store(start + at, formula(value, *values, out.dtype), mask)
