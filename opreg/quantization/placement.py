"""What a recipe comes to in one graph: each layer's integers and scales, and what is rounded."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opreg.errors import InvalidArgumentError
from opreg.graph.builder import Builder
from opreg.graph.core import Graph, Value
from opreg.graph.examples import Examples
from opreg.quantization import weights
from opreg.quantization.layers import Flow, Key, Layer, layers_of, matches
from opreg.quantization.ranges import Range
from opreg.quantization.recipe import Calibrated, Recipe, floats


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


@dataclass
class Gains:
    """What the channels of a convolution's input and output are multiplied by, if anything."""

    input: np.ndarray | None = None
    output: np.ndarray | None = None


@dataclass(frozen=True)
class QuantizedLayer:
    """`scales` lie along `axis`. With `bias_scales`, the bias is an int32."""

    layer: Layer
    weight: Value  # which the integers stand for
    integers: Value
    scales: Value
    axis: int
    block_size: int = 0
    bias: Value | None = None
    bias_scales: Value | None = None
    input: Affine | None = None  # if it was calibrated
    gains: Gains = field(default_factory=Gains)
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
    layers, seen = wanted(placement.found, recipe), {(x.name, x.checksum): x for x in recipe.layers}
    flow = Flow(graph, [layer for layer in layers if layer.key in seen])
    ranges, gains = _inputs(flow, seen)
    for layer in layers:
        call, key = Builder(layer.node.request, known), layer.key
        try:
            if recipe.mode != "static" or layer.kind == "embedding":
                placement.layers.append(_weights_only(call, layer, recipe))
            elif key in seen:
                affine = Affine.covering(ranges[key], recipe.symmetric)
                placement.layers.append(_static(call, layer, affine, gains[key], seen[key].means))
                placement.stored |= dict.fromkeys(flow.stored_as(layer.input), affine)
            else:
                placement.uncalibrated.append(layer)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"[quantize] {layer.name}: {error}") from None
    for layer in flow.shortcuts():
        if extent := seen[layer.key].output:
            placement.stored[layer.result] = Affine.covering(extent, recipe.symmetric)
    return placement


def _inputs(flow: Flow, seen: dict[Key, Calibrated]) -> tuple[dict[Key, Range], dict[Key, Gains]]:
    """Gains apply only while the layers on both sides of them are quantised."""
    ranges, gains = {key: each.input for key, each in seen.items()}, defaultdict[Key, Gains](Gains)
    for writer, readers in flow.links():
        if equalized := seen[writer.key].equalized:
            gains[writer.key].output = floats(equalized.gains)
            for reader in readers:
                ranges[reader.key], gains[reader.key].input = (
                    equalized.range,
                    floats(equalized.gains),
                )
    return ranges, gains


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
        layer, layer.weight, integers, scales, axis, block_size, layer.bias, is_dynamic=is_dynamic
    )


def _static(
    call: Builder, layer: Layer, input: Affine, gains: Gains, means: bytes
) -> QuantizedLayer:
    weight, bias, is_convolution = layer.weight, layer.bias, layer.kind == "conv2d"
    axis, has_fixed_bias = int(not is_convolution), bias.is_constant if bias else is_convolution
    if gains.input is not None or gains.output is not None:
        weight = call.folded(weights.equalized, weight, gains.input, gains.output)
    if bias and gains.output is not None:
        bias = call.folded(np.multiply, bias, gains.output)
    scales = call.folded(weights.channel_scales, weight, axis, 8)
    if is_convolution and bias and has_fixed_bias:
        scales = call.folded(weights.with_room_for_bias, scales, bias, input.scale)
    integers = call.folded(weights.integers, weight, scales, axis, 0, 8)
    if means and has_fixed_bias:
        terms = weight, integers, scales, axis, floats(means), gains.input
        bias = call.folded(weights.corrected_bias, bias, *terms)
    bias_scales = None
    if is_convolution and bias and has_fixed_bias:
        bias_scales = call.folded(np.multiply, scales, input.scale)
        bias = call.folded(weights.bias_integers, bias, bias_scales)
    return QuantizedLayer(layer, weight, integers, scales, axis, 0, bias, bias_scales, input, gains)
