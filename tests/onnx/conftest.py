import pytest

import opreg


@pytest.fixture(params=["cpu", "onednn"])
def backend(request):
    if request.param not in {kernel.backend for kernel in opreg.kernels("relu")}:
        pytest.skip(f"{request.param} is not installed")
    with opreg.options(fallback="allow"):
        yield request.param
