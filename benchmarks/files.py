"""Published ONNX files on onednn against ONNX Runtime, at sizes that they commonly meet."""

from collections.abc import Iterator

import numpy as np

from benchmarks import runtimes
from benchmarks.downloads import MODELS
from benchmarks.harness import Row, geometric_mean, interleave
from benchmarks.workers import Worker

_rng = np.random.default_rng(0)


def floats(*shape: int) -> np.ndarray:
    return _rng.uniform(-1, 1, shape).astype(np.float32)


def tokens(*shape: int) -> list[np.ndarray]:
    return [_rng.integers(1000, 20000, shape), np.ones(shape, int), np.zeros(shape, int)]


CASES = [
    ("ocr_detection", [floats(1, 3, 640, 640)]),
    ("ocr_direction", [floats(6, 3, 48, 192)]),
    ("ocr_recognition", [floats(1, 3, 48, 320)]),
    ("ocr_recognition", [floats(6, 3, 48, 320)]),
    ("silero_vad", [floats(1, 576), floats(2, 1, 128), np.array(16000)]),
    ("minilm", tokens(1, 16)),
    ("minilm", tokens(16, 64)),
]


def measure() -> Iterator[Row]:
    rows = []
    for name, inputs in CASES:
        with (
            Worker(runtimes.on, runtimes.ours, MODELS[name](), inputs) as ours,
            Worker(runtimes.on, runtimes.onnx_runtime, MODELS[name](), inputs) as theirs,
        ):
            np.testing.assert_allclose(ours.result, theirs.result, 0, 1e-3)
            times = interleave({"ours": ours.run_round, "theirs": theirs.run_round}, 7)
        rows.append(Row(f"{name} {list(inputs[0].shape)}", "ONNX Runtime", *times.values(), 0.8))
        yield rows[-1]
    yield geometric_mean("geometric mean", rows, 1)
