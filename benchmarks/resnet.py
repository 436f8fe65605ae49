"""ResNet-50 op by op on onednn, against torch and ONNX Runtime, each in a process of its own."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks import runtimes
from benchmarks.harness import Row, interleave
from benchmarks.workers import Worker, run_elsewhere
from examples.resnet import ResNet50, load_weights

Model = Callable[[], np.ndarray]


def images(batch: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)


def ours(batch: int, layout: str = "auto", dtype: str = "float32") -> Model:
    import opreg

    model, x = ResNet50(load_weights(), dtype), images(batch)
    settings = {"fallback": "error", "backends": {"onednn": {"options": {"layout": layout}}}}
    stack = ExitStack()  # open for the life of the worker
    stack.enter_context(opreg.options(**settings))
    stack.enter_context(opreg.use("onednn"))
    return lambda stack=stack: model(x).numpy().astype(np.float32)


def torch_eager(batch: int, channels_last: bool = False) -> Model:
    import torch

    from benchmarks.torch_models import ResNet

    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = ResNet(load_weights()).to(memory_format=layout)
    x = torch.from_numpy(images(batch)).contiguous(memory_format=layout)
    return torch.inference_mode()(lambda: model(x).numpy())


def export_onnx(batch: int, path: Path) -> None:
    import warnings

    import torch

    from benchmarks.torch_models import ResNet

    with warnings.catch_warnings(action="ignore"):
        x = torch.from_numpy(images(batch))
        torch.onnx.export(ResNet(load_weights()), (x,), path, input_names=["x"], dynamo=False)


def has_bfloat16() -> bool:
    flags = Path("/proc/cpuinfo").read_text().split()
    return "avx512_bf16" in flags or "amx_bf16" in flags


def measure_batch(batch: int, folder: Path) -> Iterator[Row]:
    run_elsewhere(export_onnx, batch, path := folder / f"{batch}.onnx")
    makers = {
        "ours": (ours, batch),
        "nChw16c": (ours, batch, "nChw16c"),
        "nChw8c": (ours, batch, "nChw8c"),
        "bfloat16": (ours, batch, "auto", "bfloat16"),
        "torch eager": (torch_eager, batch),
        "torch channels_last": (torch_eager, batch, True),
        "ONNX Runtime": (runtimes.on, runtimes.onnx_runtime, path, [images(batch)]),
    }
    rounds = 25 if batch == 1 else 7
    with ExitStack() as stack:
        workers = {name: stack.enter_context(Worker(*maker)) for name, maker in makers.items()}
        logits = workers["torch eager"].result
        for name, worker in workers.items():
            share = 5e-2 if name == "bfloat16" else 1e-4
            np.testing.assert_allclose(worker.result, logits, 0, share * abs(logits).max(), name)
        times = interleave({name: worker.run_round for name, worker in workers.items()}, rounds)
        memory = [workers[name].peak_bytes() / 2**20 for name in ("ours", "torch eager")]

    case = f"ResNet-50, batch {batch}"
    for peer, target in (
        ("torch eager", 1.5),
        ("torch channels_last", 1.25),
        ("ONNX Runtime", 1 / 1.1),
    ):
        yield Row(case, peer, times["ours"], times[peer], target)
    variants = {"nChw16c": 1 / 1.15, "nChw8c": None, "bfloat16": 1.7 if has_bfloat16() else None}
    for variant, target in variants.items():
        yield Row(f"{case}, {variant}", "our default", times[variant], times["ours"], target)
    yield Row(f"{case}, peak memory of the process", "torch eager", *memory, 1, "MiB")


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for batch in (1, 16):
            yield from measure_batch(batch, Path(folder))
