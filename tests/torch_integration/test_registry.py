"""Users' kernels, ops and configuration inside compiled models."""

import numpy as np
import pytest
import torch
from compiling import HOST, check, compiled, left_in_torch, ops_in
from processes import run_python
from torch import nn

import opreg
import opreg.torch
from benchmarks.torch_models import randomised, unit

pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def model():
    return randomised(unit(3, 8, 3, nn.ReLU))


@pytest.fixture
def x():
    return torch.randn(2, 3, 6, 6)


def users_conv2d(ctx, input, filter, **attrs):
    return opreg.ops.conv2d.op.reference(input, filter, **attrs)


def users_batch_norm(ctx, *inputs, epsilon):
    return opreg.ops.batch_norm.op.reference(*inputs, epsilon=epsilon)


@pytest.mark.parametrize("kernel", [users_conv2d, users_batch_norm])
def test_fusion_never_hides_a_users_kernel(kernel, model, x, monkeypatch):
    fast, op = compiled(model, backend=HOST, freeze=True), kernel.__name__[len("users_") :]
    assert ops_in(check(fast, model, x)) == {"fused_conv2d": 1}
    catalog = opreg._default.dispatcher.catalog
    monkeypatch.setitem(catalog._kernels, f"opreg::{op}", list(catalog.kernels(catalog.op(op))))
    opreg.register_kernel(op, HOST, priority=10)(kernel)
    assert kernel.__name__ in {call.kernel for call in check(fast, model, x).calls}
    monkeypatch.undo()
    opreg._default.dispatcher.invalidate()


def test_each_registry_runs_the_model_with_its_own_kernels(model, x):
    ours, other = opreg.Registry(), opreg.Registry()
    ours.register_kernel("batch_norm", "cpu", priority=10)(users_batch_norm)
    for registry in (ours, None, other, ours):
        trace = check(compiled(model, freeze=True, registry=registry), model, x)
        assert ("users_batch_norm" in {call.kernel for call in trace.calls}) == (registry is ours)


def test_a_private_registry_serves_gradients_and_knows_only_its_own_ops(registry, x):
    @opreg.define_op("torch_tests::negate", infer=lambda x: x)
    def negate(x):
        return -x

    wrapped = opreg.torch.wrap(negate)
    assert "registry has no" in str(
        check(compiled(lambda x: wrapped(x), registry=registry), torch.neg, x).fallbacks
    )
    fast = compiled(lambda x: nn.functional.unfold(x, 2), registry=registry)
    with torch.enable_grad(), registry.use("reference"), opreg.trace() as trace:
        fast(x.requires_grad_()).sum().backward()
    assert [call.backend for call in trace.calls] == ["reference"] * 2


def test_rules_and_options_apply(model, x):
    fast = compiled(model)
    with opreg.options(rules=[{"op": "fused_conv2d", "backend": "reference"}]):
        assert [call.backend for call in check(fast, model, x).calls] == ["reference"]
    with opreg.options(check_nan_inf=True), pytest.raises(opreg.NonFiniteError):
        fast(x / 0)


def test_a_call_left_in_torch_is_a_fallback(x, monkeypatch):
    def function(x):
        return x.relu().cumprod(0)

    monkeypatch.setattr(opreg._default.dispatcher, "_warned", set())
    fast = compiled(function, backend="reference")
    with pytest.warns(opreg.FallbackWarning, match="cumprod .* from reference to torch"):
        trace = check(fast, function, x)
    assert trace.fallbacks == [
        ("cumprod", "reference", "float32", "torch", "no op is mapped to it")
    ]
    automatic = compiled(function)
    automatic(x)  # auto never warns
    for each in (fast, automatic):
        with opreg.options(fallback="error"), pytest.raises(opreg.KernelNotFoundError, match="cum"):
            each(x)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"frieze": True}, opreg.ConfigError, "did you mean 'freeze'"),
        ({"freeze": "yes"}, opreg.ConfigError, "freeze"),
        ({"registry": "mine"}, opreg.ConfigError, "Registry"),
        ({"backend": "onedn"}, opreg.UnknownNameError, "did you mean 'onednn'"),
    ],
)
def test_mistaken_options(options, error, words, x):
    with pytest.raises(error, match=words):
        compiled(lambda x: x.relu(), **options)(x)


def test_users_extend_the_table(x, strict):
    @opreg.define_op("torch_tests::axpy")
    def axpy(x, y, *, alpha=1.0):
        return alpha * x + y

    @torch.library.custom_op("torch_tests::axpy", mutates_args=())
    def torch_axpy(x: torch.Tensor, y: torch.Tensor, alpha: float) -> torch.Tensor:
        return alpha * x + y

    torch_axpy.register_fake(lambda x, y, alpha: x + y)

    @opreg.torch.register_lowering(torch_axpy)
    def lower(call, x, y, alpha):
        if alpha < 0:
            raise NotImplementedError("alpha is negative")
        return call(axpy, x, y, alpha=alpha)

    def function(x, alpha=2.0):
        return torch_axpy(x[0], x.relu(), alpha).tanh()

    assert ops_in(check(compiled(function), function, x))["torch_tests::axpy"] == 1
    with pytest.raises(opreg.KernelNotFoundError, match="alpha is negative"):
        compiled(function)(x, -1.0)
    with pytest.raises(opreg.RegistrationError, match="torch's functions"):
        opreg.torch.register_lowering("relu")


def test_ops_that_a_model_calls_itself(x):
    @opreg.define_op("torch_tests::cumulate", returns="like_input")
    def cumulate(x):
        return np.cumsum(x, axis=0)

    wrapped = opreg.torch.wrap(cumulate)

    def function(x):
        return cumulate(wrapped(opreg.torch.top_pool(x.relu())[0]) + 1).tanh()

    trace = check(compiled(function), function, x)
    assert ops_in(trace) == {"torch_tests::cumulate": 2} | dict.fromkeys(
        ("relu", "top_pool", "add", "tanh"), 1
    )
    assert not left_in_torch(trace)


def test_torch_finds_the_backend_without_an_import():
    code = """
        import sys, torch
        assert "opreg" not in sys.modules
        print(torch.compile(lambda x: x.relu(), backend="opreg")(torch.tensor([-1.0, 2])).tolist())
    """
    assert run_python(code) == "[0.0, 2.0]\n"
