"""Torch-facing ops under autograd, and compiled models in training."""

import copy
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compiling import assert_same, compiled, left_in_torch, ops_in
from torch import nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import opreg
import opreg.torch as ot

WINDOW = {"strides": (1, 2), "paddings": (1, 0, 2, 1), "dilations": (2, 1)}


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def leaf(device):
    return lambda *shape, dtype=torch.float64: torch.randn(
        shape, dtype=dtype, device=device, requires_grad=True
    )


@pytest.mark.parametrize("pool", [ot.top_pool, ot.bottom_pool, ot.left_pool, ot.right_pool])
def test_corner_pools(pool, leaf):
    assert gradcheck(lambda x: pool(x)[0], leaf(1, 2, 4, 5))


def test_unfold_and_fold(leaf):
    unfold = partial(ot.unfold, kernel_sizes=(3, 2), **WINDOW)
    fold = partial(ot.fold, output_sizes=(4, 5), kernel_sizes=(3, 2), **WINDOW)
    for function, x in ((unfold, leaf(2, 1, 4, 5)), (fold, leaf(1, 6, 9))):
        assert gradcheck(function, x)
        assert gradgradcheck(function, x, fast_mode=True)
    assert gradcheck(unfold, leaf(1, 1, 4, 5, dtype=torch.complex128), fast_mode=True)


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("col_format", ["CFO", "OCF"])
def test_im2col_and_col2im(data_format, col_format, leaf):
    attrs = {"data_format": data_format, "col_format": col_format, **WINDOW}
    im = leaf(2, 4, 5) if data_format == "NCHW" else leaf(4, 5, 2)
    assert gradcheck(lambda im: ot.im2col(im, (3, 2), **attrs), im, fast_mode=True)
    col = leaf(*ot.im2col(im, (3, 2), **attrs).shape)
    assert gradcheck(lambda col: ot.col2im(col, (4, 5), **attrs), col, fast_mode=True)


@pytest.mark.parametrize("form", ["NCHW", "NHWC", "channels_last"])
def test_max_pool_has_torchs_gradient(form, leaf):
    x = leaf(2, 3, 7, 6, dtype=torch.float32)
    expected, indices = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    if form == "NHWC":
        results = ot.max_pool2d_v2(x.permute(0, 2, 3, 1), 3, 2, 1, "NHWC")
        out, saved_idx = (tensor.permute(0, 3, 1, 2) for tensor in results)
    else:
        layout = torch.contiguous_format if form == "NCHW" else torch.channels_last
        out, saved_idx = ot.max_pool2d_v2(x.contiguous(memory_format=layout), 3, 2, 1)
        assert out.is_contiguous(memory_format=layout)
    assert torch.equal(out, expected) and torch.equal(saved_idx.long(), indices)
    weights = torch.randn_like(out)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in (out, expected)))


def test_the_backend_and_the_trace_reach_the_gradient(leaf):
    with opreg.trace() as trace:
        out, _ = ot.left_pool(leaf(1, 2, 3, 4), backend="reference")
        out.relu_().sum().backward()
    calls = [(call.op, call.backend) for call in trace.calls]
    assert calls == [("left_pool", "reference"), ("left_pool_grad", "reference")]


def test_users_ops_name_their_gradients():
    @opreg.define_op("torch_tests::power_grad", outputs=["y_grad", "x_grad"])
    def power_grad(x, y, out_grad, *, n):
        return out_grad * x**n, out_grad * n * x ** (n - 1) * y

    @opreg.define_op("torch_tests::power", gradient="torch_tests::power_grad")
    def power(x, y, *, n=2):
        return x**n * y

    @opreg.define_op("torch_tests::exp", gradient=lambda call, out, out_grad: out * out_grad)
    def exp(x):
        return np.exp(x)

    x, y = (torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert gradcheck(partial(ot.wrap(power), n=3), (x, y))
    assert gradcheck(lambda x: ot.wrap(power)(x, 2.0), x)
    assert gradcheck(ot.wrap(exp), x)


def test_a_gradient_is_never_lost_silently():
    x = torch.randn(1, 1, 3, 3, requires_grad=True)
    with pytest.raises(opreg.InvalidArgumentError, match="requires grad"):
        opreg.ops.top_pool(x)
    with pytest.raises(opreg.KernelNotFoundError, match=r"\[relu\] expected a gradient for x"):
        ot.wrap("relu")(x).sum().backward()
    (grad,) = torch.autograd.grad(ot.top_pool(x)[0].square().sum(), x, create_graph=True)
    with pytest.raises(opreg.KernelNotFoundError, match="top_pool_grad"):
        grad.sum().backward()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_plain_op_refuses_a_tangent(mode):
    with mode(), forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(2), torch.ones(2))
        with pytest.raises(opreg.InvalidArgumentError, match="tangent"):
            opreg.ops.relu(dual)
        assert opreg.ops.relu(dual.detach()).numpy().tolist() == [1, 1]


def test_mistaken_calls():
    with pytest.raises(opreg.InvalidTypeError, match="expected a torch tensor"):
        ot.top_pool(np.ones((1, 1, 2, 2)))
    with pytest.raises(opreg.InvalidTypeError, match="kernel_sizes"):
        ot.unfold(torch.ones(1, 1, 2, 2))


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.fixed = nn.Conv2d(2, 3, 1).requires_grad_(False)
        self.conv, self.norm = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)

    def forward(self, x):
        x = self.norm(self.conv(self.fixed(x))).relu_()
        x = ot.right_pool(F.max_pool2d(x, 2))[0]
        return F.unfold(F.dropout(x, 0.25, self.training), 2) + ot.unfold(x, 2)


def train(model, x):
    torch.manual_seed(1)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()
    return list(model.state_dict().values())


@pytest.mark.parametrize("freeze", [False, True])
def test_a_compiled_model_trains_as_it_does_in_eager_mode(freeze, device):
    model, x = Pooling().to(device), torch.randn(2, 2, 8, 8, device=device)
    with torch.backends.cudnn.flags(allow_tf32=False):
        expected = train(copy.deepcopy(model), x)
        warning = pytest.warns(UserWarning, match="torch.no_grad") if freeze else nullcontext()
        with opreg.trace() as trace, warning:
            assert_same(train(compiled(model, freeze=freeze), x), expected)
    assert ops_in(trace).keys() == {
        *("fused_conv2d", "unfold", "fold", "add"),  # which counts the batch norm's batches
        *("max_pool2d_v2", "max_pool2d_v2_grad", "right_pool", "right_pool_grad"),
    }
    assert "no gradient" in left_in_torch(trace)["conv2d"]


def test_other_compilers_trace_through_the_functions():
    model, x = Pooling().eval(), torch.randn(2, 2, 8, 8)
    expected = train(copy.deepcopy(model), x)
    assert_same(train(torch.compile(model, backend="aot_eager", fullgraph=True), x), expected)


@pytest.mark.parametrize("layer", [F.max_pool2d, F.unfold])
def test_what_torchs_gradient_does_not_read_may_be_overwritten(layer):
    def loss(x):
        out = layer(doubled := x * 2, 2)
        return out.relu_().sum() + (doubled.relu_().sum() if layer is F.unfold else 0)

    x = torch.randn(1, 2, 4, 4, requires_grad=True)
    assert_same(*(torch.autograd.grad(each(x), x) for each in (compiled(loss), loss)))
