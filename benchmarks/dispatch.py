"""What opreg itself costs: a repeated call, and the import."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

import opreg
from benchmarks.harness import Row, race
from opreg import ops


@torch.library.custom_op("benchmarks::add", mutates_args=())
def custom_add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x + y


def import_in_a_new_process(module: str) -> None:
    subprocess.run([sys.executable, "-c", f"import {module}"], check=True)


def chain(x: opreg.Tensor) -> opreg.Tensor:
    for _ in range(20):
        x = ops.pool2d(x, 1)
    return x


def measure() -> Iterator[Row]:
    array, tensor = np.ones(1, np.float32), torch.ones(1)
    ours, theirs = (
        partial(ops.add, array, array, backend="cpu"),
        partial(custom_add, tensor, tensor),
    )
    np.testing.assert_array_equal(ours(), theirs())
    yield race("one-element add on cpu", ours, theirs, "torch.library.custom_op", target=3)

    image = opreg.tensor(np.ones((1, 8, 2, 2), np.float32))
    replayed, dispatched = partial(opreg.capture(chain), image), partial(chain, image)
    np.testing.assert_array_equal(replayed(), dispatched())
    yield race("20 tiny ops, captured", replayed, dispatched, "dispatched")

    imports = (partial(import_in_a_new_process, module) for module in ("opreg", "numpy"))
    yield race("python -c 'import opreg'", *imports, "import numpy", target=0.5)
