"""Published files on onednn against ONNX Runtime: ever new sizes, and starting up."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np

from benchmarks import runtimes
from benchmarks.downloads import MODELS
from benchmarks.harness import Row, interleave
from benchmarks.workers import Worker, peak_bytes, run_elsewhere

SIZES, SIZES_A_ROUND, ROUNDS = 2000, 20, 33
START = """
import sys, numpy as np
from benchmarks import runtimes
getattr(runtimes, sys.argv[1])(sys.argv[2])([np.ones((1, 16), np.int64)] * 3)
"""


def sentences(shapes: list[tuple[int, int]]) -> Iterator[list[np.ndarray]]:
    rng = np.random.default_rng(0)
    while True:
        for shape in rng.permutation(shapes):
            yield [rng.integers(1000, size=shape), np.ones(shape, int), np.zeros(shape, int)]


def of_new_lengths() -> Iterator[list[np.ndarray]]:
    """A length comes again only after more than a model keeps."""
    return sentences([(1, length) for length in range(4, 260)])


def of_new_widths() -> Iterator[list[np.ndarray]]:
    rng = np.random.default_rng(0)
    for width in cycle(rng.permutation(range(100, 800))):
        yield [rng.random((1, 3, 48, width), np.float32)]


STREAMS = {
    "a sentence of a new length, from 4 to 259": ("minilm", of_new_lengths),
    "a line of a new width, from 100 to 799": ("ocr_recognition", of_new_widths),
}


def stream(runtime: Callable[[Path], runtimes.Run], case: str) -> Callable[[], np.ndarray]:
    name, make_inputs = STREAMS[case]
    run, inputs = runtime(MODELS[name]()), make_inputs()
    return lambda: [run(each) for each in islice(inputs, SIZES_A_ROUND)][-1]


def measure_stream(case: str) -> Row:
    """The mean of all rounds counts, since each has other sizes."""
    with (
        Worker(stream, runtimes.ours, case) as ours,
        Worker(stream, runtimes.onnx_runtime, case) as theirs,
    ):
        np.testing.assert_allclose(ours.result, theirs.result, 0, 1e-3)
        rounds = [
            interleave({"ours": ours.run_round, "theirs": theirs.run_round}, 1)
            for _ in range(ROUNDS)
        ]
    mean = [np.mean([each[who] for each in rounds]) / SIZES_A_ROUND for who in ("ours", "theirs")]
    return Row(case, "ONNX Runtime", *mean, 0.8)


def memory_over_many_sizes(path: Path) -> tuple[float, float]:
    """The peak in MiB after half of the sizes, and after all."""
    shapes = sorted(product(range(1, 1000), repeat=2), key=np.prod)
    run, inputs = runtimes.ours(path), sentences([s for s in shapes if s[1] <= 512][:SIZES])
    peaks = []
    for _ in range(2):
        for each in islice(inputs, SIZES // 2):
            run(each)
        peaks.append(peak_bytes() / 2**20)
    return peaks[0], peaks[1]


def start_seconds(runtime: str, path: Path) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", START, runtime, path], check=True)
    return time.perf_counter() - start


def measure() -> Iterator[Row]:
    yield from map(measure_stream, STREAMS)
    path = MODELS["minilm"]()
    half, whole = run_elsewhere(memory_over_many_sizes, path)
    yield Row(f"peak memory after {SIZES} sizes", "after half of them", whole, half, 0.95, "MiB")
    starts = interleave(
        {who: lambda who=who: start_seconds(who, path) for who in ("ours", "onnx_runtime")}, 3
    )
    yield Row("a new process, to its first result", "ONNX Runtime", *starts.values())
    yield Row("a new process, to its first result", "the limit", starts["ours"], 2, 1)
