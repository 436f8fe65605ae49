"""Compiled models on a GPU. The tests of gradients take their device as a parameter."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from compiling import assert_same, check, compiled, left_in_torch, ops_in

import opreg
import opreg.torch
from benchmarks import torch_models as models

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("inference"),
]

NETWORKS = {
    "ResNet-50": (lambda: models.ResNet(models.resnet50_weights()), (2, 3, 64, 64)),
    "MobileNet": (lambda: models.randomised(models.MobileNet(depth=7)), (2, 3, 32, 32)),
    "U-Net": (lambda: models.randomised(models.UNet((8, 16, 32))), (2, 3, 16, 24)),
    "DCGAN": (lambda: models.randomised(models.Generator()), (2, 100, 1, 1)),
}


@pytest.fixture(autouse=True)
def _full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def small():
    return models.randomised(models.UNet((8, 16))).cuda()


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 2e-5), (torch.float16, 1e-2)])
def test_networks(name, dtype, share, strict):
    make, shape = NETWORKS[name]
    model, x = make().to("cuda", dtype), torch.randn(shape).to("cuda", dtype)
    trace = check(compiled(model, backend="cuda", freeze=True), model, x, share=share)
    assert {call.backend for call in trace.calls} == {"cuda"}
    assert all(step.source.device == step.target.device for step in trace.transforms)


def test_a_transformer():
    model = models.randomised(models.Transformer()).cuda()
    trace = check(compiled(model), model, torch.randint(100, (2, 7), device="cuda"))
    assert not left_in_torch(trace)
    assert ops_in(trace)["packed_attention"] == 2


def test_new_weights_sizes_and_layouts(small, strict):
    fast = compiled(small)
    for seed, shape in enumerate(((1, 3, 8, 8), (1, 3, 8, 8), (3, 3, 12, 16))):
        check(fast, models.randomised(small, seed), x := torch.randn(shape, device="cuda"))
    check(fast, small, x.contiguous(memory_format=torch.channels_last))


@pytest.mark.parametrize(("device", "backend"), [("cpu", "cuda"), ("cuda", "reference")])
def test_results_return_to_the_models_device(device, backend, small, strict):
    model, x = small.to(device), torch.randn(2, 3, 8, 8, device=device)
    trace = check(compiled(model, backend=backend, freeze=True), model, x)
    assert {call.backend for call in trace.calls} == {backend}


def test_a_replay_is_one_graph(small, strict, monkeypatch):
    device, replays = opreg.tensor((), device="cuda").device, []
    record = device.record

    def record_and_count(launch):
        replay = record(launch)
        return lambda: replays.append(replay())

    monkeypatch.setattr(device, "record", record_and_count)
    check(compiled(small, freeze=True), small, torch.randn(2, 3, 8, 8, device="cuda"))
    assert len(replays) == 1  # the call before it recorded


def test_threads_on_streams_of_their_own(small, strict):
    fast, inputs = compiled(small, freeze=True), torch.randn(16, 2, 3, 8, 8, device="cuda").unbind()
    expected = list(map(small, inputs))
    fast(inputs[0])
    torch.cuda.synchronize()

    def on_a_side_stream(x):
        with torch.no_grad(), torch.cuda.stream(streams[x.data_ptr() // x.nbytes % 3]):
            late = torch.zeros_like(x)
            torch.cuda._sleep(2_000_000)
            return fast(late.copy_(x)).cpu()

    streams = [torch.cuda.Stream() for _ in range(3)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(on_a_side_stream, inputs)), [y.cpu() for y in expected])


def test_capture_takes_torch_tensors(strict):
    captured = opreg.capture(lambda x: opreg.ops.relu(x) + x)
    inputs = torch.randn(3, 2, 8, 4, 4, device="cuda").unbind()
    results = [torch.from_dlpack(captured(x)) for x in inputs]
    assert_same(results, [x.relu() + x for x in inputs])


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("size", [8, 400])
def test_inside_a_graph_of_torchs(small, freeze, size, strict):
    def model(x):
        return small(x) * 0.3 + 1

    fast, graph = compiled(model, freeze=freeze), torch.cuda.CUDAGraph()
    x = torch.zeros(2, 3, size, size, device="cuda")
    fast(x)
    with torch.cuda.graph(graph):
        out = fast(x)
    for _ in range(3):
        other = fast(given := torch.randn_like(x))  # it must share no buffer with the graph
        x.normal_()
        graph.replay()
        assert_same([out, other], [model(x), model(given)])


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_of_torchs_cannot_be_the_first_call(small, strict):
    other, x = models.randomised(models.UNet((8, 16)), 1).cuda(), torch.randn(2, 3, 8, 8).cuda()
    compiled(small, freeze=True)(x)
    fast = compiled(other, freeze=True)  # dynamo has its graph already
    with pytest.raises(opreg.CaptureError, match="once"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        fast(x)
    check(fast, other, x)


def test_a_graph_of_torchs_outlives_the_plans_in_it(strict):
    resize, x = opreg.torch.wrap("nearest_interp"), torch.randn(1, 2, 4, 4, device="cuda")
    expected, graph = resize(x, (8, 8)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = resize(x, (8, 8))
    opreg._default.dispatcher.invalidate()
    gc.collect()
    _reused = [opreg.tensor(np.zeros(n, "i1"), "cuda") for n in (32, 64, 128) for _ in range(9)]
    graph.replay()
    assert_same(out, expected)


def test_a_gradient_inside_a_graph_of_torchs(strict):
    def step():
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            return torch.autograd.grad(opreg.torch.bottom_pool(leaf)[0].square().sum(), leaf)[0]

    x, graph = torch.randn(2, 3, 8, 8, device="cuda"), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        grad = step()
    leaf = x.normal_().clone().requires_grad_()
    graph.replay()
    with torch.enable_grad():
        leaf.cummax(2)[0].square().sum().backward()
    assert_same(grad, leaf.grad)


def test_strided_and_unaligned_inputs(strict):
    fast, x = compiled(lambda x: x.relu() + x), torch.randn(4, 9, 7, device="cuda")
    for view in (x[1:], x[:, ::2], x[..., 1:], x[:1].expand(3, 9, 7), x[:0], x[0, 0, 1]):
        assert_same(fast(view).contiguous(), (view.relu() + view).contiguous())


def test_each_new_cache_is_written_where_it_lies(strict):
    def step(cache, length, x):
        cache.index_copy_(1, length[None], x.tanh())
        length.add_(1)
        return cache.sum(1)

    def new_cache():
        return torch.zeros(2, 5, 3, device="cuda"), torch.tensor(0, device="cuda")

    fast, caches = compiled(step), [(new_cache(), new_cache()) for _ in range(3)]
    for ours, theirs in caches:
        for x in torch.randn(5, 2, 1, 3, device="cuda"):
            assert_same(fast(*ours, x), step(*theirs, x))
    assert_same(*zip(*caches, strict=True))


def test_a_cache_is_freed_with_its_last_user(strict):
    fast = compiled(lambda total, x: total.add_(x.tanh()).sum())
    x = torch.randn(32, device="cuda")
    for _ in range(3):
        total = torch.zeros(32, device="cuda")
        for _ in range(5):
            fast(total, x)
        assert_same(total, 5 * x.tanh(), share=1e-4)
        before = torch.cuda.memory_allocated()
        del total
        gc.collect()
        assert torch.cuda.memory_allocated() < before


def test_replays_at_batch_1_repeat_the_plain_run(strict):
    """In a graph a kernel starts before the last has ended, and these are the shortest."""
    model, x = models.ResNet(models.resnet50_weights()).cuda(), torch.randn(1, 3, 224, 224).cuda()
    exact, fast = model(x), compiled(model.half(), freeze=True)
    first, *later = (fast(x.half()) for _ in range(500))
    assert_same(first.float(), exact, share=2e-2)
    assert all(torch.equal(first, each) for each in later)


@pytest.fixture
def shortcuts(monkeypatch):
    """The results of the calls that took one."""
    taken, call = [], opreg.torch.shortcuts.Shortcut.__call__

    def counted(*args):
        if (results := call(*args)) is not None:
            taken.append(results)
        return results

    monkeypatch.setattr(opreg.torch.shortcuts.Shortcut, "__call__", counted)
    return taken


def test_shortcuts_follow_shapes_strides_and_weights(small, strict, shortcuts):
    fast, kept = compiled(small), []
    for seed in range(2):
        models.randomised(small, seed)
        for batch, form in [(1, torch.contiguous_format), (3, torch.channels_last)] * 6:
            x = torch.randn(batch, 3, 8, 8, device="cuda").contiguous(memory_format=form)
            kept.append((fast(x), small(x)))
    assert shortcuts
    for got, want in kept:
        assert_same(got, want)


def test_shortcuts_on_threads_and_streams(strict, shortcuts):
    fast = compiled(lambda x: (x @ x).softmax(-1) @ x)
    fast(torch.ones(8, 8, device="cuda"))

    def serve(seed):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream() if seed % 2 else None):
            inputs = [torch.full((8, 8), seed + n / 64, device="cuda") for n in range(64)]
            return torch.allclose(torch.stack(list(map(fast, inputs))), torch.stack(inputs))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(serve, range(8)))
    assert shortcuts


@pytest.mark.parametrize("offset", [0, 1])
def test_state_is_written_wherever_it_lies(strict, shortcuts, offset):
    fast = compiled(lambda total, x: total.add_(x.tanh()).sum())
    x = torch.randn(32, device="cuda")
    totals = [torch.zeros(40, device="cuda")[offset : offset + 32] for _ in range(2)]
    for total in totals * 2:
        for _ in range(5):
            result = fast(total, x)
    assert_same([*totals, result], [10 * x.tanh(), 10 * x.tanh(), 10 * x.tanh().sum()], share=1e-4)
    assert bool(shortcuts) == (offset == 0)
