"""Running a function once and noting what it does, as steps over numbered values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import call, is_
from typing import Any, NamedTuple

import numpy as np

from opreg.capturing.closure import Lookup, Reach
from opreg.devices.core import Spec
from opreg.dispatching.observing import Observer
from opreg.dispatching.plan import Plan, Planner
from opreg.errors import CaptureError
from opreg.observers import observing
from opreg.tensors.conversions import Conversion
from opreg.tensors.core import Tensor, as_tensor, each_tensor, outputs_of
from opreg.tensors.operands import is_literal
from opreg.tensors.trees import flatten, is_array, map_leaves


class Unreplayable(Exception):
    """A replay cannot stand in for the function. The message says why."""


@dataclass(frozen=True)
class Value:
    """An array that differs from one replay to the next, as some op or caller sees it."""

    number: int
    spec: Spec


class Step(NamedTuple):
    """An operand that is no `Value` never changes: a constant, a scalar or None."""

    action: Plan | Conversion
    operands: Sequence[Any]
    results: Sequence[Value]


class Recording:
    """The first values are the function's inputs. `outside` has those that it closes over."""

    def __init__(self, is_sealed: bool) -> None:
        self._is_sealed = is_sealed
        self.steps: list[Step] = []
        self.outside: list[tuple[Value, Any]] = []
        self.value_count = 0
        self.result: Any = None
        self.obstacle: str | None = None
        self._bindings: dict[Lookup, Any] = {}
        self._states: dict[Planner, Any] = {}

    def make(self, function: Callable[..., Any], inputs: list[Tensor], *arguments: Any) -> Any:
        """Call `function`, with `inputs` for the arrays in `arguments`, and return its result."""
        recorder = Recorder(self)
        traced = iter([recorder.trace(tensor) for tensor in inputs])
        args, kwargs = map_leaves(lambda leaf: next(traced) if is_array(leaf) else leaf, arguments)
        with observing(recorder):
            result = function(*args, **kwargs)
        self.result = map_leaves(recorder.describe_result, result)
        result = map_leaves(_untraced, result)
        self._watch(function, recorder, arguments)
        return result

    def is_current(self) -> bool:
        return (
            all(dispatcher.state() == state for dispatcher, state in self._states.items())
            and all(map(is_, map(call, self._bindings), self._bindings.values()))
            and all(as_tensor(operand).spec == value.spec for value, operand in self.outside)
        )

    def new_value(self, spec: Spec) -> Value:
        self.value_count += 1
        return Value(self.value_count - 1, spec)

    def _watch(self, function: Any, recorder: Recorder, arguments: Any) -> None:
        """Note what must stay as it is for the steps to stay right."""
        plans = [step.action for step in self.steps if isinstance(step.action, Plan)]
        self._states = {plan.planner: plan.planner.state() for plan in plans}
        flatten([plan.call.attrs for plan in plans], attrs := list[Any]())
        if any(isinstance(value, np.ndarray) for value in attrs):
            self.obstacle = "it gives an op an array as an attribute, which a plan keeps a copy of."
        outsiders = [operand for _, operand in self.outside]
        if self._is_sealed or not (outsiders or recorder.fixed):
            return
        flatten(arguments, leaves := list[Any]())
        reach = Reach([function, *(leaf for leaf in leaves if not is_array(leaf))])
        used = [owner for operand in (*outsiders, *recorder.fixed) for owner in reach.find(operand)]
        self._bindings = reach.bindings(used)
        outsiders += [each for each in recorder.fixed if isinstance(each, Tensor)]
        if reach.has_changeable_array():  # a NumPy scalar may be an element or a sum of it
            outsiders += [each for each in recorder.fixed if isinstance(each, np.generic)]
        for operand in outsiders:
            if not reach.find(operand):
                self.obstacle = (
                    f"it makes an array ({as_tensor(operand).spec}) outside opreg, or gets it in a "
                    "way that cannot be watched. Pass it in, make it beforehand, or use ops."
                )


