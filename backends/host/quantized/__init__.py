"""Layers on 8-bit integers, and linear layers whose weights alone are quantised."""

from math import prod
from typing import Any

import numpy as np

from opreg import Arg, Context, Declined, Key, Spec, ops
from opreg.backends.host.epilogue import epilogue_of
from opreg.backends.host.kernel import AS_IT_LIES, PLAIN, kernel
from opreg.backends.host.quantized import depthwise, pooling, winograd
from opreg.backends.host.quantized.direct import Direct
from opreg.backends.host.quantized.ending import ending_of
from opreg.backends.host.quantized.layer import Images, Launches
from opreg.backends.host.quantized.weight_only import WeightOnly
from opreg.op import Attrs, Expr
from opreg.ops.convolution import window_axes
from opreg.ops.fused import SUMS
from opreg.ops.int8 import Layer
from opreg.ops.quantization import BYTES
from opreg.ops.windows import WindowAxis


def _arguments(name: str, spec: Spec, attrs: Attrs, key: Key) -> Arg | None:
    """Weights that are a transposed view are packed from where they lie."""
    if name in ("weight", "y") and spec.ndim == 2 and not spec.layout.blocks:
        return AS_IT_LIES
    if name == "bias":
        return Arg(dtype=np.float32)
    return PLAIN if name == "filter" else None


def _channels_last(filter: np.ndarray) -> np.ndarray:
    return filter.transpose(0, 2, 3, 1)


@kernel(ops.conv2d_int8, "tiled", "NHWC", args=_arguments)
@kernel(ops.conv2d_integer, "tiled", "NHWC", args=_arguments)
def convolution(ctx: Context, *inputs: Any, epilogue: Expr = SUMS, **attrs: Any) -> Launches:
    layer = Layer.of(inputs)
    (batch, _, *size), (filters, channels, *_) = layer.x.shape, layer.weights.shape
    down, across = window_axes(tuple(size), layer.weights, attrs)
    images = Images(batch, down, across, channels, attrs["groups"])
    ended = ending_of(ctx.outputs[0], layer, epilogue, 1)
    if depthwise.suits(images, filters):
        return depthwise.Depthwise(ctx, images, ended)
    if winograd.suits(layer, images):
        return winograd.Winograd(ctx, images, ended)
    return Direct(ctx, images, "filter", _channels_last, ended)


def _matrix_product(ctx: Context, name: str, layer: Layer, epilogue: Expr) -> Launches:
    *rows, depth = layer.x.shape
    down, across = (WindowAxis(size, 1, 1, 1, 0, 0) for size in (prod(rows), 1))
    by_column: Any = np.transpose if layer.weights.layout.is_plain else np.asarray
    ended = ending_of(ctx.outputs[0], layer, epilogue, -1)
    return Direct(ctx, Images(1, down, across, depth, 1), name, by_column, ended)


@kernel(ops.linear_int8, "tiled", "PLAIN", args=_arguments)
def linear_int8(ctx: Context, *inputs: Any, epilogue: Expr) -> Launches:
    return _matrix_product(ctx, "weight", Layer.of(inputs), epilogue)


@kernel(ops.matmul_integer, "tiled", "PLAIN", args=_arguments)
def matmul_integer(ctx: Context, *inputs: Any) -> Launches:
    layer = Layer.of(inputs)
    if layer.weights.ndim != 2 or (layer.x_zero and layer.x_zero.size > 1):
        raise Declined("is for rows with one zero point, times one matrix")
    return _matrix_product(ctx, "y", layer, SUMS)


@kernel(ops.linear_weight_only, "tiled", "PLAIN", args=_arguments)
def linear_weight_only(
    ctx: Context, *inputs: Any, bits: int, block_size: int, epilogue: Expr
) -> Launches:
    x, *_, bias, operands = inputs
    if not x.size or block_size * bits % 8:
        raise Declined("has nothing to sum, or blocks that end inside a byte")
    ending = epilogue_of(ctx.outputs[0], bias, operands, epilogue, -1, x.dtype)
    return WeightOnly(ctx, bits, block_size, *ending)


@kernel(ops.avg_pool2d_int8, "vectorised", "NHWC", args=None)
def avg_pool2d_int8(ctx: Context, *inputs: Any, epilogue: Expr, **attrs: Any) -> Launches:
    return pooling.Means(ctx, epilogue, attrs)


@kernel(ops.pool, "vectorised", "NHWC", BYTES, args=None, priority=1)
def max_pool(ctx: Context, x: Spec, **attrs: Any) -> Launches:
    return pooling.Maxima(ctx, attrs)
