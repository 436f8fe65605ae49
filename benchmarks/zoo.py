"""The zoo on onednn in float32, compiled and from its ONNX export, against torch and two runtimes.

Each model gets a new process, and each runtime another. The variable MODELS narrows the zoo, and
BATCHES lists the batch sizes. INDUCTOR=0 leaves out the peer that takes longest to compile.
"""

import copy
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import runtimes
from benchmarks.harness import Row, geometric_mean, interleave, timer
from benchmarks.workers import Worker, peak_bytes, run_elsewhere

BATCHES = [int(size) for size in os.environ.get("BATCHES", "1 16").split()]
EAGER, INDUCTOR, BEST = "torch eager", "inductor, frozen", "the faster runtime"
RUNTIMES = {
    "loaded": runtimes.ours,
    "ONNX Runtime": runtimes.onnx_runtime,
    "OpenVINO": runtimes.openvino,
}

# What of ours is held against which peer: the least ratio for a model, and for their mean.
TARGETS = {
    ("compiled", BEST): (0.8, 1.0),
    ("compiled", EAGER): (None, 1.5),
    ("compiled", INDUCTOR): (None, 1.0),
    ("compiled", "ONNX Runtime"): (None, None),
    ("compiled", "OpenVINO"): (None, None),
    ("without freeze", "compiled"): (None, 0.9),
    ("loaded", "ONNX Runtime"): (0.8, 1.0),
}


def in_torch(model: Any, inputs: tuple[Any, ...]) -> dict[str, Callable[[], Any]]:
    import torch
    import torch._inductor.config

    def compiled(module: Any, compiler: str, **options: Any) -> Callable[[], Any]:
        function = torch.compile(module, backend=compiler, dynamic=False, options=options)
        function(*inputs)
        return lambda: function(*inputs)

    torch.compiler.reset()
    theirs = copy.deepcopy(model)  # or each call of inductor's would look like a write to ours
    calls = {
        "compiled": compiled(model, "opreg", backend="onednn", freeze=True),
        "without freeze": compiled(model, "opreg", backend="onednn"),
        EAGER: lambda: theirs(*inputs),
    }
    if os.environ.get("INDUCTOR") != "0":
        with torch._inductor.config.patch(freezing=True):
            calls[INDUCTOR] = compiled(theirs, "inductor")
    return calls


def measure_batch(name: str, model: Any, batch: int, path: Path) -> Iterator[Row]:
    import torch

    from benchmarks.zoo_models import ZOO

    inputs = ZOO[name].inputs(batch)
    expected, eager_peak = model(*inputs).numpy(), peak_bytes()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, inputs, path, dynamo=False)
    calls, arrays = in_torch(model, inputs), [each.numpy() for each in inputs]
    timers = {contender: timer(call, 0.1) for contender, call in calls.items()}
    results = {contender: call() for contender, call in calls.items()}
    with ExitStack() as stack:
        workers = {
            contender: stack.enter_context(Worker(runtimes.on, runtime, path, arrays))
            for contender, runtime in RUNTIMES.items()
        }
        for contender, worker in workers.items():
            timers[contender], results[contender] = worker.run_round, worker.result
        for contender, result in results.items():
            np.testing.assert_allclose(result, expected, 0, 1e-3 * abs(expected).max(), contender)
        times = interleave(timers, rounds=7 if batch == 1 else 3)
        our_peak = workers["loaded"].peak_bytes()
    times[BEST] = min(times["ONNX Runtime"], times["OpenVINO"])
    for (ours, peer), (target, _) in TARGETS.items():
        if peer in times:
            yield Row(f"{name}, batch {batch}, {ours}", peer, times[ours], times[peer], target)
    if batch == BATCHES[0]:
        case = f"{name}, batch {batch}, peak memory when loaded"
        yield Row(case, EAGER, our_peak / 2**20, eager_peak / 2**20, 1, "MiB")


def measure_model(name: str, path: Path) -> list[Row]:
    import torch

    import opreg
    from benchmarks.zoo_models import build

    model = build(name)
    with torch.no_grad(), opreg.options(fallback="error"):
        return [row for batch in BATCHES for row in measure_batch(name, model, batch, path)]


def measure() -> Iterator[Row]:
    from benchmarks.zoo_models import chosen

    rows: list[Row] = []
    for name in chosen():
        with tempfile.TemporaryDirectory() as folder:
            rows += (latest := run_elsewhere(measure_model, name, Path(folder, "model.onnx")))
        yield from latest
    for (ours, peer), (_, target) in TARGETS.items():
        if alike := [row for row in rows if row.case.endswith(ours) and row.peer == peer]:
            yield geometric_mean(f"geometric mean, {ours}", alike, target)
