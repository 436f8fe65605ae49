import numpy as np
import pytest
from golden_cases import CASES, arrays, check_golden

import opreg
from opreg import ops
from opreg.ops.fused import ELEMENTWISE_OPS
from opreg.testing import check_kernel

ON_DEVICE = [
    *("conv2d_xpu", "conv2d", "fused_conv2d", "linear", "pool2d", "max_pool2d_v2"),
    *("reshape", "concat", "cast", "fused_elementwise"),
    *("conv2d_int8", "linear_int8", "quantize_linear", "pool"),
    *(op.name for op in ELEMENTWISE_OPS),
]


def configured(**entry):
    return opreg.options(backends={"xpu": entry})


def test_the_list_of_ops():
    assert {kernel.op for kernel in opreg.kernels(backend="xpu")} == set(ON_DEVICE)


@pytest.mark.parametrize("op", ON_DEVICE)
def test_against_the_reference(op):
    with configured(options={"precision": "float32"}):
        assert check_kernel(op, backend="xpu", effort="quick")


@pytest.mark.parametrize(
    "case",
    [c for c in CASES if c["op"] in ON_DEVICE and arrays(c, "inputs")[0].dtype == np.float32],
    ids=lambda case: case["case"],
)
def test_against_paddle(case):
    with configured(options={"precision": "float32"}):
        check_golden(case, "xpu")


@pytest.mark.parametrize(
    ("precision", "least", "most"), [("int16", 1e-6, 1e-4), ("int8", 1e-3, 3e-2)]
)
def test_the_error_of_each_precision(precision, least, most):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 16, 9, 9), np.float32)
    w = opreg.constant(rng.standard_normal((8, 16, 3, 3), np.float32))
    want = ops.conv2d(x, w, backend="reference").numpy()
    ops.conv2d(x, w, backend="xpu")  # leaves int16 weights on the constant
    with configured(options={"precision": precision}):
        got = ops.conv2d(x, w, backend="xpu").numpy()
    assert least < abs(got - want).max() / abs(want).max() < most


def test_changed_weights_are_quantised_again():
    x, w = np.ones((1, 1, 1, 1), np.float32), np.ones((1, 1, 1, 1), np.float32)
    assert float(ops.conv2d(x, w, backend="xpu")) == 1
    w[...] = -3
    assert float(ops.conv2d(x, w, backend="xpu")) == -3


@pytest.mark.parametrize(("at", "name"), [(0, "the input"), (1, "the weights")])
def test_nan_cannot_be_quantised(at, name):
    inputs = np.ones((2, 3, 3), np.float32)
    inputs[at, 1, 1] = np.nan
    with pytest.raises(opreg.InvalidArgumentError, match=rf"\[linear\].*{name}"):
        ops.linear(*inputs, backend="xpu")


def test_vast_padding_costs_no_memory():
    one = np.ones((1, 1, 1, 1), np.float32)
    out = ops.conv2d(one, one, strides=2**30, paddings=2**30, backend="xpu")
    assert out.numpy()[0, 0].tolist() == [[0, 0, 0], [0, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("op", "dtype", "deny", "reason"),
    [
        ("softmax", "float32", [], "xpu has no softmax kernel"),
        ("relu", "float64", [], "not float64"),
        ("relu", "float32", ["relu"], "denies relu"),
    ],
)
def test_the_rest_falls_back_visibly_and_returns(op, dtype, deny, reason):
    registry, x = opreg.Registry(), np.array([[-1, 2]], dtype)
    with (
        registry.options(backends={"xpu": {"deny": deny}}),
        registry.trace() as trace,
        pytest.warns(opreg.FallbackWarning, match=reason),
    ):
        out = registry.dispatch(op, x, backend="xpu")
    assert out.device == "xpu"
    assert [(each.op, each.backend) for each in trace.fallbacks] == [(op, "xpu")]
    np.testing.assert_allclose(out.numpy(), opreg.dispatch(op, x, backend="reference"), rtol=1e-6)


@pytest.mark.parametrize("options", [{"precision": "int4"}, {"memory_bytes": -1}, {"l3": 1}])
def test_bad_options(options):
    with pytest.raises(opreg.ConfigError, match=next(iter(options))), configured(options=options):
        pass
