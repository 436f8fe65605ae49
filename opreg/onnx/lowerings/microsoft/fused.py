"""Activations, products and norms with their neighbours."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg.errors import Declined
from opreg.graph import Builder, Value
from opreg.graph.idioms import counting, filled
from opreg.onnx.lowerings.elementwise import swish
from opreg.onnx.lowerings.microsoft.common import lowers, plus
from opreg.onnx.lowerings.norms import layer_normalization, rms_normalization
from opreg.onnx.lowerings.products import gemm, transposed
from opreg.onnx.lowerings.windows import conv

_ACTIVATIONS = {
    "Clip": "clip",
    "HardSigmoid": "hard_sigmoid",
    "LeakyRelu": "leaky_relu",
    "Relu": "relu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
}


def _activated(call: Builder, x: Value, activation: str, parameters: Sequence[float]) -> Any:
    if activation and activation not in _ACTIVATIONS:
        raise Declined(f"its activation is {activation!r}")
    return call(_ACTIVATIONS[activation], x, *parameters) if activation else x


@lowers("Gelu", "BiasGelu")
def gelu(call: Builder, x: Value, bias: Value | None = None) -> Any:
    return call("gelu", plus(call, x, bias))


@lowers("FastGelu")
def fast_gelu(call: Builder, x: Value, bias: Value | None = None) -> Any:
    return call("gelu_tanh", plus(call, x, bias))


@lowers("QuickGelu")
def quick_gelu(call: Builder, x: Value, *, alpha: float = 1.702) -> Any:
    return swish(call, x, alpha=alpha)


@lowers("FusedConv")
def fused_conv(
    call: Builder,
    x: Value,
    filter: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Any:
    out = plus(call, conv(call, x, filter, bias, **attrs), residual)
    return _activated(call, out, activation, activation_params)


@lowers("FusedGemm")
def fused_gemm(call: Builder, *inputs: Any, activation: str = "", **attrs: Any) -> Any:
    names = "activation_alpha", "activation_beta"
    parameters = [attrs.pop(name) for name in names if name in attrs]
    return _activated(call, gemm(call, *inputs, **attrs), activation, parameters)


@lowers("FusedMatMul")
def fused_matmul(
    call: Builder,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Any:
    def arranged(x: Value, has_rows_first: int, is_transposed: int) -> Value:
        x = call("transpose", x, (*range(1, x.ndim - 1), 0, x.ndim - 1)) if has_rows_first else x
        return transposed(call, x, is_transposed)

    out = call("matmul", arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return call("multiply", out, alpha)


@lowers("SkipLayerNormalization")
def skip_layer_normalization(
    call: Builder,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Any:
    total = call("add", plus(call, x, bias), skip)
    return layer_normalization(call, total, scale, shift, epsilon=epsilon), None, None, total


@lowers("SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    call: Builder,
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Any:
    total = call("add", plus(call, x, bias), skip)
    return rms_normalization(call, total, scale, epsilon=epsilon), None, None, total


@lowers("EmbedLayerNormalization")
def embed_layer_normalization(
    call: Builder,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Any:
    places = position_ids or counting(call, ids.sizes[1])
    total = call("add", call("gather", words, ids), call("gather", positions, places))
    total = plus(call, total, segment_ids and call("gather", segments, segment_ids))
    lengths = call("reduce_sum", mask, 1) if mask else filled(call, ids.sizes[:1], 0, np.int32)
    return layer_normalization(call, total, scale, shift, epsilon=epsilon), lengths, total
