"""What each kernel of this folder goes through: a check, tuning, and a run inside a real model.

The model is all-MiniLM-L6-v2, or the ONNX file of a text encoder that the command line names.
"""

import sys

import numpy as np

import opreg


def minilm():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def prove(kernel, backend):
    path = sys.argv[1] if sys.argv[1:] else minilm()
    model = opreg.load(path, backend=backend)
    ids = np.random.default_rng(0).integers(1000, size=(1, 16))
    inputs = [ids, np.ones_like(ids), np.zeros_like(ids)][: len(model.inputs)]

    print("Checked:", repr(opreg.testing.check_kernel(kernel)))
    calls = opreg.record(model, *inputs)["gelu"]
    print("On the model's calls:", repr(opreg.testing.check_kernel(kernel, samples=calls)))
    print(opreg.bench("gelu", *calls[0].inputs, backend=backend))

    print(opreg.profile(model, *inputs))
    (expected,) = opreg.load(path, backend="reference")(*inputs)
    np.testing.assert_allclose(model(*inputs)[0], expected, atol=1e-3)
    print(opreg.tune(model, *inputs))
