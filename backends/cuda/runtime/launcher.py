"""Loading machine code and launching it."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from opreg import InvalidArgumentError, InvalidTypeError, Spec
from opreg.backends.cuda.language import BLOCK, Config
from opreg.backends.cuda.language.toolchain import from_dtype, machine_code, types
from opreg.backends.cuda.runtime import compiler
from opreg.backends.cuda.runtime.arrays import DeviceArray, recycler
from opreg.backends.cuda.runtime.compiler import Job
from opreg.backends.cuda.runtime.driver import check
from opreg.backends.cuda.runtime.memory import Allocator, Stream
from opreg.backends.cuda.runtime.overlapping import laid_out, launch_early
from opreg.backends.cuda.runtime.workers import Workers
from opreg.cache import BoundedCache, cached_property
from opreg.layouts import Shape

MAX_FUNCTIONS = 512
_ADDRESS = 4  # where an array's address lies among its parameters
_WRITERS = [struct.Struct(f"{count}Q").pack_into for count in range(512)]  # up to 4 KiB


class Function:
    """A kernel on a GPU. `compile()` gives its machine code, once that is needed."""

    def __init__(
        self, allocator: Allocator, compile: Callable[[], bytes], shared_bytes: int = 0
    ) -> None:
        self.current, self._gpu = allocator.current, allocator.gpu
        self._compile, self.shared_bytes = compile, shared_bytes
        self.launch = self._gpu.bound(cu.cuLaunchKernelEx)

    @cached_property
    def handle(self) -> Any:
        gpu = self._gpu
        with gpu.entered():
            cubin = self._compile()
        module = gpu.call(cu.cuModuleLoadData, cubin)
        gpu.destroy_with(self, cu.cuModuleUnload, module)
        (handle,) = gpu.call(cu.cuModuleEnumerateFunctions, 1, module)
        gpu.call(cu.cuFuncLoad, handle)
        if self.shared_bytes:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            gpu.call(cu.cuFuncSetAttribute, handle, limit, self.shared_bytes)
        return handle

    def configured(self, stream: Stream, sizes: Sequence[int]) -> Any:
        """For a launch with these three sizes of the grid, and three of a block."""
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = sizes[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = sizes[3:]
        config.sharedMemBytes, config.hStream = self.shared_bytes, stream.native
        return config


class Launch:
    """A function with its parameters laid out, eight bytes for each."""

    def __init__(self, function: Function, words: Sequence[int], blocks: int = 1) -> None:
        self._function, self._current = function, function.current
        self._words, self._table = laid_out(words)
        self._sizes: Sequence[int] = blocks, 1, 1, BLOCK, 1, 1
        self._writing = threading.Lock()
        self._stream: Stream | None = None  # that `_launch` is for, unless it is a recording

    def _aim(self, stream: Stream, sizes: Sequence[int]) -> None:
        function = self._function
        config, table = function.configured(stream, sizes), ctypes.addressof(self._table)
        self._launch = partial(function.launch, config, function.handle, table, 0)
        self._stream, self._sizes = None if stream.is_recording else stream, sizes

    def __call__(self, *arrays: DeviceArray | None) -> None:
        """Launch a built-in kernel, whose leading parameters are the addresses of `arrays`."""
        stream, function = self._current.stream, self._function
        addresses = stream.claim(self, arrays)
        with self._writing:
            _WRITERS[len(addresses)](self._words, 0, *addresses)
            if stream.is_recording and stream.gpu.capability >= compiler.OVERLAPS_LAUNCHES:
                config = function.configured(stream, self._sizes)
                status = launch_early(stream, config, function.handle, self._words)
            else:
                if stream is not self._stream:
                    self._aim(stream, self._sizes)
                (status,) = self._launch()
        if status:
            check(status, "cuLaunchKernel")

    def maker_of(self, out: Spec, inputs: int) -> Callable[..., DeviceArray]:
        """What allocates the last array and launches, in few calls: a small op's time is theirs."""
        current, words, write = self._current, self._words, _WRITERS[inputs + 1]
        result_on = recycler(out.physical_shape, out.dtype)

        def make(*arrays: DeviceArray) -> DeviceArray:
            stream, addresses = current.stream, []
            for array in arrays:
                if array.memory.home is stream:
                    addresses.append(array.memory.address)
            with self._writing:
                result = result_on(stream)
                if stream is self._stream and len(addresses) == inputs:
                    write(words, 0, *addresses, result.memory.address)
                    if status := self._launch()[0]:
                        check(status, "cuLaunchKernel")
                    return result
            self(*arrays, result)
            return result

        return make

    def start(self, stream: Stream, words: list[int], sizes: Sequence[int]) -> None:
        """Launch with other parameters, on a grid and blocks of other `sizes`."""
        with self._writing:
            self._words[:] = words
            if stream is not self._stream or sizes != self._sizes:
                self._aim(stream, sizes)
            (status,) = self._launch()
        if status:
            check(status, f"launching a grid of {sizes[:3]} blocks of {sizes[3:]} threads")


