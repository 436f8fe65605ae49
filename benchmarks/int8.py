"""Files from ONNX Runtime's quantiser in both runtimes, and GPT-2 with quantised weights.

Activations are unsigned and weights signed, which is the peer's fastest form. Without VNNI its sums
then saturate, and ours do not. The variable MODELS may hold a regular expression for some models.
"""

import copy
import logging
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import decoding, runtimes
from benchmarks.harness import Row, interleave, timer
from benchmarks.workers import Worker, run_elsewhere

MODELS = ("ResNet-50", "MobileNetV2", "MiniLM")
PEER, OWN_FLOATS = "ONNX Runtime", "our float32"


def write_files(name: str, folder: Path) -> list[np.ndarray]:
    """The model in floats and in each quantised form. Gives inputs that calibration did not see."""
    import torch
    from onnxruntime import quantization as peer

    from benchmarks.zoo_models import ZOO, build, of_torchvision

    ZOO.setdefault("MobileNetV2", of_torchvision("mobilenet_v2"))
    logging.disable(logging.WARNING)
    example, floats = ZOO[name].inputs(1), folder / "float.onnx"
    names = [f"x{at}" for at in range(len(example))]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(build(name), example, floats, dynamo=False, input_names=names)
    peer.quant_pre_process(floats, floats, skip_symbolic_shape=True)
    feeds = (dict(zip(names, map(np.asarray, ZOO[name].inputs(1)), strict=True)) for _ in range(4))

    class Samples(peer.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    form = {"per_channel": True, "activation_type": peer.QuantType.QUInt8}
    peer.quantize_static(floats, folder / "QDQ.onnx", Samples(), **form)
    if example[0].ndim == 2:
        peer.quantize_dynamic(floats, folder / "dynamic.onnx", per_channel=True)
    return [each.numpy() for each in example]


def unoptimised(path: Path, inputs: list[np.ndarray]) -> np.ndarray:
    """What the file means: node by node, with no products of bytes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {f"x{at}": each for at, each in enumerate(inputs)})[0]


def measure_file(name: str, path: Path, inputs: list[np.ndarray]) -> Iterator[Row]:
    from opreg.codegen import has_byte_dots

    contenders = {
        "ours": (runtimes.ours, path),
        PEER: (runtimes.onnx_runtime, path),
        OWN_FLOATS: (runtimes.ours, path.with_stem("float")),
    }
    with ExitStack() as stack:
        workers = {
            contender: stack.enter_context(Worker(runtimes.on, *given, inputs))
            for contender, given in contenders.items()
        }
        times = interleave({key: worker.run_round for key, worker in workers.items()}, rounds=9)
    # Random weights amplify every tie that falls the other way, so compare what each has lost.
    results = workers["ours"].result, run_elsewhere(unoptimised, path, inputs)
    ours, meant = (np.linalg.norm(each - workers[OWN_FLOATS].result) for each in results)
    assert ours < 1.25 * meant, f"{name} is off by {ours}, and its file by {meant}"
    case, needs_vnni = f"{name}, {path.stem}", name == "ResNet-50" and has_byte_dots()
    yield Row(case, PEER, times["ours"], times[PEER], 1.0)
    yield Row(case, OWN_FLOATS, times["ours"], times[OWN_FLOATS], 2.5 if needs_vnni else None)


def weight_bytes(forward: Any, token: Any) -> int:
    """Those that the linear layers read for one token."""
    import opreg

    with opreg.trace() as trace:
        forward(token)
    layers = [call for call in trace.calls if call.op.startswith(("linear", "matmul"))]
    return sum(spec.nbytes for call in layers for spec in call.inputs if spec and spec.constant)


def measure_decoder(device: str = "cpu", backend: str = "onednn") -> list[Row]:
    import torch

    import opreg

    eager = decoding.gpt2().to(device)
    prompt = torch.randint(1000, (1, decoding.PROMPT), device=device)
    options = {"backend": backend, "freeze": True}
    floats = torch.compile(eager.forward, backend="opreg", options=options)
    forwards = {bits: opreg.quantize(floats, mode="weights", bits=bits) for bits in (8, 4)}
    timers, mebibytes = {}, {}
    with torch.no_grad(), opreg.options(fallback="error"):
        want = eager(prompt).logits
        for bits, forward in (forwards | {32: floats}).items():
            error = (forward(prompt).logits - want).norm() / want.norm()
            assert error < 20 / 2**bits + 1e-4, f"with {bits} bits, the logits are off by {error}"
            (model := copy.copy(eager)).forward = forward
            timers[bits] = timer(decoding.generating(model, prompt, "static"))
            mebibytes[bits] = weight_bytes(forward, prompt[:, :1]) / 2**20
        times = {key: each / decoding.NEW_TOKENS for key, each in interleave(timers, 3).items()}
    rows = []
    for bits in forwards:
        case, target = f"GPT-2, int{bits} weights", 1.8 if (bits, device) == (8, "cpu") else None
        rows.append(Row(f"{case}, a token", OWN_FLOATS, times[bits], times[32], target))
        rows.append(Row(case, OWN_FLOATS, mebibytes[bits], mebibytes[32], 1 / 0.3, "MiB"))
    return rows


def measure() -> Iterator[Row]:
    is_chosen = re.compile(os.environ.get("MODELS", "")).search
    for name in filter(is_chosen, MODELS):
        with tempfile.TemporaryDirectory() as folder:
            inputs = run_elsewhere(write_files, name, Path(folder))
            for path in sorted(Path(folder).glob("*.onnx")):
                yield from measure_file(name, path, inputs) if path.stem != "float" else ()
    if is_chosen("GPT-2"):
        yield from run_elsewhere(measure_decoder)
