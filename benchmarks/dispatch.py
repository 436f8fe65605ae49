"""What opreg itself costs: a repeated call, a new shape, and the import."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from statistics import median
from timeit import timeit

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


def unprepared(ctx: opreg.Context, *inputs: object, **attrs: object) -> np.ndarray:
    return ctx.output()


def new_shapes() -> Iterator[Row]:
    """What the first call with a shape costs beyond the second.

    Winograd's kernel has much to work out, so `conv2d` also runs with one that has nothing.
    """
    bare = opreg.Registry()
    bare.register_kernel("conv2d", "onednn", "NHWC", priority=1)(unprepared)
    filter, weight = (opreg.constant(np.ones(each, "f")) for each in ((16, 16, 3, 3), (16, 16)))
    calls = {
        "add": lambda x: ops.add(x, x),
        "linear": lambda x: ops.linear(x, weight),
        "conv2d less its kernel's set-up": lambda x: bare.dispatch("conv2d", x, filter),
        "conv2d": lambda x: ops.conv2d(x, filter),
    }
    for name, call in calls.items():
        costs, layout = [], "NHWC" if "conv2d" in name else "NCHW"
        for height in range(3, 300):
            x = opreg.tensor(np.ones((1, 16, height, 16), "f"), layout=layout)
            first, second = (timeit(partial(call, x), number=1) for _ in range(2))
            costs.append(first - second)
        yield Row(f"a new shape: {name}", "0.1 ms", median(costs), 1e-4, 1)


def measure() -> Iterator[Row]:
    array, tensor = np.ones(1, np.float32), torch.ones(1)
    ours, theirs = lambda: ops.add(array, array, backend="cpu"), lambda: custom_add(tensor, tensor)
    np.testing.assert_array_equal(ours(), theirs())
    yield race("one-element add on cpu", ours, theirs, "torch.library.custom_op", target=3)
    yield race("one-element add on cpu", ours, lambda: torch.add(tensor, tensor), "torch.add")
    yield from new_shapes()

    image = opreg.tensor(np.ones((1, 8, 2, 2), np.float32))
    replayed, dispatched = partial(opreg.capture(chain), image), partial(chain, image)
    np.testing.assert_array_equal(replayed(), dispatched())
    yield race("20 tiny ops, captured", replayed, dispatched, "dispatched")

    imports = (partial(import_in_a_new_process, module) for module in ("opreg", "numpy"))
    yield race("python -c 'import opreg'", *imports, "import numpy", target=0.5)
