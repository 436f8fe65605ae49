"""Whole models against eager torch."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._inductor.config
from compiling import HOST, assert_same, check, compiled, left_in_torch, ops_in
from torch import nn

import opreg
from benchmarks import torch_models as models
from opreg.torch.compiler import Snapshot

pytestmark = pytest.mark.usefixtures("inference")

NETWORKS = {
    "MobileNet": (lambda: models.MobileNet(depth=5), (2, 3, 32, 32)),
    "U-Net": (lambda: models.UNet((8, 16, 32)), (2, 3, 16, 24)),
    "DCGAN": (models.Generator, (2, 100, 1, 1)),
}


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.breaks = breaks
        self.first, self.second = models.unit(3, 8, 3, nn.ReLU), models.unit(8, 8, 3, None)
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = self.first(x)
        if self.breaks:
            torch._dynamo.graph_break()
        x = (self.second(x) + x).relu()
        return x.view(len(x), 8, -1), self.head(x.mean((2, 3)))


def block(seed=0, breaks=False):
    return models.randomised(Block(breaks), seed)


@pytest.mark.parametrize(("name", "convolutions"), [("ResNet-18", 20), ("ResNet-50", 53)])
def test_a_pretrained_resnet_is_one_fused_call_per_convolution(name, convolutions, strict):
    model = models.CNNS[name][0]()
    trace = check(compiled(model, backend=HOST, freeze=True), model, torch.randn(1, 3, 64, 64))
    assert ops_in(trace) == {"fused_conv2d": convolutions, "pool2d": 2, "reshape": 1, "linear": 1}
    layouts = [step for step in trace.transforms if step.kind == "layout"]
    assert len(layouts) <= 2


@pytest.mark.parametrize("name", NETWORKS)
def test_no_convolution_stays_in_torch_on_any_backend(name, lenient):
    make, shape = NETWORKS[name]
    model, x = models.randomised(make()), torch.randn(shape)
    fast = compiled(model, freeze=True)
    for backend, share in ((HOST, 1e-5), ("cpu", 1e-5), ("xpu", 2e-3)):
        with opreg.use(backend):
            trace = check(fast, model, x, share=share)
        assert not left_in_torch(trace)
        assert "batch_norm" not in ops_in(trace)
        assert backend in {call.backend for call in trace.calls}


def test_a_transformer_runs_whole(strict):
    model = models.randomised(models.Transformer())
    fast = compiled(model, dynamic=True, backend=HOST)
    for shape in ((2, 7), (3, 5)):
        trace = check(fast, model, torch.randint(100, shape))
        assert ops_in(trace)["packed_attention"] == 2


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("breaks", [False, True])
def test_other_sizes_layouts_and_graph_breaks(freeze, breaks, strict):
    model = block(breaks=breaks)
    fast = compiled(model, backend=HOST, freeze=freeze)
    for shape in ((1, 3, 8, 8), (2, 3, 9, 7), (4, 3, 5, 6)):
        assert ops_in(check(fast, model, torch.randn(shape)))["fused_conv2d"] == 2
    x = torch.randn(2, 3, 9, 7).contiguous(memory_format=torch.channels_last)
    assert ops_in(check(fast, model, x))["fused_conv2d"] == 2


def test_without_freeze_every_change_of_the_weights_is_seen(strict):
    model, x = block(), torch.randn(2, 3, 8, 8)
    fast = compiled(model, backend=HOST)
    check(fast, model, x)
    model.load_state_dict(block(seed=1).state_dict())
    check(fast, model, x)
    with torch.enable_grad():
        model(x)[1].sum().backward()
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()
    check(fast, model, x)
    model.first[0].weight.data.mul_(2)
    model.second[1].running_var.data = torch.full((8,), 3.0)
    check(fast, model, x)


def test_freeze_packs_once_and_a_reset_shows_an_uncounted_write(strict):
    model, x = block(), torch.randn(2, 3, 8, 8)
    fast = compiled(model, backend=HOST, freeze=True)
    fast(x)
    assert {step.argument for step in check(fast, model, x).transforms} <= {"input", "x", "tensor"}
    model.head.weight.data.mul_(2)
    torch.compiler.reset()
    check(fast, model, x)


def count_snapshots():
    for _ in range(2):  # the weights go in the first pass, and their snapshot in the second
        gc.collect()
    return sum(type(each) is Snapshot for each in gc.get_objects())


def test_weights_are_folded_and_watched_under_inductors_freezing(strict):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)).eval()
    fast, x = compiled(model, freeze=True), torch.randn(1, 3, 8, 8)
    with torch._inductor.config.patch(freezing=True):
        for _ in range(2):
            assert ops_in(check(fast, model, x)) == {"fused_conv2d": 1}
            model[1].running_mean.add_(1)


def test_frozen_twins_share_a_graph_and_not_their_weights(strict):
    twins, x = [block(seed) for seed in range(3)], torch.randn(2, 3, 8, 8)
    for model in twins * 2:
        check(compiled(model, freeze=True), model, x)
    before = count_snapshots()
    del twins[1]
    assert count_snapshots() == before - 1


def test_a_buffer_that_the_model_writes_is_not_frozen(lenient):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.count = nn.Buffer(torch.zeros(1))

        def forward(self, x):
            self.count += 1
            return x * self.count

    fast = compiled(Counting(), freeze=True)
    assert [fast(torch.ones(1)).item() for _ in range(3)] == [1, 2, 3]


def test_results_are_never_overwritten_and_threads_do_not_meet(strict):
    model, inputs = block(), torch.randn(16, 2, 3, 8, 8).unbind()
    fast = torch.no_grad()(compiled(model, freeze=True))
    fast(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(fast, inputs)), list(map(model, inputs)))


@pytest.mark.parametrize(("dtype", "share"), [(torch.bfloat16, 3e-2), (torch.float64, 1e-13)])
def test_other_dtypes(dtype, share, strict):
    model, x = block().to(dtype), torch.randn(2, 3, 8, 8, dtype=dtype)
    with torch.inference_mode():
        trace = check(compiled(model), model, x, share=share)
    assert ops_in(trace)["fused_conv2d"] == 2
