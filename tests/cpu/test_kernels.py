"""Every kernel against Paddle's results and its op's reference."""

import numpy as np
import pytest
from golden_cases import check_golden, each_golden_case

import opreg
from opreg import ops
from opreg.testing import check_kernel

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

OPS = [name for name in ops.__all__ if name != "conv2d_xpu"]


@each_golden_case
def test_golden_case(case):
    check_golden(case, "cpu")


@pytest.mark.parametrize("op", OPS)
def test_kernels_match_the_reference(op):
    for kernel in opreg.kernels(op, "cpu"):
        assert check_kernel(op, "cpu", kernel, effort="quick")


@pytest.mark.parametrize("op", OPS)
def test_every_dtype_has_a_kernel(op):
    ours, defined = (
        {dtype for kernel in opreg.kernels(op, backend) for dtype in kernel.dtypes}
        for backend in ("cpu", "reference")
    )
    assert ours == defined or (not ours and getattr(ops, op).op.decompose)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("op", "filter_shape", "attrs", "kernel"),
    [
        ("conv2d", (4, 8, 3, 3), {}, "im2col_gemm"),
        ("fused_conv2d", (4, 8, 1, 1), {}, "im2col_gemm"),
        ("conv2d", (8, 1, 3, 3), {"groups": 8}, "depthwise"),
        ("conv2d_transpose", (8, 3, 4, 4), {}, "gemm_col2im"),
    ],
)
def test_convolutions_run_in_the_layout_that_they_are_given(
    layout, op, filter_shape, attrs, kernel
):
    x = opreg.tensor(np.zeros((2, 8, 9, 9), np.float32), layout=layout)
    plan = opreg.explain(op, x, np.zeros(filter_shape, np.float32), **attrs, backend="cpu")
    assert (plan.kernel.name, plan.kernel.layout) == (kernel, layout)
    assert not plan.transforms
