import pytest
import torch

import opreg


@pytest.fixture(autouse=True)
def _fresh_start():
    """Dynamo would reuse another test's graphs, and past eight of them stop compiling."""
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def strict():
    with opreg.options(fallback="error"):
        yield


@pytest.fixture
def lenient():
    with opreg.options(fallback="allow"):
        yield
