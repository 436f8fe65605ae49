"""Models of the usual families from torchvision, timm and transformers, with random weights."""

import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

TOKENS = 128


class Entry(NamedTuple):
    make: Callable[[], torch.nn.Module]
    inputs: Callable[[int], tuple[torch.Tensor, ...]]


def images(batch: int) -> tuple[torch.Tensor, ...]:
    return (torch.randn(batch, 3, 224, 224),)


def sentences(batch: int) -> tuple[torch.Tensor, ...]:
    return torch.randint(1000, (batch, TOKENS)), torch.ones(batch, TOKENS, dtype=torch.long)


class Hidden(torch.nn.Module):
    """A transformers model as a function of token ids and their mask."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, attention_mask=mask)[0]


def of_torchvision(name: str) -> Entry:
    def make() -> torch.nn.Module:
        import torchvision

        return torchvision.models.get_model(name)

    return Entry(make, images)


def of_timm(name: str) -> Entry:
    def make() -> torch.nn.Module:
        import timm

        return timm.create_model(name)

    return Entry(make, images)


def of_transformers(kind: str, **sizes: Any) -> Entry:
    def make() -> torch.nn.Module:
        from transformers import AutoConfig, AutoModel

        return Hidden(AutoModel.from_config(AutoConfig.for_model(kind, use_cache=False, **sizes)))

    return Entry(make, sentences)


MINI = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
ZOO = {
    "ResNet-50": of_torchvision("resnet50"),
    "ResNeXt-50": of_torchvision("resnext50_32x4d"),
    "DenseNet-121": of_torchvision("densenet121"),
    "RegNetY-400MF": of_torchvision("regnet_y_400mf"),
    "MobileNetV3-L": of_torchvision("mobilenet_v3_large"),
    "ShuffleNetV2": of_torchvision("shufflenet_v2_x1_0"),
    "EfficientNet-B0": of_timm("efficientnet_b0"),
    "ConvNeXt-T": of_timm("convnext_tiny"),
    "ViT-S": of_timm("vit_small_patch16_224"),
    "MiniLM": of_transformers("bert", num_attention_heads=12, **MINI),
    "DistilBERT": of_transformers("distilbert"),
    "DistilGPT-2": of_transformers("gpt2", n_layer=6),
    "Small Llama": of_transformers("llama", num_attention_heads=6, num_key_value_heads=2, **MINI),
}


def chosen() -> list[str]:
    """Those that the regular expression in the variable MODELS finds, by default all."""
    return [name for name in ZOO if re.search(os.environ.get("MODELS", ""), name)]


def build(name: str) -> torch.nn.Module:
    """Its batch norms have seen data, or its activations would die out in denormals."""
    torch.manual_seed(0)
    model = ZOO[name].make().eval()
    norms = [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    with torch.no_grad():
        model(*ZOO[name].inputs(4 if norms else 1))
    return model.eval()
