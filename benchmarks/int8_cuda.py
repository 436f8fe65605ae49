"""GPT-2 with quantised weights on a GPU."""

from benchmarks.harness import Row
from benchmarks.int8 import measure_decoder


def measure() -> list[Row]:
    return measure_decoder("cuda", "cuda")
