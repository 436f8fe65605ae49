"""Running the float and the quantised model side by side, for a report."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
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
from opreg.quantization.layers import Key
from opreg.quantization.placement import QuantizedLayer, placed
from opreg.quantization.recipe import Recipe
from opreg.quantization.report import LayerLoss, Noise, Report
from opreg.quantization.samples import Sample
from opreg.tensors.core import Tensor, constant
from opreg.tensors.trees import flatten, is_array


def float_outputs(result: Any) -> list[np.ndarray]:
    flatten(result, leaves := list[Any]())
    arrays = [constant(leaf).numpy() for leaf in leaves if is_array(leaf)]
    if not (floats := [each for each in arrays if is_inexact(each.dtype)]):
        raise InvalidArgumentError("[quantize] the model returns no floats to measure an error on")
    return floats


def add_outputs(noise: Noise, got: list[np.ndarray], want: list[np.ndarray]) -> None:
    for pair in zip(got, want, strict=True):
        noise.add(*pair)


class _Pairs:
    """Exact values wait here for their inexact twins. A layer may run often for one sample."""

    def __init__(self) -> None:
        self.noise, self.waiting = Noise(), deque[np.ndarray]()

    def expect(self, exact: Tensor) -> None:
        self.waiting.append(exact.numpy().copy())

    def meet(self, inexact: Tensor) -> None:
        if self.waiting:
            self.noise.add(inexact.numpy(), self.waiting.popleft())


def measured(model: Callable[..., Any], samples: Iterable[Sample], recipe: Recipe) -> Report:
    pairs: defaultdict[tuple[Key, str], _Pairs] = defaultdict(_Pairs)
    weights: dict[Key, Noise] = {}

    def exact(graph: Graph, known: Examples) -> Graph:
        """Beside each layer runs its quantised twin, whose result goes no further."""
        placement, taps = placed(graph, known, recipe), list[Any]()
        twins: dict[Value, Builder] = {}
        for quantized in placement.layers:
            layer = quantized.layer
            call = twins[layer.result] = Builder(layer.node.request, known)
            weights[layer.key] = _rounding_of_weights(quantized, known)
            inexact = {"alone": (layer.result, written(call, quantized, layer.node, False))}
            if quantized.input:
                inexact["input"] = layer.input, rounded(call, layer.input, quantized.input)
            for column, (want, got) in inexact.items():
                each = pairs[layer.key, column]
                taps += [(want, each.expect), (got, each.meet)]
            taps.append((layer.result, pairs[layer.key, "accumulated"].expect))
        nodes = []
        for node in graph.nodes:
            nodes += [node, *(twins[node.outputs[0]].nodes if node.outputs[0] in twins else ())]
        return replace(graph, nodes=tuple(nodes), taps=tuple(taps))

    def quantized(graph: Graph, known: Examples) -> Graph:
        placement = placed(graph, known, recipe)
        layers = [each.layer for each in placement.layers]
        taps = tuple((layer.result, pairs[layer.key, "accumulated"].meet) for layer in layers)
        return inserted(replace(graph, taps=taps), known, placement)

    output = Noise()
    for sample in samples:
        want, got = (float_outputs(sample.given_to(model, each)) for each in (exact, quantized))
        add_outputs(output, got, want)
        for each in pairs.values():
            each.waiting.clear()

    def noise(key: Key, column: str) -> Any:
        return pairs[key, column].noise if (key, column) in pairs else None

    layers = []
    for key, of_weights in weights.items():
        alone, accumulated, input = map(partial(noise, key), ("alone", "accumulated", "input"))
        layers.append(LayerLoss(key[0], alone, accumulated, of_weights, input))
    return Report(layers, output)


def _rounding_of_weights(quantized: QuantizedLayer, known: Examples) -> Noise:
    form = quantized.axis, quantized.block_size
    call = Builder(quantized.layer.node.request, known)
    restored = call("dequantize_linear", quantized.integers, quantized.scales, None, *form)
    (noise := Noise()).add(known.array(restored), known.array(quantized.layer.weight))
    return noise
