"""What a recipe comes to in one graph: each layer's integers and scales, and what is rounded."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opreg.errors import InvalidArgumentError
from opreg.graph.builder import Builder
from opreg.graph.core import Graph, Value
from opreg.graph.examples import Examples
from opreg.quantization import weights
from opreg.quantization.layers import Flow, Layer, layers_of, matches
from opreg.quantization.ranges import Range
from opreg.quantization.recipe import Calibrated, Recipe


class Affine(NamedTuple):
    """A real number is `(integer - zero_point) * scale`."""

    scale: np.ndarray
    zero_point: np.ndarray

    @classmethod
    def covering(cls, extent: Range, symmetric: bool) -> Affine:
        low, high = extent
        step = max(high, -low) / 127 if symmetric else (high - low) / 255
        scale = weights.floored(np.array(step), np.dtype(np.float32))
        zero = 0 if symmetric else round(-low / float(scale))
        return cls(scale, np.array(zero, np.int8 if symmetric else np.uint8))


@dataclass(frozen=True)
class QuantizedLayer:
    """`scales` lie along `axis`. With `bias_scales`, the bias is an int32."""

    layer: Layer
    integers: Value
    scales: Value
    axis: int
    block_size: int = 0
    bias: Value | None = None
    bias_scales: Value | None = None
    input: Affine | None = None  # if it was calibrated
    is_dynamic: bool = False


@dataclass
class Placement:
    found: list[Layer]  # whether quantised or not
    layers: list[QuantizedLayer] = field(default_factory=list)
    stored: dict[Value, Affine] = field(default_factory=dict)  # rounded for all of their readers
    uncalibrated: list[Layer] = field(default_factory=list)


def wanted(layers: list[Layer], recipe: Recipe) -> list[Layer]:
    return [x for x in layers if not any(matches(each, x.aliases) for each in recipe.keep_float)]


def placed(graph: Graph, known: Examples, recipe: Recipe) -> Placement:
    placement = Placement(layers_of(graph, known, recipe.mode))
    ranges = {(each.name, each.checksum): each for each in recipe.layers}
    for layer in wanted(placement.found, recipe):
        call = Builder(layer.node.request, known)
        try:
            if recipe.mode != "static" or layer.kind == "embedding":
                placement.layers.append(_weights_only(call, layer, recipe))
            elif layer.key in ranges:
                placement.layers.append(_static(call, layer, recipe, ranges[layer.key]))
            else:
                placement.uncalibrated.append(layer)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"[quantize] {layer.name}: {error}") from None
    static = [(each.layer, each.input) for each in placement.layers if each.input]
    flow = Flow(graph, [layer for layer, _ in static])
    for layer, affine in static:
        placement.stored |= dict.fromkeys(flow.stored_as(layer.input), affine)
    for layer in flow.shortcuts():
        if extent := ranges[layer.key].output:
            placement.stored[layer.result] = Affine.covering(extent, recipe.symmetric)
    return placement


def _weights_only(call: Builder, layer: Layer, recipe: Recipe) -> QuantizedLayer:
    is_linear = layer.kind == "linear"
    bits, block_size = (recipe.bits, recipe.block_size) if is_linear else (8, 0)
    if block_size:
        axis, scales = 0, call.folded(weights.block_scales, layer.weight, block_size, bits)
    else:
        axis = int(is_linear)
        scales = call.folded(weights.channel_scales, layer.weight, axis, bits)
    integers = call.folded(weights.integers, layer.weight, scales, axis, block_size, bits)
    is_dynamic = is_linear and recipe.mode == "dynamic"
    return QuantizedLayer(
        layer, integers, scales, axis, block_size, layer.bias, is_dynamic=is_dynamic
    )


def _static(call: Builder, layer: Layer, recipe: Recipe, seen: Calibrated) -> QuantizedLayer:
    affine, weight, bias = Affine.covering(seen.input, recipe.symmetric), layer.weight, layer.bias
    is_convolution, is_fixed = layer.kind == "conv2d", bias is None or bias.is_constant
    axis = int(not is_convolution)
    scales = call.folded(weights.channel_scales, weight, axis, 8)
    if is_convolution and bias and is_fixed:
        scales = call.folded(weights.with_room_for_bias, scales, bias, affine.scale)
    integers = call.folded(weights.integers, weight, scales, axis, 0, 8)
    if seen.means and is_fixed and (bias or is_convolution):
        means = np.frombuffer(seen.means, "<f4")
        bias = call.folded(weights.corrected_bias, bias, weight, integers, scales, axis, means)
    bias_scales = None
    if is_convolution and bias and is_fixed:
        bias_scales = call.folded(np.multiply, scales, affine.scale)
        bias = call.folded(weights.bias_integers, bias, bias_scales)
    return QuantizedLayer(layer, integers, scales, axis, 0, bias, bias_scales, affine)
