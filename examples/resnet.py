"""ResNet-50 written op by op, with the pretrained weights of microsoft/resnet-50."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import opreg
from opreg import Tensor, ops

MODEL = "microsoft/resnet-50"
BLOCKS_PER_STAGE = (3, 4, 6, 3)
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def load_weights() -> dict[str, np.ndarray]:
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def load_labels() -> list[str]:
    names = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())["id2label"]
    return [names[str(index)] for index in range(len(names))]


def preprocess(image: Image.Image) -> np.ndarray:
    """A batch of one: the shorter side scaled to 256, and the central 224 x 224 normalised."""
    upright = ImageOps.exif_transpose(image).convert("RGB")
    square = ImageOps.fit(upright, (256, 256), Image.Resampling.BICUBIC)
    pixels = np.asarray(square, np.float32)[16:240, 16:240] / 255
    return np.ascontiguousarray(((pixels - MEAN) / STD).transpose(2, 0, 1)[None])


@dataclass(frozen=True)
class Conv:
    """A convolution with its batch norm folded in. Its constants are packed on the first call."""

    name: str
    filter: Tensor
    bias: Tensor
    stride: int
    activation: str | None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        padding = self.filter.shape[2] // 2
        return ops.fused_conv2d(
            x, self.filter, self.bias, residual, self.stride, padding, activation=self.activation
        )


Layer = Callable[..., Tensor]


class ResNet50:
    """Call it on `[N, 3, 224, 224]` for `[N, 1000]` logits. `wrap` may replace each convolution."""

    def __init__(
        self,
        weights: Mapping[str, np.ndarray],
        dtype: str = "float32",
        wrap: Callable[[Conv], Layer] = lambda conv: conv,
    ) -> None:
        def conv(name: str, stride: int = 1, activation: str | None = "relu") -> Layer:
            norm = f"resnet.{name}.normalization"
            gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
            filter = weights[f"resnet.{name}.convolution.weight"] * gain[:, None, None, None]
            bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
            folded = opreg.constant(filter, dtype=dtype), opreg.constant(bias)
            return wrap(Conv(name, *folded, stride, activation))

        self.dtype = dtype
        self.stem = conv("embedder.embedder", stride=2)
        self.blocks = []
        for stage, count in enumerate(BLOCKS_PER_STAGE):
            for block in range(count):
                name = f"encoder.stages.{stage}.layers.{block}"
                stride = 2 if stage and not block else 1
                shortcut = None if block else conv(f"{name}.shortcut", stride, activation=None)
                layers = [conv(f"{name}.layer.{i}", stride if i == 1 else 1) for i in range(3)]
                self.blocks.append((shortcut, *layers))
        self.weight = opreg.constant(weights["classifier.1.weight"].T, dtype=dtype)
        self.bias = opreg.constant(weights["classifier.1.bias"])

    def __call__(self, images: np.ndarray | Tensor) -> Tensor:
        x = images if images.dtype == self.dtype else ops.cast(images, self.dtype)
        x = ops.pool2d(self.stem(x), kernel_size=3, strides=2, paddings=1)
        for shortcut, reduce, middle, expand in self.blocks:
            x = expand(middle(reduce(x)), shortcut(x) if shortcut else x)
        x = ops.pool2d(x, kernel_size=1, pooling_type="avg", global_pooling=True)
        return ops.linear(ops.reshape(x, x.shape[:2]), self.weight, self.bias)
