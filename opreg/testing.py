"""Checking kernels against their op's reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

import opreg
from opreg.backend_table import REFERENCE
from opreg.closeness import TOLERANCES, Tolerances, mismatch
from opreg.context import Context
from opreg.devices import Array, Device
from opreg.dtypes import as_dtype
from opreg.errors import InvalidArgumentError, KernelNotFoundError, unknown
from opreg.kernel import Kernel
from opreg.layouts import ELEMENTWISE, NHWC, PLAIN, Layout, as_layout
from opreg.op import Op, Sample
from opreg.operands import SCALARS
from opreg.plan import Plan
from opreg.registry import Registry
from opreg.tensors import Tensor, as_tensor, constant

__all__ = ["TOLERANCES", "assert_close", "backend_test", "check_kernel"]


def check_kernel(
    op: Any,
    backend: str,
    kernel: str | Kernel | None = None,
    *,
    dtypes: list[Any] | None = None,
    tolerances: Tolerances | None = None,
    seed: int = 0,
    registry: Registry | None = None,
) -> int:
    """Run the op's samples through a backend's kernels, in every dtype and layout of their keys.

    Beside the values it checks that outputs are fully written, that inputs are untouched, that
    spare lanes are zero and that a deterministic kernel repeats. Returns the number of calls
    checked. An `AssertionError` shows the smallest failing case, or that every one was declined.
    """
    registry = registry or opreg._default
    definition = registry._op(op)
    known = registry.kernels(definition.name, backend)
    if not (kernels := [each for each in known if kernel in (None, each.name, each)]):
        problem = unknown("kernel", kernel, {k.name for k in known}) if kernel else "no kernel"
        raise KernelNotFoundError(f"[{definition.name}] on {backend}: {problem}")
    wanted = dtypes and [as_dtype(dtype).name for dtype in dtypes]
    cases = [
        _Case(registry, definition, each, backend, sample, layout)
        for each in kernels
        for dtype in each.dtypes
        if not wanted or dtype in wanted
        for sample, layout in _calls(definition, each, np.dtype(dtype), seed)
    ]
    checked, reasons = dict.fromkeys((k.name for k in kernels), 0), dict[str, str]()
    target = registry._scope().target(backend)
    with registry.options(backends={target.name: {"options": dict(target.backend.exact_options)}}):
        for case in sorted(cases, key=lambda case: case.size):
            if reason := case.declined():
                reasons[case.kernel.name] = reason
                continue
            try:
                case.check(tolerances)
            except Exception as error:
                problem = str(error) if isinstance(error, AssertionError) else f"raised {error!r}"
                raise AssertionError(f"{case}\n{problem}") from error
            checked[case.kernel.name] += bool(case.size)
    for name, reason in reasons.items():
        if not checked[name] and (kernel or not any(checked.values())):
            raise AssertionError(f"[{definition.name}] {name} declined every sample: {reason}")
    if not any(checked.values()):
        raise AssertionError(f"[{definition.name}] no sample suits the kernels on {backend}")
    return sum(checked.values())


def assert_close(got: Any, want: Any, tolerances: Tolerances | None = None) -> None:
    """Require equal shapes and dtypes, and values within the tolerance for that dtype."""
    if problem := mismatch(got, want, tolerances):
        raise AssertionError(problem)


def backend_test(backend: str, **settings: Any) -> Callable[..., None]:
    """A pytest test with a case for each op of a backend: `test_npu = backend_test("npu")`.

    `settings` are keywords of `check_kernel`.
    """
    import pytest

    kernels = (settings.get("registry") or opreg).kernels(backend=backend)

    @pytest.mark.parametrize("op", list(dict.fromkeys(kernel.op for kernel in kernels)))
    def test(op: str) -> None:
        check_kernel(op, backend, **settings)

    return test


def _calls(
    op: Op, kernel: Kernel, dtype: np.dtype[Any], seed: int
) -> Iterator[tuple[Sample, Layout]]:
    """Each sample, with the layout in which its images arrive."""
    rng = np.random.default_rng(seed)
    if op.samples:
        samples = [s if isinstance(s, Sample) else Sample(*s) for s in op.samples(rng, dtype)]
    else:
        samples = list(_guessed_samples(op, rng, dtype))
    arriving = [NHWC, as_layout("nChw16c")] if kernel.layout is ELEMENTWISE else []
    for sample, layout in product(samples, [PLAIN, *arriving]):
        if layout is PLAIN or any(np.ndim(x) == 4 for x in op.flatten(sample.inputs)):
            yield sample, layout


def _guessed_samples(op: Op, rng: np.random.Generator, dtype: np.dtype[Any]) -> Iterator[Sample]:
    """For an op that has none: inputs of one shape, wherever the reference takes them."""
    for shape in ((1,), (67,), (5, 5), (3, 17), (2, 3, 5), (2, 16, 3, 3), (2, 17, 3, 5)):
        inputs = [(4 * rng.standard_normal(shape)).astype(dtype) for _ in op.inputs]
        try:
            op.reference(*inputs)
        except TypeError as error:
            raise InvalidArgumentError(f"[{op.name}] give define_op samples: {error}") from None
        except (ValueError, IndexError):
            continue
        yield Sample(*inputs)


@dataclass
class _Case:
    registry: Registry
    op: Op
    kernel: Kernel
    backend: str
    sample: Sample
    layout: Layout

    def __str__(self) -> str:
        arriving = "" if self.layout is PLAIN else f", arriving in {self.layout}"
        return f"[{self.op.name}] the kernel {self.kernel} fails on {self.sample}{arriving}:"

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
        want = want if isinstance(want, tuple) else (want,)
        # The second run has other poison and constant inputs, whose derived forms are cached.
        first, second = self._run(0xFF, _copy), self._run(0x55, constant)
        if len(first) != len(want):
            raise AssertionError(f"expected {len(want)} output(s), got {len(first)}")
        for index, expected in enumerate(want):
            for got in (first, second):
                try:
                    assert_close(got[index], as_tensor(expected), tolerances)
                except AssertionError as error:
                    raise AssertionError(f"{self.op.output_name(index)}: {error}") from None
        if self.kernel.deterministic:
            again = self._run(0x55, _copy)
            if any(a.tobytes() != b.tobytes() for a, b in zip(first, again, strict=True)):
                raise AssertionError("two equal calls gave different bits")

    def _select(self, tensor_of: Any) -> tuple[Any, list[Any]]:
        def select(op: Op, inputs: Any, *request: Any) -> tuple[Any, list[Any]]:
            operands = [
                x if x is None or type(x) in SCALARS else self._arrive(tensor_of(x))
                for x in op.flatten(inputs)
            ]
            return self.registry._select(op, op.regroup(operands), *request), operands

        choice = {"backend": self.backend, "kernel": self.kernel}
        return self.op.bind(select)(*self.sample.inputs, **self.sample.attrs, **choice)

    def _arrive(self, tensor: Tensor) -> Tensor:
        return tensor.to(layout=self.layout) if self.layout.fits(tensor.ndim) else tensor

    def _run(self, poison: int, tensor_of: Any) -> list[np.ndarray]:
        selection, operands = self._select(tensor_of)
        plan = Plan(self.registry, selection, operands)
        arrays = [x._array if isinstance(x, Tensor) else x for x in operands]
        for at, convert in plan.converters:
            arrays[at] = convert(arrays[at], operands[at])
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
                raise AssertionError("the spare lanes of its last channel block are not zero")
        result = plan.finish(returned, arrays)
        return [tensor.numpy() for tensor in (result if isinstance(result, tuple) else [result])]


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
