"""Watching a function's calls, and writing a node for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg.dispatching.observing import Observer
from opreg.dispatching.plan import Plan
from opreg.errors import CaptureError
from opreg.graph.builder import Builder
from opreg.graph.core import TO, Value
from opreg.graph.requests import Request
from opreg.graph.sizes import fixed
from opreg.op.definition import Attrs, Op
from opreg.tensors.conversions import Conversion
from opreg.tensors.core import Tensor, as_tensor, outputs_of
from opreg.tensors.operands import is_literal


class Recorder(Observer):
    def __init__(self, call: Builder) -> None:
        self.call = call
        self.outside: list[Any] = []  # the arrays that the function closes over, as further inputs
        self.fixed: list[Any] = []  # the constants and NumPy scalars that were used
        self.obstacle: str | None = None
        self._converted: list[Any] = []  # the arrays of constants that it made of others
        self._in_kernel = False

    def input(self, tensor: Tensor) -> Tensor:
        return _Traced(tensor, self, self.call.input(tensor, is_fixed=True))

    def value_of(self, operand: Any) -> Any:
        operand = self._traced_outsider(operand)
        if self._owns(operand):
            return operand.value
        if not isinstance(operand, Tensor | np.generic):
            return operand
        if not any(getattr(operand, "_array", None) is each for each in self._converted):
            self.fixed.append(operand)
        return self.call.constant(operand)

    def on_call(self, plan: Plan, operands: Sequence[Any], proceed: Callable[[], Any]) -> Any:
        if self._in_kernel:
            return proceed()
        self._in_kernel = True  # a replay calls the kernel, and so repeats whatever that does
        try:
            result = proceed()
        finally:
            self._in_kernel = False
        request = Request.now(plan.planner, *plan.asked_for)  # type: ignore[arg-type]
        return self._add(plan.call.op, operands, plan.call.given_attrs, request, result)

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
            self.obstacle = "it passes `out`. A replay plans its own buffers."

    def on_conversion(self, tensor: Tensor, conversion: Conversion, result: Tensor) -> Tensor:
        if self._in_kernel:
            return result
        if tensor.spec.constant and not self._owns(tensor):
            self.fixed.append(tensor)
            self._converted.append(result._array)
            return result
        if tensor.spec.constant:
            self.obstacle = "it converts a constant that it was passed. Do so beforehand."
        form = {name: getattr(result.spec, name) for name in TO.attrs}
        return self._add(TO, [tensor], form, self.call.request, result)

    def _add(
        self, op: Op, operands: Sequence[Any], attrs: Attrs, request: Request, result: Any
    ) -> Any:
        tensors = list(map(as_tensor, outputs_of(result)))
        inputs = list(map(self.value_of, operands))
        node = self.call.add(op, inputs, attrs, request, [tensor.spec for tensor in tensors])
        for value in node.outputs if node.is_open else ():
            fixed(value.whole_shape)  # the function may have looked at it
        traced = [_Traced(x, self, value) for x, value in zip(tensors, node.outputs, strict=True)]
        return tuple(traced) if isinstance(result, tuple) else traced[0]

    def _owns(self, operand: Any) -> bool:
        return type(operand) is _Traced and operand.recorder is self

    def _traced_outsider(self, operand: Any) -> Any:
        if self._in_kernel or is_literal(operand) or isinstance(operand, np.generic):
            return operand
        if self._owns(operand) or (isinstance(operand, Tensor) and operand.spec.constant):
            return operand
        self.outside.append(operand)
        return self.input(as_tensor(operand))


class _Traced(Tensor):
    """A tensor that knows which value of a graph it is."""

    __slots__ = ("recorder", "value")

    def __init__(self, tensor: Tensor, recorder: Recorder, value: Value) -> None:
        super().__init__(tensor._array, tensor.spec)
        if tensor.spec.constant:
            self._forms = tensor._forms
        self.recorder, self.value = recorder, value


def untraced(leaf: Any) -> Any:
    return leaf._view(leaf.spec) if type(leaf) is _Traced else leaf
