"""The device under NUMBA_ENABLE_CUDASIM=1. Its arrays are NumPy's, and it has no streams."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from opreg import HostDevice, InvalidArgumentError
from opreg.backends.cuda.language.simulated import Pointer
from opreg.backends.cuda.language.toolchain import cuda
from opreg.backends.cuda.transforms import KernelDevice
from opreg.layouts import Shape

_one_at_a_time = threading.Lock()  # the simulator's own limit


@cuda.jit
def _entry(kernel: Any, arguments: tuple[Any, ...], count: int) -> None:
    with np.errstate(all="ignore"):
        for item in range(cuda.threadIdx.x, count, cuda.blockDim.x):
            kernel(item, *arguments)
            if cuda.blockDim.x > 1:
                cuda.syncthreads()  # this one block stands for each in turn


class SimulatedDevice(KernelDevice):
    adopt = HostDevice.adopt

    def describe(self) -> str:
        return "numba's simulator"

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> np.ndarray:
        return np.empty(shape, dtype)

    def copy_in(self, host: np.ndarray) -> np.ndarray:
        return host.copy()

    def copy_out(self, array: np.ndarray) -> np.ndarray:
        return array.copy()

    def use_stream(self, stream: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def share(self, owner: Any, *place: Any) -> Any:
        return self.borrow(owner)

    def prepare_launch(
        self, kernel: Any, count: int, *arguments: Any, together: int = 1
    ) -> Callable[..., None]:
        def launch(*arrays: Any) -> None:
            pointers = [
                None if array is None else Pointer(array.reshape(-1).view(dtype))
                for array, dtype in zip(arrays, arguments, strict=False)
            ]
            given = (*pointers, *arguments[len(pointers) :])
            self.launch(_entry, 1, together, (kernel, given, count))

        return launch

    def launch(self, kernel: Any, grid: Any, block: Any, args: tuple[Any, ...]) -> None:
        # The simulator writes every array back, which a read-only one would refuse.
        args = tuple(
            arg.copy() if isinstance(arg, np.ndarray) and not arg.flags.writeable else arg
            for arg in args
        )
        with _one_at_a_time:
            if np.all(grid):
                kernel[grid, block](*args)


_DEVICE = SimulatedDevice("cuda:0")


def find_device(index: int) -> SimulatedDevice:
    if index:
        raise InvalidArgumentError(f"the simulator has cuda:0 alone, got cuda:{index}")
    return _DEVICE
