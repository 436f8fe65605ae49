"""What modern models call runs whole, in one graph, however it is spelled or traced."""

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_same, check, compiled, ops_in
from torch import nn

import opreg
import opreg.torch
from benchmarks.torch_models import Transformer, randomised, unit
from opreg.torch.subgraph import _Build

pytestmark = pytest.mark.usefixtures("inference", "strict")


def arithmetic(x):
    whole, positive = (x * 5).long(), x.abs() + 0.5
    return [
        [torch.add(x, whole, alpha=2), whole / 3, whole * 0.5, whole // 3, whole % 3, 2**x, x**3],
        [torch.div(x, 0.3, rounding_mode="floor"), whole.div(2, rounding_mode="trunc")],
        [whole > 0.5, x >= whole, ~(x < 0) & (whole != 1) | (x == 0), (x > 0) + (x > 1)],
        [x.clamp(-0.5, 0.5), x.clamp(max=0), x.clamp_min(0.1), whole.relu(), x - x.sum().double()],
        [torch.where(x > 0, x, 0.0), torch.where(x > 0, 1, 2), x.masked_fill(x > 0, 9)],
        [positive.log(), positive.rsqrt(), x.erf(), x.exp(), x.sin(), -x, torch.lerp(x, -x, 0.3)],
        [F.gelu(x, approximate="tanh"), F.elu(x, 0.5), F.softplus(x, 2, 1), F.mish(x), F.selu(x)],
        [F.glu(x, 1), F.prelu(x, x[0, :, 0, 0]), F.hardtanh(x), (x * 1e-3).half() * 1e5],
    ]


def shapes(x):
    y = x.tanh()
    return [
        [part + 1 for part in (*y.chunk(3, 1), *y.split([1, 3], 1), *y[:, :2].unbind(1))],
        [y[0, 1:, None, ::2, -3:] + 1, y[..., -1] * 2, y.mT + 1, y.narrow(2, 1, 3) + 1],
        [y.flip(1, 3), y.roll((1, -2), (2, 3)), y.roll(3), y.repeat(2, 1, 1, 2, 1), y.tril(1)],
        [torch.stack([x, y], -1), y.repeat_interleave(2, 1), y.unflatten(1, (2, 2)) + 1],
        [F.pad(y, (1, 2, 0, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")],
        [F.pad(y, (-1, 2), value=3), F.pixel_shuffle(y, 2), y.unfold(2, 3, 2).sum(-1)],
        [y[:, :1].expand_as(x) + 1, y.view(y.size(0), -1) / y.numel(), y.movedim(1, -1) + 1],
        [x.new_zeros(len(x), 2), torch.full_like(x, 2), torch.arange(1, x.shape[2], 0.5)],
        [torch.tensor([[1, 2]]) + x[0, 0, 0, :2], torch.ones(x.shape[2:], dtype=torch.bool).triu()],
    ]


def indexing(x):
    rows, places = x[0, 0].argmax(-1) % 4, x[:, :2].argsort(-1)
    y, z = x.clone(), x.tanh()
    y[:, 1] += 1
    y[0, :, ::2] = 5
    y[y > 1] = 0
    y.transpose(1, 3)[:, 2:4].mul_(x[0, 0, 0, 0])
    z[:, [0, 2], :, [1, 3]] = x[0, 0, :, 0]
    return [
        [y, z, x[:, rows], x[:, rows, :, rows], x[:, :, rows[:, None], rows], x[[1, -1]]],
        [x.gather(3, places), x.scatter(3, places, 2.0), x.scatter_add(3, places, x)],
        [x.index_select(1, rows), F.one_hot(rows, 4), F.embedding(rows, x[0, 0])],
        [x.index_copy(1, rows[:1], z[:, :1]), x.index_add(1, rows[:2], z[:, :2])],
    ]


def reductions(x):
    return [
        [x.sum(), x.sum((1, 2), True), (x > 0).sum(1), x.mean(-1), x.amax((0, 1)), x.prod(1)],
        [*x.max(1), x.min(), torch.max(x, -x), x.argmin(), (x > 2).any(-1), (x > -9).all()],
        [x.var(1), x.std((2, 3), unbiased=False), *torch.var_mean(x, 2, keepdim=True)],
        [x.cumsum(2), *x.topk(2), *x.sort(1, descending=True), x.logsumexp(1), x.log_softmax(1)],
        [x.norm(dim=1), F.normalize(x), F.cosine_similarity(x, x.tanh())],
    ]


def layers(x):
    row, channel, seen = x[0, 0, 0], x[0, :, 0, 0], x[0, 0, :, :1] < x[0, 1, :, 0]
    attend = F.scaled_dot_product_attention
    return [
        [F.layer_norm(x, x.shape[-1:], row, row), F.rms_norm(x, x.shape[-2:])],
        [F.group_norm(x, 2, channel, channel), F.instance_norm(x, weight=channel)],
        F.batch_norm(x, None, None, channel, training=True),
        [torch.einsum("abij,abkj->aik", x, x), torch.addmm(row, x[0, 0].T, x[0, 1], beta=2)],
        [attend(x, x, x, seen), attend(x, x[:, :2], x[:, :2], is_causal=True, enable_gqa=True)],
        [attend(x[0], x[1], x[1], scale=0.3), attend(x[None], x[None], x[None], seen.float())],
        attend(x[:1], x, x),
    ]


def images(x):
    w, volume = x[:, :, :3, :3].tanh(), x[None, :, :, :5, :5]
    return [
        [F.conv1d(x[:, :, 0], w[:, :, 0], padding=1), F.conv2d(x[0], w), F.conv3d(volume, w[None])],
        F.conv_transpose1d(x[:, :, 0], w[:, :, 0].transpose(0, 1), stride=2),
        [F.max_pool2d(x, 2, dilation=2), F.max_pool2d(x, 2, 2, 1, ceil_mode=True)],
        [F.max_pool1d(x[0], 2), F.avg_pool1d(x[0], 3, 2, 1), F.avg_pool3d(volume, 2)],
        [F.adaptive_avg_pool1d(x[0], 4), F.adaptive_avg_pool3d(volume, 1)],
        [F.interpolate(x, (5, 13), mode=mode) for mode in ("bicubic", "area", "nearest-exact")],
        F.interpolate(x, (4, 13), mode="bicubic", antialias=True),
        F.interpolate(x, scale_factor=1.3, mode="bilinear"),
        F.interpolate(x[0], 12, mode="linear", align_corners=True),
    ]


@pytest.mark.parametrize("function", [arithmetic, shapes, indexing, reductions, layers, images])
def test_each_family_of_calls(function):
    x, fast = torch.randn(2, 4, 7, 9), compiled(function, backend="reference")
    check(fast, function, x, share=1e-3 if function is arithmetic else 1e-5)
    assert len(opreg.torch.explain(fast, x)) == 1


@pytest.fixture
def builds(monkeypatch):
    made, build = [], _Build.graph
    monkeypatch.setattr(_Build, "graph", lambda *args: made.append(1) or build(*args))
    return made


@pytest.mark.parametrize("function", [shapes, indexing])
def test_one_graph_serves_every_size(function, builds):
    fast = compiled(function, backend="reference")
    for height, width in ((7, 9), (8, 11), (12, 10)):
        x = torch.randn(2, 4, height, width)
        torch._dynamo.mark_dynamic(x, (2, 3))
        assert_same(fast(x), function(x))
    assert len(builds) == 1


def test_a_transformer_at_any_batch_and_length(builds):
    model = randomised(Transformer())
    fast = compiled(model, dynamic=True, backend="reference")
    for size in range(3, 14):
        ids = torch.randint(100, (size, 2 * size + 1))
        assert_same(fast(ids), model(ids))
    assert len(builds) == 1


def test_a_wrapped_op_at_any_size(builds):
    add = opreg.torch.wrap("add")
    fast = compiled(lambda x: add(opreg.torch.top_pool(x)[0], x), backend="reference")
    for size in range(4, 16):
        x = torch.randn(1, 2, size, 3)
        assert_same(fast(x), x.flip(2).cummax(2)[0].flip(2) + x)
    assert len(builds) == 2


def test_a_lowering_may_take_some_sizes_only(lenient, monkeypatch):
    monkeypatch.setattr(opreg.torch.table, "_lowerings", dict(opreg.torch.table._lowerings))

    @opreg.torch.register_lowering(torch.sinh)
    def of_even_rows(call, x):
        if x.shape[0] % 2:
            raise NotImplementedError("its rows are odd")
        return call(
            "multiply", call("subtract", call("exp", x), call("exp", call("negative", x))), 0.5
        )

    def function(x):
        return torch.sinh(x.relu()).view(-1) + 1

    for rows in ((2, 3, 4, 3), (3, 2, 5)):
        torch.compiler.reset()
        fast = compiled(function, dynamic=True, backend="reference")
        for count in rows:
            assert len(check(fast, function, torch.randn(count, 7)).fallbacks) == count % 2


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = unit(3, 8, 3, nn.ReLU), nn.LayerNorm(8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        x = F.interpolate(F.max_pool2d(self.stem(x), 2), scale_factor=2).flatten(2).mT
        x = self.attention(self.norm(x), x, x, need_weights=False)[0]
        with torch.autocast("cpu", enabled=False):
            x = self.encoder(x.float())
            scores = torch.einsum("bic,bjc->bij", x, x)
        return scores, torch.einsum("bic,bjc->bij", x, x)


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_fused_transformer_layers(norm_first):
    layer = randomised(
        nn.TransformerEncoderLayer(
            8, 2, 16, activation="gelu", batch_first=True, norm_first=norm_first
        )
    )

    def function(x, padding, later):
        return [
            layer(x, later if norm_first else None, padding),
            layer.self_attn(x, x, x, padding, average_attn_weights=norm_first),
            layer.self_attn(x, x, x, need_weights=False, attn_mask=later)[0],
        ]

    masks = torch.arange(5) > torch.tensor([[2], [4]]), torch.ones(5, 5, dtype=torch.bool).triu(1)
    check(compiled(function, backend="reference"), function, torch.randn(2, 5, 8), *masks)


def test_under_autocast():
    model, x = randomised(Mixed()), torch.randn(2, 3, 4, 4)
    fast = compiled(model, backend="reference")
    with torch.autocast("cpu", torch.bfloat16):
        trace = check(fast, model, x, share=4e-2)
        assert len(opreg.torch.explain(fast, x)) == 1
    products = [call for call in trace.calls if call.op.endswith(("fused_conv2d", "attention"))]
    assert [call.inputs[0].dtype.name for call in products] == ["bfloat16", "bfloat16", "float32"]


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program(decomposed):
    model, x = randomised(Mixed()), torch.randn(2, 3, 4, 4)
    program = torch.export.export(model, (x,))
    fast = compiled((program.run_decompositions() if decomposed else program).module())
    with opreg.use("reference"):
        ops = ops_in(check(fast, model, x))
    assert (ops["fused_conv2d"], ops["layer_norm"], ops["batch_norm"]) == (1, 3, 0)


def test_blocks_that_export_has_set_apart():
    class Rotated(nn.Module):
        def forward(self, x):
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                turns = (x @ x.mT).cos()
            return turns.float().view(-1) + 1

    model, x = Rotated(), torch.randn(3, 4)
    with torch.enable_grad():
        program = torch.export.export(model, (x,))
    assert "wrap_with_set_grad_enabled" in str(program)
    check(compiled(program.module(), backend="reference"), model, x, share=1e-2)


def test_a_cache_is_written_where_it_lies():
    def step(cache, length, x):
        cache.index_copy_(1, length[None], x.tanh())
        length.add_(1)
        return cache.sum(1), cache.reshape(-1).clone()

    fast, results = compiled(step), []
    for _ in range(2):
        ours, theirs = ((torch.zeros(2, 5, 3), torch.tensor(0)) for _ in range(2))
        for x in torch.randn(5, 2, 1, 3):
            results.append((fast(*ours, x), step(*theirs, x)))
        assert_same(ours, theirs)
    assert_same(*zip(*results, strict=True))
    with pytest.raises(opreg.InvalidArgumentError, match="update_slice"):
        fast(*ours, x)


def test_a_write_reaches_an_input_that_shares_memory_unannounced(lenient):
    def function(x, y):
        x.add_(1)
        return y * 2

    fast = compiled(function)
    fast(torch.zeros(3), torch.zeros(3))
    x = torch.zeros(3)
    assert fast(x, x.detach()).tolist() == [2, 2, 2]


def test_autograd_learns_of_a_write():
    x = torch.ones(3)
    with torch.enable_grad():
        product = x * torch.ones(3, requires_grad=True)
    compiled(lambda x: x.mul_(2))(x)
    with pytest.raises(RuntimeError, match="inplace"):
        product.backward(x)


def test_logging_and_stochastic_depth_cut_nothing():
    def function(x, weight):
        y = F.conv2d(x, weight)
        torch._C._log_api_usage_once("stochastic_depth")
        with torch.no_grad():
            return y.relu()

    trace = check(compiled(function), function, *torch.ones(2, 1, 1, 1, 1))
    assert (ops_in(trace), len(trace.reads)) == ({"fused_conv2d": 1}, 1)
