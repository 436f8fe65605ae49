"""What a device can do, as far as its own kernels show."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opreg.devices.core import HOST, Device
from opreg.dispatching.backend_table import AUTO
from opreg.dispatching.dispatcher import Dispatcher
from opreg.dtypes import is_inexact
from opreg.errors import KernelNotFoundError
from opreg.tensors.core import constant, tensor
from opreg.tools.tuning.timing import best_times

_SIDES = (256, 512, 1024, 2048, 4096, 8192)
_LONG_ENOUGH = 0.005  # seconds of a product, beside which the call itself costs nothing
_MOST_VARIANTS = 16
_PAST_THE_CACHES = 2**26  # bytes


class Peak(NamedTuple):
    """Per second. Each is 0 if the backend lacks the kernel that would tell."""

    flops: float
    bytes: float


def measure_peak(dispatcher: Dispatcher, backend: str, device: Device, dtype: str) -> Peak:
    """From a large `matmul` in `dtype`, and a large `add` in float32 or else in `dtype`."""
    backend = AUTO if device == HOST else backend

    def seconds(op: str, shape: tuple[int, ...], dtype: str, kernel: Any = None) -> float:
        x = tensor(np.ones(shape, dtype), device)
        y = constant(np.ones(shape, dtype), device)
        with suppress(KernelNotFoundError), dispatcher.options(fallback="error"):
            call = partial(
                dispatcher.dispatch, f"opreg::{op}", x, y, backend=backend, kernel=kernel
            )
            return best_times([call], [device], rounds=2)[0]
        return np.inf

    def product_rate() -> float:
        for side in _SIDES:
            if (time := seconds("matmul", (side, side), dtype)) > _LONG_ENOUGH:
                break
        # On an accelerator, the default kernel may be the very one that is not tuned yet.
        kernels = dispatcher.kernels("opreg::matmul", backend) if device != HOST else []
        tunable = [kernel for kernel in kernels if kernel.params]
        for kernel in tunable[:: len(tunable) // _MOST_VARIANTS + 1]:
            time = min(time, seconds("matmul", (side, side), dtype, kernel))
        return 2 * side**3 / time

    # A product of integers says nothing of what quantised kernels can do.
    flops = product_rate() if is_inexact(np.dtype(dtype)) else 0.0
    times = (
        seconds("add", (_PAST_THE_CACHES // np.dtype(each).itemsize,), each)
        for each in ("float32", dtype)
    )
    return Peak(flops, 3 * _PAST_THE_CACHES / next(filter(np.isfinite, times), np.inf))
