"""Published ONNX files, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import assert_same, session

import opreg
from benchmarks.downloads import MODELS


@pytest.fixture(params=["cpu", "onednn", "cuda"])
def backend(request):
    if not opreg.kernels("relu", request.param):
        pytest.skip(f"{request.param} is not available")
    with opreg.options(fallback="error"):
        yield request.param


def sentences(rng, batch, length):
    ids = rng.integers(1000, 20000, (batch, length))
    mask = (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def check(name, backend, *calls, tolerance=1e-4):
    """Each call is made thrice, since a shape that returns runs another way."""
    path = MODELS[name]()
    model, peer = opreg.load(path, backend=backend), session(path)
    for inputs in calls:
        expected = peer.run(None, inputs)
        for _ in range(3):
            assert_same(model(**inputs), expected, tolerance)


def test_minilm(backend, rng):
    check("minilm", backend, sentences(rng, 2, 9), sentences(rng, 1, 40))


def test_minilm_in_int8_loses_what_its_file_loses(backend, rng):
    """Ties that round the other way grow from layer to layer, so float32 is the yardstick."""
    inputs, path = sentences(rng, 2, 12), MODELS["minilm_int8"]()
    (exact,), (theirs,) = (session(x).run(None, inputs) for x in (MODELS["minilm"](), path))
    (ours,) = opreg.load(path, backend=backend)(**inputs)
    assert np.linalg.norm(ours.numpy() - exact) < 1.2 * np.linalg.norm(theirs - exact)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("ocr_detection", [(1, 3, 96, 160), (2, 3, 64, 64)]),
        ("ocr_direction", [(1, 3, 48, 192), (3, 3, 48, 192)]),
        ("ocr_recognition", [(1, 3, 48, 320), (2, 3, 48, 100)]),
    ],
)
def test_pp_ocr(name, shapes, backend, rng):
    images = [{"x": rng.uniform(-1, 1, shape).astype(np.float32)} for shape in shapes]
    check(name, backend, *images, tolerance=1e-3)


def test_silero_vad_carries_its_state_at_both_rates(backend, rng):
    path = MODELS["silero_vad"]()
    model, peer = opreg.load(path, backend=backend), session(path)
    for rate, samples in ((16000, 576), (8000, 288)):
        ours = theirs = np.zeros((2, 1, 128), np.float32)
        for sound in rng.uniform(-0.3, 0.3, (5, 1, samples)).astype(np.float32):
            inputs = {"input": sound, "sr": np.array(rate)}
            _, ours = results = model(**inputs, state=ours)
            _, theirs = expected = peer.run(None, inputs | {"state": theirs})
            assert_same(results, expected, 1e-3)
