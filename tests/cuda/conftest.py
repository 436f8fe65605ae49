import pytest

import opreg


@pytest.fixture
def device():
    """The GPU. A test that takes it is skipped without one, and may not fall back."""
    try:
        found = opreg.tensor((), device="cuda").device
    except opreg.BackendUnavailableError as error:
        pytest.skip(str(error))
    with opreg.options(fallback="error"), opreg.use("cuda"):
        yield found


@pytest.fixture
def torch(device):
    """torch on the GPU, computing in full precision."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    torch.backends.cudnn.allow_tf32 = False
    return torch


@pytest.fixture(params=[False, True], ids=["own", "cudnn"])
def either_library(request, device):
    if request.param:
        pytest.importorskip("cudnn")
    with opreg.options(backends={"cuda": {"options": {"cudnn": request.param}}}):
        yield request.param
