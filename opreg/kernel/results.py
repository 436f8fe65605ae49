"""From what a kernel returned to the tensors that its caller gets."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opreg.cache import BoundedCache
from opreg.devices.core import Array, Device, HostDevice, Spec, new_spec, outline
from opreg.devices.host_memory import MIN_BYTES
from opreg.dtypes import SUPPORTED
from opreg.errors import KernelResultError
from opreg.kernel.context import Site
from opreg.kernel.definition import Kernel
from opreg.layouts import PLAIN, Shape
from opreg.tensors.conversions import Conversion
from opreg.tensors.core import Tensor

Finish = Callable[[Any, list[Any]], Any]

_NDARRAY, _new = np.ndarray, object.__new__


def promised(site: Site, index: int, left: Spec, home: Device | None) -> Spec:
    """What becomes of an output that its kernel left as `left`."""
    outputs = site.call.outputs
    dtype = outputs[index].dtype if outputs else left.dtype
    return new_spec((left.shape, dtype, left.layout, home or left.device, False))


def finish_for(kernel: Kernel, site: Site, home: Device | None) -> Finish:
    """What checks and wraps a kernel's outputs. `home` is where a fallback returns them.

    The usual one is in no cycle, so a plan that is dropped needs no garbage collector.
    """
    outputs = site.placement.outputs or ()
    if len(outputs) == len(site.allocations) == 1:
        return _finisher(kernel, site, home, 0, outputs[0])
    return _Results(kernel, site, home).finish


def _finisher(kernel: Kernel, site: Site, home: Device | None, index: int, left: Spec) -> Finish:
    call = site.call
    adopt, shape, dtype = left.device.adopt, left.physical_shape, left.dtype
    wanted, steps = promised(site, index, left, home), []
    if left.layout.blocks and left.size and left.layout.spare_lanes(left.shape):
        steps.append(left.device.prepare_lane_clearing(left))
    if wanted != left:
        steps.append(Conversion(left, wanted, call.op.output_name(index)))
    spec = call.as_returned(index, wanted)

    def finish(returned: Any, inputs: list[Any]) -> Tensor:
        array = adopt(returned, inputs)
        if getattr(array, "shape", None) != shape or array.dtype != dtype:
            raise _wrong(kernel, outline(returned), f"{dtype}{list(shape)}")
        for step in steps:
            array = step(array)
        return Tensor(array, spec)

    def finish_quickly(array: Any, inputs: list[Any]) -> Tensor:
        """For the usual result on the host: an array with memory of its own, as expected."""
        if type(array) is _NDARRAY and array.base is None and array.dtype is dtype:
            for given in inputs:
                if given is array:
                    break
            else:
                if array.shape == shape and array.flags.c_contiguous:
                    tensor = _new(Tensor)
                    tensor._array, tensor.spec = array, spec
                    return tensor
        return finish(array, inputs)

    if steps:
        return finish
    is_small = prod(shape) * dtype.itemsize < MIN_BYTES
    is_usual = is_small and type(left.device).adopt is HostDevice.adopt
    vars(chosen := finish_quickly if is_usual else finish)["only_wraps_as"] = spec
    return chosen


def _wrong(kernel: Kernel, got: str, expected: str) -> KernelResultError:
    return KernelResultError(
        f"[{kernel.op}] the kernel {kernel} at {kernel.origin.place} returned {got}, "
        f"expected {expected}"
    )


class _Results:
    """Several outputs, or some whose shape only the kernel knows."""

    def __init__(self, kernel: Kernel, site: Site, home: Device | None) -> None:
        self._kernel, self._site = kernel, site
        self._finisher = partial(_finisher, kernel, site, home)
        self._wrong = partial(_wrong, kernel)
        self._met: BoundedCache[tuple[int, Shape, Any], Finish] = BoundedCache(16)
        outputs = site.placement.outputs
        self._each = outputs and [
            self._discovering(at) if None in spec.shape else self._finisher(at, spec)
            for at, spec in enumerate(outputs)
        ]
        self.finish: Finish = self._finish_all
        if self._each and len(self._each) == 1:
            self.finish = self._each[0]

    def _finish_all(self, returned: Any, inputs: list[Any]) -> Any:
        several = isinstance(returned, tuple | list)
        if not self._each and not several:
            return self._discover(0, returned, inputs)
        each = self._each or [self._discovering(at) for at in range(len(returned))]
        if not several or len(returned) != len(each):
            raise self._wrong(f"{len(returned) if several else 1} output(s)", f"{len(each)}")
        taken, outputs = list(inputs), []
        for finish, array in zip(each, returned, strict=True):
            outputs.append(finish(array, taken))
            taken.append(outputs[-1]._array)
        return tuple(outputs)

    def _discovering(self, index: int) -> Finish:
        return lambda returned, inputs: self._discover(index, returned, inputs)

    def _discover(self, index: int, returned: Any, inputs: list[Any]) -> Tensor:
        """Finish an output whose shape only the kernel knew."""
        array = self._site.device.adopt(returned, inputs)
        if getattr(array, "dtype", None) not in SUPPORTED:
            raise self._wrong(outline(returned), "an array of numbers")
        key = (index, array.shape, array.dtype)
        finish = self._met.get(key) or self._met.keep(
            key, self._finisher(index, self._spec_of(index, array))
        )
        return finish(array, [])

    def _spec_of(self, index: int, array: Array) -> Spec:
        placement = self._site.placement
        if placement.outputs:
            expected = placement.outputs[index]
            shape = self._logical_shape(array, expected)
            if len(shape) != expected.ndim or any(
                size not in (None, found) for size, found in zip(expected.shape, shape, strict=True)
            ):
                raise self._wrong(outline(array), outline(expected))
            return expected._replace(shape=shape)
        layout = self._kernel.output_layout(self._site.call, index) or placement.layout
        if len(array.shape) != len(layout.order or ()) + len(layout.blocks):
            layout = PLAIN
        spec = Spec((), array.dtype, layout, self._site.device)
        return spec._replace(shape=self._logical_shape(array, spec)).in_layout(layout)

    def _logical_shape(self, array: Array, like: Spec) -> Shape:
        layout = like.layout
        if layout.is_plain:
            return tuple(array.shape)
        for spec in self._site.placement.inputs:
            if spec and spec.layout == layout and spec.physical_shape == array.shape:
                return spec.shape
        if layout.blocks or not layout.order or len(array.shape) != len(layout.order):
            raise self._wrong(
                f"{outline(array)} in {layout}",
                "the shape of an input, or a shape rule for the op",
            )
        return tuple(array.shape[layout.order.index(axis)] for axis in range(len(layout.order)))
