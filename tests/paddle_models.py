"""The models that Paddle exported, with what it computed for them."""

from pathlib import Path

import numpy as np

MODELS = Path(__file__).parent / "paddle" / "models"
NAMES = sorted(each.name for each in MODELS.iterdir() if each.is_dir())


def recorded(name):
    with np.load(MODELS / name / "io.npz") as arrays:
        return [[arrays[key] for key in sorted(arrays) if key.startswith(k)] for k in ("in", "out")]


def assert_close(outputs, expected):
    for got, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(np.asarray(got), wanted, rtol=1e-4, atol=1e-5, strict=True)
