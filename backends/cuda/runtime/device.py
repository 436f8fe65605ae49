"""A GPU as the framework sees it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from cuda.core.utils import StridedMemoryView

from opreg import InvalidArgumentError, InvalidTypeError, Layout, Spec, Tensor
from opreg.backends.cuda import faults
from opreg.backends.cuda.copying import Walk, prepare_walk
from opreg.backends.cuda.language import Config
from opreg.backends.cuda.runtime import graphs
from opreg.backends.cuda.runtime.arrays import DLPACK_CUDA, DeviceArray, dense_layout
from opreg.backends.cuda.runtime.driver import CudaError, Gpu, check
from opreg.backends.cuda.runtime.events import TimedEvent
from opreg.backends.cuda.runtime.handles import Handles
from opreg.backends.cuda.runtime.launcher import Launch, Launcher
from opreg.backends.cuda.runtime.memory import (
    DEFAULT_HANDLES,
    LEGACY_STREAM,
    Allocator,
    Borrowed,
    Lent,
    Memory,
    Stream,
)
from opreg.backends.cuda.runtime.reports import Report
from opreg.backends.cuda.runtime.torch_tensors import dtype_on_default_stream, taker
from opreg.backends.cuda.transforms import KernelDevice
from opreg.cache import BoundedCache, cached_property
from opreg.devices import dlpack
from opreg.dtypes import SUPPORTED
from opreg.layouts import PLAIN, Shape, strides_of

MAX_STREAMS = 16
STAGED_BYTES = 1 << 16


class CudaDevice(KernelDevice):
    can_record = True

    def __init__(self, name: str, gpu: Gpu) -> None:
        self.gpu, self._allocator = gpu, Allocator(gpu)
        self.current, self._launcher = self._allocator.current, Launcher(self._allocator)
        self.capability, self._copy = gpu.capability, gpu.bound(cu.cuMemcpyDtoDAsync)
        self.shared_bytes = gpu.shared_bytes
        self._streams: BoundedCache[int, Stream] = BoundedCache(MAX_STREAMS)
        self._reports = Handles(lambda: Report(self._allocator))
        self._graphs_report = Report(self._allocator)

    def describe(self) -> str:
        return self.gpu.name

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> DeviceArray:
        stream, size = self.current.stream, prod(shape) * dtype.itemsize
        return DeviceArray(Memory(stream, stream.take(size), size), shape, dtype)

    def reserve(self, size: int) -> Callable[[int, Shape, np.dtype[Any]], DeviceArray]:
        block = self.empty((size,), np.dtype(np.uint8)).memory

        def array_at(offset: int, shape: Shape, dtype: np.dtype[Any]) -> DeviceArray:
            return DeviceArray(Lent(block.home, block.address + offset, block), shape, dtype)

        return array_at

    def copy_in(self, host: np.ndarray) -> DeviceArray:
        stream = self.current.stream
        if isinstance(stream, graphs.ForeignRecording) and not host.ndim:
            return self._spelled_out(host)
        if stream.is_recording:
            raise CudaError("a graph that is being recorded cannot copy from the host")
        # The driver reads pinned memory later on, and ordinary memory before it returns.
        is_small = host.nbytes <= STAGED_BYTES
        host = np.array(host, order="C", copy=is_small or None)
        array = self.empty(host.shape, host.dtype)
        copy = (array.memory.address, host.ctypes.data, host.nbytes, stream.native)
        self.gpu.call(cu.cuMemcpyHtoDAsync, *copy)
        if not is_small:
            stream.synchronize()
        return array

    def _spelled_out(self, scalar: np.ndarray) -> DeviceArray:
        """A graph holds a number by value if it is written byte by byte."""
        array, stream = self.empty(scalar.shape, scalar.dtype), self.current.stream
        for at, byte in enumerate(scalar.tobytes()):
            self.gpu.call(cu.cuMemsetD8Async, array.memory.address + at, byte, 1, stream.native)
        return array

    def copy_out(self, array: DeviceArray) -> np.ndarray:
        stream, host = self.current.stream, np.empty(array.shape, array.dtype)
        (address,) = stream.claim(self, (array,))
        self.synchronize()
        self.gpu.call(cu.cuMemcpyDtoHAsync, host.ctypes.data, address, host.nbytes, stream.native)
        stream.synchronize()
        return host

    def copy_into(self, target: DeviceArray, source: DeviceArray) -> None:
        stream = self.current.stream
        addresses = stream.claim(self, (target, source))
        check(self._copy(*addresses, source.nbytes, stream.native)[0], "cuMemcpyDtoDAsync")

    def copy_bytes(self, target: int, source: int, size: int) -> None:
        """Between addresses whose memory is already in the order of the current stream."""
        if status := self._copy(target, source, size, self.current.stream.native)[0]:
            check(status, "cuMemcpyDtoDAsync")

    def overlaps(self, first: DeviceArray, second: DeviceArray) -> bool:
        start, other = first.memory.address, second.memory.address
        return start < other + second.nbytes and other < start + first.nbytes

    def synchronize(self) -> None:
        self.current.stream.synchronize()
        faults.raise_any(self._graphs_report.words, ", in a graph that ran earlier")

    @property
    def stream(self) -> Any:
        return self.current.stream.public

    def event(self) -> TimedEvent:
        return TimedEvent(self._allocator)

    @contextmanager
    def use_stream(self, stream: Any) -> Iterator[None]:
        outer, self.current.stream = self.current.stream, self._stream_of(stream)
        try:
            yield
        finally:
            self.current.stream = outer

    @contextmanager
    def join_recording(
        self, handle: int, borrow: Callable[[int], tuple[int, Any]]
    ) -> Iterator[None]:
        """Queue on a stream that another library is capturing, with memory from `borrow(size)`."""
        recording = graphs.ForeignRecording(self._allocator, handle, borrow)
        outer, self.current.stream = self.current.stream, recording
        self.gpu.recordings.add(recording)
        try:
            yield
        finally:
            self.gpu.recordings.remove(recording)
            self.current.stream = outer

    def _stream_of(self, stream: Any) -> Stream:
        handle = stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else stream
        if type(handle) is not int or handle < 0:
            raise InvalidTypeError(f"[use_stream] expected a CUDA stream, got {stream!r}")
        if handle in DEFAULT_HANDLES:
            return self._allocator.default_stream
        if int(self.gpu.call(cu.cuStreamGetCtx, handle)) != int(self.gpu.context):
            raise InvalidArgumentError(f"[use_stream] expected a stream of {self}, got {stream!r}")
        known = self._streams.get(handle)
        return known or self._streams.keep(handle, Stream(self._allocator, handle, stream))

    def record(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Capture what `launch()` queues. The function returned replays it on the current stream.

        The graph keeps alive every array that it uses, and its scratch memory is its own.
        """
        replay, reported = graphs.record(self.current.stream, launch), self._graphs_report.words

        def checked_replay() -> None:
            if reported[0]:
                self.synchronize()
            replay()

        return checked_replay

    def prepare_launch(
        self,
        kernel: Any,
        count: int,
        *arguments: Any,
        together: int = 1,
        config: Config | None = None,
    ) -> Launch:
        return self._launcher.prepare(kernel, count, arguments, config or Config())

    def checked(self, launch: Callable[..., None]) -> Callable[..., None]:
        def run(*arrays: Any) -> None:
            stream = self.current.stream
            if stream.is_recording:
                launch(self._graphs_report.array, *arrays)
                return
            report = self._reports.on(self.gpu)
            launch(report.array, *arrays)
            stream.synchronize()
            faults.raise_any(report.words)

        return run

    def launch(self, kernel: Any, grid: Any, block: Any, args: tuple[Any, ...]) -> None:
        self._launcher.launch(kernel, grid, block, args)

    def adopt(self, result: Any, inputs: list[Any]) -> Any:
        if type(result) is not DeviceArray:
            return self._adopt_foreign(result)
        for given in inputs:
            if type(given) is DeviceArray and given.memory is result.memory:
                return self._duplicate(result)
        return result

    def _adopt_foreign(self, result: Any) -> Any:
        if isinstance(result, np.ndarray | np.generic):
            return self.copy_in(np.asarray(result))
        if not hasattr(result, "__cuda_array_interface__"):
            return result
        array, layout = self.borrow(result)
        # Whether it is a view of an input cannot be told, so it is always copied.
        spec = Spec(tuple(result.__cuda_array_interface__["shape"]), array.dtype, layout)
        return self.prepare_reorder(spec, PLAIN)(array)

    def _duplicate(self, array: DeviceArray) -> DeviceArray:
        copy = self.empty(array.shape, array.dtype)
        self.copy_into(copy, array)
        return copy

    @cached_property
    def take_from_torch(self) -> Callable[[Any], Tensor | None]:
        return taker(self)

    def borrow(self, foreign: Any) -> tuple[DeviceArray, Layout]:
        stream = self.current.stream
        dtype = None if stream.handle else dtype_on_default_stream(foreign, self.gpu.index)
        if dtype is not None and foreign.numel() and (address := foreign.data_ptr()):
            # One stream orders both libraries' work, so neither has to wait for the other.
            place = tuple(foreign.shape), foreign.stride()
            return self._dense(Lent(stream, address, foreign), *place, dtype)
        self._allocator.settle()
        others = [each for each in self._allocator.neighbours() if each.handle != stream.handle]
        if any(each.is_captured() for each in others):
            raise CudaError(
                "an op cannot join the CUDA graph that is being recorded; "
                "call it through opreg.torch.wrap or torch.compile"
            )
        try:
            view, writers = _view_of(foreign, stream)
            shape, dtype = tuple(view.shape), view.dtype
        except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidTypeError(f"cannot read this {type(foreign).__name__}: {error}") from error
        if dtype not in SUPPORTED:
            raise InvalidTypeError(f"expected an array of numbers, got one of dtype {dtype}")
        if 0 in shape:
            return self.empty(shape, dtype), PLAIN
        if view.device_id != self.gpu.index:
            raise InvalidArgumentError(f"expected an array on {self}, got cuda:{view.device_id}")
        if not hasattr(foreign, "__dlpack__"):  # by which the producer would have ordered us
            for writer in self._allocator.neighbours(*writers):
                stream.wait_for(writer)
        memory = Borrowed(stream, view.ptr, (view, foreign), writers)
        return self._dense(memory, shape, view.strides, dtype)

    def share(
        self, owner: Any, handle: int, address: int, shape: Shape, strides: Shape, dtype: Any
    ) -> tuple[DeviceArray, Layout]:
        """A quick `borrow`, for memory that is written and reused in the order of one stream."""
        current = self.current.stream
        home = current if current.handle == handle else self._stream_of(handle)
        return self._dense(Lent(home, address, owner), shape, strides, dtype)

    def _dense(
        self, memory: Lent, shape: Shape, strides: Shape | None, dtype: np.dtype[Any]
    ) -> tuple[DeviceArray, Layout]:
        if not memory.lead and (layout := dense_layout(shape, strides)):
            return DeviceArray(memory, layout.physical_shape(shape), dtype), layout
        walks = Walk(strides or strides_of(shape), byte_offset=memory.lead), Walk(strides_of(shape))
        dense = self.empty(shape, dtype)
        prepare_walk(self, shape, dtype, *walks)(DeviceArray(memory, shape, dtype), dense)
        return dense, PLAIN

    def dlpack_device(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.gpu.index

    def to_dlpack(self, array: DeviceArray, **options: Any) -> Any:
        consumer, place = options.pop("stream", None), options.pop("dl_device", None)
        copy = options.pop("copy", None)
        if place is not None and tuple(place) != self.dlpack_device():
            if place[0] != dlpack.CPU or copy is False:
                raise BufferError(f"a tensor on {self} cannot be shared with the device {place}")
            return super().to_dlpack(array, **options)
        return (self._duplicate(array) if copy else array).__dlpack__(stream=consumer, **options)


def _view_of(foreign: Any, stream: Stream) -> tuple[Any, list[int]]:
    """Where another library's array lies, and the streams that it is said to be written on."""
    if hasattr(foreign, "__dlpack__"):
        return StridedMemoryView.from_dlpack(foreign, stream.handle or LEGACY_STREAM), []
    # cuda.core reads version 3 alone, which only added the stream to the earlier ones.
    interface = dict(foreign.__cuda_array_interface__, version=3)
    writer = interface.pop("stream", None) or LEGACY_STREAM
    latest = SimpleNamespace(__cuda_array_interface__=interface)
    return StridedMemoryView.from_cuda_array_interface(latest, -1), [writer]


_devices: dict[int, CudaDevice] = {}
_finding = threading.Lock()


def find_device(index: int) -> CudaDevice:
    with _finding:
        if index not in _devices:
            _devices[index] = CudaDevice(f"cuda:{index}", Gpu(index))
        return _devices[index]