class Recorder(Observer):
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.fixed: list[Any] = []  # the constants and NumPy scalars that were used
        self._converted: list[Any] = []  # the arrays of constants that it made of others
        self._in_kernel = False

    def trace(self, tensor: Tensor) -> Tensor:
        value = self.recording.new_value(tensor.spec)
        return _Traced(tensor, self, value.number)

    def add(self, action: Plan | Conversion, operands: Sequence[Any], result: Any) -> Any:
        described = list(map(self._describe, operands))
        traced = each_tensor(lambda output: self.trace(as_tensor(output)), result)
        results = list(map(self._describe, outputs_of(traced)))
        self.recording.steps.append(Step(action, described, results))
        return traced

    def describe_result(self, leaf: Any) -> Any:
        if not (is_array(leaf) or is_literal(leaf) or type(leaf) is str):
            self.recording.obstacle = (
                f"it returns a {type(leaf).__name__}. Return tuples, lists and dicts of tensors."
            )
        return self._describe(leaf) if is_array(leaf) else leaf

    def on_call(self, plan: Plan, operands: Sequence[Any], proceed: Callable[[], Any]) -> Any:
        if self._in_kernel or plan.is_decomposition:
            return proceed()
        self._in_kernel = True  # a replay calls the kernel, and so repeats whatever that does
        try:
            result = proceed()
        finally:
            self._in_kernel = False
        return self.add(plan, operands, result)

    def on_operands(self, operands: Sequence[Any]) -> Sequence[Any]:
        return [self._traced_outsider(operand) for operand in operands]

    def on_read(self, tensor: Tensor) -> None:
        if not self._in_kernel and tensor.spec.constant and not self._owns(tensor):
            self.fixed.append(tensor)
        elif not self._in_kernel:
            raise CaptureError(
                f"[capture] the function reads the values of a tensor ({tensor.spec}), which a "
                "replay could not follow. Return the tensor and read it outside, and make "
                "constants beforehand."
            )

    def on_write(self, tensor: Tensor) -> None:
        if not self._in_kernel:
            self.recording.obstacle = "it passes `out`. A replay plans its own buffers."

    def on_conversion(self, tensor: Tensor, conversion: Conversion, result: Tensor) -> Tensor:
        if self._in_kernel:
            return result
        if tensor.spec.constant and not self._owns(tensor):
            self.fixed.append(tensor)
            self._converted.append(result._array)
            return result
        if tensor.spec.constant:
            self.recording.obstacle = "it converts a constant that it was passed. Do so beforehand."
        return self.add(conversion, [tensor], result)

    def _owns(self, operand: Any) -> bool:
        return type(operand) is _Traced and operand.recorder is self

    def _is_outsider(self, operand: Any) -> bool:
        if is_literal(operand) or isinstance(operand, np.generic):
            return False
        return not (self._owns(operand) or (isinstance(operand, Tensor) and operand.spec.constant))

    def _traced_outsider(self, operand: Any) -> Any:
        if self._in_kernel or not self._is_outsider(operand):
            return operand
        tensor = as_tensor(operand)
        value = self.recording.new_value(tensor.spec)
        self.recording.outside.append((value, operand))
        return _Traced(tensor, self, value.number)

    def _describe(self, operand: Any) -> Any:
        operand = self._traced_outsider(operand)
        if self._owns(operand):
            return Value(operand.number, operand.spec)
        if isinstance(operand, Tensor | np.generic):
            if not any(getattr(operand, "_array", None) is each for each in self._converted):
                self.fixed.append(operand)
            return as_tensor(operand)
        return operand


class _Traced(Tensor):
    """A tensor that knows which value of a recording it is."""

    __slots__ = ("number", "recorder")

    def __init__(self, tensor: Tensor, recorder: Recorder, number: int) -> None:
        super().__init__(tensor._array, tensor.spec)
        if tensor.spec.constant:
            self._forms = tensor._forms
        self.recorder, self.number = recorder, number

    def _view(self, spec: Spec) -> Tensor:
        return _Traced(super()._view(spec), self.recorder, self.number)


def _untraced(leaf: Any) -> Any:
    return Tensor._view(leaf, leaf.spec) if type(leaf) is _Traced else leaf
