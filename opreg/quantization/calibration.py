"""Watching what goes into each layer while a float model runs on samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from opreg.errors import InvalidArgumentError
from opreg.graph.core import Graph
from opreg.graph.examples import Examples
from opreg.quantization.equalizing import Amplifier, Attenuator, Channels
from opreg.quantization.layers import Flow, Key, layers_of
from opreg.quantization.placement import wanted
from opreg.quantization.ranges import Histogram, Method
from opreg.quantization.recipe import Calibrated, Recipe, packed
from opreg.quantization.samples import Sample
from opreg.tensors.core import Tensor


class _Seen:
    """Of one layer."""

    def __init__(self) -> None:
        self.input, self.output, self.channels = Histogram(), Histogram(), Channels()
        self.attenuator: Attenuator | None = None
        self.amplifier: tuple[Amplifier, Channels] | None = None  # with what its readers see

    def see_input(self, channel_axis: int, tensor: Tensor) -> None:
        self.input.add(x := tensor.numpy())
        self.channels.add(x, channel_axis)

    def see_output(self, tensor: Tensor) -> None:
        self.output.add(tensor.numpy())

    def result(self, key: Key, method: Method, percentile: float, symmetric: bool) -> Calibrated:
        input, output = (
            each.range(method, percentile=percentile, symmetric=symmetric)
            for each in (self.input, self.output)
        )
        return Calibrated(
            *key,
            input,
            output if any(output) else None,
            packed(self.channels.sums / self.channels.count),
            self.attenuator.result(self.channels, symmetric) if self.attenuator else None,
            self.amplifier[0].result(self.amplifier[1], symmetric) if self.amplifier else None,
        )


def calibrated(
    model: Callable[..., Any],
    samples: Iterable[Sample],
    recipe: Recipe,
    method: Method,
    percentile: float,
) -> Recipe:
    seen: defaultdict[Key, _Seen] = defaultdict(_Seen)

    def watched(graph: Graph, known: Examples) -> Graph:
        found = wanted(layers_of(graph, known, recipe.mode), recipe)
        flow = Flow(graph, layers := [layer for layer in found if layer.kind != "embedding"])
        inputs = [(x.input, partial(seen[x.key].see_input, x.channel_axis)) for x in layers]
        outputs = [(x.result, seen[x.key].see_output) for x in flow.shortcuts()]
        if method == "mse":
            for writer, readers in flow.links():
                seen[writer.key].amplifier = (
                    Amplifier(readers, known),
                    seen[readers[0].key].channels,
                )
            for readers in flow.readers("linear").values():
                attenuator = Attenuator(readers, known)
                for reader in readers:
                    seen[reader.key].attenuator = attenuator
        return replace(graph, taps=(*inputs, *outputs))

    for sample in samples:
        sample.given_to(model, watched)
        for (name, _), each in seen.items():
            if not (each.input.is_finite and each.output.is_finite):
                raise InvalidArgumentError(
                    f"[quantize] sample {sample.number} brings NaN or infinity to the layer {name}"
                )
    reached = {key: each for key, each in seen.items() if any(each.input.range("minmax"))}
    if seen and not reached:  # zeros say nothing of a range
        raise InvalidArgumentError("[quantize] the samples bring nothing but zeros to every layer")
    layers = (
        each.result(key, method, percentile, recipe.symmetric) for key, each in reached.items()
    )
    return msgspec.structs.replace(recipe, layers=tuple(layers))
