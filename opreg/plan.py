"""Plans: everything that was decided for a call, ready to run again."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg import observers
from opreg.context import Context
from opreg.conversions import Conversion
from opreg.devices import Array
from opreg.dtypes import is_inexact
from opreg.errors import InvalidArgumentError, KernelResultError, NonFiniteError
from opreg.kernel import Kernel
from opreg.operands import SCALARS, arrays_of, is_literal
from opreg.results import Finish, Results
from opreg.selection import DECOMPOSITION, Selection
from opreg.spec import Spec
from opreg.tensors import Tensor, like, read_only

if TYPE_CHECKING:
    from opreg.registry import Registry

# Takes an operand's array, and the operand, to the array that the kernel gets.
Converter = Callable[[Array, Any], Array]


class Plan:
    """The conversions, the prepared kernel and the wrapping of its results. It holds no tensor.

    `run(operands, arrays)` takes the call's flattened inputs and a list of their arrays, which it
    overwrites.
    """

    def __init__(self, registry: Registry, selection: Selection, operands: Sequence[Any]) -> None:
        chosen = selection.require()
        self.registry, self.conversions = registry, chosen.conversions
        self.call, self.kernel, self.site = selection.call, chosen.kernel, chosen.site
        self.fallback = selection.fallback
        self.home = selection.home if selection.fallback else None
        self.is_decomposition = self.kernel.name == DECOMPOSITION
        self.names_backend = selection.names_backend
        self._scalars = {at for at, operand in enumerate(operands) if type(operand) in SCALARS}
        self.converters: list[tuple[int, Converter]] = [
            (at, partial(_scalar_array, spec))
            for at, spec in enumerate(self.call.inputs)
            if spec and at in self._scalars
        ]
        self.converters += [(at, _converter(step)) for at, step in self.conversions.items()]
        if self.is_decomposition:
            self.launch = self._decomposed(partial(registry.dispatch, backend=chosen.parts_backend))
            self.finish: Finish = self._finish_decomposed
        else:
            self.launch = self._prepared()
            self.finish = Results(self.kernel, self.site, self.home).finish
        self.checks = self.site.options.check_nan_inf and not self.is_decomposition
        outputs = self.site.placement.outputs
        self.has_fixed_outputs = len(self.site.allocations) == len(outputs) if outputs else False
        self.is_simple = not self.checks and self.call.op.returns == "tensor"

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
        op, attrs = self.call.op, tuple(self.call.given_attrs.values())
        selection = self.registry._select(op, op.regroup(operands), attrs, backend, kernel)
        return Plan(self.registry, selection, operands)

    def without_conversions(self) -> Plan:
        """This plan, for tensors that are converted already. Constants and scalars are as given."""
        twin = copy.copy(self)
        kept = {at for at, spec in enumerate(self.call.inputs) if spec and spec.constant}
        kept |= self._scalars
        twin.converters = [(at, convert) for at, convert in self.converters if at in kept]
        return twin

    def run_fully(self, operands: Sequence[Any], arrays: list[Any]) -> Any:
        """`run`, with observers, checks and the caller's own array type."""
        watchers = observers.active.get()
        for watcher in watchers:
            operands = watcher.on_operands(operands)
        proceed = partial(self._run_watched, watchers, operands, arrays)
        for watcher in reversed(watchers):
            proceed = partial(watcher.on_call, self, operands, proceed)
        result = proceed()
        if self.call.op.returns == "tensor":
            return result
        example = next((o for o in operands if not is_literal(o)), None)
        return each_tensor(partial(like, example), result)

    def _run_watched(
        self, watchers: Sequence[observers.Observer], operands: Sequence[Any], arrays: list[Any]
    ) -> Any:
        if self.fallback:
            for watcher in watchers:
                watcher.on_fallback(self.fallback)
        self.convert(operands, arrays)
        if self.checks:
            for name, spec, array in zip(
                self.call.names, self.site.placement.inputs, arrays, strict=True
            ):
                self._require_finite(spec, array, f"was given a non-finite value in {name}")
        timed = watchers if not self.is_decomposition else ()
        start = perf_counter()
        returned = self.launch(Context(self.site, operands, arrays), *arrays)
        if timed:
            self.site.device.synchronize()
        end = perf_counter()
        for watcher in timed:
            watcher.on_kernel(self, start, end)
        result = self.finish(returned, arrays)
        if self.checks:
            for output in outputs_of(result):
                self._require_finite(output._spec, output._array, "made a non-finite value")
        return result

    def _require_finite(self, spec: Spec | None, array: Array, problem: str) -> None:
        if spec and is_inexact(spec.dtype) and not np.isfinite(spec.device.copy_out(array)).all():
            raise NonFiniteError(f"[{self.kernel.op}] the kernel {self.kernel} {problem}")

    def _prepared(self) -> Callable[..., Any]:
        call, function = self.call, self.kernel.function
        if call.is_empty:
            return _allocate_outputs
        if self.kernel.prepares:
            context = Context(self.site)
            function = function(context, *context.inputs, **call.attrs)
            if not callable(function):
                raise KernelResultError(
                    f"[{call.op.name}] expected the preparing kernel {self.kernel} to return "
                    f"run(ctx, *inputs), got {type(function).__name__}"
                )
        elif call.attrs:
            function = partial(function, **call.attrs)
        if call.op.list_input is None:
            return function
        return lambda ctx, *arrays: function(ctx, *call.op.regroup(arrays))

    def _decomposed(self, dispatch: Callable[..., Any]) -> Callable[..., Any]:
        call, decompose = self.call, self.kernel.function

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
                outputs[at] = tensor._converted(tensor._spec._replace(constant=False), copies=True)
        views = [t._view(self.call.as_returned(at, t._spec)) for at, t in enumerate(outputs)]
        return tuple(views) if type(returned) is tuple else views[0]


def outputs_of(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def each_tensor(function: Callable[[Tensor], Any], result: Any) -> Any:
    """Apply `function` to an op's result, be that one tensor or a tuple."""
    return tuple(map(function, result)) if isinstance(result, tuple) else function(result)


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
