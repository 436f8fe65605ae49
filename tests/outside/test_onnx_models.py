"""Published ONNX files, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from outside.downloads import MODELS

import opreg

pytestmark = pytest.mark.filterwarnings("ignore::opreg.FallbackWarning")


def sentences(rng, batch, length):
    ids = rng.integers(1000, 20000, (batch, length))
    mask = (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


@pytest.mark.parametrize("backend", ["cpu", "onednn"])
def test_minilm(backend, rng):
    path, inputs = MODELS["minilm"](), sentences(rng, 2, 9)
    (expected,) = onnxruntime.InferenceSession(path).run(None, inputs)
    (got,) = opreg.load(path, backend=backend)(**inputs)
    np.testing.assert_allclose(got.numpy(), expected, atol=1e-4)
