"""An ONNX file in each runtime, in true float32 and on every core. None of them imports torch."""

import multiprocessing
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

Run = Callable[[Sequence[np.ndarray]], np.ndarray]


def ours(path: Path) -> Run:
    import opreg

    model = opreg.load(path, backend="onednn")
    return lambda inputs: model(*inputs)[0].numpy()


def onnx_runtime(path: Path) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = multiprocessing.cpu_count()
    session = onnxruntime.InferenceSession(path, options)
    names = [port.name for port in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def openvino(path: Path) -> Run:
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": multiprocessing.cpu_count(),
        "ENABLE_HYPER_THREADING": True,
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(list(inputs), share_inputs=True)[0]


def on(
    runtime: Callable[[Path], Run], path: Path, inputs: Sequence[np.ndarray]
) -> Callable[[], np.ndarray]:
    """For a `Worker`."""
    run = runtime(path)
    return lambda: run(inputs)
