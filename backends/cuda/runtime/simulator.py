"""The device under NUMBA_ENABLE_CUDASIM=1. Its arrays are NumPy's, and it has no streams."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from opreg import InvalidArgumentError
from opreg.backends.cuda.language import Config
from opreg.backends.cuda.language.simulated import Cluster, Pointer
from opreg.backends.cuda.language.toolchain import cuda
from opreg.backends.cuda.transforms import KernelDevice
from opreg.layouts import Shape

_one_at_a_time = threading.Lock()  # the simulator's own limit


@cuda.jit
def _entry(cluster: Cluster, kernel: Any, count: int, arguments: tuple[Any, ...]) -> None:
    with np.errstate(all="ignore"):
        cluster.run(kernel, cuda.threadIdx.x, count, arguments)


def _with_pointers(argument: Any, arrays: list[Any]) -> Any:
    """Take `arrays` off the end of their list, to stand for the leading members of `argument`."""
    if not arrays:
        return argument
    if isinstance(argument, tuple):
        members = [_with_pointers(member, arrays) for member in argument]
        return getattr(argument, "_make", tuple)(members)
    array = arrays.pop()
    return None if array is None else Pointer(np.asarray(array).reshape(-1).view(argument))


class SimulatedArray(np.ndarray):
    def setflags(self, *args: Any, **flags: Any) -> None:
        """It stays writable, as on a GPU: the simulator writes back even what it only read."""


class SimulatedDevice(KernelDevice):
    def adopt(self, result: Any, inputs: list[Any]) -> np.ndarray:
        is_own = type(result) is SimulatedArray and result.flags.c_contiguous
        if is_own and not any(np.may_share_memory(result, given) for given in inputs):
            return result
        return self.copy_in(np.asarray(result))

    def describe(self) -> str:
        return "numba's simulator"

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> np.ndarray:
        return SimulatedArray(shape, dtype)

    def copy_in(self, host: np.ndarray) -> np.ndarray:
        return host.copy().view(SimulatedArray)

    def copy_out(self, array: np.ndarray) -> np.ndarray:
        return np.array(array)

    def copy_into(self, target: np.ndarray, source: np.ndarray) -> None:
        np.copyto(target, source.reshape(target.shape))

    def overlaps(self, first: np.ndarray, second: np.ndarray) -> bool:
        return np.may_share_memory(first, second)

    def use_stream(self, stream: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def share(self, owner: Any, *place: Any) -> Any:
        return self.borrow(owner)

    def prepare_launch(
        self,
        kernel: Any,
        count: int,
        *arguments: Any,
        together: int = 1,
        config: Config | None = None,
    ) -> Callable[..., None]:
        config = config or Config()

        def launch(*arrays: Any) -> None:
            given = _with_pointers(arguments, list(reversed(arrays)))
            cluster = Cluster(config.cluster, together, config.shared_bytes)
            self.launch(_entry, 1, cluster.threads, (cluster, kernel, count, given))

        return launch

    def launch(self, kernel: Any, grid: Any, block: Any, args: tuple[Any, ...]) -> None:
        with _one_at_a_time:
            if np.all(grid):
                kernel[grid, block](*args)


_DEVICE = SimulatedDevice("cuda:0")


def find_device(index: int) -> SimulatedDevice:
    if index:
        raise InvalidArgumentError(f"the simulator has cuda:0 alone, got cuda:{index}")
    return _DEVICE
