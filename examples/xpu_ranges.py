"""ResNet-50 as calls of conv2d_xpu, with each range in our own hands. quantize.py runs it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from resnet import Conv, Layer, ResNet50

import opreg
from opreg import Tensor, ops
from opreg.backends.xpu import quantization
from opreg.quantization import LayerLoss, Noise, Report

Weights = Mapping[str, np.ndarray]

# These feed a pooling, which takes floats. Every other convolution hands on int8.
FLOAT_OUTPUTS = ("embedder.embedder", "encoder.stages.3.layers.2.layer.2")
ACT_TYPES = {None: 0, "relu": 1}


class Quantized(NamedTuple):
    """What one convolution hands to the next: int8 values, and the magnitude of 127."""

    values: Tensor
    max: Tensor | None = None

    @classmethod
    def of(cls, x: "Quantized | Tensor | None") -> "Quantized":
        return x if isinstance(x, Quantized) else cls(x)

    def real(self) -> np.ndarray:
        values = np.asarray(self.values)
        return values if self.max is None else values * (self.max.numpy().max() / 127)


Activations = Quantized | Tensor


def int8_layer(conv: Conv, ranges: Mapping[str, Tensor] | None, per_channel: bool) -> Layer:
    """`conv` as one conv2d_xpu. Without `ranges`, each call measures its own."""
    names = f"{conv.name}:in", f"{conv.name}:out"
    if ranges is not None and not ranges.keys() >= set(names):
        raise SystemExit(f"error: these ranges are not ResNet-50's: {conv.name} has none")
    in_range, out_range = (ranges[name] if ranges else None for name in names)
    weights = quantization.quantize_weights(conv.filter, "int8", per_channel)
    out_dtype = "float32" if conv.name in FLOAT_OUTPUTS else "int8"

    def layer(x: Activations, residual: Activations | None = None) -> Activations:
        x, branch = Quantized.of(x), Quantized.of(residual)
        out, out_max = ops.conv2d_xpu(
            x.values,
            in_range if x.max is None else x.max,
            **weights._asdict(),
            bias=conv.bias,
            branch=branch.values,
            branch_max=branch.max,
            out_max_in=out_range,
            strides=conv.stride,
            paddings=conv.filter.shape[2] // 2,
            act_type=ACT_TYPES[conv.activation],
            out_dtype=out_dtype,
        )
        return Quantized(out, out_max) if out_dtype == "int8" else out

    return layer


class Watched:
    """A ResNet-50 that returns its logits, and what went in and came out of each convolution."""

    def __init__(
        self, weights: Weights, backend: str, convert: Callable[[Conv], Layer] = lambda conv: conv
    ) -> None:
        self.layers: dict[str, Layer] = {}
        self._backend, self._seen = backend, {}

        def watch(conv: Conv) -> Layer:
            layer = self.layers[conv.name] = convert(conv)

            def watched(x: Activations, residual: Activations | None = None) -> Activations:
                out = layer(x, residual)
                self._seen |= {f"{conv.name}:in": x, f"{conv.name}:out": out}
                self.residuals[conv.name] = residual
                return out

            return watched

        self.residuals: dict[str, Activations | None] = {}
        self._model = ResNet50(weights, wrap=watch)

    def __call__(self, batch: np.ndarray) -> dict[str, Activations]:
        with opreg.use(self._backend):
            logits = self._model(batch)
        seen, self._seen = self._seen, {}
        return seen | {"logits:out": logits}


class ByHand:
    """Call it for the logits. Without `ranges`, each layer measures its own in every call."""

    def __init__(
        self, weights: Weights, ranges: Mapping[str, Tensor] | None, per_channel: bool
    ) -> None:
        self._exact = Watched(weights, "auto")
        self._rounded = Watched(weights, "xpu", lambda conv: int8_layer(conv, ranges, per_channel))
        options = {"precision": "int8", "per_channel": per_channel}  # for the classifier
        self._settings = {"fallback": "error", "backends": {"xpu": {"options": options}}}

    def __call__(self, batch: np.ndarray) -> Tensor:
        with opreg.options(**self._settings):
            return self._rounded(batch)["logits:out"]

    def report(self, batches: Iterable[np.ndarray]) -> Report:
        alone, accumulated = defaultdict(Noise), defaultdict(Noise)
        for batch in batches:
            want = self._exact(batch)
            with opreg.options(**self._settings), opreg.use("xpu"):
                for name, got in self._rounded(batch).items():
                    accumulated[name].add(Quantized.of(got).real(), want[name])
                for name, layer in self._rounded.layers.items():
                    got = layer(want[f"{name}:in"], self._exact.residuals[name])
                    alone[name].add(Quantized.of(got).real(), want[f"{name}:out"])
        layers = [LayerLoss(short_name(x), alone[x], accumulated[f"{x}:out"]) for x in alone]
        return Report(layers, accumulated["logits:out"])


def short_name(name: str) -> str:
    """`encoder.stages.1.layers.0.layer.2` becomes `stage1.block0.conv2`."""
    name = name.replace("embedder.embedder", "stem").replace("encoder.stages.", "stage")
    return name.replace("layers.", "block").replace("layer.", "conv")
