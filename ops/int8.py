"""Layers on 8-bit integers. Their sums are exact, are scaled to float32, and end in an epilogue."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.op import Attrs, Choice, Expr, lower
from opreg.ops import checks, convolution, linalg, pooling, quantization
from opreg.ops.activation import relu
from opreg.ops.arithmetic import add
from opreg.ops.checks import Ints
from opreg.ops.composing import Call
from opreg.ops.fused import SUMS, specs_after
from opreg.ops.quantization import (
    BYTES,
    check_factor,
    dequantize_per_tensor,
    integers,
    quantize_per_tensor,
)
from opreg.ops.sampling import DType, Rng, channels_last, pick
from opreg.tensors import TensorLike

_FLOAT32 = np.dtype(np.float32)


class Layer(NamedTuple):
    """The inputs of a product, as specs or as arrays."""

    x: Any
    weights: Any
    scale: Any
    x_zero: Any
    weight_zero: Any
    bias: Any = None
    operands: Sequence[Any] = ()

    @classmethod
    def of(cls, inputs: Sequence[Any]) -> "Layer":
        """Those of `matmul_integer` and `conv2d_integer` have no scale."""
        x, weights, *rest = inputs
        return cls(x, weights, None, *rest) if len(rest) == 2 else cls(*inputs)

    @property
    def last(self) -> tuple[Any, ...]:
        """Those that are read once the sums are known."""
        return self.scale, self.bias, *self.operands


def _scaled_specs(
    sums: Spec, channels: int, scale: Spec, bias: Spec | None, operands: list[Spec], epilogue: Expr
) -> Spec:
    checks.broadcasts("scale", scale, (channels,))
    checks.shape("bias", bias, (channels,))
    checks.dtype("scale", scale, _FLOAT32)
    checks.dtype("bias", bias, _FLOAT32)
    return specs_after(Spec(sums.shape, _FLOAT32), operands, epilogue, casts=True)


def _conv2d_specs(
    input: Spec, filter: Spec, scale: Spec, *rest: Any, epilogue: Expr, **attrs: Any
) -> Spec:
    *zero_points, bias, operands = rest
    sums = quantization.conv2d_integer_specs(input, filter, *zero_points, **attrs)
    return _scaled_specs(sums, sums.shape[1], scale, bias, operands, epilogue)


def _linear_specs(x: Spec, weight: Spec, scale: Spec, *rest: Any, epilogue: Expr) -> Spec:
    x_zero_point, weight_zero_point, bias, operands = rest
    sums = linalg.linear_specs(x, weight._replace(dtype=x.dtype), None)
    check_factor("x", x, x_zero_point, (1,))
    check_factor("weight", weight, weight_zero_point, weight.shape[1:])
    return _scaled_specs(sums, weight.shape[1], scale, bias, operands, epilogue)


def _pool_attrs(x: Spec, *_: Any, epilogue: Expr, **attrs: Any) -> Attrs:
    normal = pooling.normalize(x, **_AS_POOL2D, **attrs)
    return {name: normal[name] for name in attrs}


def _pool_specs(
    x: Spec, scale: Spec, zero_point: Any, operands: Any, *, epilogue: Expr, **attrs: Any
) -> Spec:
    check_factor("x", x, zero_point, (1,))
    means = pooling.pool2d_specs(x, **_AS_POOL2D, **attrs)
    return _scaled_specs(means, 1, scale, None, operands, epilogue)


_AS_POOL2D: Attrs = {"pooling_type": "avg", "adaptive": False, "global_pooling": False}


@np.errstate(all="ignore")
def _ended(
    sums: np.ndarray, pixel_axes: int, scale: Any, bias: Any, operands: Any, epilogue: Expr
) -> np.ndarray:
    shape = -1, *[1] * pixel_axes
    real = sums * scale.astype(np.float64).reshape(shape)
    real = real if bias is None else real + bias.reshape(shape)
    program = lower(epilogue, (_FLOAT32, *[array.dtype for array in operands]))
    return program.evaluate(real, *operands)


def _conv2d_reference(
    input: Any, filter: Any, scale: Any, *rest: Any, epilogue: Expr, **attrs: Any
) -> np.ndarray:
    *zero_points, bias, operands = rest
    sums = quantization.integer_sums(input, filter, *zero_points, **attrs)
    return _ended(sums, 2, scale, bias, operands, epilogue)


def _linear_reference(x: Any, weight: Any, scale: Any, *rest: Any, epilogue: Expr) -> np.ndarray:
    *zero_points, bias, operands = rest
    sums = quantization.matmul_integer.op.reference(x, weight, *zero_points)  # type: ignore[attr-defined]
    return _ended(sums, 0, scale, bias, operands, epilogue)


def _pool_reference(
    x: Any, scale: Any, zero_point: Any, operands: Any, *, epilogue: Expr, **attrs: Any
) -> np.ndarray:
    whole = quantization.centred(x, zero_point).astype(np.float64)
    means = pooling.pool2d.op.reference(whole, **_AS_POOL2D, **attrs)  # type: ignore[attr-defined]
    return _ended(means, 2, scale, None, operands, epilogue)


def with_epilogue(call: Call, x: Any, operands: Sequence[Any], epilogue: Expr) -> Any:
    """The last call of a decomposition."""
    return x if epilogue is SUMS else call("fused_elementwise", [x, *operands], expression=epilogue)


def _ended_by_parts(
    call: Call, sums: Any, pixel_axes: int, scale: Any, bias: Any, operands: Any, epilogue: Expr
) -> Any:
    shape = -1, *[1] * pixel_axes
    real = call("multiply", call("cast", sums, _FLOAT32), call("reshape", scale, shape))
    real = real if bias is None else call("add", real, call("reshape", bias, shape))
    return with_epilogue(call, real, operands, epilogue)


def _conv2d_parts(
    call: Call, input: Any, filter: Any, scale: Any, *rest: Any, epilogue: Expr, **attrs: Any
) -> Any:
    *zero_points, bias, operands = rest
    sums = call("conv2d_integer", input, filter, *zero_points, **attrs)
    return _ended_by_parts(call, sums, 2, scale, bias, operands, epilogue)


def _linear_parts(call: Call, x: Any, weight: Any, scale: Any, *rest: Any, epilogue: Expr) -> Any:
    *zero_points, bias, operands = rest
    sums = call("matmul_integer", x, weight, *zero_points)
    return _ended_by_parts(call, sums, 0, scale, bias, operands, epilogue)


def _pool_parts(
    call: Call, x: Any, scale: Any, zero_point: Any, operands: Any, *, epilogue: Expr, **attrs: Any
) -> Any:
    whole = call("cast", x, _FLOAT32)
    whole = whole if zero_point is None else call("subtract", whole, zero_point)
    means = call("pool2d", whole, pooling_type="avg", **attrs)
    return with_epilogue(call, call("multiply", means, scale), operands, epilogue)


_REQUANTIZED = Expr.apply(quantize_per_tensor, SUMS, scale=0.25, zero_point=-3, dtype="int8")
_RESIDUAL = Expr.apply(dequantize_per_tensor, Expr.input(1), scale=0.125, zero_point=100)
_BLOCK = Expr.apply(
    quantize_per_tensor, Expr.apply(relu, Expr.apply(add, SUMS, _RESIDUAL)), scale=0.25
)


def _sample(rng: Rng, index: int, x: Any, weight: Any, out: Sequence[int], **attrs: Any) -> Sample:
    """Scales are powers of two, so that every kernel meets the same ties."""
    channels = out[1] if weight.ndim == 4 else out[-1]
    own = (channels,) if index % 2 else ()
    scale = np.asarray(2.0 ** -rng.integers(10, 13, own), _FLOAT32)
    x_zero_point = integers(rng, x.dtype) if index % 4 else None
    weight_zero_point = integers(rng, weight.dtype, *own) if index % 5 > 2 else None
    bias = rng.integers(-64, 64, channels).astype(_FLOAT32) / 16 if index % 4 != 1 else None
    epilogue, residual = (SUMS, _REQUANTIZED, _BLOCK)[index % 3], integers(rng, np.uint8, *out)
    residual = channels_last(residual) if "data_format" in attrs else residual
    operands = [residual] if epilogue is _BLOCK else []
    inputs = x, weight, scale, x_zero_point, weight_zero_point, bias, operands
    return Sample(*inputs, epilogue=epilogue, **attrs)


def _conv2d_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    conv2d: Any = convolution.conv2d
    for index, sample in enumerate(conv2d.op.samples(rng, _FLOAT32)):
        out = conv2d(*sample.inputs, **sample.attrs, backend="reference").numpy()
        out = np.moveaxis(out, -1, 1) if "data_format" in sample.attrs else out
        x, filter = (each.shape for each in sample.inputs)
        factors = integers(rng, dtype, *x), integers(rng, BYTES[index % 5 == 4], *filter)
        yield _sample(rng, index, *factors, out.shape, **sample.attrs)


def _linear_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    extremes = np.full((2, 64), np.iinfo(dtype).max, dtype), np.full((64, 3), -128, np.int8)
    yield Sample(*extremes, np.float32(1), None, None, None, [])
    for index, batch in enumerate([(), (0,), (1,), (17,), (2, 3), (2, 17, 3), (4,), (2,)]):
        depth, columns = pick(rng, 1, 70)
        weight = integers(rng, BYTES[index % 5 == 4], depth, columns)
        yield _sample(rng, index, integers(rng, dtype, *batch, depth), weight, (*batch, columns))


def _pool_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    for sample in pooling.pool2d_samples(rng, _FLOAT32):
        attrs = dict(sample.attrs)
        if attrs.pop("pooling_type", None) and attrs.keys().isdisjoint(_AS_POOL2D):
            x = integers(rng, dtype, *sample.inputs[0].shape)
            yield Sample(x, np.float32(0.1), integers(rng, dtype), **attrs)
    x = integers(rng, dtype, 2, 19, 4, 6)
    yield Sample(x, np.float32(0.25), kernel_size=2, epilogue=_REQUANTIZED)


@define_op(
    inputs=[
        *("input", "filter", "scale"),
        *("input_zero_point?", "filter_zero_point?", "bias?", "*operands?"),
    ],
    images=["input", "operands", "out"],
    broadcasts=["operands"],
    dtypes=BYTES,
    normalize=convolution.normalize,
    infer=_conv2d_specs,
    reference=_conv2d_reference,
    decompose=_conv2d_parts,
    samples=_conv2d_samples,
)
def conv2d_int8(
    input: TensorLike,
    filter: TensorLike,
    scale: TensorLike,
    input_zero_point: TensorLike | None = None,
    filter_zero_point: TensorLike | None = None,
    bias: TensorLike | None = None,
    operands: Sequence[TensorLike] = (),
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    padding_algorithm: str = "EXPLICIT",
    dilations: Ints = (1, 1),
    groups: int = 1,
    data_format: str = "NCHW",
    *,
    epilogue: Expr = SUMS,
    **choice: Unpack[Choice],
) -> Tensor:
    """`epilogue` of `conv2d_integer(...) * scale + bias`, as its input 0, and of `operands`.

    `scale` is the input's times the filter's: one float32, or `[OC]` as `bias` is. The result is
    float32, or what the epilogue makes of that: end it in `quantize_per_tensor` to stay in 8 bits.
    """


@define_op(
    inputs=["x", "weight", "scale", "x_zero_point?", "weight_zero_point?", "bias?", "*operands?"],
    dtypes=BYTES,
    infer=_linear_specs,
    reference=_linear_reference,
    decompose=_linear_parts,
    samples=_linear_samples,
)
def linear_int8(
    x: TensorLike,
    weight: TensorLike,
    scale: TensorLike,
    x_zero_point: TensorLike | None = None,
    weight_zero_point: TensorLike | None = None,
    bias: TensorLike | None = None,
    operands: Sequence[TensorLike] = (),
    *,
    epilogue: Expr = SUMS,
    **choice: Unpack[Choice],
) -> Tensor:
    """As `conv2d_int8`, for `matmul_integer` by a `weight` of shape `[in, out]`."""


@define_op(
    inputs=["x", "scale", "x_zero_point?", "*operands?"],
    images=["x", "operands", "out"],
    broadcasts=["operands"],
    dtypes=BYTES,
    normalize=_pool_attrs,
    infer=_pool_specs,
    reference=_pool_reference,
    decompose=_pool_parts,
    samples=_pool_samples,
)
def avg_pool2d_int8(
    x: TensorLike,
    scale: TensorLike,
    x_zero_point: TensorLike | None = None,
    operands: Sequence[TensorLike] = (),
    *,
    kernel_size: Ints,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    ceil_mode: bool = False,
    exclusive: bool = True,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
    epilogue: Expr = SUMS,
    **choice: Unpack[Choice],
) -> Tensor:
    """As `conv2d_int8`, for the means that `pool2d` takes. `pool` gives the maxima of integers."""
