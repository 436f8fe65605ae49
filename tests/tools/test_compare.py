"""`compare` names the first real divergence, and not its echoes."""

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
            return torch.cumsum(x, 1)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), Odd(), torch.nn.MaxPool2d(2)).eval()
    x = torch.randn(1, 3, 8, 8)
    report = opreg.compare(model, x, backends=("reference", "cpu"))
    assert (len(report.calls), report.first_divergence) == (2, None)
    assert ["cumsum" in skipped.op for skipped in report.skipped] == [True]
    assert "conv2d" in opreg.compare(model, x, backends=("cpu", "xpu")).first_divergence.op


@pytest.mark.parametrize("backends", ["cpu", ["cpu"], ["cpu", "cpuu"]])
def test_it_takes_two_known_backends(backends):
    with pytest.raises(ValueError, match="backend"):
        opreg.compare(print, backends=backends)
