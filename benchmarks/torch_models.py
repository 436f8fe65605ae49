"""The models that torch runs as our peer and oracle."""

import re
from collections.abc import Callable, Mapping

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


def download(repository: str) -> dict[str, np.ndarray]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(repository, "model.safetensors"))


def resnet18_weights() -> dict[str, np.ndarray]:
    """timm's pretrained weights, under the names that `ResNet` reads."""
    renames: dict[str, str | Callable[[re.Match[str]], str]] = {
        r"^conv1": "resnet.embedder.embedder.convolution",
        r"^bn1": "resnet.embedder.embedder.normalization",
        r"^layer(\d)": lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers",
        r"conv(\d)": lambda match: f"layer.{int(match[1]) - 1}.convolution",
        r"bn(\d)": lambda match: f"layer.{int(match[1]) - 1}.normalization",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
        r"^fc": "classifier.1",
    }
    weights = {}
    for name, array in download("timm/resnet18.a1_in1k").items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = array
    return weights


def unit(
    inputs: int, outputs: int, size: int, activation: type | None, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    after = [activation(inplace=True)] if activation else []
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *after)


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        squeezed = -(-channels // 32) * 8
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, squeezed, 1),
            nn.ReLU(),
            nn.Conv2d(squeezed, channels, 1),
            nn.Hardsigmoid(),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.gate(x) * x


class InvertedResidual(nn.Module):
    def __init__(
        self, inputs: int, size: int, wide: int, outputs: int, excites: bool, act: type, stride: int
    ) -> None:
        super().__init__()
        self.is_residual = stride == 1 and inputs == outputs
        self.layers = nn.Sequential(
            unit(inputs, wide, 1, act) if wide != inputs else nn.Identity(),
            unit(wide, wide, size, act, stride, groups=wide),
            SqueezeExcite(wide) if excites else nn.Identity(),
            unit(wide, outputs, 1, None),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.layers(x) if self.is_residual else self.layers(x)


class MobileNet(nn.Sequential):
    """MobileNetV3-Large, or its first `depth` blocks."""

    # Kernel size, expanded and output channels, squeeze-excite, activation, stride.
    BLOCKS = (
        (3, 16, 16, False, nn.ReLU, 1),
        (3, 64, 24, False, nn.ReLU, 2),
        (3, 72, 24, False, nn.ReLU, 1),
        (5, 72, 40, True, nn.ReLU, 2),
        *[(5, 120, 40, True, nn.ReLU, 1)] * 2,
        (3, 240, 80, False, nn.Hardswish, 2),
        (3, 200, 80, False, nn.Hardswish, 1),
        *[(3, 184, 80, False, nn.Hardswish, 1)] * 2,
        (3, 480, 112, True, nn.Hardswish, 1),
        (3, 672, 112, True, nn.Hardswish, 1),
        (5, 672, 160, True, nn.Hardswish, 2),
        *[(5, 960, 160, True, nn.Hardswish, 1)] * 2,
    )

    def __init__(self, depth: int = len(BLOCKS)) -> None:
        channels, blocks = 16, []
        for block in self.BLOCKS[:depth]:
            blocks.append(InvertedResidual(channels, *block))
            channels = block[2]
        super().__init__(
            unit(3, 16, 3, nn.Hardswish, stride=2),
            *blocks,
            unit(channels, 960, 1, nn.Hardswish),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(960, 1280),
            nn.Hardswish(inplace=True),
            nn.Dropout(0.2, inplace=True),
            nn.Linear(1280, 1000),
        )


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        def double(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(
                unit(inputs, outputs, 3, nn.ReLU), unit(outputs, outputs, 3, nn.ReLU)
            )

        super().__init__()
        rising = widths[-2::-1]
        self.downs = nn.ModuleList(map(double, (3, *widths), widths))
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in rising)
        self.merges = nn.ModuleList(double(2 * width, width) for width in rising)
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for down in self.downs[:-1]:
            skips.append(down(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.downs[-1](x)
        for up, merge in zip(self.ups, self.merges, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], dim=1))
        return self.head(x)


class Generator(nn.Sequential):
    """DCGAN's, from `[N, 100, 1, 1]` to 64 x 64 images."""

    def __init__(self, width: int = 64) -> None:
        channels, layers = 100, []
        for factor in (8, 4, 2, 1):
            stride, padding = (2, 1) if layers else (1, 0)
            layers += [
                nn.ConvTranspose2d(channels, width * factor, 4, stride, padding, bias=False),
                nn.BatchNorm2d(channels := width * factor),
                nn.ReLU(inplace=True),
            ]
        super().__init__(*layers, nn.ConvTranspose2d(width, 3, 4, 2, 1, bias=False), nn.Tanh())


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, width = x.shape
        projected = self.project(self.norm(x)).view(batch, length, 3, self.heads, -1)
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        attention = (query @ key.transpose(-2, -1) * key.shape[-1] ** -0.5).softmax(dim=-1)
        x = x + self.merge((attention @ value).transpose(1, 2).reshape(batch, length, width))
        return x + self.perceptron(x)


class Transformer(nn.Sequential):
    """A small encoder, from `[N, L]` tokens to `[N, L, vocabulary]` logits."""

    def __init__(self, vocabulary: int = 100, width: int = 32, heads: int = 4) -> None:
        layers = [EncoderLayer(width, heads) for _ in range(2)]
        super().__init__(nn.Embedding(vocabulary, width), *layers, nn.Linear(width, vocabulary))


@torch.no_grad()
def randomised(model: nn.Module, seed: int = 0) -> nn.Module:
    """`model` in eval mode, with weights that keep activations near 1 and uneven batch norms."""
    torch.manual_seed(seed)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(0.7, 1.3)
            module.running_var.uniform_(0.7, 1.3)
            module.bias.normal_(0, 0.1)
            module.running_mean.normal_(0, 0.1)
        elif isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight, a=0.5)
            if module.bias is not None:
                module.bias.normal_(0, 0.1)
    return model.eval()


# How each network is made, and the shape of one input.
CNNS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "ResNet-18": (lambda: ResNet(resnet18_weights()), (3, 224, 224)),
    "ResNet-50": (lambda: ResNet(download("microsoft/resnet-50")), (3, 224, 224)),
    "MobileNetV3": (lambda: randomised(MobileNet()), (3, 224, 224)),
    "U-Net": (lambda: randomised(UNet()), (3, 128, 128)),
    "DCGAN": (lambda: randomised(Generator()), (100, 1, 1)),
}
