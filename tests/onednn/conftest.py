import pytest

import opreg


@pytest.fixture(autouse=True, scope="package")
def _needs_the_library():
    try:
        opreg.explain("relu", 1.0, backend="onednn")
    except opreg.BackendUnavailableError as error:
        if "no libdnnl was found" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.fixture(params=["auto", "NHWC", "nChw8c", "nChw16c"])
def layout(request):
    """Runs the test under each value of the option `layout`, with fallbacks forbidden."""
    backends = {"onednn": {"options": {"layout": request.param}}}
    with opreg.options(fallback="error", backends=backends):
        yield request.param
