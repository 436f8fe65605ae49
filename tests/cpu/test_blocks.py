"""A kernel that works in blocks, with blocks so small that the samples need several."""

from opreg.backends.cpu import volume_convolution
from opreg.testing import check_kernel


def test_results_do_not_depend_on_the_block(monkeypatch):
    monkeypatch.setattr(volume_convolution, "_BUFFER", 500)
    assert check_kernel("conv3d", "cpu", dtypes=["float32"], effort="quick")
