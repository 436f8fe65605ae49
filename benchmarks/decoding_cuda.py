"""The suite `decoding` on a GPU."""

from collections.abc import Iterator

from benchmarks.decoding import measure_on
from benchmarks.harness import Row


def measure() -> Iterator[Row]:
    return measure_on("cuda", "cuda", 3.0)
