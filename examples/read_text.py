"""Read the text in a picture with PP-OCR: one model finds the lines, and another spells them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
import yaml
from huggingface_hub import snapshot_download
from PIL import Image, ImageOps
from skimage.measure import label, regionprops

import opreg

LONGEST_SIDE, STRIDE = 960, 32  # of what the detector sees
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
IS_TEXT, IS_LINE = 0.3, 0.6  # the chance of a pixel, and the mean of a region
SHRINKAGE = 1.5  # the detector marks the core of a line
LINE_HEIGHT, LONGEST_LINE = 48, 3200

Source = Annotated[str, typer.Option(help="A folder, a file, or a name on the Hugging Face hub.")]


def fetch(source: str) -> Path:
    path = Path(source)
    return path if path.exists() else Path(snapshot_download(source, allow_patterns="inference.*"))


def pixels(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """From 0 to 1, blue first."""
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR), np.float32)[..., ::-1] / 255


def as_batch(values: np.ndarray) -> np.ndarray:
    return values.transpose(2, 0, 1)[None]


def lines_in(image: Image.Image, detector) -> Iterator[Image.Image]:
    """From the top down. They are taken to be level."""
    scale = min(1, LONGEST_SIDE / max(image.size))
    width, height = (max(round(side * scale / STRIDE), 1) * STRIDE for side in image.size)
    (chances,) = detector(as_batch((pixels(image, (width, height)) - MEAN) / DEVIATION))
    chances, zoom = chances.numpy()[0, 0], np.divide(image.size, (width, height))
    for region in regionprops(label(chances > IS_TEXT), chances):
        top, left, bottom, right = region.bbox
        if region.intensity_mean > IS_LINE and min(bottom - top, right - left) > 2:
            margin = SHRINKAGE * region.area_bbox / (2 * (bottom - top + right - left))
            corners = np.array([[left - margin, top - margin], [right + margin, bottom + margin]])
            yield image.crop(tuple((corners * zoom).clip(0, image.size).ravel()))


def spelled(line: Image.Image, recognizer, alphabet: list[str]) -> str:
    width = np.clip(round(LINE_HEIGHT * line.width / line.height), 16, LONGEST_LINE)
    (chances,) = recognizer(as_batch(pixels(line, (width, LINE_HEIGHT)) * 2 - 1))
    best = chances.numpy()[0].argmax(axis=-1)
    return "".join(alphabet[at] for at in best[np.diff(best, prepend=0) != 0])


def alphabet_of(model: Path) -> list[str]:
    """The first class is the blank between two characters."""
    settings = (model if model.is_dir() else model.parent) / "inference.yml"
    return [
        "",
        *map(str, yaml.safe_load(settings.read_bytes())["PostProcess"]["character_dict"]),
        " ",
    ]


def main(
    picture: Path,
    detector: Source = "PaddlePaddle/PP-OCRv5_mobile_det",
    recognizer: Source = "PaddlePaddle/PP-OCRv5_mobile_rec",
    backend: str = "auto",
) -> None:
    """Print each line of text in PICTURE. The recognizer's inference.yml lists its characters."""
    try:
        shown = ImageOps.exif_transpose(Image.open(picture)).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown).convert("RGB")
        paths = fetch(detector), fetch(recognizer)
        find, spell = (opreg.load(path, backend=backend) for path in paths)
        alphabet = alphabet_of(paths[1])
        for line in lines_in(image, find):
            print(spelled(line, spell, alphabet))
    except (opreg.OpregError, OSError, ValueError, Image.DecompressionBombError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    typer.run(main)
