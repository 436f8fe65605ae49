"""Without `freeze`, weights are constants for exactly as long as they stay the same."""

import gc
import weakref

import numpy as np
import pytest
import torch
from compiling import assert_same, check, compiled, ops_in
from torch import nn

import opreg.torch
from benchmarks.torch_models import randomised, unit

pytestmark = pytest.mark.usefixtures("inference", "strict")


@pytest.fixture
def model():
    return randomised(unit(3, 8, 3, nn.ReLU))


@pytest.fixture
def x():
    return torch.randn(2, 3, 4, 4)


def graph_of(fast, x):
    (report,) = opreg.torch.explain(fast, x)
    return report.graph


def is_folded(fast, model, x):
    return ops_in(check(fast, model, x)) == {"fused_conv2d": 1}


def settle(fast, x):
    for _ in range(opreg.torch.compiler.CALLS_TO_PAY_OFF):
        fast(x)


WRITES = {
    "data": lambda w: w.data.mul_(2),
    "numpy": lambda w: w.detach().numpy().fill(0.5),
    "dlpack": lambda w: torch.from_dlpack(w.detach()).neg_(),
    "swap": lambda w: w.data[:2].copy_(w.data[:2].flip(0)),
    "new memory": lambda w: setattr(w, "data", w + 1),
}


@pytest.mark.parametrize("freeze", [False, True])
def test_each_kind_of_write_is_seen_by_every_graph(model, x, freeze):
    graphs = [compiled(f, freeze=freeze) for f in (lambda x: model(x), lambda x: model(x) * 1)]
    for write in WRITES.values():
        for fast in graphs:
            assert is_folded(fast, model, x)
            settle(fast, x)
        write(model[0].weight)
    assert all(is_folded(fast, model, x) for fast in graphs)


@pytest.mark.parametrize("share", [torch.Tensor.numpy, np.from_dlpack])
@pytest.mark.parametrize("is_early", [False, True])
def test_an_array_that_stays_around(model, x, share, is_early):
    fast = compiled(model)
    if not is_early:
        fast(x)
    array = share(model[0].weight.detach())
    for _ in range(3):
        check(fast, model, x)
        array *= -2


def test_reading_the_weights_builds_nothing_anew(model, x):
    fast = compiled(model)
    before = graph_of(fast, x)
    model[0].weight.detach().numpy().sum()
    model.load_state_dict(model.state_dict())
    assert graph_of(fast, x) is before


def test_weights_that_keep_changing_are_not_folded_until_they_rest(model, x, monkeypatch):
    monkeypatch.setattr(opreg.torch.compiler, "LIVE_CALLS", 12)
    fast, graphs = compiled(model), []
    for _ in range(6):
        model[0].weight.add_(0.1)
        graphs.append(graph_of(fast, x))
        assert_same(fast(x), model(x))
    assert graphs[2] is graphs[-1]
    settle(fast, x)
    assert is_folded(fast, model, x)


def test_weights_in_a_mapped_file(model, x, tmp_path):
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    fast = compiled(model)
    assert is_folded(fast, model, x)
    WRITES["data"](model[0].weight)
    check(fast, model, x)


def test_a_models_memory_goes_with_it(x):
    model = randomised(nn.Linear(4, 4))
    fast = compiled(model)
    check(fast, model, x)
    storage = weakref.ref(model.weight.untyped_storage())
    del model, fast
    for _ in range(3):
        gc.collect()
    assert storage() is None


@pytest.mark.parametrize("change", [*WRITES, "offset"])
def test_a_footprint_shows_each_change_and_no_reading(change):
    weights = [nn.Parameter(torch.ones(4, 4)) for _ in range(3)]
    storages = [weight.untyped_storage() for weight in weights]
    for weight in weights:
        opreg.torch.compat.lazy_clone(weight.detach())
    footprint = opreg.torch.footprints.Footprint(weights)
    assert weights[1].sum() == 16
    assert footprint.is_intact()
    if change in WRITES:
        WRITES[change](weights[1])
    else:
        weights[1].data = weights[1].data[1:]
    assert not footprint.is_intact(), storages
