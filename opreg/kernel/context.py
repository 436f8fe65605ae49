"""The `ctx` that a kernel gets."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from opreg.devices.core import Array, Device, Spec
from opreg.errors import InvalidArgumentError, KernelResultError, unknown
from opreg.kernel.backend import Options
from opreg.kernel.definition import Placement
from opreg.kernel.recipes import Recipe, key_of_value
from opreg.layouts import Shape
from opreg.op.call import Call
from opreg.tensors.conversions import Transform
from opreg.tensors.core import Tensor

T = TypeVar("T")


@dataclass(eq=False)
class Site:
    """What is fixed for every run of one kernel on one call."""

    call: Call
    placement: Placement
    device: Device
    options: Options
    registration: object = None  # of a user's kernel, whose derived forms go when it is replaced
    params: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The allocator, physical shape and dtype of each output whose shape is known.
        self.allocations = {
            index: (spec.device.empty, spec.physical_shape, spec.dtype)
            for index, spec in enumerate(self.placement.outputs or ())
            if None not in spec.shape
        }


class _Derived(NamedTuple):
    form: Any
    source: Hashable
    recipe: Recipe


class Context:
    """A kernel's view of its call. `supports` and the preparing step get one that holds no data."""

    __slots__ = ("_arrays", "_buffers", "_operands", "_site")

    def __init__(
        self,
        site: Site,
        operands: Sequence[Any] = (),
        arrays: Sequence[Any] = (),
        buffers: dict[int, Array] | None = None,
    ) -> None:
        self._site = site
        self._operands = operands
        self._arrays = arrays
        self._buffers = buffers  # by output, memory that is handed out once: `out`, or a graph's

    @property
    def inputs(self) -> Sequence[Any]:
        """The spec of each input as the kernel gets it; None for an absent one."""
        return self._site.call.op.regroup(self._site.placement.inputs)

    @property
    def given(self) -> Sequence[Any]:
        """The same as the caller gave them, before any conversion."""
        return self._site.call.op.regroup(self._site.call.inputs)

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

    @property
    def params(self) -> Mapping[str, Any]:
        """One value for each of the kernel's tunable parameters."""
        return self._site.params

    def output(self, i: int = 0) -> Array:
        """Allocate output `i`, in the kernel's layout and of the size that the shape rule gave."""
        if self._buffers and i in self._buffers:
            return self._buffers.pop(i)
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
        names, specs = self._site.call.names, self._site.placement.inputs
        if name not in names or not (spec := specs[position := names.index(name)]):
            present = compress(names, specs)
            raise InvalidArgumentError(unknown("present input", name, present))
        if not self._arrays:
            raise InvalidArgumentError("ctx.derived needs values: call it in `run`")
        constant: Tensor = self._operands[position]
        source = (self._site.call.inputs[position], spec, self._site.registration)
        is_value = spec.constant and (known := key_of_value(derive))
        if is_value and (entry := constant._forms.get((source, known))):
            return entry.form
        array = self._arrays[position]
        make = partial(Transform("derive", spec, spec, name).apply, derive, array)
        recipe = spec.constant and Recipe(derive, stand_ins={id(self): self._site})
        if not recipe or (recipe.held and any(map(recipe.holds, self._changing()))):
            return make()
        if entry := constant._forms.get(key := (source, recipe.key)):
            return entry.form
        for entry in list(constant._forms.values()):
            if type(entry) is _Derived and entry.source == source and entry.recipe.is_like(recipe):
                return entry.form
        keep = constant._keep_form(key, spec.device, lambda: _Derived(make(), source, recipe))
        return keep.form

    def _changing(self) -> list[Array]:
        pairs = zip(self._site.placement.inputs, self._arrays, strict=True)
        return [array for spec, array in pairs if spec and not spec.constant]
