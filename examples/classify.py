"""Classify a photograph with a pretrained ResNet-50, every layer of it an opreg kernel."""

import statistics
import time
from pathlib import Path
from typing import Annotated

import skimage.data
import typer
from PIL import Image
from resnet import ResNet50, load_labels, load_weights, preprocess

import opreg
from opreg import ops

TIMED_PASSES = 5


def main(
    image: Annotated[Path | None, typer.Argument(help="By default, a cat.")] = None,
    backend: str = "auto",
    dtype: str = "float32",
    config: Annotated[Path | None, typer.Option(help="A file to lay over registry.yaml.")] = None,
) -> None:
    """Print the five likeliest ImageNet labels for IMAGE, and the time of one pass."""
    try:
        if config:
            opreg.load_config(config)
        batch = preprocess(Image.open(image) if image else Image.fromarray(skimage.data.chelsea()))
        with opreg.use(backend):
            model, times = ResNet50(load_weights(), dtype), []
            for _ in range(1 + TIMED_PASSES):
                start = time.perf_counter()
                chances = ops.softmax(model(batch)).numpy()[0].astype(float)
                times.append(1e3 * (time.perf_counter() - start))
        labels = load_labels()
    except (opreg.OpregError, OSError, Image.DecompressionBombError) as error:
        raise SystemExit(f"error: {error}") from None
    for index in chances.argsort()[::-1][:5]:
        print(f"{chances[index]:6.1%}  {labels[index]}")
    print(f"{statistics.median(times[1:]):.1f} ms on {backend} (the first pass: {times[0]:.0f} ms)")


if __name__ == "__main__":
    typer.run(main)
