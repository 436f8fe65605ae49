"""Checking kernels against their op's reference."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, get_args

import numpy as np

from opreg.dtypes import as_dtype
from opreg.errors import InvalidArgumentError, KernelNotFoundError, unknown
from opreg.op import Op, Sample, expression_of
from opreg.registry import Registry, default_registry
from opreg.tensors.core import Tensor
from opreg.testing.cases import Subject
from opreg.testing.examination import Examination
from opreg.testing.samples import as_held, as_sample
from opreg.testing.tally import Checked, Tally
from opreg.testing.trials import Trial
from opreg.tools.closeness import TOLERANCES, Tolerances, mismatch

__all__ = ["TOLERANCES", "Checked", "assert_close", "backend_test", "check_kernel"]

Effort = Literal["quick", "thorough"]


def check_kernel(
    op: Any,
    backend: str | None = None,
    kernel: Any = None,
    *,
    dtypes: list[Any] | None = None,
    tolerances: Tolerances | None = None,
    seed: int = 0,
    registry: Registry | None = None,
    effort: Effort = "thorough",
    samples: Iterable[Any] | None = None,
) -> Checked:
    """Hold a backend's kernels against the op's reference, in every dtype and layout of their keys.

    `op` may also be a kernel's own function, which stands for all three names. A "quick" check
    runs the op's samples. A "thorough" one derives from them calls with other sizes, attributes,
    optional inputs and values, and looks for state that is kept between calls. `samples`, such as
    those that `opreg.record` gives for the op, take the place of both.

    Returns the number of calls checked, which also says what was not. An `AssertionError` shows a
    smallest failing call as code, or that every call was declined.
    """
    if effort not in get_args(Effort):
        raise InvalidArgumentError(unknown("effort", effort, get_args(Effort)))
    registry = registry or default_registry
    if own := [each for each in registry.dispatcher.catalog.kernels() if each.function is op]:
        op, backend, kernel = own[0].op, backend or own[0].backend, op
    definition = registry.dispatcher.op(op)
    registry.dispatcher.scope().require(backend)
    known = registry.kernels(definition.key, backend)
    if definition.formula and backend and not known:
        samples = _as_expressions(definition, samples, seed)
        definition = registry.dispatcher.op("opreg::fused_elementwise")
        known = registry.kernels(definition.key, backend)
    available = registry.dispatcher.scope().available({each.backend for each in known})
    known = [each for each in known if each.backend in available]
    if not (kernels := [each for each in known if kernel in (None, *each.aliases)]):
        problem = unknown("kernel", kernel, {k.name for k in known}) if kernel else "no kernel"
        raise KernelNotFoundError(f"[{definition.name}] on {backend or 'any backend'}: {problem}")
    wanted = dtypes and [as_dtype(dtype).name for dtype in dtypes]
    targets = map(registry.dispatcher.scope().target, {each.backend for each in kernels})
    chosen = {
        t.name: {"options": {**t.backend.exact_options, **t.backend.check_options}} for t in targets
    }
    tally = Tally()
    given = None if samples is None else list(map(as_sample, samples))
    with registry.options(backends=chosen), np.errstate(all="ignore"):
        for each in kernels:
            subject = Subject(
                registry, each, backend or each.backend, tolerances, effort == "quick"
            )
            device = registry.dispatcher.scope().target(each.backend).device
            held = [dtype for dtype in each.dtypes if dtype == str(device.held_as(np.dtype(dtype)))]
            if not held:
                tally.reasons[each.name] = (
                    f"takes {', '.join(each.dtypes)}, and {device} holds no array in that"
                )
            names = [dtype for dtype in held if not wanted or dtype in wanted]
            examination = Examination(subject, definition, tally, seed)
            if given is None:
                examination.run(names)
            elif names:
                examination.run_given(
                    [Trial.of(definition, as_held(s, device)) for s in given], names
                )
    # A backend may ship a kernel for rare calls; any other was written to be run.
    rare = {
        each.name for each in kernels if registry.dispatcher.backends.ships(each) and not kernel
    }
    for name, reason in tally.reasons.items():
        if not tally.ran[name] and (name not in rare or not tally.ran.total()):
            raise AssertionError(f"[{definition.name}] {name} declined every sample: {reason}")
    if not tally.ran.total():
        raise AssertionError(f"[{definition.name}] no sample suits the kernels")
    return tally.result()


def _as_expressions(op: Op, samples: Iterable[Any] | None, seed: int) -> Iterator[Sample]:
    """An elementwise op without a kernel of its own runs as `fused_elementwise`."""
    if samples is None:
        assert op.samples
        rng = np.random.default_rng(seed)
        samples = [sample for dtype in op.dtypes for sample in op.samples(rng, np.dtype(dtype))]
    for sample in map(as_sample, samples):
        yield Sample(list(sample.inputs), expression=expression_of(op, sample.attrs))


def assert_close(got: Any, want: Any, tolerances: Tolerances | None = None) -> None:
    """Require equal shapes and dtypes, and values within the tolerance for that dtype."""
    if isinstance(want, tuple) and all(isinstance(each, Tensor) for each in want):
        for pair in zip(got, want, strict=True):
            assert_close(pair[0], pair[1], tolerances)
    elif problem := mismatch(got, want, tolerances):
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
