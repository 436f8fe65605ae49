import pytest
import torch
from torch import nn

import opreg


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_module_is_quantised_beside_its_float_self(error, is_compiled):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    module = nn.Sequential(*layers, nn.Linear(8, 4)).eval()
    model = torch.compile(module, backend="opreg") if is_compiled else module
    quantized = opreg.quantize(model, torch.randn(4, 2, 3, 9, 9))
    assert len(quantized.layers) == 2
    for x in (torch.randn(2, 3, 9, 9), torch.randn(5, 3, 8, 11)):
        with torch.no_grad():
            assert error(model(x), module(x)) < 1e-6
            assert 1e-4 < error(quantized(x), module(x)) < 0.02
        assert quantized.report([x]).output.error == pytest.approx(
            error(quantized(x), module(x).detach()), rel=0.01
        )


def test_weights_in_bfloat16_follow_a_change(error):
    module = nn.Linear(64, 32).to(torch.bfloat16).requires_grad_(False)
    quantized = opreg.quantize(module, mode="weights", bits=4)
    x = torch.randn(3, 64, dtype=torch.bfloat16)
    for _ in range(2):
        assert 0.02 < error(quantized(x).float(), module(x).float()) < 0.1
        module.weight.neg_()
