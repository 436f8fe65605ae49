"""The models that torch runs as our peer and oracle."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

Weights = Mapping[str, np.ndarray]


def conv_norm(weights: Weights, name: str, stride: int = 1, relu: bool = True) -> nn.Sequential:
    filter = torch.tensor(weights[f"resnet.{name}.convolution.weight"])
    outputs, inputs, size, _ = filter.shape
    conv, norm = (
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )
    conv.weight.data = filter
    for key in ("weight", "bias", "running_mean", "running_var"):
        getattr(norm, key).data = torch.tensor(weights[f"resnet.{name}.normalization.{key}"])
    return nn.Sequential(conv, norm, *([nn.ReLU(inplace=True)] if relu else []))


class Residual(nn.Module):
    def __init__(self, weights: Weights, name: str, stride: int) -> None:
        super().__init__()
        depth = 3 if f"resnet.{name}.layer.2.convolution.weight" in weights else 2
        self.layers = nn.Sequential(
            *(
                conv_norm(
                    weights, f"{name}.layer.{i}", stride if i == depth - 2 else 1, i < depth - 1
                )
                for i in range(depth)
            )
        )
        self.shortcut: nn.Module = nn.Identity()
        if f"resnet.{name}.shortcut.convolution.weight" in weights:
            self.shortcut = conv_norm(weights, f"{name}.shortcut", stride, relu=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = self.layers(x)
        out += self.shortcut(x)
        return torch.relu_(out)


class ResNet(nn.Sequential):
    """A ResNet in eval mode, from weights that are named as in microsoft/resnet-50."""

    def __init__(self, weights: Weights) -> None:
        blocks = [
            Residual(weights, name, stride=2 if stage and not block else 1)
            for stage in range(4)
            for block in range(6)
            for name in [f"encoder.stages.{stage}.layers.{block}"]
            if f"resnet.{name}.layer.0.convolution.weight" in weights
        ]
        classifier = nn.Linear(*weights["classifier.1.weight"].shape[::-1])
        classifier.weight.data = torch.tensor(weights["classifier.1.weight"])
        classifier.bias.data = torch.tensor(weights["classifier.1.bias"])
        stem = conv_norm(weights, "embedder.embedder", stride=2), nn.MaxPool2d(3, 2, 1)
        super().__init__(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), classifier)
        self.eval()


def resnet50_weights(seed: int = 0) -> dict[str, np.ndarray]:
    """Random weights that keep activations near 1, for a machine that cannot download any."""
    rng, weights = np.random.default_rng(seed), {}

    def add(name: str, outputs: int, inputs: int, size: int, gain: float = 1) -> None:
        filter = rng.standard_normal((outputs, inputs, size, size), np.float32)
        weights[f"resnet.{name}.convolution.weight"] = filter * (1.5 / inputs / size**2) ** 0.5
        centres = {"weight": gain, "bias": 0, "running_mean": 0, "running_var": 1}
        for key, centre in centres.items():
            noise = rng.uniform(-0.1, 0.1, outputs).astype(np.float32)
            weights[f"resnet.{name}.normalization.{key}"] = centre + noise

    add("embedder.embedder", 64, 3, 7)
    channels = 64
    for stage, count in enumerate((3, 4, 6, 3)):
        width = 64 * 2**stage
        add(f"encoder.stages.{stage}.layers.0.shortcut", 4 * width, channels, 1)
        for block in range(count):
            name = f"encoder.stages.{stage}.layers.{block}.layer"
            add(f"{name}.0", width, channels, 1)
            add(f"{name}.1", width, width, 3)
            add(f"{name}.2", channels := 4 * width, width, 1, gain=0.3)
    weights["classifier.1.weight"] = rng.standard_normal((1000, channels), np.float32) / 45
    weights["classifier.1.bias"] = rng.standard_normal(1000, np.float32)
    return weights
