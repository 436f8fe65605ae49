"""Watching what goes into each layer while a float model runs on samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from opreg.errors import InvalidArgumentError
from opreg.graph.core import Graph
from opreg.graph.examples import Examples
from opreg.quantization.equalizing import Equalizer
from opreg.quantization.layers import Flow, Key, layers_of
from opreg.quantization.placement import wanted
from opreg.quantization.ranges import Histogram, Method
from opreg.quantization.recipe import Calibrated, Recipe, packed
from opreg.quantization.samples import Sample
from opreg.tensors.core import Tensor


class _Seen:
    def __init__(self) -> None:
        self.input, self.output = Histogram(), Histogram()
        self.sums: Any = 0.0  # of each input channel
        self.count = 0
        self.equalizer: Equalizer | None = None

    @np.errstate(all="ignore")
    def see_input(self, channel_axis: int, tensor: Tensor) -> None:
        self.input.add(x := tensor.numpy())
        rows = np.moveaxis(x, channel_axis, -1)
        self.sums += rows.sum(tuple(range(x.ndim - 1)), np.float64)
        self.count += x.size // rows.shape[-1]

    def see_output(self, tensor: Tensor) -> None:
        self.output.add(tensor.numpy())


def calibrated(
    model: Callable[..., Any],
    samples: Iterable[Sample],
    recipe: Recipe,
    method: Method,
    percentile: float,
) -> Recipe:
    seen: defaultdict[Key, _Seen] = defaultdict(_Seen)

    def watched(graph: Graph, known: Examples) -> Graph:
        layers = wanted(layers_of(graph, known, recipe.mode), recipe)
        inputs = [
            (layer.input, partial(seen[layer.key].see_input, layer.channel_axis))
            for layer in layers
            if layer.kind != "embedding"
        ]
        flow = Flow(graph, layers)
        outputs = [(x.result, seen[x.key].see_output) for x in flow.shortcuts()]
        for link in flow.links() if method == "mse" else ():
            writer = seen[link.writer.key]
            writer.equalizer = writer.equalizer or Equalizer(link, known)
            outputs.append((link.readers[0].input, writer.equalizer.see))
        return replace(graph, taps=(*inputs, *outputs))

    for sample in samples:
        sample.given_to(model, watched)
        for (name, _), each in seen.items():
            if not (each.input.is_finite and each.output.is_finite):
                raise InvalidArgumentError(
                    f"[quantize] sample {sample.number} brings NaN or infinity to the layer {name}"
                )

    range_of = partial(
        Histogram.range, method=method, percentile=percentile, symmetric=recipe.symmetric
    )
    layers = []
    for key, each in seen.items():
        input, output = range_of(each.input), range_of(each.output)
        if any(input):  # zeros say nothing of a range
            means = packed(each.sums / each.count)
            equalized = each.equalizer.result(recipe.symmetric) if each.equalizer else None
            layers.append(
                Calibrated(*key, input, output if any(output) else None, means, equalized)
            )
    if seen and not layers:
        raise InvalidArgumentError("[quantize] the samples bring nothing but zeros to every layer")
    return msgspec.structs.replace(recipe, layers=tuple(layers))
