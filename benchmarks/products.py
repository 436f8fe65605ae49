"""Single layers on onednn against ONNX Runtime: at a size that repeats, and at ever new ones."""

import resource
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import opreg
from benchmarks.harness import SETTLE_SECONDS, Row, geometric_mean, race
from opreg import ops
from opreg.backends.onednn.library import dnnl

PEER = "ONNX Runtime"
SIZES = 2000
draw = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
Layer = Callable[[np.ndarray], np.ndarray]


def session(op: str, *weights: np.ndarray, **attrs: Any) -> Layer:
    constants = [numpy_helper.from_array(array, f"w{at}") for at, array in enumerate(weights)]
    node = helper.make_node(op, ["x", *(each.name for each in constants)], ["y"], **attrs)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph([node], op, [x], [y], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = dnnl.threads, 3
    run = onnxruntime.InferenceSession(model.SerializeToString(), options).run
    return lambda x: run(None, {"x": x})[0]


def check(ours: Layer, theirs: Layer, x: np.ndarray) -> None:
    np.testing.assert_allclose(ours(x), want := theirs(x), 0, 1e-5 * abs(want).max())


def repeated(case: str, ours: Layer, theirs: Layer, x: np.ndarray) -> Row:
    check(ours, theirs, x)
    return race(case, partial(ours, x), partial(theirs, x), PEER, target=1)


def linear(depth: int, columns: int) -> tuple[Layer, Layer]:
    weights = draw((depth, columns)), draw(columns)
    constants = [*map(opreg.constant, weights)]
    return lambda x: ops.linear(x, *constants).numpy(), session("Gemm", *weights)


def products() -> Iterator[Row]:
    for depth, columns in ((384, 1536), (768, 768), (3072, 768)):
        for rows in (1, 16, 128, 2048):
            case = f"linear {rows} x {depth} x {columns}"
            yield repeated(case, *linear(depth, columns), draw((rows, depth)))


def decoding() -> Row:
    weight = draw((4096, 4096))
    ours = partial(ops.matmul, y=weight, transpose_y=True)
    theirs, case = session("Gemm", weight, transB=1), "one row, 64 MB of weights that may change"
    return repeated(case, lambda x: ours(x).numpy(), theirs, draw((1, 4096)))


def lstm(steps: int, batch: int, size: int) -> Row:
    weights = draw((2, 2, 4 * size, size)) / size
    constants = [*map(opreg.constant, weights)]
    ways = {"direction": "bidirectional"}
    return repeated(
        f"lstm of {size}, {steps} steps, batch {batch}",
        lambda x: ops.lstm(x, *constants, **ways)[0].numpy(),
        session("LSTM", *weights, hidden_size=size, **ways),
        draw((steps, batch, size)),
    )


def new_sizes() -> Iterator[Row]:
    """A size runs only once, so each side has one total, over runs of inputs in turn."""
    layers, data = linear(384, 1536), draw((SIZES, 384))
    check(*layers, data[:7])
    totals, peaks = [0.0, 0.0], []
    for sizes in np.split(np.random.default_rng(0).permutation(SIZES), 20):
        inputs = [data[: (1 + size % 8) * (1 + size // 8)] for size in sizes]
        batches = [x.reshape(1 + size % 8, -1, 384) for x, size in zip(inputs, sizes, strict=True)]
        for side, given in enumerate((batches, inputs)):  # Gemm takes matrices
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            for x in given:
                layers[side](x)
            totals[side] += (time.perf_counter() - start) / SIZES
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    yield Row(f"linear at {SIZES} new sizes", PEER, totals[0], totals[1], target=0.8)
    yield Row("peak memory after all sizes", "after half", peaks[-1], peaks[9], 0.97, "MB")


def measure() -> Iterator[Row]:
    dnnl.load(None)
    with opreg.use("onednn"), opreg.options(fallback="error"):
        streams, rows = list(new_sizes()), list(products())
        others = [decoding(), lstm(80, 1, 96), lstm(80, 8, 256)]
    yield from (*rows, geometric_mean("geometric mean", rows, target=1), *others, *streams)
