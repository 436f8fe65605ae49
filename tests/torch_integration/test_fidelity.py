"""A compiled model gives what eager torch gives, whatever happens between its calls."""

import random

import pytest
import torch
import torch.nn.functional as F
from compiling import check, compiled, left_in_torch, ops_in
from torch import nn
from torch.autograd import forward_ad

import opreg
import opreg.torch

pytestmark = pytest.mark.usefixtures("inference", "lenient")


def step(model, **kind):
    for weight in model.parameters():
        weight.grad = torch.rand_like(weight)
    torch.optim.SGD(model.parameters(), lr=0.1, **kind).step()


COUNTED = [
    lambda model, tensor: tensor.mul_(1.5),
    lambda model, tensor: tensor.detach()[0].add_(1),
    lambda model, tensor: setattr(tensor, "data", tensor + 1),
    lambda model, tensor: setattr(model[0], "bias", nn.Parameter(torch.rand(2))),
    lambda model, tensor: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}),
    lambda model, tensor: step(model, foreach=True),
    lambda model, tensor: step(model, fused=True),
]
UNCOUNTED = [
    lambda model, tensor: tensor.data.add_(1),
    lambda model, tensor: tensor.detach().numpy().fill(0.5),
    lambda model, tensor: (model.train()(torch.randn(2, 2, 3, 3)), model.eval()),
]


@pytest.mark.parametrize("freeze", [False, True])
def test_random_changes_between_calls(freeze):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.PReLU(), nn.Linear(3, 2)).eval()
    fast, x = compiled(model, backend="reference", freeze=freeze), torch.randn(2, 2, 3, 3)
    pick, changes = random.Random(0), 3 * (COUNTED if freeze else COUNTED + UNCOUNTED)
    for change in pick.sample(changes, len(changes)):
        change(model, pick.choice([x, *model.parameters(), *list(model.buffers())[:2]]))
        check(fast, model, x, share=1e-4)


def test_a_size_computed_with_floats_is_pythons():
    def shrink(x, share):
        return F.interpolate(x.relu(), size=int(x.shape[2] * (1 - share))).tanh()

    fast = compiled(shrink, backend="reference")
    for size, share in [(12, 0.5), (16, 0.25), (20, 0.8), (30, 0.9)]:
        x = torch.randn(1, 2, size, size)
        trace = check(lambda x, s=share: fast(x, s), lambda x, s=share: shrink(x, s), x)
        assert not left_in_torch(trace)


def test_a_tangent_made_in_the_graph_survives_or_is_refused():
    def derivative(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(forward_ad.make_dual(x, x) * 2).tangent

    fast = compiled(derivative)
    assert fast(torch.ones(1)).item() == 2
    with opreg.options(fallback="error"), pytest.raises(opreg.KernelNotFoundError, match="forward"):
        fast(torch.ones(1))


def test_the_recompile_limit_is_a_fallback(strict):
    fast, x = compiled(lambda x, mode: x.relu() if mode else x), torch.ones(1)
    with torch._dynamo.config.patch(recompile_limit=1):
        fast(x, "a")
        for _ in range(2):
            with pytest.raises(opreg.KernelNotFoundError, match="recompile_limit"):
                fast(x, "b")


@pytest.mark.parametrize(("freeze", "variance"), [(False, 0), (True, 0), (True, 1)])
def test_float16_is_folded_only_where_it_cannot_overflow(freeze, variance):
    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.BatchNorm2d(1)).eval().half()
    model[0].weight.fill_(300)
    model[1].running_var.fill_(variance)
    x = torch.full((1, 1, 1, 1), 0.01).half()
    trace = check(compiled(model, backend="reference", freeze=freeze), model, x, share=2e-3)
    assert ("conv2d_with_epilogue" in ops_in(trace)) == (variance == 0)


@pytest.mark.parametrize("op", ["conv2d", "fused_conv2d"])
def test_a_users_float16_kernel_gets_no_float32_bias(op, registry):
    reference = getattr(opreg.ops, op).op.reference

    @registry.register_kernel(op, "cpu", dtypes=["float16"], priority=10)
    def halves(ctx, *inputs, **attrs):
        return reference(*inputs, **attrs)

    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=op != "conv2d"), nn.BatchNorm2d(1)).eval().half()
    fast = compiled(model, backend="cpu", freeze=True, registry=registry)
    trace = check(fast, model, torch.ones(1, 1, 1, 1).half(), share=2e-3)
    assert {spec.dtype.name for call in trace.calls for spec in call.inputs if spec} == {"float16"}


def test_strides_after_a_batch_norm_of_a_transposed_input():
    model, x = nn.Sequential(nn.BatchNorm1d(2), nn.ReLU()).eval(), torch.randn(2, 3).t()
    assert compiled(model)(x).stride() == model(x).stride()


def test_cat_skips_an_empty_tensor():
    def function(x, empty):
        return torch.cat([empty, x, x], 1)

    trace = check(compiled(function), function, torch.randn(2, 3), torch.empty(0))
    assert ops_in(trace) == {"concat": 1}


def test_a_target_that_no_graph_holds_is_pointed_out():
    with pytest.raises(opreg.RegistrationError, match="expected a function"):
        opreg.torch.register_lowering(nn.ReLU)
    with pytest.warns(UserWarning, match="allow_in_graph"):
        opreg.torch.register_lowering(step)


def test_a_write_through_an_input_reaches_the_weight_that_it_views():
    model = nn.Linear(2, 2).requires_grad_(False)
    fast, x = compiled(lambda row, x: (row.add_(1), model(x))[1]), torch.ones(2)
    fast(torch.ones(2), x)
    for _ in range(3):
        torch.testing.assert_close(fast(model.weight[0], x), model(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda n: n.char().remainder_(n * 256 + 1),
        lambda n: n.char().clamp_(max=n * 100),
        lambda n: (n * 1000).half() / (n.sum() * 100_000),
        lambda n: (n / n * n).sign(),
    ],
)
def test_operands_at_the_limits_of_a_dtype(function):
    check(compiled(function), function, torch.arange(4), share=0)


def test_attention_adds_a_float32_mask_unrounded():
    def attend(x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask)

    inputs = torch.randn(1, 2, 3, 8).half(), torch.full((3, 3), -1e5)
    check(compiled(attend), attend, *inputs, share=2e-3)


@pytest.mark.parametrize("keeps", [False, True])
def test_attention_in_pieces_hides_a_key_that_is_nan(keeps):
    def attend(x, seen):
        scores = x @ x.where(seen[:, None], torch.nan).mT
        scores = scores.where(seen, -torch.inf) if keeps else scores.masked_fill(~seen, -torch.inf)
        return scores.softmax(-1) @ x

    trace = check(compiled(attend), attend, torch.randn(3, 8), torch.arange(3) < 2)
    assert "attention" in ops_in(trace)


def test_scores_divided_by_zero_are_no_attention():
    x = torch.ones(2, 2)
    assert compiled(lambda x: (x @ x.mT / 0).softmax(-1) @ x)(x).isnan().all()


@pytest.mark.parametrize("view", [lambda x: x.expand(2, 4), lambda x: x.unfold(0, 2, 1)])
def test_a_write_through_a_view_that_repeats_elements(view):
    def function(x):
        view(doubled := x * 2)[0] = 5
        view(x)[0] = 7
        return doubled + x

    check(compiled(function), function, torch.randn(4))
