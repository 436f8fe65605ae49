"""A pytest plug-in: `pytest -p opreg.testing.plugin --opreg-backend npu` checks its kernels."""

from functools import partial
from typing import get_args

import pytest

import opreg
from opreg.testing import Effort, check_kernel


def pytest_addoption(parser: pytest.Parser) -> None:
    option = parser.getgroup("opreg").addoption
    option("--opreg-backend", action="append", default=[], help="check this backend's kernels")
    option("--opreg-effort", choices=get_args(Effort), default="thorough")
    option("--opreg-seed", type=int, default=0)


@pytest.hookimpl(tryfirst=True)  # before -k picks among them
def pytest_collection_modifyitems(session: pytest.Session, items: list[pytest.Item]) -> None:
    option = session.config.option
    check = partial(check_kernel, effort=option.opreg_effort, seed=option.opreg_seed)
    for backend in option.opreg_backend:
        try:
            ops = dict.fromkeys(kernel.op for kernel in opreg.kernels(backend=backend))
        except opreg.OpregError as error:
            raise pytest.UsageError(str(error)) from None
        if not ops:
            raise pytest.UsageError(f"{backend} has no kernels here; `opreg doctor` may say why")
        for op in ops:
            name = f"check[{backend}-{op}]"
            items.append(_Check.from_parent(session, name=name, run=partial(check, op, backend)))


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
