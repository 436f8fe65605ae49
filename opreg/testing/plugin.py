"""A pytest plug-in: `pytest -p opreg.testing.plugin --opreg-backend npu` checks its kernels."""

from collections.abc import Generator, Iterator
from functools import partial
from pkgutil import resolve_name
from typing import Any, get_args

import pytest

import opreg
from opreg.registry import default_registry
from opreg.testing import Effort, check_kernel


def pytest_addoption(parser: pytest.Parser) -> None:
    option = parser.getgroup("opreg").addoption
    option("--opreg-backend", action="append", default=[], help="check this backend's kernels")
    option("--opreg-registry", metavar="MODULE:NAME", help="a private registry that has them")
    option("--opreg-effort", choices=get_args(Effort), default="thorough")
    option("--opreg-seed", type=int, default=0)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    report = yield
    if isinstance(collector, pytest.Session):
        report.result += _checks(collector)
    return report


def _checks(session: pytest.Session) -> Iterator[pytest.Item]:
    option = session.config.option
    registry = _registry(option.opreg_registry) if option.opreg_registry else default_registry
    settings = {"effort": option.opreg_effort, "seed": option.opreg_seed, "registry": registry}
    check = partial(check_kernel, **settings)
    for backend in option.opreg_backend:
        try:
            ops = dict.fromkeys(kernel.op for kernel in registry.kernels(backend=backend))
        except opreg.OpregError as error:
            raise pytest.UsageError(str(error)) from None
        if not ops:
            raise pytest.UsageError(f"{backend} has no kernels here; `opreg doctor` may say why")
        for op in ops:
            name = f"check[{backend}-{op}]"
            yield _Check.from_parent(session, name=name, run=partial(check, op, backend))


def _registry(name: str) -> opreg.Registry:
    try:
        found = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise pytest.UsageError(f"--opreg-registry {name}: {error}") from None
    if not isinstance(found, opreg.Registry):
        raise pytest.UsageError(f"--opreg-registry {name} is no opreg.Registry")
    return found


class _Check(pytest.Item):
    def __init__(self, *, run: partial[int], name: str, parent: pytest.Session) -> None:
        super().__init__(name, parent, nodeid=name)
        self._run = run

    def runtest(self) -> None:
        try:
            self._run()
        except AssertionError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None

    def reportinfo(self) -> tuple[str, None, str]:
        return "", None, self.name