class Launcher:
    """Compiles kernels for one GPU, and keeps those in use loaded.

    A model prepares all its launches before it makes the first, so they are compiled together.
    """

    def __init__(self, allocator: Allocator) -> None:
        self._allocator, self._gpu = allocator, allocator.gpu
        self._built_in: BoundedCache[tuple[str, int], Function] = BoundedCache(MAX_FUNCTIONS)
        self._users: BoundedCache[tuple[Any, ...], Launch] = BoundedCache(MAX_FUNCTIONS)
        self._workers = Workers()

    def prepare(
        self, kernel: Any, count: int, arguments: tuple[Any, ...], config: Config
    ) -> Launch:
        job = Job(kernel, arguments, self._gpu.capability, config)
        if (function := self._built_in.get(key := (job.key, config.shared_bytes))) is None:
            compile = partial(self._workers.cubin, job)
            function = Function(self._allocator, compile, config.shared_bytes)
            self._built_in.keep(key, function)
            self._workers.expect(job)
        words = [*compiler.words(arguments), count, config.prefetched_bytes, False]
        return Launch(function, words, max(-(-count // BLOCK), 1))

    def launch(self, kernel: Any, grid: Any, block: Any, args: Sequence[Any]) -> None:
        """Launch a user's `@cuda.jit` kernel, with its parameters as numba lays them out."""
        stream, key, words = self._allocator.current.stream, [kernel], list[int]()
        for arg in args:
            if type(arg) is DeviceArray:
                key.append((arg.dtype, len(arg.shape)))
                at = len(words) + _ADDRESS
                words += _array_words(arg.shape, arg.dtype.itemsize)
                (words[at],) = stream.claim(kernel, (arg,))
            else:
                scalar = _scalar(arg)
                key.append(scalar.dtype)
                words += compiler.words(scalar)
        launch = self._users.get(tuple(key)) or self._compile(tuple(key), words)
        stream.claim(launch, ())
        sizes = (*_three("grid", grid), *_three("block", block))
        if all(sizes[:3]):
            launch.start(stream, words, sizes)

    def _compile(self, key: tuple[Any, ...], words: list[int]) -> Launch:
        kernel, *kinds = key
        if not hasattr(kernel, "py_func"):
            raise InvalidTypeError(f"[launch] expected a @cuda.jit kernel, got {kernel!r}")
        signature = tuple(
            types.Array(from_dtype(kind[0]), kind[1], "C")
            if type(kind) is tuple
            else from_dtype(kind)
            for kind in kinds
        )
        function = Function(
            self._allocator, partial(machine_code, kernel, signature, self._gpu.capability)
        )
        return self._users.keep(key, Launch(function, words))


@lru_cache(1024)
def _array_words(shape: Shape, itemsize: int) -> tuple[int, ...]:
    strides = (itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return 0, 0, prod(shape), itemsize, 0, *shape, *strides


def _scalar(value: Any) -> np.generic:
    scalar = np.asarray(value)[()] if isinstance(value, int | float | complex) else value
    if not isinstance(scalar, np.number | np.bool_):
        raise InvalidTypeError(
            f"[launch] expected arrays on the GPU and numbers, got a {type(value).__name__}"
        )
    return scalar


def _three(name: str, sizes: Any) -> tuple[int, ...]:
    if type(sizes) is int and 0 <= sizes < 2**31:
        return sizes, 1, 1
    given = tuple(np.atleast_1d(sizes).tolist())
    if not 1 <= len(given) <= 3 or not all(type(n) is int and 0 <= n < 2**31 for n in given):
        raise InvalidArgumentError(f"[launch] expected 1 to 3 sizes for the {name}, got {sizes!r}")
    return (*given, 1, 1)[:3]
