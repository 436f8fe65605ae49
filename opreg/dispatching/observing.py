"""The hooks through which tools watch the dispatcher, and running a plan under their eyes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg import observers
from opreg.devices.core import Array, Spec
from opreg.dtypes import is_inexact
from opreg.errors import NonFiniteError
from opreg.kernel.context import Context
from opreg.tensors.core import Tensor, each_tensor, like, outputs_of
from opreg.tensors.operands import is_literal

if TYPE_CHECKING:
    from opreg.dispatching.plan import Plan
    from opreg.dispatching.selection import Fallback
    from opreg.tensors.conversions import Conversion, Transform


class Observer:
    """Override the hooks of interest. Times are those of `time.perf_counter`."""

    only_looks = False
    """If not, a graph runs for it as plain calls, with no views or shared conversions."""

    def on_operands(self, operands: Sequence[Any]) -> Sequence[Any]:
        """The flattened inputs of a call, or stand-ins that hold the same arrays."""
        return operands

    def on_call(self, plan: Plan, operands: Sequence[Any], proceed: Callable[[], Any]) -> Any:
        """Wrap one op call: `proceed()` converts, runs the kernel and returns the result."""
        return proceed()

    def on_schedule(self, schedule: Any, run: Callable[[Any], None]) -> None:
        """For the innermost observer: a graph is called with a shape that it has met before."""
        run(schedule)

    def on_kernel(self, plan: Plan, start: float, end: float) -> None:
        """A kernel ran."""

    def on_transform(self, transform: Transform, start: float, end: float) -> None:
        """An array was moved, reordered, cast or packed."""

    def on_view(self, op: str, source: Spec, moment: float) -> None:
        """A graph read a tensor's bytes under another spec, in place of a call."""

    def on_fallback(self, fallback: Fallback) -> None:
        """A call is about to run elsewhere than asked."""

    def on_conversion(self, tensor: Tensor, conversion: Conversion, result: Tensor) -> Tensor:
        """`tensor.to()` made `result`. Returns that, or a stand-in."""
        return result

    def on_write(self, tensor: Tensor) -> None:
        """A call is about to overwrite its `out`."""

    def on_read(self, tensor: Tensor) -> None:
        """A tensor's values are about to leave opreg."""


def run_fully(
    plan: Plan, operands: Sequence[Any], arrays: list[Any], buffers: dict[int, Array] | None = None
) -> Any:
    """`plan.run`, with observers, checks and the caller's own array type."""
    watchers = observers.active.get()
    for watcher in watchers:
        operands = watcher.on_operands(operands)
    proceed = partial(_run_watched, plan, watchers, operands, arrays, buffers)
    for watcher in reversed(watchers):
        proceed = partial(watcher.on_call, plan, operands, proceed)
    result = proceed()
    if plan.call.op.returns == "tensor":
        return result
    example = next((o for o in operands if not is_literal(o)), None)
    return each_tensor(partial(like, example), result)


def _run_watched(
    plan: Plan,
    watchers: Sequence[Observer],
    operands: Sequence[Any],
    arrays: list[Any],
    buffers: Any,
) -> Any:
    if plan.fallback:
        for watcher in watchers:
            watcher.on_fallback(plan.fallback)
    plan.convert(operands, arrays)
    if plan.checks:
        given = zip(plan.call.names, plan.site.placement.inputs, arrays, strict=True)
        for name, spec, array in given:
            _require_finite(plan, spec, array, f"was given a non-finite value in {name}")
    timed = watchers if not plan.is_decomposition else ()
    start = perf_counter()
    returned = plan.launch(Context(plan.site, operands, arrays, buffers), *arrays)
    if timed:
        plan.site.device.synchronize()
    end = perf_counter()
    for watcher in timed:
        watcher.on_kernel(plan, start, end)
    result = plan.finish(returned, arrays)
    if plan.checks:
        for output in outputs_of(result):
            _require_finite(plan, output.spec, output._array, "made a non-finite value")
    return result


def _require_finite(plan: Plan, spec: Spec | None, array: Array, problem: str) -> None:
    if spec and is_inexact(spec.dtype) and not np.isfinite(spec.device.copy_out(array)).all():
        raise NonFiniteError(f"[{plan.kernel.op}] the kernel {plan.kernel} {problem}")
