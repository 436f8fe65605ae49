"""Linear quantisation, and exact products of 8-bit integers."""

from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_elementwise, define_op
from opreg.dtypes import FLOATS, as_dtype, sum_dtype
from opreg.op import Attrs, Choice
from opreg.ops import checks, convolution, linalg
from opreg.ops.checks import Ints
from opreg.ops.composing import Call
from opreg.ops.sampling import DType, Rng, values
from opreg.tensors import TensorLike

BYTES = ("int8", "uint8")
_QUANTIZED = (*BYTES, "int16", "uint16", "int32")
_INT32 = np.dtype(np.int32)


def _is_single(spec: Any) -> bool:
    return spec.shape in ((), (1,))


def _normalize(
    x: Spec, scale: Spec, zero_point: Spec | None, *, axis: Any, block_size: Any
) -> Attrs:
    """A single scale has an axis and a block size of 0."""
    if checks.integer("block_size", block_size, 0) or not _is_single(scale):
        axis = checks.axis("axis", axis, x.ndim)
        blocks = -(-x.shape[axis] // (block_size or 1))
        checks.shape(
            "scale",
            scale,
            (*x.shape[:axis], blocks, *x.shape[axis + 1 :]) if block_size else (blocks,),
        )
    if zero_point and not (_is_single(scale) and _is_single(zero_point)):
        checks.shape("zero_point", zero_point, scale.shape)
    checks.dtype("scale", scale, *map(as_dtype, FLOATS))
    return (
        {"axis": 0, "block_size": 0}
        if _is_single(scale)
        else {"axis": axis, "block_size": block_size}
    )


def _quantize_attrs(
    x: Spec, scale: Spec, zero_point: Spec | None, *, dtype: Any, **attrs: Any
) -> Attrs:
    target = as_dtype((zero_point.dtype if zero_point else "uint8") if dtype is None else dtype)
    checks.choice("dtype", target.name, _QUANTIZED)
    checks.dtype("zero_point", zero_point, target)
    return _normalize(x, scale, zero_point, **attrs) | {"dtype": target}


def _dequantize_specs(x: Spec, scale: Spec, zero_point: Spec | None, **_: Any) -> Spec:
    checks.dtype("zero_point", zero_point, x.dtype)
    return Spec(x.shape, scale.dtype)


def _beside(x: np.ndarray, term: np.ndarray, axis: int, block_size: int) -> np.ndarray:
    """A scale or a zero point, in a shape that broadcasts to that of `x`."""
    if block_size:
        return term.take(np.arange(x.shape[axis]) // block_size, axis)
    return term.reshape(() if _is_single(term) else (-1, *[1] * (x.ndim - 1 - axis)))


@np.errstate(all="ignore")
def quantized(
    x: np.ndarray, scale: np.ndarray, zero_point: Any, *, dtype: DType, **attrs: Any
) -> np.ndarray:
    real = sum_dtype(x.dtype)  # not float64: the rounding of this quotient decides the ties
    steps = np.rint(x.astype(real, copy=False) / _beside(x, scale, **attrs).astype(real))
    steps = np.asarray(steps, np.promote_types(real, dtype))
    steps[np.isnan(steps)] = 0
    if zero_point is not None:
        steps += _beside(x, zero_point, **attrs)
    return steps.clip(np.iinfo(dtype).min, np.iinfo(dtype).max, steps).astype(dtype)


@np.errstate(all="ignore")
def dequantized(x: np.ndarray, scale: np.ndarray, zero_point: Any, **attrs: Any) -> np.ndarray:
    real = np.promote_types(sum_dtype(scale.dtype), x.dtype)  # holds every difference exactly
    out = x.astype(real)
    if zero_point is not None:
        out -= _beside(x, zero_point, **attrs)
    out *= _beside(x, scale, **attrs).astype(real)
    return out.astype(scale.dtype, copy=False)


def integers(rng: Rng, dtype: Any, *shape: int) -> np.ndarray:
    """From the whole range of `dtype`."""
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def _granularities(rng: Rng, real: Any, integer: Any) -> Iterator[tuple[Any, Any, Attrs]]:
    """Scales, zero points and attributes for a tensor of shape (2, 5, 3)."""
    yield np.array(0.25, real), None, {}
    for shape, attrs in (((1,), {}), ((3,), {"axis": -1}), ((2, 3, 3), {"block_size": 2})):
        yield rng.uniform(0.01, 0.1, shape).astype(real), integers(rng, integer, *shape), attrs


def _quantize_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    ties = np.array([-np.inf, -1.5, -0.5, 0.5, 1.5, 2.5, 300, np.inf, np.nan], dtype)
    for target in _QUANTIZED:
        yield Sample(ties, np.float32(1), np.array(3, target))
    for scale, zero_point, attrs in _granularities(rng, dtype, np.int8):
        yield Sample(values(rng, dtype, 2, 5, 3), scale, zero_point, **attrs)


def _dequantize_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    for real in (np.float32, np.float16):
        for scale, zero_point, attrs in _granularities(rng, real, dtype):
            yield Sample(integers(rng, dtype, 2, 5, 3), scale, zero_point, **attrs)


def _per_tensor_attrs(x: Any, *, scale: Any, zero_point: Any, **attrs: Any) -> Attrs:
    """In an expression, `x` has no dtype yet."""
    attrs = {name: as_dtype(dtype) for name, dtype in attrs.items()}
    dtype = attrs.get("dtype", getattr(x, "dtype", None))
    if attrs:
        checks.choice("dtype", attrs["dtype"].name, BYTES)
    limits = np.iinfo(dtype if dtype in BYTES else np.int16)
    zero_point = checks.integer("zero_point", zero_point, limits.min, limits.max)
    checks.expect(0 < checks.number("scale", scale) < np.inf, "a positive scale", scale)
    return attrs | {"scale": float(scale), "zero_point": zero_point}


def _quantized_per_tensor(x: Any, *, scale: Any, zero_point: Any, dtype: Any) -> Any:
    steps, limits = x * (1 / scale), np.iinfo(dtype)
    low, high = limits.min - zero_point, limits.max - zero_point
    steps = np.where(steps > low, steps, low)  # one instruction, unlike `np.maximum`
    return (np.rint(np.where(steps < high, steps, high)) + zero_point).astype(dtype)


def _dequantized_per_tensor(x: Any, *, scale: Any, zero_point: Any) -> Any:
    scale = np.float32(scale) if type(scale) is float else scale.astype(np.float32)
    return (x.astype(np.float32) - zero_point) * scale


def _per_tensor_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    for shape in ((), (0, 3), (3, 67), (2, 17, 3, 5)):
        if dtype.name in BYTES:
            yield Sample(integers(rng, dtype, *shape), scale=0.3, zero_point=5)
        else:
            x = values(rng, dtype, *shape)
            yield from (Sample(x, scale=2**-6, zero_point=3, dtype=target) for target in BYTES)


def check_factor(name: str, factor: Spec, zero_point: Spec | None, shape: tuple[int, ...]) -> None:
    checks.dtype(name, factor, np.int8, np.uint8)
    checks.dtype(f"{name}_zero_point", zero_point, factor.dtype)
    checks.broadcasts(f"{name}_zero_point", zero_point, shape)


def _matmul_specs(x: Spec, y: Spec, x_zero_point: Spec | None, y_zero_point: Spec | None) -> Spec:
    out = linalg.matmul_specs(x, y._replace(dtype=x.dtype))
    check_factor("x", x, x_zero_point, (*x.shape[:-1], 1))
    check_factor("y", y, y_zero_point, (*y.shape[:-2], 1, y.shape[-1]) if y.ndim > 1 else (1,))
    return Spec(out.shape, _INT32)


def conv2d_integer_specs(
    input: Spec,
    filter: Spec,
    input_zero_point: Spec | None,
    filter_zero_point: Spec | None,
    **attrs: Any,
) -> Spec:
    check_factor("input", input, input_zero_point, (1,))
    check_factor("filter", filter, filter_zero_point, filter.shape[:1])
    return checks.output(convolution.output_shape(input, filter, attrs), _INT32)


def centred(x: np.ndarray, zero_point: np.ndarray | None) -> np.ndarray:
    return x.astype(np.int64) - (0 if zero_point is None else zero_point)


def _matmul_reference(x: np.ndarray, y: np.ndarray, x_zero_point: Any, y_zero_point: Any) -> Any:
    return (centred(x, x_zero_point) @ centred(y, y_zero_point)).astype(np.int32)


def integer_sums(
    input: np.ndarray,
    filter: np.ndarray,
    input_zero_point: Any,
    filter_zero_point: Any,
    **attrs: Any,
) -> np.ndarray:
    weights = centred(filter.T, filter_zero_point).T
    return convolution.correlate(centred(input, input_zero_point), weights, attrs).astype(np.int32)


def _in_floats(
    call: Call, op: str, factors: Sequence[Any], zero_points: Sequence[Any], **attrs: Any
) -> Any:
    """float64 holds any sum of 8-bit products exactly."""
    reals = []
    for factor, zero_point in zip(factors, zero_points, strict=True):
        real = call("cast", factor, np.float64)
        reals.append(real if zero_point is None else call("subtract", real, zero_point))
    sums = call("round", call(op, *reals, **attrs))  # a kernel may go through Winograd's transform
    return call("cast", call("cast", sums, np.int64), np.int32)


def _conv_parts(
    call: Call, input: Any, filter: Any, input_zero_point: Any, filter_zero_point: Any, **attrs: Any
) -> Any:
    if filter_zero_point is not None:
        filter_zero_point = call("reshape", filter_zero_point, (-1, 1, 1, 1))
    return _in_floats(
        call, "conv2d", (input, filter), (input_zero_point, filter_zero_point), **attrs
    )


def _matmul_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    yield Sample(np.full((2, 600), np.iinfo(dtype).max, dtype), np.full((600, 3), -127, np.int8))
    for other in BYTES:
        x, y = integers(rng, dtype, 2, 5, 67), integers(rng, other, 67, 17)
        yield Sample(x, y, integers(rng, dtype), integers(rng, other, 17))
        yield Sample(x, y[:, 0], integers(rng, dtype, 5, 1), integers(rng, other, 1))
        yield Sample(x[..., :0], y[:0])


def _conv_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    x, zero = integers(rng, dtype, 2, 6, 5, 6), integers(rng, dtype)
    for other in BYTES:
        filter = integers(rng, other, 4, 6, 3, 2)
        yield Sample(x, filter, data_format="NHWC")
        yield Sample(x, filter, zero, integers(rng, other, 4), paddings=(1, 0, 2, 1), strides=2)
        yield Sample(x, filter[:, :3], zero, integers(rng, other), dilations=2, groups=2)


@define_op(
    inputs=["x", "scale", "zero_point"],
    dtypes=FLOATS,
    normalize=_quantize_attrs,
    infer=lambda x, *specs, dtype, **attrs: Spec(x.shape, dtype),
    reference=quantized,
    samples=_quantize_samples,
)
def quantize_linear(
    x: TensorLike,
    scale: TensorLike,
    zero_point: TensorLike | None = None,
    axis: int = 1,
    block_size: int = 0,
    dtype: Any = None,
    **choice: Unpack[Choice],
) -> Tensor:
    """`round(x / scale) + zero_point`, with ties to even, saturated. NaN gives the zero point.

    `dtype` is int8, uint8, int16, uint16 or int32: by default that of `zero_point`, or uint8.
    `scale` and `zero_point` hold one value, or one for each place on `axis`. With a `block_size`
    they have the shape of `x`, but one value for each block along `axis`.
    """


@define_op(
    inputs=["x", "scale", "zero_point"],
    dtypes=_QUANTIZED,
    normalize=_normalize,
    infer=_dequantize_specs,
    reference=dequantized,
    samples=_dequantize_samples,
)
def dequantize_linear(
    x: TensorLike,
    scale: TensorLike,
    zero_point: TensorLike | None = None,
    axis: int = 1,
    block_size: int = 0,
    **choice: Unpack[Choice],
) -> Tensor:
    """`(x - zero_point) * scale` in the dtype of `scale`, with the shapes of `quantize_linear`."""


@define_elementwise(
    formula=_quantized_per_tensor, normalize=_per_tensor_attrs, samples=_per_tensor_samples
)
def quantize_per_tensor(
    x: TensorLike,
    scale: float = 1.0,
    zero_point: int = 0,
    dtype: Any = "uint8",
    **choice: Unpack[Choice],
) -> Tensor:
    """`quantize_linear` to int8 or uint8, as an elementwise op that fuses with its neighbours.

    It multiplies by `1 / scale`, which may move a tie. NaN gives the lowest integer.
    """


@define_elementwise(
    formula=_dequantized_per_tensor,
    dtypes=BYTES,
    normalize=_per_tensor_attrs,
    samples=_per_tensor_samples,
)
def dequantize_per_tensor(
    x: TensorLike, scale: float = 1.0, zero_point: int = 0, **choice: Unpack[Choice]
) -> Tensor:
    """`(x - zero_point) * scale` in float32, as an elementwise op."""


@define_op(
    inputs=["x", "y", "x_zero_point", "y_zero_point"],
    dtypes=BYTES,
    infer=_matmul_specs,
    reference=_matmul_reference,
    decompose=lambda call, x, y, *zero_points: _in_floats(call, "matmul", (x, y), zero_points),
    samples=_matmul_samples,
)
def matmul_integer(
    x: TensorLike,
    y: TensorLike,
    x_zero_point: TensorLike | None = None,
    y_zero_point: TensorLike | None = None,
    **choice: Unpack[Choice],
) -> Tensor:
    """`(x - x_zero_point) @ (y - y_zero_point)` in int32, exactly, each of int8 or uint8.

    A zero point is one value, or one for each row of `x` (`[..., M, 1]`) or each column of `y`.
    """


@define_op(
    inputs=["input", "filter", "input_zero_point", "filter_zero_point"],
    images=["input", "out"],
    dtypes=BYTES,
    normalize=convolution.normalize,
    infer=conv2d_integer_specs,
    reference=integer_sums,
    decompose=_conv_parts,
    samples=_conv_samples,
)
def conv2d_integer(
    input: TensorLike,
    filter: TensorLike,
    input_zero_point: TensorLike | None = None,
    filter_zero_point: TensorLike | None = None,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    padding_algorithm: str = "EXPLICIT",
    dilations: Ints = (1, 1),
    groups: int = 1,
    data_format: str = "NCHW",
    **choice: Unpack[Choice],
) -> Tensor:
    """`conv2d` of `input` and `filter`, each of int8 or uint8 and less its zero point, in int32.

    The input has one zero point, and the filter one or `[OC]`.
    """
