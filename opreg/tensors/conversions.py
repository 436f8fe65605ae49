"""Taking an array from one device, layout and dtype to another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, Literal

from opreg import observers
from opreg.devices.core import HOST, Array, Spec, Step
from opreg.dtypes import narrowed


@dataclass(frozen=True)
class Transform:
    """One step of a conversion. `argument` names the input or output that it is applied to."""

    kind: Literal["copy", "layout", "cast", "derive"]
    source: Spec
    target: Spec
    argument: str

    @property
    def bytes(self) -> int:
        return self.target.nbytes

    @property
    def is_transfer(self) -> bool:
        return self.source.device != self.target.device

    @property
    def change(self) -> str:
        source, target = self.source, self.target
        return {
            "copy": f"{source.device} -> {target.device}",
            "layout": f"{source.layout} -> {target.layout}",
            "cast": f"{source.dtype} -> {target.dtype}",
            "derive": f"{source.layout} -> derived form",
        }[self.kind]

    def __str__(self) -> str:
        return f"{self.argument}: {self.change}"

    def prepare(self) -> Step:
        source, target = self.source, self.target
        if self.kind == "copy" and source.device == target.device:
            return target.device.prepare_copy(source)
        if self.kind == "copy":
            return target.device.copy_in if source.device == HOST else source.device.copy_out
        if not source.size:
            return lambda _: target.device.empty(target.physical_shape, target.dtype)
        if self.kind == "cast":
            return target.device.prepare_cast(source, target.dtype)
        return target.device.prepare_reorder(source, target.layout)

    def apply(self, step: Step, array: Array) -> Array:
        """Run `step`, as this transform in the eyes of any observer."""
        watchers = observers.active.get()
        if not watchers:
            return step(array)
        start = perf_counter()
        result = step(array)
        self.target.device.synchronize()
        end = perf_counter()
        for watcher in watchers:
            watcher.on_transform(self, start, end)
        return result


class _Narrowing(Transform):
    def prepare(self) -> Step:
        return partial(narrowed, dtype=self.target.dtype)


class Conversion:
    """The transforms between two specs of one shape. Calling it converts an array.

    With `copies`, the result is a new array even if nothing needs to change.
    """

    def __init__(self, source: Spec, target: Spec, argument: str, copies: bool = False) -> None:
        self.source, self.target = source, target
        has_edge = source.device.dtypes or target.device.dtypes
        self.transforms = tuple((_at_edge if has_edge else _transforms)(source, target, argument))
        if copies and not self.transforms:
            self.transforms = (Transform("copy", source.held, target.held, argument),)
        self._shape = target.physical_shape
        self._steps: list[tuple[Transform, Step]] | None = None  # until it first runs

    @property
    def reorder(self) -> Any:
        """Its only step, if that can also fill a given array, by `into` and `bound`."""
        is_reorder = [transform.kind for transform in self.transforms] == ["layout"]
        return step if is_reorder and hasattr(step := self._prepared()[0][1], "bound") else None

    def _prepared(self) -> list[tuple[Transform, Step]]:
        if self._steps is None:
            self._steps = [(transform, transform.prepare()) for transform in self.transforms]
        return self._steps

    def announce(self) -> None:
        """A GPU compiles side by side what it has been told of before the first launch."""
        if self.target.device.can_record:
            self._prepared()

    def __call__(self, array: Array) -> Array:
        for transform, step in self._steps or self._prepared():
            array = transform.apply(step, array)
        return array if array.shape == self._shape else array.reshape(self._shape)


def _at_edge(source: Spec, target: Spec, argument: str) -> Iterator[Transform]:
    """The host casts for a device that declares its dtypes, unless both ends are among them."""
    source, held = source.held, target.held
    if source.dtype != held.dtype and (source.device != target.device or held != target):
        if source.device != HOST:
            yield Transform("copy", source, source := source._replace(device=HOST), argument)
        if source.dtype != target.dtype != held.dtype:
            yield Transform("cast", source, source := source._replace(dtype=target.dtype), argument)
        cast = _Narrowing if target.device.dtypes else Transform
        yield cast("cast", source, source := source._replace(dtype=held.dtype), argument)
    yield from _transforms(source, held, argument)


def _transforms(source: Spec, target: Spec, argument: str) -> Iterator[Transform]:
    """An accelerator rearranges its own arrays: after they arrive, and before they leave.

    One that has no casts of its own may be unable to hold the host's dtype, and never gets it.
    """
    accelerator = source.device if target.device == HOST else target.device
    on_host = source.device != target.device and not accelerator.defines("prepare_cast")
    if on_host and source.dtype != target.dtype:
        landed = source._replace(device=HOST) if source.device != HOST else source
        if landed is not source:
            yield Transform("copy", source, landed, argument)
        yield Transform("cast", landed, source := landed._replace(dtype=target.dtype), argument)
    if source.device != target.device and target.device != HOST:
        for stop in (HOST, target.device):
            if stop != source.device:
                yield Transform("copy", source, source := source._replace(device=stop), argument)
    elif source.device == target.device:
        source = source._replace(device=target.device)
    if source.dtype != target.dtype:
        yield Transform("cast", source, source := source._replace(dtype=target.dtype), argument)
    if not source.layout.same_bytes(target.layout, source.shape):
        yield Transform("layout", source, source := source.in_layout(target.layout), argument)
    if source.device != target.device:
        yield Transform("copy", source, source._replace(device=target.device), argument)
