"""Plans: everything that was decided for a call, ready to run again."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

import numpy as np

from opreg.cache import cached_property
from opreg.devices.core import Array, Spec
from opreg.dispatching.catalog import Catalog
from opreg.dispatching.scope import Scope
from opreg.dispatching.selection import DECOMPOSITION, Selection
from opreg.errors import InvalidArgumentError, KernelResultError
from opreg.kernel.context import Context
from opreg.kernel.definition import Kernel
from opreg.kernel.results import Finish, finish_for, promised
from opreg.op.call import Call
from opreg.op.definition import Op
from opreg.tensors.conversions import Conversion
from opreg.tensors.core import Tensor, outputs_of, read_only
from opreg.tensors.operands import SCALARS, arrays_of, specs_of

# Takes an operand's array, and the operand, to the array that the kernel gets.
Converter = Callable[[Array, Any], Array]


class Planner(Protocol):
    """The dispatcher that made a plan, as far as the plan and those who watch it need one."""

    def dispatch(self, op: str | Op, /, *inputs: Any, **attrs: Any) -> Any: ...
    def scope(self) -> Scope: ...
    def state(self) -> Hashable: ...
    def options(self, **settings: Any) -> AbstractContextManager[None]: ...


class Plan:
    """The conversions, the prepared kernel and the wrapping of its results. It holds no tensor.

    `run(operands, arrays)` takes the call's flattened inputs and a list of their arrays, which it
    overwrites.
    """

    def __init__(self, planner: Planner, selection: Selection, operands: Sequence[Any]) -> None:
        chosen = selection.require()
        self.planner, self.conversions = planner, chosen.conversions
        self.call, self.kernel, self.site = selection.call, chosen.kernel, chosen.site
        self.fallback = selection.fallback
        self.home = selection.home if selection.fallback else None
        self.is_decomposition = self.kernel.name == DECOMPOSITION
        self.names_backend, self.asked_for = selection.names_backend, selection.asked_for
        self.parts_backend = chosen.parts_backend
        # Whether a graph can schedule its parts in its place.
        self.is_inlined = self.is_decomposition and all(map(_has_known_shapes, selection.parts))
        self.converters: list[tuple[int, Converter]] = []
        for at, operand in enumerate(operands):
            if type(operand) in SCALARS and (spec := self.call.inputs[at]):
                self.converters.append((at, partial(_scalar_array, spec)))
        self._scalars = tuple([at for at, _ in self.converters]) if self.converters else ()
        for at, conversion in self.conversions.items():
            self.converters.append((at, _converter(conversion)))
        if self.is_decomposition:
            self.launch = self._decomposed(selection.scope.catalog, chosen.parts_backend)
            self.finish: Finish = self._finish_decomposed
        else:
            self.launch = self._prepared(chosen.prepared)
            self.finish = finish_for(self.kernel, self.site, self.home)
        self.checks = self.site.options.check_nan_inf and not self.is_decomposition
        outputs = self.site.placement.outputs
        self.has_fixed_outputs = len(self.site.allocations) == len(outputs) if outputs else False
        self.is_simple = not self.checks and self.call.op.returns == "tensor"
        # What makes the result without a context, if the kernel offers that and nothing follows it.
        self.result_spec: Any = getattr(self.finish, "only_wraps_as", None)
        self.direct: Any = self.result_spec and getattr(self.launch, "for_call", None)

    @cached_property
    def outputs(self) -> list[Spec] | None:
        """What a run returns, if that is known without one."""
        if self.is_decomposition or not self.has_fixed_outputs:
            return None
        left = enumerate(self.site.placement.outputs or ())
        return [self.call.as_returned(at, promised(self.site, at, x, self.home)) for at, x in left]

    def run(self, operands: Sequence[Any], arrays: list[Any]) -> Any:
        """The path of a repeated call that nobody watches."""
        if self.converters:
            self.convert(operands, arrays)
        return self.finish(self.launch(Context(self.site, operands, arrays), *arrays), arrays)

    def convert(self, operands: Sequence[Any], arrays: list[Any]) -> None:
        """Overwrite `arrays` with what the kernel gets."""
        for at, convert in self.converters:
            arrays[at] = convert(arrays[at], operands[at])

    def run_on(self, operands: Sequence[Any]) -> Any:
        """`run`, for operands as a caller passes them."""
        return self.run(operands, arrays_of(operands))

    def redone(self, operands: Sequence[Any], backend: str, kernel: Kernel | None = None) -> Plan:
        """A plan for the same call on another backend or kernel."""
        attrs = tuple(self.call.given_attrs.values())
        call = Call.validate(self.call.op, specs_of(operands), attrs)
        return Plan(self.planner, Selection(self.planner.scope(), call, backend, kernel), operands)

    @cached_property
    def without_conversions(self) -> Plan:
        """This plan, for tensors that are converted already. Constants and scalars are as given."""
        twin = copy.copy(self)
        kept = {at for at, spec in enumerate(self.call.inputs) if spec and spec.constant}
        kept.update(self._scalars)
        twin.converters = [(at, convert) for at, convert in self.converters if at in kept]
        return twin

    def _prepared(self, prepared: Any) -> Callable[..., Any]:
        call, function = self.call, self.kernel.function
        if call.is_empty:
            return _allocate_outputs
        if self.kernel.prepares:
            if not callable(function := prepared):
                raise KernelResultError(
                    f"[{call.op.name}] expected the preparing kernel {self.kernel} to return "
                    f"run(ctx, *inputs), got {type(function).__name__}"
                )
        elif call.attrs:
            function = partial(function, **call.attrs)
        if call.op.list_input is None:
            return function
        return _regrouping(function, call.op.regroup)

    def _decomposed(self, catalog: Catalog, backend: str | None) -> Callable[..., Any]:
        call, decompose, planner = self.call, self.kernel.function, self.planner

        def dispatch(op: str | Op, /, *inputs: Any, **attrs: Any) -> Any:
            part = catalog.op(op, caller=call.op)
            return planner.dispatch(part, *inputs, **{"backend": backend} | attrs)

        def launch(ctx: Context, *arrays: Array) -> Any:
            tensors = [
                spec and (given._view(spec) if isinstance(given, Tensor) else Tensor(array, spec))
                for spec, given, array in zip(call.inputs, ctx._operands, arrays, strict=True)
            ]
            return decompose(dispatch, *call.op.regroup(tensors), **call.attrs)

        return launch

    def _finish_decomposed(self, returned: Any, inputs: list[Any]) -> Any:
        outputs = [tensor.to(self.home) for tensor in outputs_of(returned)]
        for at, tensor in enumerate(outputs):
            if any(tensor._array is array for array in inputs):
                outputs[at] = tensor._converted(tensor.spec._replace(constant=False), copies=True)
        views = [t._view(self.call.as_returned(at, t.spec)) for at, t in enumerate(outputs)]
        return tuple(views) if type(returned) is tuple else views[0]


def _has_known_shapes(part: Selection) -> bool:
    return all(map(_has_known_shapes, part.parts)) and not part.call.is_open


def _regrouping(run: Callable[..., Any], regroup: Callable[..., Any]) -> Callable[..., Any]:
    """`run` and its `for_replay`, for flattened inputs."""

    def launch(ctx: Context, *arrays: Array) -> Any:
        return run(ctx, *regroup(arrays))

    if bind := getattr(run, "for_replay", None):
        vars(launch)["for_replay"] = lambda ctx, scratch, *flat: bind(ctx, scratch, *regroup(flat))
    return launch


def _allocate_outputs(ctx: Context, *arrays: Array) -> Any:
    outputs = tuple(map(ctx.output, range(len(ctx.outputs))))
    return outputs[0] if len(outputs) == 1 else outputs


def _scalar_array(spec: Spec, value: Any, operand: Any) -> np.ndarray:
    try:
        return np.asarray(value, spec.dtype)
    except OverflowError:
        raise InvalidArgumentError(f"the scalar {value} does not fit in {spec.dtype}") from None


def _converter(conversion: Conversion) -> Converter:
    if not conversion.source.constant or not conversion.transforms:
        return lambda array, operand: conversion(array)
    key = (conversion.source, conversion.target)

    def convert_once(array: Array, constant: Tensor) -> Array:
        form = constant._forms.get(key)
        if form is None:
            device = conversion.target.device
            form = constant._keep_form(key, device, lambda: read_only(conversion(array)))
        return form

    return convert_once
