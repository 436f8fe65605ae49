"""An emulated ResNet-50 pass, which may take ten times as long as oneDNN's in float32."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import skimage.data
from PIL import Image

import opreg
from benchmarks.harness import Row, interleave, timer
from examples.resnet import ResNet50, load_weights, preprocess

LEAST_COSINE = {"int16": 0.99999, "int8": 0.998}
TARGET = 1 / 10


def measure() -> Iterator[Row]:
    model = ResNet50(load_weights())
    batch = preprocess(Image.fromarray(skimage.data.chelsea()))

    def logits(backend: str, **options: str) -> np.ndarray:
        settings = {"fallback": "error", "backends": {backend: {"options": options}}}
        with opreg.use(backend), opreg.options(**settings):
            return model(batch).numpy()[0].astype(np.float64)

    passes = {name: partial(logits, "xpu", precision=name) for name in LEAST_COSINE}
    want = logits("onednn")
    for precision, run in passes.items():
        got = run()
        cosine = got @ want / (np.linalg.norm(got) * np.linalg.norm(want))
        if not cosine >= LEAST_COSINE[precision]:
            raise AssertionError(f"the logits in {precision} have a cosine of only {cosine}")

    passes["onednn"] = partial(logits, "onednn")
    # oneDNN's rounds are long, since BLAS's threads spin for a while after an emulated pass.
    times = interleave({name: timer(run, round_seconds=0.2) for name, run in passes.items()})
    for precision in LEAST_COSINE:
        case = f"ResNet-50, batch 1, emulated in {precision}"
        yield Row(case, "onednn float32", times[precision], times["onednn"], TARGET)
