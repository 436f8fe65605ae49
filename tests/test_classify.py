"""The pretrained ResNet-50, through the example's own code."""

import sys
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image
from processes import run

import opreg
from benchmarks.torch_models import ResNet
from examples.resnet import ResNet50, load_weights, preprocess


@pytest.fixture(scope="module")
def cat():
    weights, batch = load_weights(), preprocess(Image.fromarray(skimage.data.chelsea()))
    with torch.no_grad():
        return weights, batch, ResNet(weights)(torch.from_numpy(batch)).numpy()


@pytest.mark.parametrize(
    ("backend", "layout"),
    [("cpu", "auto"), ("onednn", "auto"), ("onednn", "nChw8c"), ("onednn", "nChw16c")],
)
def test_logits_match_torch_with_few_reorders(cat, backend, layout):
    if backend not in {kernel.backend for kernel in opreg.kernels("relu")}:
        pytest.skip(f"{backend} is unavailable")
    weights, batch, want = cat
    model, backends = ResNet50(weights), {"onednn": {"options": {"layout": layout}}}
    with opreg.use(backend), opreg.options(fallback="error", backends=backends):
        model(batch)
        with opreg.trace() as trace:
            got = model(batch).numpy()
    assert np.abs(got - want).max() <= 1e-4 * np.abs(want).max()
    assert not [step for step in trace.transforms if step.source.constant]
    if layout != "nChw16c":  # which is reordered on a CPU without AVX-512
        assert len(trace.transforms) <= 3


def test_the_example_says_cat():
    lines = run(
        sys.executable, str(Path(__file__).parents[1] / "examples/classify.py")
    ).splitlines()
    assert len(lines) == 6
    assert "cat" in lines[0]
