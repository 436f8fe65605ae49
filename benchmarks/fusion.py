"""Five elementwise ops under `capture(optimize=True)` against inductor, on the GPU if any."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import opreg
from benchmarks.harness import Row, interleave, timer
from opreg import ops


def chain(tanh: Any, relu: Any, x: Any, y: Any) -> Any:
    return tanh(relu(x * y + 1.5) - x)


def measure() -> Iterator[Row]:
    device, timed, sizes = "cpu", timer, (2**16, 2**20, 2**24)
    if torch.cuda.is_available():
        from benchmarks.cuda_timing import host_timer

        device, timed, sizes = "cuda", partial(host_timer, calls=100), (2**20, 2**26)
    captured = opreg.capture(partial(chain, ops.tanh, ops.relu), optimize=True)
    compiled = torch.compile(partial(chain, torch.tanh, torch.relu), dynamic=False)
    for size in sizes:
        inputs = torch.randn(2, size, device=device).unbind()
        ours, theirs = partial(captured, *map(opreg.tensor, inputs)), partial(compiled, *inputs)
        np.testing.assert_allclose(ours(), theirs().cpu(), 0, 1e-6)
        times = interleave({"ours": timed(ours), "theirs": timed(theirs)})
        yield Row(f"{size} elements on {device}", "inductor", *times.values(), 1)
