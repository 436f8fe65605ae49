"""Run ResNet-50 on the emulated XPU in calibrated int8, and show where accuracy is lost."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import skimage.data
import typer
from matplotlib.figure import Figure
from PIL import Image
from resnet import Conv, Layer, ResNet50, load_labels, load_weights, preprocess
from rich import box
from rich.console import Console
from rich.table import Table

import opreg
from opreg import Tensor, ops
from opreg.backends.xpu import quantization

# Accuracy is measured on photographs that the calibration never saw.
CALIBRATION = ("rocket", "immunohistochemistry", "hubble_deep_field", "camera", "coins", "brick")
EVALUATION = ("chelsea", "coffee", "astronaut", "motorcycle")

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
        values = self.values.numpy()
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
        self,
        weights: Mapping[str, np.ndarray],
        backend: str,
        convert: Callable[[Conv], Layer] = lambda conv: conv,
    ) -> None:
        self._backend, self._seen = backend, {}

        def watch(conv: Conv) -> Layer:
            layer = convert(conv)

            def watched(x: Activations, residual: Activations | None = None) -> Activations:
                out = layer(x, residual)
                self._seen |= {f"{conv.name}:in": x, f"{conv.name}:out": out}
                return out

            return watched

        self._model = ResNet50(weights, wrap=watch)

    def __call__(self, batch: np.ndarray) -> dict[str, Activations]:
        with opreg.use(self._backend):
            logits = self._model(batch)
        seen, self._seen = self._seen, {}
        return seen | {"logits:out": logits}


def photograph(name: str) -> np.ndarray:
    data = skimage.data
    pixels = data.stereo_motorcycle()[0] if name == "motorcycle" else getattr(data, name)()
    return preprocess(Image.fromarray(pixels))


def outputs(seen: Mapping[str, Activations]) -> dict[str, np.ndarray]:
    """The result of each layer in real numbers, under a short name."""
    return {
        short_name(name): Quantized.of(value).real().ravel().astype(np.float64)
        for name, value in seen.items()
        if name.endswith(":out")
    }


def short_name(name: str) -> str:
    """`encoder.stages.1.layers.0.layer.2:out` becomes `stage1.block0.conv2`."""
    name = name.removesuffix(":out").replace("embedder.embedder", "stem")
    name = name.replace("encoder.stages.", "stage").replace("layers.", "block")
    return name.replace("layer.", "conv")


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b)))


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def verdict(got: np.ndarray, want: np.ndarray, labels: list[str]) -> tuple[str, ...]:
    """These logits share a large offset, which softmax ignores and a plain cosine does not."""
    cosines = cosine(got, want), cosine(got - got.mean(), want - want.mean())
    seen = (labels[logits.argmax()].partition(",")[0] for logits in (want, got))
    return *(f"{each:.5f}" for each in cosines), *seen


def draw(errors: Mapping[str, Mapping[str, float]], path: Path) -> None:
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    axes = figure.subplots()
    for name, by_layer in errors.items():
        axes.plot(list(by_layer), [100 * e for e in by_layer.values()], marker=".", label=name)
    axes.set(ylabel="error against float32, % of the output's norm", xmargin=0.01)
    axes.set_title("ResNet-50 in int8 on the emulated XPU: the error after each layer")
    axes.set_ylim(bottom=0)
    axes.tick_params("x", labelrotation=90, labelsize=8)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)


def report(errors: Mapping[str, Mapping[str, float]], verdicts: list[tuple[str, ...]]) -> None:
    layers = Table("error after", *errors, box=box.MARKDOWN)
    for layer in next(iter(errors.values())):
        layers.add_row(layer, *(f"{by_layer[layer]:.2%}" for by_layer in errors.values()))
    headings = "logits of", "cosine", "cosine, centred", "float32 sees", "int8 sees"
    logits = Table(*headings, box=box.MARKDOWN)
    for row in verdicts:
        logits.add_row(*row)
    Console(markup=False).print(layers, logits)


def main(
    plot: Annotated[Path, typer.Option(help="Where the plot goes.")] = Path("int8_error.png"),
    calibrated: Annotated[bool, typer.Option(help="Else each call measures its ranges.")] = True,
    per_channel: Annotated[bool, typer.Option(help="Else one range for a whole filter.")] = True,
    save: Annotated[Path | None, typer.Option(help="Write the ranges here.")] = None,
    load: Annotated[Path | None, typer.Option(help="Read the ranges; do not calibrate.")] = None,
) -> None:
    """Compare int8 with float32 on scikit-image's photographs, layer by layer."""
    if (save or load) and not calibrated:
        raise typer.BadParameter("--no-calibrated has no ranges to save or load")
    try:
        weights, labels = load_weights(), load_labels()
        exact, ranges = Watched(weights, "auto"), None
        if load:
            ranges = quantization.load_ranges(load)
        elif calibrated:
            ranges = quantization.calibrate(exact, map(photograph, CALIBRATION))
        if save:
            quantization.save_ranges(save, ranges)
        rounded = Watched(weights, "xpu", lambda conv: int8_layer(conv, ranges, per_channel))

        errors, verdicts = {}, []
        options = {"precision": "int8", "per_channel": per_channel}  # for the classifier
        for name in EVALUATION:
            batch = photograph(name)
            want = outputs(exact(batch))
            with opreg.options(fallback="error", backends={"xpu": {"options": options}}):
                got = outputs(rounded(batch))
            errors[name] = {layer: relative_error(got[layer], want[layer]) for layer in want}
            verdicts.append((name, *verdict(got["logits"], want["logits"], labels)))
        report(errors, verdicts)
        draw(errors, plot)
    except (opreg.OpregError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    print(f"The plot is in {plot}")


if __name__ == "__main__":
    typer.run(main)
