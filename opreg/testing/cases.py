"""One kernel, and all that is asked of it on one call."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from opreg.devices.core import HOST, Array, Device, Spec
from opreg.dispatching.backend_table import REFERENCE
from opreg.dispatching.plan import Plan
from opreg.dispatching.selection import Selection
from opreg.errors import raised
from opreg.kernel.context import Context
from opreg.kernel.definition import Kernel
from opreg.layouts import BROADCAST, ELEMENTWISE, NHWC, PLAIN, Layout, as_layout
from opreg.op.definition import Sample
from opreg.registry import Registry
from opreg.tensors.core import Tensor, constant, outputs_of, tensor
from opreg.tensors.operands import arrays_of
from opreg.testing.derivatives import check_gradient
from opreg.testing.oracle import Expected
from opreg.testing.trials import Operand, Trial
from opreg.tools.closeness import Tolerances

_NO_CONSTANTS = range(0)
_LARGE = 20_000  # elements of a call that is not repeated with constants
_THREADS, _ROUNDS = 3, 8

Known = tuple[Trial, Expected]


@dataclass
class Subject:
    """A kernel under test. Unless `is_strict`, it is forgiven what rounding explains."""

    registry: Registry
    kernel: Kernel
    backend: str
    tolerances: Tolerances | None
    is_strict: bool
    constants: range = _NO_CONSTANTS  # the inputs that were constants in the latest run
    _objections: dict[Any, str | None] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """Without its parameters, some of which `supports` may rule out."""
        return self.kernel.family or self.kernel.name

    def arriving_layouts(self, trial: Trial) -> list[Layout]:
        has_images = any(len(x.shape) == 4 for x in trial.operands.values())
        takes_any = has_images and self.kernel.layout in (ELEMENTWISE, BROADCAST)
        return [PLAIN, NHWC, as_layout("nChw16c")] if takes_any else [PLAIN]

    def objection(self, trial: Trial) -> str | None:
        """Why it declines the call, both with constants and without."""
        plain, *others = self._forms(trial)
        reason = self._objection(trial, plain)
        return reason if reason and all(self._objection(trial, form) for form in others) else None

    def check(self, trial: Trial, expected: Expected, other: Known | None = None) -> None:
        """`other` is the same call with other values, for a second run of each plan."""
        forms = (form for form in self._forms(trial) if not self._objection(trial, form))
        for form in islice(forms, 2 if trial.is_sample or trial.size < _LARGE else 1):
            self.constants = form
            operands = self._operands(trial, form)
            plan = self._plan(trial, operands)
            results = self._run(plan, operands, 0xFF)
            first = [result.numpy().copy() for result in results]
            # Other poison shows what is left unwritten, and a constant's forms are now cached.
            second = [result.numpy().copy() for result in self._run(plan, operands, 0x55)]
            self._compare(trial, expected, first, second)
            is_equal = all(a.tobytes() == b.tobytes() for a, b in zip(first, second, strict=True))
            if self.kernel.deterministic and not is_equal:
                raise AssertionError("two equal calls gave different bits")
            if plan.direct:
                self._check_for_call(plan, operands, (trial, expected))
            if other:
                self._check_again(plan, operands, other)
                if any(
                    r.numpy().tobytes() != a.tobytes() for r, a in zip(results, first, strict=True)
                ):
                    raise AssertionError("a later call overwrote the result of an earlier one")
        if trial.op.gradient and trial.is_sample and trial.size < _LARGE:
            inputs = trial.op.regroup(trial.mapped(lambda _, x: x.values()).inputs)
            sample = Sample(**dict(zip(trial.op.inputs, inputs, strict=True)), **trial.attrs)
            check_gradient(self.registry, plan.call, sample, first, self.backend)

    def check_threads(self, calls: Sequence[Known]) -> None:
        """Run one plan on several threads at once. The calls differ in their values alone."""
        trial = calls[0][0]
        self.constants = form = next(f for f in self._forms(trial) if not self._objection(trial, f))
        plan = self._plan(trial, self._operands(trial, form))
        if plan.site.device != HOST or _numba_aborts_on_threads():
            return

        def repeat(trial: Trial) -> list[Any]:
            operands = self._operands(trial, form)
            return [plan.run_on(operands) for _ in range(_ROUNDS)]

        calls = [calls[n % len(calls)] for n in range(_THREADS)]
        with ThreadPoolExecutor(_THREADS) as pool:
            futures = [pool.submit(copy_context().run, repeat, each) for each, _ in calls]
        for known, future in zip(calls, futures, strict=True):
            for result in future.result():
                got = [output.numpy() for output in outputs_of(result)]
                self._compare(*known, got, got, "when several threads call it at once, ")

    def describe(self, trial: Trial, error: Exception) -> str:
        lines = [str(error) if isinstance(error, AssertionError) else raised(error)]
        with suppress(Exception):  # planning may be what failed
            site = self._select(trial, self._specs(trial, self.constants)).require().site
            specs = zip(site.call.names, site.placement.inputs, strict=True)
            got = [f"{name}={s.dtype}{list(s.physical_shape)}" for name, s in specs if s]
            got += [f"{name}={value!r}" for name, value in site.call.attrs.items()]
            lines.append(f"It got {', '.join(got)}.")
        if len(self.kernel.dtypes) > 1 and not isinstance(error, AssertionError):
            dtypes = ", ".join(self.kernel.dtypes)
            lines.append(f"It is registered for {dtypes}; dtypes= narrows that.")
        return "\n".join(lines)

    def code(self, trial: Trial) -> str:
        """A program that makes the call, and holds its result against the reference."""
        name = self.registry.dispatcher.catalog.name_of(trial.op)
        call = f"opreg.dispatch({name!r}, *inputs, **attrs"
        lines = [
            *trial.code(self.constants),
            f"got = {call}, backend={self.backend!r}, kernel={self.kernel.name!r})",
            f"want = {call}, backend={REFERENCE!r})",
            "opreg.testing.assert_close(got, want)",
        ]
        return "\n".join(f"    {line}" for line in lines)

    def _forms(self, trial: Trial) -> list[range]:
        """Which inputs are constants: none, and then all of a sample's, or else the weights."""
        count = len(trial.inputs)
        return [_NO_CONSTANTS, range(0 if trial.is_sample or count == 1 else 1, count)]

    def _objection(self, trial: Trial, form: range) -> str | None:
        if (key := (trial.outline, trial.layout, form)) not in self._objections:
            self._objections[key] = None
            with suppress(Exception):  # running the call will report it
                selection = self._select(trial, self._specs(trial, form))
                reasons = (*(each.reason for each in selection.rejected), *selection.notes)
                self._objections[key] = None if selection.chosen else "; ".join(reasons)
        return self._objections[key]

    def _specs(self, trial: Trial, form: range) -> Sequence[Any]:
        def spec(at: int, x: Operand) -> Spec:
            return Spec(x.shape, x.dtype, _layout(trial, x) or PLAIN, constant=at in form)

        return trial.mapped(spec).inputs

    def _operands(self, trial: Trial, form: range) -> Sequence[Any]:
        def operand(at: int, x: Operand) -> Tensor:
            return (constant if at in form else tensor)(x.values(), layout=_layout(trial, x))

        return trial.mapped(operand).inputs

    def _select(self, trial: Trial, operands: Sequence[Any]) -> Selection:
        op, attrs = trial.op, tuple(trial.attrs.values())
        select = self.registry.dispatcher.select
        return select(op, op.regroup(operands), attrs, self.backend, self.kernel)

    def _plan(self, trial: Trial, operands: Sequence[Any]) -> Plan:
        return Plan(self.registry.dispatcher, self._select(trial, operands), operands)

    def _compare(
        self,
        trial: Trial,
        expected: Expected,
        first: Sequence[np.ndarray],
        second: Sequence[np.ndarray],
        occasion: str = "",
    ) -> None:
        if len(first) != len(expected.outputs):
            raise AssertionError(f"expected {len(expected.outputs)} output(s), got {len(first)}")
        for index, (a, b) in enumerate(zip(first, second, strict=True)):
            for got in [a] if a.tobytes() == b.tobytes() else [a, b]:
                problem = expected.mismatch(index, got, self.tolerances, is_strict=self.is_strict)
                if problem:
                    is_unwritten = a is not b and _holds(a, 0xFF) and _holds(b, 0x55)
                    hint = ". Part of it is never written" if is_unwritten else ""
                    name = trial.op.output_name(index)
                    raise AssertionError(f"{occasion}{name}: {problem}{hint}")

    def _check_for_call(self, plan: Plan, operands: Sequence[Any], known: Known) -> None:
        plan.convert(operands, arrays := arrays_of(operands))
        got = [plan.finish(plan.direct(*arrays), arrays).numpy()]
        self._compare(*known, got, got, "through `for_call`, ")

    def _check_again(self, plan: Plan, operands: Sequence[Any], other: Known) -> None:
        """New values arrive in the old arrays, as when a caller reuses a buffer."""
        fresh = list(self._operands(other[0], self.constants))
        for at, old in enumerate(operands):
            if isinstance(old, Tensor) and not old.spec.constant:
                np.copyto(old._array, fresh[at].to(layout=old.layout)._array)
                fresh[at] = old
            elif isinstance(old, Tensor):
                fresh[at] = fresh[at].to(layout=old.layout)
        got = [result.numpy() for result in self._run(plan, fresh, 0xFF)]
        self._compare(*other, got, got, "when it is called again with other values, ")

    def _run(self, plan: Plan, operands: Sequence[Any], poison: int) -> Sequence[Tensor]:
        arrays = arrays_of(operands)
        plan.convert(operands, arrays)
        placement = plan.site.placement

        def contents() -> list[bytes | None]:
            pairs = zip(placement.inputs, arrays, strict=True)
            return [spec and spec.device.copy_out(array).tobytes() for spec, array in pairs]

        before = contents()
        context = _PoisonedContext(plan.site, operands, arrays)
        context.poison = poison
        returned = plan.launch(context, *arrays)
        for name, old, new in zip(plan.call.names, before, contents(), strict=True):
            if old != new:
                raise AssertionError(f"it wrote to its input {name}")
        raw = returned if isinstance(returned, tuple | list) else [returned]
        for spec, array in zip(placement.outputs or (), raw, strict=False):
            if self.kernel.layout is ELEMENTWISE or np.shape(array) != spec.physical_shape:
                continue
            padding = spec.layout.spare_lanes(spec.shape)
            if any(spec.device.copy_out(array)[index].any() for index in padding):
                raise AssertionError(
                    "the channel padding (the spare lanes of its last block) is not zero; clear "
                    'it, or if it works element by element, register it with layout="ELEMENTWISE"'
                )
        return outputs_of(plan.finish(returned, arrays))


