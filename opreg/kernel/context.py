"""The `ctx` that a kernel gets."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

import numpy as np

from opreg.cache import freeze
from opreg.devices.core import Array, Device, Spec
from opreg.errors import InvalidArgumentError, KernelResultError, unknown
from opreg.kernel.backend import Options
from opreg.kernel.definition import Placement
from opreg.layouts import Shape
from opreg.op.call import Call
from opreg.tensors.conversions import Transform
from opreg.tensors.core import Tensor

T = TypeVar("T")


@dataclass
class Site:
    """What is fixed for every run of one kernel on one call."""

    call: Call
    placement: Placement
    device: Device
    options: Options

    def __post_init__(self) -> None:
        # By name, the position and spec of each input that was given; of a list, its first member.
        inputs = list(enumerate(zip(self.call.names, self.placement.inputs, strict=True)))
        self.present = {name: (at, spec) for at, (name, spec) in reversed(inputs) if spec}
        # The allocator, physical shape and dtype of each output whose shape is known.
        self.allocations = {
            index: (spec.device.empty, spec.physical_shape, spec.dtype)
            for index, spec in enumerate(self.placement.outputs or ())
            if None not in spec.shape
        }


class Context:
    """A kernel's view of its call. `supports` and the preparing step get one that holds no data."""

    __slots__ = ("_arrays", "_operands", "_site")

    def __init__(
        self, site: Site, operands: Sequence[Any] = (), arrays: Sequence[Any] = ()
    ) -> None:
        self._site = site
        self._operands = operands
        self._arrays = arrays

    @property
    def inputs(self) -> Sequence[Any]:
        """The spec of each input as the kernel gets it; None for an absent one."""
        return self._site.call.op.regroup(self._site.placement.inputs)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        """The spec of each output as the kernel must leave it; empty without a shape rule."""
        return self._site.placement.outputs or ()

    @property
    def device(self) -> Device:
        return self._site.device

    @property
    def stream(self) -> Any:
        return self._site.device.stream

    @property
    def options(self) -> Options:
        return self._site.options

    def output(self, i: int = 0) -> Array:
        """Allocate output `i`, in the kernel's layout and of the size that the shape rule gave."""
        try:
            empty, shape, dtype = self._site.allocations[i]
        except KeyError:
            raise KernelResultError(
                f"[{self._site.call.op.name}] no shape rule gives the size of output {i}; "
                "give define_op one with infer=, or allocate with ctx.empty(shape, dtype)"
            ) from None
        return empty(shape, dtype)

    def empty(self, shape: Shape | int, dtype: Any) -> Array:
        """Allocate on the kernel's device."""
        sizes = (shape,) if isinstance(shape, int) else tuple(shape)
        return self._site.device.empty(sizes, np.dtype(dtype))

    def derived(self, name: str, derive: Callable[[Array], T]) -> T:
        """`derive(array)` of the input `name`: computed once for a constant, else on every call.

        The result must depend on that array alone, and the kernel must not write to it.
        """
        try:
            position, spec = self._site.present[name]
            array = self._arrays[position]
        except KeyError:
            raise InvalidArgumentError(unknown("present input", name, self._site.present)) from None
        except IndexError:
            raise InvalidArgumentError("ctx.derived needs values: call it in `run`") from None
        if not spec.constant:
            return Transform("derive", spec, spec, name).apply(derive, array)
        constant: Tensor = self._operands[position]
        captured: list[Any] = []
        key = (self._site.call.inputs[position], spec, _recipe(derive, captured))
        entry = constant._forms.get(key)
        if entry is None:
            make = partial(Transform("derive", spec, spec, name).apply, derive, array)
            entry = constant._keep_form(key, spec.device, lambda: (make(), captured))
        return entry[0]


def _recipe(derive: Any, captured: list[Any]) -> Hashable:
    """A key for `derive`. It holds as long as the objects added to `captured` live.

    A lambda inside a kernel is a new object on every call, so a function is known by its code and
    by what it captured.
    """
    if type(derive) is FunctionType:
        cells = [cell.cell_contents for cell in derive.__closure__ or ()]
        defaults = (*(derive.__defaults__ or ()), *(derive.__kwdefaults__ or {}).values())
        return derive.__code__, _ingredient((*cells, *defaults), captured)
    if type(derive) is partial:
        bound = _ingredient((*derive.args, *derive.keywords.items()), captured)
        return _recipe(derive.func, captured), bound
    return derive


def _ingredient(value: Any, captured: list[Any]) -> Hashable:
    if type(value) is tuple:
        return tuple([_ingredient(item, captured) for item in value])
    if isinstance(value, int | float | str | np.dtype | np.generic):
        return freeze(value)
    captured.append(value)
    return Ellipsis, id(value)
