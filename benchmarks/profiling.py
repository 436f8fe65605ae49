"""What `opreg.profile` costs, and how much of a model's time its kernels' rows account for.

It runs on the backend that the variable BACKEND names, by default onednn. MODELS narrows the zoo.
"""

import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

import opreg
from benchmarks.harness import Row
from benchmarks.zoo_models import ZOO, build, chosen

BACKEND = os.environ.get("BACKEND", "onednn")
BATCHES = [int(size) for size in os.environ.get("BATCHES", "1 16").split()]
TARGET = 1 / 1.05


def measure() -> Iterator[Row]:
    for name in chosen() if "MODELS" in os.environ else ("ResNet-50", "MobileNetV3-L", "MiniLM"):
        module = build(name)
        for batch in BATCHES:
            inputs = ZOO[name].inputs(batch)
            with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
                torch.onnx.export(module, inputs, path := Path(folder, "model.onnx"), dynamo=False)
                model = opreg.load(path, backend=BACKEND)
            device = model(*inputs)[0].device
            profile = opreg.profile(model, *(opreg.tensor(each, device) for each in inputs))
            case, in_rows = f"{name}, batch {batch}", profile.time - profile.steps[-1].time
            yield Row(
                f"{case}, profiled", "unprofiled", profile.time, profile.unprofiled_time, TARGET
            )
            yield Row(f"{case}, in all", "the sum of its steps", profile.time, in_rows, TARGET)
