"""What a recipe comes to in one graph: each layer's integers and scales, and what is rounded."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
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

MIN_VOCABULARY = 4096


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
    """What the channels of a layer's input and output are multiplied by, if anything."""

    input: np.ndarray | None = None
    output: np.ndarray | None = None


@dataclass
class QuantizedLayer:
    """`scales` lie along `axis`. With `bias_scales`, the bias is an int32."""

    layer: Layer
    weight: Value  # which the integers stand for
    integers: Value
    scales: Value
    axis: int
    block_size: int = 0
    bits: int = 8
    bias: Value | None = None
    bias_scales: Value | None = None
    input: Affine | None = None  # if it was calibrated
    gains: Gains = field(default_factory=Gains)
    attenuation: Value | None = None  # the input's gains, where no layer before applies them
    is_dynamic: bool = False


@dataclass
class Placement:
    found: list[Layer]  # whether quantised or not
    layers: list[QuantizedLayer] = field(default_factory=list)
    stored: dict[Value, Affine] = field(default_factory=dict)  # rounded for all of their readers
    uncalibrated: list[Layer] = field(default_factory=list)

    def reads_stored(self, quantized: QuantizedLayer) -> bool:
        return quantized.layer.input in self.stored and not quantized.attenuation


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
            if key in seen and recipe.mode != "weights":
                is_static = recipe.mode == "static"
                input = Affine.covering(ranges[key], recipe.symmetric) if is_static else None
                placement.layers.append(_calibrated(call, layer, input, gains[key], seen[key]))
            elif recipe.mode != "static" or layer.kind == "embedding":
                is_last = layer is placement.found[-1]
                placement.layers.append(_uncalibrated(call, layer, recipe, is_last))
            else:
                placement.uncalibrated.append(layer)
        except ValueError as error:
            raise InvalidArgumentError(f"[quantize] {layer.name}: {error}") from None
    for each in placement.layers:
        if each.input and not each.attenuation:
            placement.stored |= dict.fromkeys(flow.stored_as(each.layer.input), each.input)
    for layer in flow.shortcuts():
        if extent := seen[layer.key].output:
            placement.stored[layer.result] = Affine.covering(extent, recipe.symmetric)
    return placement


def _inputs(flow: Flow, seen: dict[Key, Calibrated]) -> tuple[dict[Key, Range], dict[Key, Gains]]:
    """A convolution amplifies its output only while all its readers are quantised too."""
    ranges, gains = {key: each.input for key, each in seen.items()}, defaultdict[Key, Gains](Gains)
    equalized = {key: each.attenuated for key, each in seen.items() if each.attenuated}
    for writer, readers in flow.links():
        if amplified := seen[writer.key].amplified:
            gains[writer.key].output = floats(amplified.gains)
            equalized |= {reader.key: amplified for reader in readers}
    for key, each in equalized.items():
        ranges[key], gains[key].input = each.range, floats(each.gains)
    return ranges, gains


def _uncalibrated(call: Builder, layer: Layer, recipe: Recipe, is_last: bool) -> QuantizedLayer:
    """What maps to or from a vocabulary keeps 8 bits: there, 4 lose more than in all the rest."""
    weight, is_linear = layer.weight, layer.kind == "linear"
    is_head = is_linear and is_last and weight.shape[1] >= max(MIN_VOCABULARY, 2 * weight.shape[0])
    bits, block_size = (recipe.bits, recipe.block_size) if is_linear and not is_head else (8, 0)
    if block_size:
        axis, scales = 0, call.folded(weights.block_scales, weight, block_size, bits)
    else:
        axis = int(is_linear)
        scales = call.folded(weights.channel_scales, weight, axis, bits)
    integers = call.folded(weights.integers, weight, scales, axis, block_size, bits)
    is_dynamic = is_linear and recipe.mode == "dynamic"
    form = axis, block_size, bits
    return QuantizedLayer(layer, weight, integers, scales, *form, layer.bias, is_dynamic=is_dynamic)


def _calibrated(
    call: Builder, layer: Layer, input: Affine | None, gains: Gains, seen: Calibrated
) -> QuantizedLayer:
    weight, bias, is_convolution = layer.weight, layer.bias, layer.is_convolution
    axis, has_fixed_bias = int(not is_convolution), bias.is_constant if bias else is_convolution
    attenuation = None
    if is_convolution and (gains.input is not None or gains.output is not None):
        weight = call.folded(weights.equalized, weight, gains.input, gains.output)
    elif gains.input is not None:
        weight = call.folded(weights.attenuated, weight, gains.input)
        attenuation = call.folded(np.array, gains.input)
    if bias and gains.output is not None:
        bias = call.folded(np.multiply, bias, gains.output)
    scales = call.folded(weights.channel_scales, weight, axis, 8)
    input_scale = input.scale if input and is_convolution and has_fixed_bias else None
    if bias and input_scale:
        scales = call.folded(weights.with_room_for_bias, scales, bias, input_scale)
    integers = call.folded(weights.integers, weight, scales, axis, 0, 8)
    if seen.means and has_fixed_bias:
        terms = weight, integers, scales, axis, floats(seen.means), gains.input
        bias = call.folded(weights.corrected_bias, bias, *terms)
    quantized = QuantizedLayer(layer, weight, integers, scales, axis, bias=bias)
    if bias and input_scale:
        quantized.bias_scales = call.folded(np.multiply, scales, input_scale)
        quantized.bias = call.folded(weights.bias_integers, bias, quantized.bias_scales)
    return replace(
        quantized, input=input, is_dynamic=not input, gains=gains, attenuation=attenuation
    )