def _layout(trial: Trial, x: Operand) -> Layout | None:
    return trial.layout if trial.layout is not PLAIN and trial.layout.fits(len(x.shape)) else None


def _numba_aborts_on_threads() -> bool:
    """Its workqueue layer ends the process when two threads enter it."""
    with suppress(KeyError, ValueError):
        return bool(sys.modules["numba"].threading_layer() == "workqueue")
    return False


def _holds(array: np.ndarray, poison: int) -> bool:
    elements = np.frombuffer(array.tobytes(), np.uint8).reshape(-1, array.itemsize)
    return bool((elements == poison).all(axis=1).any())


class _PoisonedContext(Context):
    """Hands out memory filled with one byte, so that what a kernel leaves unwritten shows."""

    poison: int

    def output(self, i: int = 0) -> Array:
        array, spec = super().output(i), self.outputs[i]
        return self._poisoned(spec.device, array, spec.layout.spare_lanes(spec.shape))

    def empty(self, shape: Any, dtype: Any) -> Array:
        return self._poisoned(self.device, super().empty(shape, dtype), [])

    def _poisoned(self, device: Device, like: Array, padding: list[Any]) -> Array:
        host = np.empty(like.shape, like.dtype)
        host.reshape(-1).view(np.uint8)[:] = self.poison if host.dtype != bool else self.poison > 99
        for index in padding:
            host[index] = 0
        return device.copy_in(host)
