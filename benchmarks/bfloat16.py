"""Part of the zoo in bfloat16, compiled for onednn against eager torch.

The target holds only on a processor that has bfloat16. MODELS chooses others, and BATCHES.
"""

import os
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.harness import Row, geometric_mean, interleave, timer
from benchmarks.zoo_models import ZOO, build, chosen
from opreg.codegen import machine

USUAL = "ResNet-50", "MobileNetV3-L", "ViT-S", "MiniLM"
BATCHES = [int(size) for size in os.environ.get("BATCHES", "1 16").split()]


def narrowed(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.bfloat16, memory_format=torch.channels_last) if x.is_floating_point() else x


@torch.no_grad()
def measure_case(name: str, batch: int) -> Row:
    model, inputs = build(name), ZOO[name].inputs(batch)
    exact = model(*inputs)
    model.to(torch.bfloat16, memory_format=torch.channels_last)
    compiled = torch.compile(model, backend="opreg", dynamic=False, options={"backend": "onednn"})
    calls = [partial(each, *map(narrowed, inputs)) for each in (compiled, model)]
    ours, theirs = ((call() - exact).norm() for call in calls)
    assert ours < 2 * theirs, f"{name} is off by {ours}, and in torch by {theirs}"
    times = interleave({"ours": timer(calls[0]), "theirs": timer(calls[1])}, rounds=5)
    return Row(f"{name}, batch {batch}", "torch eager", *times.values())


def measure() -> Iterator[Row]:
    rows = []
    for name in chosen() if "MODELS" in os.environ else USUAL:
        torch.compiler.reset()
        rows += (latest := [measure_case(name, batch) for batch in BATCHES])
        yield from latest
    yield geometric_mean("geometric mean", rows, 1.3 if machine.has("avx512bf16") else None)
