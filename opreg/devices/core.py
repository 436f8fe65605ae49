"""Devices, where arrays live, and specs, which say how a tensor lies on one."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from opreg.devices import dlpack, host_memory
from opreg.dtypes import stand_in
from opreg.errors import InvalidTypeError
from opreg.layouts import PLAIN, Layout, Shape, plain

# A device's native array: dense and in C order, with `shape`, `dtype` and a `reshape` that views.
Array = Any
Step = Callable[[Array], Array]


class Device(str):
    """A memory space, equal to its name: `class Npu(Device): ...`, then `Npu("npu")`.

    A subclass must allocate and copy. The other methods go through the host until overridden.
    Instances with one name share their memory, so each takes the arrays of the others.
    """

    can_record = False
    """Whether it has `record` and `copy_into`, and transforms arrays without the host's help."""

    dtypes: Sequence[Any] = ()
    """Those that its arrays can have, if not all. Data is converted as it comes and goes."""

    def __new__(cls, name: str, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls, name)

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """Allocate an array. It is freed when the last reference to it goes."""
        raise NotImplementedError(f"{type(self).__name__} must define empty()")

    def copy_in(self, host: np.ndarray) -> Array:
        """Copy a C-contiguous host array to the device."""
        raise NotImplementedError(f"{type(self).__name__} must define copy_in()")

    def copy_out(self, array: Array) -> np.ndarray:
        """Copy an array to the host, once the work that writes it is done."""
        raise NotImplementedError(f"{type(self).__name__} must define copy_out()")

    def held_as(self, dtype: np.dtype[Any]) -> np.dtype[Any] | None:
        """The dtype of the arrays, and of the kernels, for tensors of `dtype`. None if it has none.

        This default is the nearest of `dtypes` of the same kind.
        """
        return stand_in(dtype, tuple(self.dtypes)) if self.dtypes else dtype

    def describe(self) -> str:
        """The model of the hardware. Tuning made on another is ignored."""
        return str(self)

    def synchronize(self) -> None:
        """Wait for the work that was queued."""

    @property
    def stream(self) -> Any:
        """The queue on which kernels launch now, if the device has queues."""
        return None

    def event(self) -> Event:
        """A new event, for profiles. This default waits for the device, and reads the clock."""
        return Event(self)

    def record(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Note the work that `launch()` queues, and return a function that queues it again."""
        raise NotImplementedError(f"{type(self).__name__} must define record()")

    def reserve(self, size: int) -> Callable[[int, Shape, np.dtype[Any]], Array]:
        """Allocate `size` bytes for a graph, and return what makes an array at an offset in them.

        Offsets are multiples of 256. This default allocates each distinct array apart.
        """
        empty = cache(lambda offset, count, dtype: self.empty((count,), dtype))
        return lambda offset, shape, dtype: empty(offset, prod(shape), dtype).reshape(shape)

    def copy_into(self, target: Array, source: Array) -> None:
        """Queue a copy between two of its arrays of one size."""
        raise NotImplementedError(f"{type(self).__name__} must define copy_into()")

    def overlaps(self, first: Array, second: Array) -> bool:
        """Whether two of its arrays may share memory."""
        return True

    def prepare_copy(self, spec: Spec) -> Step:
        """A function that duplicates arrays of `spec`."""
        return self._through_host(np.copy)

    def prepare_reorder(self, spec: Spec, layout: Layout) -> Step:
        """A function that takes arrays of `spec` to new ones in `layout`, padded with zeros."""
        return self._through_host(lambda host: layout.pack(spec.layout.unpack(host, spec.shape)))

    def prepare_cast(self, spec: Spec, dtype: np.dtype[Any]) -> Step:
        """A function that takes arrays of `spec` to new ones of `dtype`."""
        return self._through_host(lambda host: host.astype(dtype))

    def prepare_lane_clearing(self, spec: Spec) -> Step:
        """A function that returns an array of `spec` with zero padding, in place if it can."""
        indices = spec.layout.spare_lanes(spec.shape)

        def clear(host: np.ndarray) -> np.ndarray:
            for index in indices:
                host[index] = 0
            return host

        return self._through_host(clear)

    def adopt(self, result: Any, inputs: list[Any]) -> Array:
        """Turn what a kernel returned into a native array that aliases none of `inputs`.

        This default knows an input when it sees one, but not a view of it.
        """
        is_input = any(result is given for given in inputs if given is not None)
        return self.copy_in(self.copy_out(result)) if is_input else result

    def borrow(self, foreign: Any) -> tuple[Array, Layout]:
        """Wrap another library's array that is on this device, sharing its memory if it suits."""
        raise InvalidTypeError(f"the device {self} cannot take a {type(foreign).__name__}")

    def dlpack_device(self) -> tuple[int, int]:
        """Where `to_dlpack` leaves the data."""
        return dlpack.CPU, 0

    def to_dlpack(self, array: Array, **options: Any) -> Any:
        """A DLPack capsule. `options` are those of `__dlpack__`."""
        return dlpack.export(self.copy_out(array), **options)

    def defines(self, method: str) -> bool:
        """Whether it has a method of its own in place of this class's."""
        return getattr(type(self), method) is not getattr(Device, method)

    def _through_host(self, step: Callable[[np.ndarray], np.ndarray]) -> Step:
        return lambda array: self.copy_in(step(self.copy_out(array)))


class Event:
    """A moment in a device's work. A device with a queue has its own, which does not wait."""

    def __init__(self, device: Device) -> None:
        self._device, self._moment = device, 0.0

    def record(self) -> None:
        """Note when the work that was queued so far is done. A graph notes it in each replay."""
        self._device.synchronize()
        self._moment = perf_counter()

    def since(self, earlier: Any) -> float:
        """The seconds from another event of the device, waiting for this one if need be."""
        return self._moment - earlier._moment


class HostDevice(Device):
    """Main memory, whose arrays are NumPy's. A backend subclasses it to bring faster transforms."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls, "cpu")

    def describe(self) -> str:
        from llvmlite.binding import get_host_cpu_name

        return f"{get_host_cpu_name()} with {os.cpu_count()} threads"

    empty = staticmethod(host_memory.empty)
    reserve = staticmethod(host_memory.reserve)

    def copy_in(self, host: np.ndarray) -> np.ndarray:
        return host

    def copy_out(self, array: np.ndarray) -> np.ndarray:
        return array

    def copy_into(self, target: np.ndarray, source: np.ndarray) -> None:
        np.copyto(target, source.reshape(target.shape))

    def overlaps(self, first: np.ndarray, second: np.ndarray) -> bool:
        return np.may_share_memory(first, second)

    def adopt(self, result: Any, inputs: list[Any]) -> np.ndarray:
        array = np.asarray(result, order="C")
        if array.base is None or type(array.base) is host_memory.Block:
            for given in inputs:
                if given is array:
                    return array.copy()
            return array
        for given in inputs:
            if type(given) is np.ndarray and np.may_share_memory(array, given):
                return array.copy()
        return array if array.flags.carray else array.copy()


HOST = HostDevice()

# Every accelerator met so far, so that a tensor can name one whichever registry brought it.
known_devices: dict[str, Device] = {}


class Spec(NamedTuple):
    """A tensor without its data. `shape` is logical: what NumPy would say, whatever the layout.

    A shape rule returns `Spec(shape, dtype)`, with None for a size that depends on the data.
    """

    shape: Shape
    dtype: np.dtype[Any]
    layout: Layout = PLAIN
    device: Device = HOST
    constant: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def physical_shape(self) -> Shape:
        """The shape of the array that a kernel gets."""
        return self.layout.physical_shape(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.physical_shape) * self.dtype.itemsize

    @property
    def held(self) -> Spec:
        """With the dtype that its array has, which on a device with `dtypes` may be another."""
        if not self.device.dtypes or (dtype := self.device.held_as(self.dtype)) is self.dtype:
            return self
        if dtype is None:
            raise InvalidTypeError(f"the device {self.device} has no dtype to hold {self.dtype}")
        return self._replace(dtype=dtype)

    def in_layout(self, layout: Layout) -> Spec:
        shape, dtype, _, device, constant = self
        return Spec(
            shape, dtype, plain(len(shape)) if layout.is_plain else layout, device, constant
        )

    def transposed(self, perm: Shape) -> Spec:
        """The same bytes, with their axes renamed."""
        shape = tuple(self.shape[axis] for axis in perm)
        return self._replace(shape=shape, layout=self.layout.transposed(perm))

    def __str__(self) -> str:
        return f"{outline(self)} {self.layout} on {self.device}"


new_spec = partial(tuple.__new__, Spec)  # from all five fields, in a third of the time


def outline(value: Any) -> str:
    """A spec or an array as `float32[2, 3]`, for messages."""
    if isinstance(value, list | tuple) and not isinstance(value, Spec):
        return f"[{', '.join(map(outline, value))}]"
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "dtype") else repr(value)
