"""Kernels that work in blocks, with blocks so small that the samples need several."""

import pytest

from opreg.backends.cpu import dot_product_attention, standardization, volume_convolution
from opreg.testing import check_kernel


@pytest.mark.parametrize(
    ("op", "module", "limit", "value"),
    [
        ("attention", dot_product_attention, "_SCORES", 20),
        ("attention", dot_product_attention, "_QUERIES", 2),
        ("layer_norm", standardization, "_BLOCK", 140),
        ("conv3d", volume_convolution, "_BUFFER", 500),
    ],
)
def test_results_do_not_depend_on_the_block(op, module, limit, value, monkeypatch):
    monkeypatch.setattr(module, limit, value)
    assert check_kernel(op, "cpu", dtypes=["float32"], effort="quick")
