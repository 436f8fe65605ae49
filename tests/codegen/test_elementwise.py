"""Formulas as generated loops: against torch and NumPy, in every layout, and a user's own."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opreg
from opreg import ops
from opreg.op import Expr
from opreg.testing import assert_close, check_kernel

X, Y, Z = map(Expr.input, range(3))
LAYOUTS = ["NCHW", "NHWC", "nChw8c", "nChw16c"]
IN_TORCH = {
    **{name: getattr(F, name) for name in ("relu", "relu6", "leaky_relu", "elu", "selu", "gelu")},
    **{name: getattr(F, name) for name in ("mish", "softplus", "softsign", "sigmoid", "tanh")},
    **{name: getattr(torch, name) for name in ("exp", "expm1", "log", "log1p", "erf", "rsqrt")},
    **{name: getattr(torch, name) for name in ("sin", "cos", "tan", "atan", "round", "sign")},
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "swish": F.silu,
    "hard_swish": F.hardswish,
    "hard_sigmoid": F.hardsigmoid,
}


@pytest.fixture(params=["cpu", "onednn"])
def host(request, registry):
    try:
        registry.explain("relu", np.float32(1), backend=request.param)
    except opreg.BackendUnavailableError as error:
        pytest.skip(str(error))
    with opreg.options(fallback="error"):
        yield request.param


@pytest.mark.parametrize("op", IN_TORCH)
def test_functions_against_torch(op, rng):
    x = np.float32(rng.standard_normal(999) * 10 ** rng.uniform(-3, 1.5, 999))
    want = IN_TORCH[op](torch.from_numpy(x).double()).float()
    np.testing.assert_allclose(opreg.dispatch(op, x, backend="cpu"), want, rtol=2e-6, atol=1e-7)


@pytest.mark.parametrize("op", ["gelu", "gelu_tanh", "swish", "hard_swish", "mish", "relu"])
def test_gated_activations_have_their_limits(host, op):
    got = opreg.dispatch(op, np.float32([np.inf, -np.inf, np.nan]), backend=host)
    np.testing.assert_array_equal(got, [np.inf, 0, np.nan])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@np.errstate(all="ignore")
def test_powers_are_those_of_c(dtype):
    values = np.array([0, -0.0, 1, -1, 2, 3, -3, 0.5, -2.5, 1e-40, 41.5, np.inf, -np.inf, np.nan])
    x, y = values.astype(dtype), values.astype(dtype)[:, None]
    for base, exponent in ((x, y), (y, x)):
        want = torch.from_numpy(base).double() ** torch.from_numpy(exponent).double()
        got = ops.pow(base, exponent, backend="cpu")
        np.testing.assert_allclose(got, want.numpy().astype(dtype), rtol=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint32"])
@np.errstate(all="ignore")
def test_dividing_integers_never_traps(dtype):
    info = np.iinfo(dtype)
    x = np.append(np.arange(-3, 4).astype(dtype), np.array([info.min, info.max], dtype))
    for name in ("floor_divide", "remainder", "fmod"):
        got = opreg.dispatch(name, x[:, None], x, backend="cpu")
        np.testing.assert_array_equal(got, getattr(np, name)(x[:, None], x))


def test_operands_of_any_shapes_and_layouts_broadcast(host, rng):
    expression = Expr.apply(ops.subtract, Expr.apply(ops.maximum, X, Y), Z)
    for _ in range(150):
        shape = np.array([2, 2, rng.choice([1, 3, 16, 17, 40]), *rng.integers(1, 20, 2)])
        ranks = rng.choice([0, 1, 3, 4, 4, 4, 4, 4, 4, 5], 3)
        shapes = [np.where(rng.random(5) < 0.3, 1, shape)[5 - rank :] for rank in ranks]
        x, y, z = arrays = [np.asarray(rng.standard_normal(each), "f") for each in shapes]
        given = [opreg.tensor(a, layout=rng.choice(LAYOUTS)) if a.ndim == 4 else a for a in arrays]
        got = ops.fused_elementwise(given, expression=expression, backend=host)
        np.testing.assert_array_equal(got, np.maximum(x, y) - z, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("small", [(), (17, 1, 1), (1, 17, 1, 1), (3, 17, 1, 1), (3, 1, 70, 90)])
def test_an_image_keeps_its_layout_beside_a_small_operand(host, layout, small, rng):
    x, y = rng.standard_normal((3, 17, 70, 90), "f"), np.asarray(rng.uniform(1, 2, small), "f")
    image = opreg.tensor(x, layout=layout)
    with opreg.trace() as trace:
        got = ops.subtract(y, image, backend=host)
    assert (got.layout, trace.transforms) == (layout, [])
    np.testing.assert_array_equal(got, y - x)


def test_a_rule_for_a_broadcast_kernel_may_name_a_layout(registry, configure):
    configure("rules: [{op: add, backend: cpu, kernel: broadcast, layout: NHWC}]")
    x = opreg.tensor(np.ones((1, 2, 3, 4), "f"), layout="NHWC")
    assert registry.explain("add", x, x).kernel.name == "broadcast"


def test_a_chain_replays_as_one_kernel(host, rng):
    def chain(x, y):
        return ops.tanh(ops.relu(x * 0.5 + y) - 1)

    captured = opreg.capture(chain, optimize=True)
    with opreg.use(host):
        for _ in range(4):
            x, y = rng.standard_normal((600, 500), "f"), rng.standard_normal(500, "f")
            assert_close(captured(x, y), np.tanh(np.maximum(x * 0.5 + y, 0) - 1))
        with opreg.trace() as trace:
            captured(x, y)
    assert [call.op for call in trace.calls] == ["fused_elementwise"]


@pytest.fixture
def squareplus(registry):
    @registry.define_elementwise(edges=[-4])
    def squareplus(x, *, width=4.0):
        return (x + np.sqrt(x * x + width)) / 2

    return squareplus


def by_torch(x, width):
    return ((x + torch.sqrt(x * x + width)) / 2).numpy()


@pytest.mark.parametrize("backend", ["cpu", "onednn", "xpu"])
def test_a_new_activation_runs_on_every_backend(registry, squareplus, backend, rng):
    x = rng.standard_normal((3, 50), "f")
    with registry.options(fallback="error"), opreg.trace() as trace:
        assert_close(squareplus(x, width=2, backend=backend), by_torch(torch.from_numpy(x), 2))
    assert {call.backend for call in trace.calls} == {backend}
    assert check_kernel("squareplus", backend, registry=registry, effort="quick") > 0


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("channels", "size", "groups", "is_constant"),
    [(16, 3, 1, True), (32, 1, 1, True), (32, 3, 32, True), (6, 3, 2, False), (16, 3, 1, False)],
)
@pytest.mark.parametrize("operand", [(2, 32, 9, 9), (32, 1, 1), (2, 1, 9, 1)])
def test_a_new_activation_fuses_into_a_convolution(
    registry, squareplus, host, layout, channels, size, groups, is_constant, operand, rng
):
    shapes = (2, channels, 9, 9), (32, channels // groups, size, size), (32,), operand
    x, w, b, y = arrays = [rng.standard_normal(shape, "f") / 4 for shape in shapes]
    window = {"paddings": size // 2, "groups": groups}

    *product, factor = map(torch.from_numpy, arrays)
    want = by_torch(F.conv2d(*product, padding=size // 2, groups=groups), 2) * factor.numpy()
    epilogue = Expr.apply(ops.multiply, Expr.apply(squareplus, X, width=2), Y)
    x, w = opreg.tensor(x, layout=layout), opreg.constant(w) if is_constant else w

    @registry.capture
    def fused(x, y):
        return registry.dispatch("conv2d_with_epilogue", x, w, b, [y], **window, epilogue=epilogue)

    with (
        registry.use(host),
        registry.options(backends={"onednn": {"options": {"winograd": "always"}}}),
    ):
        for _ in range(3):
            assert_close(fused(x, y), want)
        with opreg.trace() as trace:
            fused(x, y)
    assert [(call.op, call.backend) for call in trace.calls] == [("conv2d_with_epilogue", host)]


def test_the_graph_fuses_a_new_activation(registry, squareplus, host, rng):
    x, w = rng.standard_normal((5, 24), "f"), rng.standard_normal((24, 24), "f")
    weight, filter = opreg.constant(w), opreg.constant(w.T.reshape(24, 24, 1, 1))

    def model(rows, images):
        sums = (
            registry.dispatch("linear", rows, weight),
            registry.dispatch("conv2d", images, filter),
        )
        return [squareplus(each) for each in sums]

    captured = registry.capture(model, optimize=True)
    with registry.use(host):
        captured(x, x[..., None, None])
        with opreg.trace() as trace:
            results = captured(x, x[..., None, None])
    assert [call.op for call in trace.calls] == ["linear_with_epilogue", "conv2d_with_epilogue"]
    for result in results:
        assert_close(result.numpy().reshape(5, 24), by_torch(torch.from_numpy(x @ w), 4))


@pytest.mark.parametrize(
    ("formula", "reason"),
    [(lambda x: x if x > 0 else -x, "np.where"), (lambda x: np.sort(x), "np.sort")],
)
def test_what_is_no_formula_is_refused_where_it_is_defined(registry, formula, reason):
    with pytest.raises(opreg.RegistrationError, match=reason):
        registry.define_elementwise("mine")(formula)
