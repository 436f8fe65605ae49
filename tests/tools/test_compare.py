"""`compare` names the first real divergence, and not its echoes."""

from functools import partial

import numpy as np
import pytest
import torch

import opreg
from opreg.ops.sampling import values


def test_only_the_faulty_op_diverges(registry, rng):
    registry.register_kernel("tanh", "cpu", priority=9)(lambda ctx, x: np.tanh(x) * 1.01)
    filter = values(rng, "f", 3, 3, 3, 3)

    def model(x):
        y = registry.dispatch("conv2d", x, filter, data_format="NHWC")
        return registry.dispatch("softmax", registry.dispatch("tanh", y))

    for backends in (("reference", "cpu"), ("cpu", "reference")):
        report = registry.compare(model, values(rng, "f", 1, 6, 6, 3), backends=backends)
        assert [bool(call.mismatch) for call in report.calls] == [False, True, False]
        assert (report.first_divergence.op, report.first_divergence.index) == ("tanh", 1)
        assert report.first_divergence.error == pytest.approx(0.01, 0.02)
    assert "first divergence: call 1, tanh" in str(report)
    loose = {"float32": (0.02, 0)}
    x = values(rng, "f", 1, 6, 6, 3)
    assert registry.compare(model, x, backends=backends, tolerances=loose).first_divergence is None


def test_what_a_backend_lacks_is_listed_and_not_passed():
    def model(x):
        return opreg.dispatch("relu", opreg.dispatch("top_pool", x)[0])

    report = opreg.compare(model, np.ones((1, 1, 2, 2), "f"), backends=("cpu", "xpu"))
    assert [call.op for call in report.calls] == ["relu"]
    assert report.skipped[0].op == "top_pool"
    assert "xpu has no top_pool kernel" in report.skipped[0].reason


def test_a_torch_module():
    class Odd(torch.nn.Module):
        def forward(self, x):
            return torch.special.i0(x)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), Odd(), torch.nn.MaxPool2d(2)).eval()
    x = torch.randn(1, 3, 8, 8)
    report = opreg.compare(model, x, backends=("reference", "cpu"))
    assert (len(report.calls), report.first_divergence) == (2, None)
    assert ["i0" in skipped.op for skipped in report.skipped] == [True]
    assert "conv2d" in opreg.compare(model, x, backends=("cpu", "xpu")).first_divergence.op


@pytest.mark.parametrize("backends", ["cpu", ["cpu"], ["cpu", "cpuu"]])
def test_it_takes_two_known_backends(backends):
    with pytest.raises(ValueError, match="backend"):
        opreg.compare(print, backends=backends)


def test_comparing_nothing_is_no_all_clear():
    report = opreg.compare(opreg.ops.top_pool, np.ones((1, 1, 2, 2), "f"), backends=("cpu", "xpu"))
    assert "nothing was compared" in str(report)
    with pytest.raises(opreg.KernelNotFoundError, match="xpu has no top_pool"):
        assert report.first_divergence


def test_a_fault_is_told_from_rounding_and_from_quantising(registry, rng):
    register = partial(registry.register_kernel, backend="xpu", priority=9)
    register("tanh", dtypes=["f2"])(lambda ctx, x: altered(ctx, x, lambda x: np.tanh(x) * 1.002))
    register("relu")(lambda ctx, x: altered(ctx, x, np.negative))

    def altered(ctx, x, change):
        return ctx.device.copy_in(change(ctx.device.copy_out(x)))

    def model(x, *, last):
        return opreg.ops.conv2d(x, x), opreg.dispatch(last, opreg.ops.tanh(x.astype("f2")))

    x = values(rng, "f", 4, 3, 1, 1)
    settings = {"backends": ("reference", "xpu"), "tolerances": {"float32": (0, 1e-6)}}
    report = registry.compare(model, x, last="relu", **settings)
    verdicts = [call.verdict for call in report.calls]
    assert verdicts == ["lower precision", "rounding", "fault"]
    assert report.first_divergence.op == "relu"


def test_a_kernel_that_raises_diverges(registry):
    registry.register_kernel("relu", "cpu", priority=9)(lambda ctx, x: x.nope)
    report = registry.compare(opreg.ops.tanh, x=np.ones(2), backends=("reference", "cpu"))
    assert report.first_divergence is None
    model = partial(registry.dispatch, "relu")
    report = registry.compare(model, np.ones(2), backends=("reference", "cpu"))
    assert "AttributeError" in report.first_divergence.mismatch


def test_a_private_registry_runs_a_module_on_its_own_kernels(registry):
    registry.register_kernel("relu", "cpu", priority=9)(lambda ctx, x: -x)
    report = registry.compare(torch.nn.ReLU(), input=torch.ones(1), backends=("reference", "cpu"))
    assert report.first_divergence.op == "relu"
    assert registry.tune(torch.nn.ReLU(), input=torch.ones(1)).winners[0].default.problem
