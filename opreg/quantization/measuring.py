"""Running the float and the quantised model side by side, for a report."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opreg.dtypes import is_inexact
from opreg.errors import InvalidArgumentError
from opreg.graph.builder import Builder
from opreg.graph.core import Graph, Value
from opreg.graph.examples import Examples
from opreg.quantization.insertion import inserted, rounded, written
from opreg.quantization.layers import Key, Layer
from opreg.quantization.placement import QuantizedLayer, placed
from opreg.quantization.recipe import Recipe
from opreg.quantization.report import LayerLoss, Noise, Report
from opreg.quantization.samples import Sample
from opreg.tensors.core import Tensor, constant
from opreg.tensors.trees import flatten, is_array

Tap = tuple[Value, Callable[[Tensor], None]]


def float_outputs(result: Any) -> list[np.ndarray]:
    flatten(result, leaves := list[Any]())
    arrays = [constant(leaf).numpy() for leaf in leaves if is_array(leaf)]
    if not (floats := [each for each in arrays if is_inexact(each.dtype)]):
        raise InvalidArgumentError("[quantize] the model returns no floats to measure an error on")
    return floats


def add_outputs(noise: Noise, got: list[np.ndarray], want: list[np.ndarray]) -> None:
    for pair in zip(got, want, strict=True):
        noise.add(*pair)


class _Meter:
    """Exact values wait here for their inexact twins. A layer may run often for one sample."""

    def __init__(self) -> None:
        self.noise, self.waiting = Noise(), deque[np.ndarray]()

    def expect(self, exact: Tensor) -> None:
        self.waiting.append(exact.numpy().copy())

    def meet(self, gains: np.ndarray | None, inexact: Tensor) -> None:
        if self.waiting:
            got = inexact.numpy()
            self.noise.add(got if gains is None else got / gains, self.waiting.popleft())


class _Meters:
    """Those of one layer."""

    def __init__(self) -> None:
        self.alone, self.accumulated, self.weights = _Meter(), _Meter(), Noise()
        self.input: _Meter | None = None

    def beside_exact(self, call: Builder, quantized: QuantizedLayer) -> Iterator[Tap]:
        """Writes the layer's quantised twin, whose result goes no further."""
        layer, node = quantized.layer, quantized.layer.node
        self.weights = _rounding_of_weights(quantized, call.known)
        if quantized.input:
            self.input, gains = self.input or _Meter(), _by_channel(quantized.gains.input, layer)
            x = layer.input if gains is None else call("multiply", layer.input, gains)
            node = replace(node, inputs=(rounded(call, x, quantized.input), *node.inputs[1:]))
            yield layer.input, self.input.expect
            yield node.inputs[0], partial(self.input.meet, gains)
        yield from ((layer.result, each.expect) for each in (self.alone, self.accumulated))
        twin = written(call, quantized, node, is_rounded=bool(quantized.input))
        yield twin, partial(self.alone.meet, _by_channel(quantized.gains.output, layer))

    def within_model(self, quantized: QuantizedLayer) -> Tap:
        gains = _by_channel(quantized.gains.output, quantized.layer)
        return quantized.layer.result, partial(self.accumulated.meet, gains)

    def loss(self, name: str) -> LayerLoss:
        of_input = self.input.noise if self.input else None
        return LayerLoss(name, self.alone.noise, self.accumulated.noise, self.weights, of_input)


def measured(model: Callable[..., Any], samples: Iterable[Sample], recipe: Recipe) -> Report:
    meters: defaultdict[Key, _Meters] = defaultdict(_Meters)

    def exact(graph: Graph, known: Examples) -> Graph:
        twins, taps = {}, list[Tap]()
        for quantized in placed(graph, known, recipe).layers:
            layer = quantized.layer
            twins[layer.result] = (call := Builder(layer.node.request, known)).nodes
            taps += meters[layer.key].beside_exact(call, quantized)
        nodes = [each for node in graph.nodes for each in (node, *twins.get(node.outputs[0], ()))]
        return replace(graph, nodes=tuple(nodes), taps=tuple(taps))

    def inexact(graph: Graph, known: Examples) -> Graph:
        placement = placed(graph, known, recipe)
        taps = [meters[each.layer.key].within_model(each) for each in placement.layers]
        return inserted(replace(graph, taps=tuple(taps)), known, placement)

    output = Noise()
    for sample in samples:
        want, got = (float_outputs(sample.given_to(model, each)) for each in (exact, inexact))
        add_outputs(output, got, want)
        for each in meters.values():
            each.accumulated.waiting.clear()
    return Report([each.loss(name) for (name, _), each in meters.items()], output)


def _by_channel(gains: np.ndarray | None, layer: Layer) -> np.ndarray | None:
    return gains[:, None, None] if gains is not None and layer.channel_axis == 1 else gains


def _rounding_of_weights(quantized: QuantizedLayer, known: Examples) -> Noise:
    call, form = (
        Builder(quantized.layer.node.request, known),
        (quantized.axis, quantized.block_size),
    )
    restored = call("dequantize_linear", quantized.integers, quantized.scales, None, *form)
    (noise := Noise()).add(known.array(restored), known.array(quantized.weight))
    return noise
