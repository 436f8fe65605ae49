"""Layers on 8-bit integers, and linear layers whose weights alone are quantised."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from opreg import Arg, Context, Declined, Key, Spec, ops
from opreg.backends.host.epilogue import epilogue_of
from opreg.backends.host.kernel import AS_IT_LIES, PLAIN, kernel
from opreg.backends.host.quantized import depthwise, pooling
from opreg.backends.host.quantized.product import Images, Product
from opreg.backends.host.quantized.terms import ending_of
from opreg.backends.host.quantized.weight_only import WeightOnly
from opreg.op import Attrs, Expr
from opreg.ops import convolution
from opreg.ops.fused import SUMS
from opreg.ops.quantization import BYTES
from opreg.ops.windows import Sweep

Run = Callable[..., np.ndarray]


def _arguments(name: str, spec: Spec, attrs: Attrs, key: Key) -> Arg | None:
    """Weights that are a transposed view are packed from where they lie."""
    if name in ("weight", "y") and not spec.layout.blocks:
        return AS_IT_LIES
    if name == "bias":
        return Arg(dtype=np.float32)
    return PLAIN if name == "filter" else None


class _Reordered:
    """A `run` that takes the arrays of its op in another order."""

    def __init__(self, run: Any, order: Callable[..., tuple[Any, ...]]) -> None:
        self._run, self._order = run, order

    def __call__(self, ctx: Context, *inputs: Any) -> np.ndarray:
        return self._run(ctx, *self._order(*inputs))

    def for_replay(self, ctx: Context, scratch: Any, *inputs: Any) -> Callable[[], Any] | None:
        return self._run.for_replay(ctx, scratch, *self._order(*inputs))


def _scale_after_zero_points(x: Any, weights: Any, scale: Any, *rest: Any) -> tuple[Any, ...]:
    *zero_points, bias, operands = rest
    return x, weights, *zero_points, scale, bias, *operands


def _channels_last(filter: np.ndarray) -> np.ndarray:
    return filter.transpose(0, 2, 3, 1)


def _convolution(ctx: Context, zero_points: Any, ending: Any, attrs: Attrs) -> Run:
    x, filter, *_ = ctx.inputs
    sweeps = convolution.sweeps(x.shape[2:], filter, attrs)
    images = Images(x.shape[0], sweeps[0], sweeps[1], filter.shape[1], attrs["groups"])
    if depthwise.suits(images, filter.shape[0]):
        return depthwise.Depthwise(ctx, images, zero_points, *ending)
    return Product(ctx, images, "filter", _channels_last, zero_points, *ending)


def _matrix_product(ctx: Context, name: str, zero_points: Any, ending: Any) -> Run:
    x, weight, *_ = ctx.inputs
    down, across = (Sweep(size, 1, 1, 1, 0, 0) for size in (prod(x.shape[:-1]), 1))
    by_column = np.transpose if weight.layout.is_plain else np.asarray
    images = Images(1, down, across, x.shape[-1], 1)
    return Product(ctx, images, name, by_column, zero_points, *ending)


@kernel(ops.conv2d_int8, "tiled", "NHWC", args=_arguments)
def conv2d_int8(ctx: Context, *inputs: Any, epilogue: Expr, **attrs: Any) -> Run:
    _, _, scale, *zero_points, bias, operands = inputs
    ending = ending_of(ctx.outputs[0], scale, bias, operands, epilogue, 1)
    return _Reordered(_convolution(ctx, zero_points, ending, attrs), _scale_after_zero_points)


@kernel(ops.conv2d_integer, "tiled", "NHWC", args=_arguments)
def conv2d_integer(ctx: Context, input: Spec, filter: Spec, *zero_points: Any, **attrs: Any) -> Run:
    return _convolution(ctx, zero_points, ending_of(ctx.outputs[0], None, None, (), SUMS, 1), attrs)


@kernel(ops.linear_int8, "tiled", "PLAIN", args=_arguments)
def linear_int8(ctx: Context, *inputs: Any, epilogue: Expr) -> Run:
    _, _, scale, *zero_points, bias, operands = inputs
    ending = ending_of(ctx.outputs[0], scale, bias, operands, epilogue, -1)
    return _Reordered(_matrix_product(ctx, "weight", zero_points, ending), _scale_after_zero_points)


@kernel(ops.matmul_integer, "tiled", "PLAIN", args=_arguments)
def matmul_integer(ctx: Context, x: Spec, y: Spec, *zero_points: Any) -> Run:
    if y.ndim != 2 or (zero_points[0] and zero_points[0].size > 1):
        raise Declined("is for rows with one zero point, times one matrix")
    return _matrix_product(
        ctx, "y", zero_points, ending_of(ctx.outputs[0], None, None, (), SUMS, -1)
    )


@kernel(ops.linear_weight_only, "tiled", "PLAIN", args=_arguments)
def linear_weight_only(
    ctx: Context, *inputs: Any, bits: int, block_size: int, epilogue: Expr
) -> Run:
    x, *_, bias, operands = inputs
    if not x.size or block_size * bits % 8:
        raise Declined("has nothing to sum, or blocks that end inside a byte")
    ending = epilogue_of(ctx.outputs[0], bias, operands, epilogue, -1, x.dtype)
    return WeightOnly(ctx, bits, block_size, *ending)


@kernel(ops.avg_pool2d_int8, "vectorised", "NHWC", args=None)
def avg_pool2d_int8(ctx: Context, *inputs: Any, epilogue: Expr, **attrs: Any) -> Run:
    x, scale, zero_point, operands = inputs
    if prod(attrs["kernel_size"]) > pooling.MOST_PIXELS:
        raise Declined(f"sums up to {pooling.MOST_PIXELS} pixels")
    ending = ending_of(ctx.outputs[0], scale, None, operands, epilogue, 1)
    run = pooling.means(ctx, x, zero_point, *ending, attrs)
    return _Reordered(run, lambda x, scale, zero_point, operands: (x, zero_point, scale, *operands))


@kernel(ops.pool, "bytes", "NHWC", BYTES, args=None, priority=1)
def max_pool(ctx: Context, x: Spec, **attrs: Any) -> Run:
    if max(attrs["dilations"]) > 1:
        raise Declined("is not for dilated windows")
    return pooling.maxima(ctx, x, attrs)
