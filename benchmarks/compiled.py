"""Five CNNs through `torch.compile` on onednn, against eager torch, inductor and two runtimes.

Each network gets a new process with an empty inductor cache. opreg compiles first, and so pays for
what dynamo sets up on its first use.
"""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import resnet
from benchmarks.harness import Row, geometric_mean, interleave, timer
from benchmarks.workers import Worker, run_elsewhere

BATCHES = (1, 16)
EAGER, INDUCTOR = "torch eager", "inductor, frozen"


def openvino(batch: int, path: Path) -> resnet.Model:
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": multiprocessing.cpu_count(),
        "ENABLE_HYPER_THREADING": True,
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    x = resnet.images(batch)
    return lambda: request.infer([x], share_inputs=True)[0]


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure_batch(name: str, batch: int, folder: Path) -> Iterator[Row]:
    import torch
    import torch._inductor.config

    from benchmarks.torch_models import CNNS

    make, shape = CNNS[name]
    model = make()
    x = torch.from_numpy(np.random.default_rng(0).standard_normal((batch, *shape), np.float32))

    def compiled(compiler: str, **options: Any) -> Callable[[], Any]:
        function = torch.compile(model, backend=compiler, dynamic=False, options=options)
        return lambda: function(x)

    torch.compiler.reset()
    calls = {
        "ours": compiled("opreg", backend="onednn", freeze=True),
        "unfrozen": compiled("opreg", backend="onednn"),
        INDUCTOR: compiled("inductor"),
        EAGER: lambda: model(x),
    }
    first_calls = {"ours": seconds(calls["ours"])}
    with torch._inductor.config.patch(freezing=True):
        first_calls[INDUCTOR] = seconds(calls[INDUCTOR])
    timers = {contender: timer(call, 0.2) for contender, call in calls.items()}
    results = {contender: call() for contender, call in calls.items()}
    with ExitStack() as stack:
        runtimes = {"ONNX Runtime": resnet.onnx_runtime, "OpenVINO": openvino}
        if name == "ResNet-50":
            resnet.export_onnx(batch, path := folder / f"{batch}.onnx")
            for runtime, start in runtimes.items():
                worker = stack.enter_context(Worker(start, batch, path))
                timers[runtime], results[runtime] = worker.run_round, worker.result
        expected = results[EAGER].numpy()
        for contender, result in results.items():
            np.testing.assert_allclose(result, expected, 0, 1e-4 * abs(expected).max(), contender)
        times = interleave(timers, rounds=15 if batch == 1 else 5)

    case = f"{name}, batch {batch}"
    for peer in (EAGER, INDUCTOR):
        yield Row(case, peer, times["ours"], times[peer])
    for runtime in sorted(runtimes.keys() & times.keys()):
        yield Row(case, runtime, times["ours"], times[runtime], 1 / 1.05)
    yield Row(f"{case}, without freeze", EAGER, times["unfrozen"], times[EAGER])
    if batch == BATCHES[0]:
        yield Row(f"{case}, first call", INDUCTOR, first_calls["ours"], first_calls[INDUCTOR], 4)


def measure_network(name: str, folder: Path) -> list[Row]:
    tempfile.tempdir = str(folder)  # where inductor keeps its cache and its compiled headers
    os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
    import torch

    import opreg

    with torch.no_grad(), opreg.options(fallback="error"):
        return [row for batch in BATCHES for row in measure_batch(name, batch, folder)]


def measure() -> Iterator[Row]:
    from benchmarks.torch_models import CNNS

    rows: list[Row] = []
    for name in CNNS:
        with tempfile.TemporaryDirectory() as folder:
            rows += run_elsewhere(measure_network, name, Path(folder))
    yield from rows
    frozen = [row for row in rows if row.case[-1].isdigit()]
    for peer, target in ((EAGER, 1.5), (INDUCTOR, 1)):
        yield geometric_mean("geometric mean", (row for row in frozen if row.peer == peer), target)
    unfrozen = (row for row in rows if row.case.endswith("without freeze"))
    yield geometric_mean("geometric mean, without freeze", unfrozen)
