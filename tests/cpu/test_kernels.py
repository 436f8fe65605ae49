"""Every kernel against Paddle's results and its op's reference."""

import pytest
from golden_cases import check_golden, each_golden_case

import opreg
from opreg import ops
from opreg.testing import check_kernel

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

OPS = [name for name in ops.__all__ if name != "conv2d_xpu"]


@each_golden_case
def test_golden_case(case):
    with opreg.options(fallback="error"):
        check_golden(case, "cpu")


@pytest.mark.parametrize("op", OPS)
def test_kernels_match_the_reference(op):
    for kernel in opreg.kernels(op, "cpu"):
        assert check_kernel(op, "cpu", kernel)


@pytest.mark.parametrize("op", OPS)
def test_every_dtype_has_a_kernel(op):
    ours, defined = (
        {dtype for kernel in opreg.kernels(op, backend) for dtype in kernel.dtypes}
        for backend in ("cpu", "reference")
    )
    assert ours == defined
