"""Copies, casts and layout changes that stay on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import gcd, prod
from typing import Any

import numpy as np

from opreg import Device, Layout, Spec
from opreg.backends.cuda import faults
from opreg.backends.cuda.copying import Walk, prepare_walk
from opreg.backends.cuda.language import (
    VECTOR_BYTES,
    ZEROS,
    Config,
    Fixed,
    Pointer,
    fetch,
    inline,
    put,
    registers,
    unrolled,
    vector_lanes,
)
from opreg.backends.cuda.language.arguments import NARROW
from opreg.backends.cuda.launching import raw
from opreg.backends.cuda.striding import Counters, Dimension, counters, offsets
from opreg.devices import Array, Step
from opreg.layouts import PLAIN, Shape, strides_of

Region = tuple[Shape, Walk, Walk]


@inline
def cast_vector(item: int, x: Pointer, out: Pointer, lanes: int) -> None:
    values = registers(x)
    fetch(values, x + item * lanes, lanes, True, ZEROS)
    put(out + item * lanes, values, lanes)


@inline
def _clear(item: int, out: Pointer) -> None:
    out[item] = 0


@inline
def _pad_channels(
    item: int, x: Pointer, out: Pointer, walk: Counters, channels: int, step: int, lanes: int
) -> None:
    values, pixel = registers(x), x + offsets(item, walk)[0]
    for lane in unrolled(lanes):
        fetch(values + lane, pixel + lane * step, 1, lane < channels, ZEROS)
    put(out + item * lanes, values, lanes)


@dataclass(frozen=True, eq=False)
class Filling:
    """A step that makes a new array, or in a graph fills the one that was planned for it."""

    device: Device
    shape: Shape
    dtype: np.dtype[Any]
    into: Callable[[Array, Array], None]

    def __call__(self, array: Array) -> Array:
        self.into(array, result := self.device.empty(self.shape, self.dtype))
        return result

    def bound(self, array: Array, result: Array) -> Callable[[], None]:
        return partial(self.into, array, result)


class KernelDevice(Device):
    """What a GPU and the simulator share: all that follows from being able to launch a kernel."""

    capability = (9, 0)
    shared_bytes = 228 << 10  # of a multiprocessor

    def prepare_launch(
        self,
        kernel: Any,
        count: int,
        *arguments: Any,
        together: int = 1,
        config: Config | None = None,
    ) -> Callable[..., None]:
        """A function of arrays that runs `kernel(item, *arguments)` for each of `count` items.

        `arguments` begins with a dtype for each array, or None for an absent one. `together` is how
        many adjacent threads talk to each other.
        """
        raise NotImplementedError

    def checked(self, launch: Callable[..., None]) -> Callable[..., None]:
        """`launch` without its first array, a report of `faults`, and raising what is reported."""

        def run(*arrays: Any) -> None:
            report = self.copy_in(np.zeros(faults.WORDS, faults.REPORT))
            launch(report, *arrays)
            faults.raise_any(self.copy_out(report))

        return run

    def prepare_copy(self, spec: Spec) -> Step:
        return self._prepare_step(spec, [((prod(spec.physical_shape),), Walk((1,)), Walk((1,)))])

    def prepare_cast(self, spec: Spec, dtype: np.dtype[Any]) -> Step:
        size = prod(spec.physical_shape)
        lanes = vector_lanes(max(spec.dtype.itemsize, dtype.itemsize), size)
        launch = self.prepare_launch(cast_vector, size // lanes, spec.dtype, dtype, lanes)

        def cast(array: Array) -> Array:
            out = self.empty(array.shape, dtype)
            launch(array, out)
            return out

        return cast

    def prepare_reorder(self, spec: Spec, layout: Layout) -> Step:
        target = spec._replace(layout=layout)
        if spec.layout.blocks and layout.blocks:
            unpack = self.prepare_reorder(spec, PLAIN)
            pack = self.prepare_reorder(spec.in_layout(PLAIN), layout)
            return lambda array: pack(unpack(array))
        if _is_vector_per_pixel(target):
            return self._prepare_padding(spec, target)
        if layout.blocks:
            return self._prepare_step(target, _regions(target, spec.layout), spec)
        regions = [(shape, own, other) for shape, other, own in _regions(spec, layout)]
        return self._prepare_step(target, regions, spec)

    def prepare_lane_clearing(self, spec: Spec) -> Step:
        return self.prepare_reorder(spec, spec.layout)

    def _prepare_padding(self, spec: Spec, out: Spec) -> Step:
        strides = strides_of(spec.shape, spec.layout)
        (batch, channels, *size), (image, step, *steps) = spec.shape, strides
        walk = counters(list(map(Dimension, (batch, *size), (image, *steps), (0, 0, 0))))
        form = walk, channels, step, Fixed(out.physical_shape[-1])
        pointer, config = raw(spec.dtype), Config(is_narrow=out.nbytes < NARROW)
        count = batch * prod(size)
        launch = self.prepare_launch(_pad_channels, count, pointer, pointer, *form, config=config)
        return Filling(self, out.physical_shape, out.dtype, launch)

    def _prepare_step(self, out: Spec, regions: list[Region], source: Spec | None = None) -> Step:
        """Copy regions into a new array of `out`, whose channel padding is cleared first."""
        shape, dtype, total = out.physical_shape, out.dtype, gcd(out.nbytes, (source or out).nbytes)
        copies = [prepare_walk(self, size, dtype, a, b, total) for size, a, b in regions]
        clear = None
        if out.layout.spare_lanes(out.shape):
            clear = self.prepare_launch(_clear, prod(shape), raw(dtype))

        def fill(array: Array, result: Array) -> None:
            if clear:
                clear(result)
            for copy in copies:
                copy(array, result)

        return Filling(self, shape, dtype, fill)


def _is_vector_per_pixel(image: Spec) -> bool:
    """Whether its channels make one block, which one store can write."""
    if image.layout.order != (0, 1, 2, 3) or [axis for axis, _ in image.layout.blocks] != [1]:
        return False
    _, blocks, *_, lanes = image.physical_shape
    return blocks == 1 and VECTOR_BYTES % (lanes * image.dtype.itemsize) == 0


def _regions(spec: Spec, unblocked: Layout) -> list[Region]:
    """The parts of a tensor that are regular both in `unblocked` and in its own layout.

    Each axis is cut into blocks and lanes. Where the last block is partial, it is a second part.
    """
    order, blocks = spec.layout.order or range(spec.ndim), dict(spec.layout.blocks)
    physical, itemsize = strides_of(spec.physical_shape), spec.dtype.itemsize
    lane_strides = dict(zip(blocks, physical[len(order) :], strict=True))
    regions: list[Region] = [((), Walk(()), Walk(()))]
    for axis, stride in enumerate(strides_of(spec.shape, unblocked)):
        block = blocks.get(axis, 1)
        whole, rest = divmod(spec.shape[axis], block)
        flat = stride * block, stride
        own = physical[order.index(axis)], lane_strides.get(axis, 0)
        regions = [
            (
                (*shape, *sizes),
                _extended(flat_walk, flat, first * flat[0] * itemsize),
                _extended(own_walk, own, first * own[0] * itemsize),
            )
            for shape, flat_walk, own_walk in regions
            for first, sizes in ((0, (whole, block)), (whole, (1, rest)))
            if all(sizes)
        ]
    return regions


def _extended(walk: Walk, strides: Shape, byte_offset: int) -> Walk:
    return Walk((*walk.strides, *strides), walk.byte_offset + byte_offset)
