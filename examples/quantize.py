"""Quantise ResNet-50, run it on the emulated XPU or the host, and show where accuracy is lost."""

from pathlib import Path
from typing import Annotated

import numpy as np
import skimage.data
import typer
from PIL import Image
from resnet import ResNet50, load_labels, load_weights, preprocess
from rich import box
from rich.console import Console
from rich.table import Table
from xpu_ranges import ByHand, Watched, Weights

import opreg
from opreg.backends.xpu import quantization

# Accuracy is measured on photographs that the calibration never saw.
CALIBRATION = ("rocket", "immunohistochemistry", "hubble_deep_field", "camera", "coins", "brick")
EVALUATION = ("chelsea", "coffee", "astronaut", "motorcycle")


def photograph(name: str) -> np.ndarray:
    data = skimage.data
    pixels = data.stereo_motorcycle()[0] if name == "motorcycle" else getattr(data, name)()
    return preprocess(Image.fromarray(pixels))


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b)))


def verdict(got: np.ndarray, want: np.ndarray, labels: list[str]) -> tuple[str, ...]:
    """These logits share a large offset, which softmax ignores and a plain cosine does not."""
    cosines = cosine(got, want), cosine(got - got.mean(), want - want.mean())
    seen = (labels[logits.argmax()].partition(",")[0] for logits in (want, got))
    return *(f"{each:.5f}" for each in cosines), *seen


def by_hand(
    weights: Weights, calibrated: bool, per_channel: bool, save: Path | None, load: Path | None
) -> ByHand:
    ranges = None
    if load:
        ranges = quantization.load_ranges(load)
    elif calibrated:
        ranges = quantization.calibrate(Watched(weights, "auto"), map(photograph, CALIBRATION))
    if save:
        quantization.save_ranges(save, ranges)
    return ByHand(weights, ranges, per_channel)


def main(
    plot: Annotated[Path, typer.Option(help="Where the plot goes.")] = Path("int8_error.png"),
    backend: Annotated[str, typer.Option(help="Where the int8 model runs.")] = "xpu",
    calibrated: Annotated[bool, typer.Option(help="Else each call measures its ranges.")] = True,
    per_channel: Annotated[bool, typer.Option(help="Else one range for a whole filter.")] = True,
    save: Annotated[Path | None, typer.Option(help="Write the ranges here.")] = None,
    load: Annotated[Path | None, typer.Option(help="Read the ranges; do not calibrate.")] = None,
) -> None:
    """Compare int8 with float32 on scikit-image's photographs, layer by layer.

    The last four options do without opreg.quantize, and call conv2d_xpu by hand.
    """
    if (save or load) and not calibrated:
        raise typer.BadParameter("--no-calibrated has no ranges to save or load")
    is_by_hand = save or load or not (calibrated and per_channel)
    if is_by_hand and backend != "xpu":
        raise typer.BadParameter("only xpu has conv2d_xpu")
    try:
        weights, labels = load_weights(), load_labels()
        model = opreg.capture(ResNet50(weights))
        if is_by_hand:
            quantized = by_hand(weights, calibrated, per_channel, save, load)
        else:
            samples = [photograph(name) for name in CALIBRATION]
            quantized = opreg.quantize(model, samples, symmetric=backend == "xpu")

        headings = "logits of", "cosine", "cosine, centred", "float32 sees", "int8 sees"
        batches, table = list(map(photograph, EVALUATION)), Table(*headings, box=box.MARKDOWN)
        for name, batch in zip(EVALUATION, batches, strict=True):
            with opreg.use(backend), opreg.options(fallback="error"):
                got = quantized(batch).numpy()[0]
            table.add_row(name, *verdict(got, model(batch).numpy()[0], labels))
        print(report := quantized.report(batches))
        Console(markup=False).print(table)
        report.plot(plot)
    except (opreg.OpregError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    print(f"The plot is in {plot}")


if __name__ == "__main__":
    typer.run(main)
