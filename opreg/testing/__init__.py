"""Checking kernels against their op's reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg.dtypes import as_dtype
from opreg.errors import KernelNotFoundError, unknown
from opreg.registry import Registry, default_registry
from opreg.testing.cases import Case, sample_calls
from opreg.tools.closeness import TOLERANCES, Tolerances, mismatch

__all__ = ["TOLERANCES", "assert_close", "backend_test", "check_kernel"]


def check_kernel(
    op: Any,
    backend: str | None = None,
    kernel: Any = None,
    *,
    dtypes: list[Any] | None = None,
    tolerances: Tolerances | None = None,
    seed: int = 0,
    registry: Registry | None = None,
) -> int:
    """Run the op's samples through a backend's kernels, in every dtype and layout of their keys.

    `op` may also be a kernel's own function, which stands for all three names.

    Beside the values it checks that outputs are fully written, that inputs are untouched, that
    spare lanes are zero, that a deterministic kernel repeats and that a gradient is the
    derivative. Returns the number of calls checked. An `AssertionError` shows the smallest failing
    case, or that every one was declined.
    """
    registry = registry or default_registry
    if own := [each for each in registry.dispatcher.catalog.kernels() if each.function is op]:
        op, backend, kernel = own[0].op, backend or own[0].backend, op
    definition = registry.dispatcher.op(op)
    registry.dispatcher.scope().require(backend)
    known = registry.kernels(definition.name, backend)
    available = registry.dispatcher.scope().available({each.backend for each in known})
    known = [each for each in known if each.backend in available]
    if not (kernels := [each for each in known if kernel in (None, *each.aliases)]):
        problem = unknown("kernel", kernel, {k.name for k in known}) if kernel else "no kernel"
        raise KernelNotFoundError(f"[{definition.name}] on {backend or 'any backend'}: {problem}")
    wanted = dtypes and [as_dtype(dtype).name for dtype in dtypes]
    cases = [
        Case(registry, definition, each, backend or each.backend, sample, layout)
        for each in kernels
        for dtype in each.dtypes
        if not wanted or dtype in wanted
        for sample, layout in sample_calls(definition, each, np.dtype(dtype), seed)
    ]
    checked, reasons = dict.fromkeys((k.name for k in kernels), 0), dict[str, str]()
    targets = map(registry.dispatcher.scope().target, {each.backend for each in kernels})
    chosen = {
        t.name: {"options": {**t.backend.exact_options, **t.backend.check_options}} for t in targets
    }
    with registry.options(backends=chosen):
        for case in sorted(cases, key=lambda case: case.size):
            if reason := case.declined():
                reasons[case.kernel.name] = reason
                continue
            try:
                case.check(tolerances)
            except Exception as error:
                raise AssertionError(case.report(error)) from error
            checked[case.kernel.name] += bool(case.size)
    # A backend may ship a kernel for rare calls; any other was written to be run.
    rare = {
        each.name for each in kernels if registry.dispatcher.backends.ships(each) and not kernel
    }
    for name, reason in reasons.items():
        if not checked[name] and (name not in rare or not any(checked.values())):
            raise AssertionError(f"[{definition.name}] {name} declined every sample: {reason}")
    if not any(checked.values()):
        raise AssertionError(f"[{definition.name}] no sample suits the kernels")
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

    registry = settings.get("registry") or default_registry
    registry.dispatcher.scope().require(backend)
    kernels = registry.kernels(backend=backend)

    @pytest.mark.parametrize("op", list(dict.fromkeys(kernel.op for kernel in kernels)))
    def test(op: str) -> None:
        check_kernel(op, backend, **settings)

    return test
