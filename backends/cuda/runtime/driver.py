"""Calling the CUDA driver."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cuda.bindings import driver as cu

from opreg import InvalidArgumentError, OpregError, OutOfMemoryError

OLDEST_DRIVER = max(cu.CUDA_VERSION // 1000 * 1000, 12040)  # that of the bindings' major release
OLDEST_CAPABILITY = (7, 5)
KEPT_SHARE = 16  # after a synchronisation, the pool keeps one part in this many of the GPU's memory

# In any other mode, a thread that allocates or waits breaks the graph that another is recording.
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


class CudaError(OpregError, RuntimeError):
    """The driver, cuDNN or cuBLAS refused a call."""


def check(status: Any, function: str) -> None:
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError(f"the GPU has no memory left for {function}")
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise CudaError("CUDA does not survive a fork; start child processes by 'spawn'")
    if status:
        raise CudaError(f"{function} failed with {status.name}")


def call(function: Callable[..., Any], *args: Any) -> Any:
    status, *results = function(*args)
    if status:
        check(status, function.__name__)
    return results[0] if len(results) == 1 else results


def unavailable() -> str | None:
    remedy = "or set NUMBA_ENABLE_CUDASIM=1 to simulate one, slowly"
    try:
        call(cu.cuInit, 0)
    except CudaError as error:
        return f"the NVIDIA driver found no GPU to use ({error}); make one visible, {remedy}"
    except RuntimeError:
        return f"no NVIDIA driver (libcuda) was found; install one for your GPU, {remedy}"
    if (found := call(cu.cuDriverGetVersion)) < OLDEST_DRIVER:
        return f"the NVIDIA driver is for {_release(found)}; update it to {_release(OLDEST_DRIVER)}"
    if (found := _capability(call(cu.cuDeviceGet, 0))) < OLDEST_CAPABILITY:
        return f"the GPU has compute capability {found}; opreg needs {OLDEST_CAPABILITY}"
    return None


def _release(number: int) -> str:
    return f"CUDA {number // 1000}.{number % 1000 // 10}"


def _capability(device: Any) -> tuple[int, int]:
    major = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    minor = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
    return call(cu.cuDeviceGetAttribute, major, device), call(
        cu.cuDeviceGetAttribute, minor, device
    )


class Gpu:
    """One GPU's primary context, which torch and CuPy use too, and our memory pool in it."""

    def __init__(self, index: int) -> None:
        count = call(cu.cuDeviceGetCount)
        if index >= count:
            raise InvalidArgumentError(f"expected a device below cuda:{count}, got cuda:{index}")
        device = call(cu.cuDeviceGet, index)
        self.index, self.is_alone, self.capability = index, count == 1, _capability(device)
        self.name = call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        room = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
        self.shared_bytes = call(cu.cuDeviceGetAttribute, room, device)
        self.recordings: set[object] = set()  # the streams under capture
        self.context = call(cu.cuDevicePrimaryCtxRetain, device)
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = index
        with self.entered():
            self.pool = call(cu.cuMemPoolCreate, properties)
            threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            self.memory_bytes = call(cu.cuDeviceTotalMem, device)
            kept = cu.cuuint64_t(self.memory_bytes // KEPT_SHARE)
            call(cu.cuMemPoolSetAttribute, self.pool, threshold, kept)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make this GPU current for a while, leaving other libraries' choice as it was."""
        self.adopt_thread()
        call(cu.cuCtxPushCurrent, self.context)
        _, mode = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)
        try:
            yield
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)
            cu.cuCtxPopCurrent()

    def bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, running on this GPU. With only one, a thread enters it once and stays."""
        return function if self.is_alone else self.entered()(function)

    def destroy_with(self, owner: object, destroy: Callable[..., Any], handle: Any) -> None:
        """Call `destroy(handle)` once `owner` is collected, which may be in anyone's capture."""

        def finalize() -> None:
            with suppress(CudaError):  # the context is lost, as in a forked child
                self.call(destroy, handle)

        weakref.finalize(owner, finalize).atexit = False

    def adopt_thread(self) -> None:
        if self.is_alone:
            cu.cuCtxSetCurrent(self.context)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the driver from any thread, whoever is recording a graph on another stream."""
        if not self.is_alone:
            with self.entered():
                return call(function, *args)
        cu.cuCtxSetCurrent(self.context)
        _, mode = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)
        try:
            return call(function, *args)
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)
