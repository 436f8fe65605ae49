"""One sample call of one kernel, and all that is asked of it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from opreg.devices.core import Array, Device
from opreg.dispatching.backend_table import REFERENCE
from opreg.dispatching.plan import Plan
from opreg.errors import InvalidArgumentError, raised
from opreg.kernel.context import Context
from opreg.kernel.definition import Kernel
from opreg.layouts import ELEMENTWISE, NHWC, PLAIN, Layout, as_layout
from opreg.op.definition import Op, Sample
from opreg.registry import Registry
from opreg.tensors.core import Tensor, as_tensor, constant, outputs_of
from opreg.tensors.operands import arrays_of, is_literal
from opreg.testing.derivatives import check_gradient
from opreg.tools.closeness import Tolerances, mismatch


def sample_calls(
    op: Op, kernel: Kernel, dtype: np.dtype[Any], seed: int
) -> Iterator[tuple[Sample, Layout]]:
    """Each sample, with the layout in which its images arrive."""
    rng = np.random.default_rng(seed)
    if op.samples:
        arguments = (rng, dtype) if inspect.signature(op.samples).parameters else ()
        samples = list(map(_as_sample, op.samples(*arguments)))
    else:
        samples = list(_guessed_samples(op, rng, dtype))
    arriving = [NHWC, as_layout("nChw16c")] if kernel.layout is ELEMENTWISE else []
    for sample, layout in product(samples, [PLAIN, *arriving]):
        if layout is PLAIN or any(np.ndim(x) == 4 for x in op.flatten(sample.inputs)):
            yield sample, layout


def _as_sample(call: Any) -> Sample:
    """A sample may also be written as its inputs, or as a pair of those and the attributes."""
    match call:
        case Sample():
            return call
        case ([*inputs], dict() as attrs) | (*inputs, dict() as attrs):
            return Sample(*inputs, **attrs)
        case (*inputs,):
            return Sample(*inputs)
    return Sample(call)


def _guessed_samples(op: Op, rng: np.random.Generator, dtype: np.dtype[Any]) -> Iterator[Sample]:
    """For an op that has none: inputs of one shape, and each float or flag off its default."""
    for shape in ((1,), (67,), (5, 5), (3, 17), (2, 3, 5), (2, 16, 3, 3), (2, 17, 3, 5)):
        inputs = [(4 * rng.standard_normal(shape)).astype(dtype) for _ in op.inputs]
        try:
            op.reference(*inputs)
        except TypeError as error:
            raise InvalidArgumentError(f"[{op.name}] give define_op samples: {error}") from None
        except (ValueError, IndexError):
            continue
        yield Sample(*inputs)
        for name in op.attrs:
            default = op.signature.parameters[name].default
            if type(default) in (bool, float):
                yield Sample(
                    *inputs,
                    **{name: 0.75 * default + 0.5 if type(default) is float else not default},
                )


@dataclass
class Case:
    registry: Registry
    op: Op
    kernel: Kernel
    backend: str
    sample: Sample
    layout: Layout

    def report(self, error: Exception) -> str:
        arriving = "" if self.layout is PLAIN else f", arriving in {self.layout}"
        lines = [f"[{self.op.name}] the kernel {self.kernel} fails on {self.sample}{arriving}:"]
        lines.append(str(error) if isinstance(error, AssertionError) else raised(error))
        site = self._select(as_tensor)[0].require().site
        call, placement = site.call, site.placement
        got = [
            f"{name}={spec.dtype}{list(spec.physical_shape)}"
            for name, spec in zip(call.names, placement.inputs, strict=True)
            if spec
        ]
        lines.append(f"It got {', '.join((*got, *(f'{k}={v!r}' for k, v in call.attrs.items())))}.")
        if len(self.kernel.dtypes) > 1 and not isinstance(error, AssertionError):
            lines.append(
                f"It is registered for {', '.join(self.kernel.dtypes)}; dtypes= narrows that."
            )
        return "\n".join(lines)

    @property
    def size(self) -> int:
        sizes = [np.size(x) for x in self.op.flatten(self.sample.inputs) if x is not None]
        return sum(sizes) if all(sizes) else 0

    def declined(self) -> str | None:
        selection = self._select(tensor_of=as_tensor)[0]
        reasons = (*(rejection.reason for rejection in selection.rejected), *selection.notes)
        return None if selection.chosen else "; ".join(reasons)

    def check(self, tolerances: Tolerances | None) -> None:
        inputs, attrs = self.sample.inputs, self.sample.attrs
        want = self.registry.dispatch(self.op.name, *inputs, **attrs, backend=REFERENCE)
        want = outputs_of(want)
        # The second run has other poison and constant inputs, whose derived forms are cached.
        first, second = self._run(0xFF, _copy), self._run(0x55, constant)
        if len(first) != len(want):
            raise AssertionError(f"expected {len(want)} output(s), got {len(first)}")
        for index, expected in enumerate(want):
            for got in (first, second):
                if problem := mismatch(got[index], as_tensor(expected), tolerances):
                    unwritten = _holds(first[index], 0xFF) and _holds(second[index], 0x55)
                    hint = ". Part of it is never written" if unwritten else ""
                    raise AssertionError(f"{self.op.output_name(index)}: {problem}{hint}")
        if self.kernel.deterministic:
            again = self._run(0x55, _copy)
            if any(a.tobytes() != b.tobytes() for a, b in zip(first, again, strict=True)):
                raise AssertionError("two equal calls gave different bits")
        if self.op.gradient:
            call = self._select(as_tensor)[0].call
            check_gradient(self.registry, call, self.sample, first, self.backend)

    def _select(self, tensor_of: Any) -> tuple[Any, list[Any]]:
        def select(op: Op, inputs: Any, *request: Any) -> tuple[Any, list[Any]]:
            operands = [
                x if is_literal(x) else self._arrive(tensor_of(x)) for x in op.flatten(inputs)
            ]
            return self.registry.dispatcher.select(op, op.regroup(operands), *request), operands

        choice = {"backend": self.backend, "kernel": self.kernel}
        return self.op.bind(select)(*self.sample.inputs, **self.sample.attrs, **choice)

    def _arrive(self, tensor: Tensor) -> Tensor:
        return tensor.to(layout=self.layout) if self.layout.fits(tensor.ndim) else tensor

    def _run(self, poison: int, tensor_of: Any) -> list[np.ndarray]:
        selection, operands = self._select(tensor_of)
        plan = Plan(self.registry.dispatcher, selection, operands)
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
            lanes = spec.layout.spare_lanes(spec.shape)
            if lanes and any(spec.device.copy_out(array)[index].any() for index in lanes):
                raise AssertionError(
                    "the spare lanes of its last channel block are not zero; clear them, or if it "
                    'works element by element, register it with layout="ELEMENTWISE"'
                )
        result = plan.finish(returned, arrays)
        return [tensor.numpy() for tensor in outputs_of(result)]


def _holds(array: np.ndarray, poison: int) -> bool:
    elements = np.frombuffer(array.tobytes(), np.uint8).reshape(-1, array.itemsize)
    return bool((elements == poison).all(axis=1).any())


def _copy(values: Any) -> Tensor:
    return as_tensor(np.array(values))


class _PoisonedContext(Context):
    """Hands out memory filled with one byte, so that what a kernel leaves unwritten shows."""

    poison: int

    def output(self, i: int = 0) -> Array:
        array, spec = super().output(i), self.outputs[i]
        return self._poisoned(spec.device, array, spec.layout.spare_lanes(spec.shape))

    def empty(self, shape: Any, dtype: Any) -> Array:
        return self._poisoned(self.device, super().empty(shape, dtype), [])

    def _poisoned(self, device: Device, like: Array, spare_lanes: list[Any]) -> Array:
        host = np.empty(like.shape, like.dtype)
        host.reshape(-1).view(np.uint8)[:] = self.poison if host.dtype != bool else self.poison > 99
        for index in spare_lanes:
            host[index] = 0
        return device.copy_in(host)
