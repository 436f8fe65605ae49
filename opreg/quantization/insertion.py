"""Writing quantise and dequantise nodes, as a quantised ONNX file has them.

The graph is then right on any backend, and the patterns turn what they know into integer ops.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from opreg.graph.builder import Builder
from opreg.graph.core import Graph, Node, Value
from opreg.graph.examples import Examples
from opreg.graph.idioms import dynamically_quantized
from opreg.graph.rewriting import Sweep
from opreg.quantization.placement import Affine, Placement, QuantizedLayer


def inserted(graph: Graph, known: Examples, placement: Placement) -> Graph:
    layers = {each.layer.result: each for each in placement.layers}

    def write(node: Node, call: Builder) -> Value:
        (result,) = node.outputs
        if quantized := layers.get(result):
            out = written(call, quantized, node, placement.reads_stored(quantized))
        else:
            (out,) = call.add(node.op, node.inputs, node.attrs, node.request).outputs
        return rounded(call, out, placement.stored[result]) if result in placement.stored else out

    sweep = Sweep(graph, known)
    for node in sweep:
        is_touched = node.outputs[0] in layers or node.outputs[0] in placement.stored
        if is_touched and (reason := sweep.replace([node], partial(write, node))):
            sweep.notes.append(f"{node.label} is not quantised: {reason}")
    return sweep.finished()


def rounded(call: Builder, x: Value, affine: Affine) -> Value:
    return call("dequantize_linear", call("quantize_linear", x, *affine), *affine)


def written(call: Builder, quantized: QuantizedLayer, node: Node, is_rounded: bool) -> Value:
    """What takes the place of the layer's `node`, whose input may be rounded already."""
    if quantized.layer.kind == "embedding":
        return _rows(call, quantized, node)
    x, bias = node.inputs[0], (*node.inputs, None)[2]
    if quantized.bias_scales:
        bias = call("dequantize_linear", quantized.bias, quantized.bias_scales, None, 0)
    elif quantized.bias and quantized.bias.is_constant:
        bias = quantized.bias
    if quantized.attenuation and not is_rounded:
        x = call("multiply", x, quantized.attenuation)
    if quantized.is_dynamic:
        product = _dynamic_product(call, x, quantized)
        return call("add", product, bias) if bias else product
    if quantized.input and not is_rounded:
        x = rounded(call, x, quantized.input)
    form = quantized.axis, quantized.block_size
    weight = call("dequantize_linear", quantized.integers, quantized.scales, None, *form)
    if node.op.name != "conv2d":
        return call(node.op, x, weight, bias, *node.inputs[3:], **node.attrs)
    if bias:
        return call("fused_conv2d", x, weight, bias, **node.attrs)
    return call("conv2d", x, weight, **node.attrs)


def _rows(call: Builder, quantized: QuantizedLayer, node: Node) -> Value:
    """Only the rows that are looked up are dequantised."""

    def looked_up(table: Value) -> Any:
        inputs = (table if x is quantized.layer.weight else x for x in node.inputs)
        return call(node.op, *inputs, **node.attrs)

    scales = looked_up(call("reshape", quantized.scales, (-1, 1)))
    return call("multiply", call("cast", looked_up(quantized.integers), scales.dtype), scales)


def _dynamic_product(call: Builder, x: Value, quantized: QuantizedLayer) -> Value:
    integers, scale, zero_point = dynamically_quantized(call, x)
    sums = call("matmul_integer", integers, quantized.integers, zero_point)
    scales = call("multiply", scale, quantized.scales)
    return call("multiply", call("cast", sums, np.float32), scales)
