import pytest

import opreg


@pytest.fixture(autouse=True)
def on_cpu():
    with opreg.use("cpu"), opreg.options(fallback="error"):
        yield
