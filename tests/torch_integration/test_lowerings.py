"""The table, fusion, and what must stay in torch."""

import random

import pytest
import torch
import torch.nn.functional as F
from compiling import check, compiled, left_in_torch, ops_in
from torch import nn

from benchmarks.torch_models import randomised

pytestmark = pytest.mark.usefixtures("inference", "lenient")


def run(function, *shapes, dynamic=None):
    fast = compiled(function, dynamic, backend="reference")
    return check(fast, function, *(torch.randn(shape) for shape in shapes))


@pytest.mark.parametrize("size", [(46, 46), (92, 92), (56, 84)])
def test_nearest_resizing_in_float64_copies_the_pixels_that_torch_copies(size):
    """Pixel 46 of 92 lies on the edge of pixel 14 of 28, and so does 23 of 46."""

    def enlarge(x):
        return F.interpolate(x.relu(), size)

    x = torch.arange(28 * 28, dtype=torch.float64).view(1, 1, 28, 28)
    trace = check(compiled(enlarge, backend="reference"), enlarge, x, share=0)
    assert size != (56, 84) or "nearest_interp" in ops_in(trace)


def mapped(x, w, b):
    return [
        F.conv2d(x, w, b, stride=(2, 1), padding=[1], dilation=(1, 2)),
        F.conv2d(x, w[..., :2], padding="same", dilation=(2, 3)),
        F.conv2d(x, w[:, :2], padding="valid", groups=2),
        F.conv_transpose2d(x, w, b, 2, 1, output_padding=(1, 0), dilation=(1, 2)),
        F.batch_norm(x, b, b * b, eps=0.1),
        F.linear(x, x.relu().flatten(0, 2)),
        x @ x.tanh().transpose(-1, 2) * 0.5,
        [f(x) for f in (F.relu6, F.silu, F.hardswish, F.hardsigmoid, F.gelu, torch.sigmoid)],
        [F.leaky_relu(x, 0.2), F.hardtanh(x, 0, 6), F.softmax(x, dim=1), x.softmax(-1)],
        [1 - x, x / 3, 2 / (x * x + 1), torch.sub(x, b.view(4, 1, 1)), x.mul(other=x)],
        [F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1, ceil_mode=True)],
        F.max_pool2d(x, (3, 2), 1, 1, return_indices=True),
        [F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, True, count_include_pad=False)],
        [F.adaptive_avg_pool2d(x, (3, None)), F.adaptive_max_pool2d(x, 4)],
        [x.mean((-1, -2)), torch.mean(x, [2, 3], keepdim=True)],
        [F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 11), mode="bilinear")],
        F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True),
        F.fold(F.unfold(x, (2, 3), 2, (1, 0), (1, 2)), x.shape[2:], (2, 3), 2, (1, 0), (1, 2)),
        x.relu().unsqueeze(-2).unsqueeze(0).squeeze(0).to(torch.float64).squeeze().tanh(),
        [torch.cat([x, x.relu()], 1), torch.concatenate((x, x), axis=-1)],
        F.dropout(x.relu().permute(0, 2, 3, 1).contiguous(), training=False).view(2, -1).double(),
    ]


@pytest.mark.filterwarnings("ignore:Using padding=.same.")
@pytest.mark.parametrize("dynamic", [False, True])
def test_each_entry_gives_what_torch_gives(dynamic):
    trace = run(mapped, (2, 4, 7, 9), (4, 4, 3, 3), (4,), dynamic=dynamic)
    assert not left_in_torch(trace)


def test_what_would_differ_stays_in_torch_with_its_reason():
    def function(x):
        return [
            F.avg_pool2d(x, 2, divisor_override=3),
            F.interpolate(x, scale_factor=1.3),
            x.view(torch.int32) + 2**40,
            F.dropout(x, 1.0),
            x.lgamma(),
        ]

    reasons = left_in_torch(run(function, (2, 4, 7, 9)))
    expected = {
        "avg_pool2d": "divisor_override",
        "interpolate": "no whole size",
        "add": "overflows int32",
        "dropout": "random",
        "lgamma": "no op is mapped",
    }
    for name, words in expected.items():
        assert words in reasons[name]


def test_writes_in_place_reach_every_alias():
    def function(x, y):
        x.relu_()  # the caller's
        a = y * 2
        row = a[0]
        a += 1  # seen through an earlier view
        b = y + 1
        flat = b.view(-1)
        doubled = flat * 2
        flat.mul_(3)  # seen through the base
        c = y - 1
        before = c * 5
        c.relu_()  # seen through its own name alone
        d = y / 2
        d.unsqueeze_(0)
        e = y.tanh()
        e[1] = 7
        return row, a, b, doubled, before, c + 1, d + 1, e.sigmoid()

    trace = run(function, (3, 4), (3, 4))
    assert left_in_torch(trace).keys() == {"truediv", "unsqueeze_", "add"}  # all of `d`


STATEMENTS = (
    *("{a} + {b}", "{a} * 0.5", "{a}.tanh()", "{a} @ {b} / 4", "{a}.cos()", "{a}.clone()"),
    *("{a}.relu_()", "{a}.add_({b} * 1)", "{a}.cos_()", "F.hardswish({a}, inplace=True)"),
    *("{a}.transpose(0, 1)", "{a}.reshape(-1).view(4, 4)", "{a}[:]", "{a}.detach()", "{a}.data"),
    *("{a}.contiguous()", "{a}.float()", "F.dropout({a}, training=False)"),
    *("{a}; {a}[0] = 2", "{a}; {a} -= 1", "torch.mul({b} + 1, 2, out={a})"),
)


@pytest.mark.parametrize("seed", range(66, 78))
def test_random_programs_of_views_and_writes(seed):
    pick, names, lines = random.Random(seed), ["x", "y"], ["def function(x, y):"]
    for index in range(14):
        statement = pick.choice(STATEMENTS).format(a=pick.choice(names[-3:]), b=pick.choice(names))
        names.append(f"v{index}")
        lines.append(f"    {names[-1]} = {statement}")
    lines.append(f"    results = {', '.join(pick.sample(names, 3))}")
    lines.append("    torch._dynamo.graph_break()")
    lines.append("    results[0].add_(1)")  # which shows what the results share
    lines.append("    return results")
    exec("\n".join(lines), namespace := {"torch": torch, "F": F})
    run(namespace["function"], (4, 4), (4, 4))


def test_results_alias_each_other_only_where_they_do_in_torch():
    def function(x):
        y = x.relu()
        return x.view(-1), y, y.view(-1), y.t().contiguous(), y.float()

    x = torch.ones(2, 3)
    flat, y, view, copy, same = compiled(function)(x)
    x += 1
    y += 5
    assert [tensor.flatten()[0] for tensor in (flat, view, copy, same)] == [2, 6, 1, 6]


def test_sizes_that_depend_on_the_data():
    def function(x):
        return x.relu().nonzero().float().tanh(), x.sigmoid()

    fast = torch.compile(function, backend="opreg", fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for _ in range(2):
            assert "data" in left_in_torch(check(fast, function, torch.randn(20)))["tanh"]


def test_a_dynamic_float_is_read_on_every_call():
    fast, x = compiled(lambda x, slope: F.leaky_relu(x, slope), dynamic=True), -torch.ones(3)
    assert [fast(x, slope)[0] for slope in (0.5, 0.25, 0.5)] == [-0.5, -0.25, -0.5]


def test_fusion_stops_where_it_would_change_a_result():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(9))
            self.norm, self.up = nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 4, 2, 2, groups=2)

        def forward(self, x):
            shared, twice, *ys = (conv(x) for conv in self.convs)
            return [
                [shared.relu(), shared],
                twice + twice,
                self.norm(ys[0].relu()),
                self.norm(ys[1] + x),
                ys[2].relu() + x,
                ys[3] + x + x,
                ys[4] + x[:1],
                F.leaky_relu(ys[5], 0.2),
                self.norm(self.norm(ys[6])),
                self.norm(self.up(x)).relu(),
            ]

    model = randomised(Model())
    trace = check(compiled(model, backend="reference"), model, torch.randn(2, 4, 5, 5))
    assert ops_in(trace)["relu"] == 2
    assert not ops_in(trace).keys() & {"add", "batch_norm", "leaky_relu"}


def test_a_foreach_call_does_not_overtake_the_ops_before_it():
    def function(x):
        doubled = x * 2
        torch._foreach_mul_([x], 2.0)
        return doubled

    assert ops_in(run(function, (3,))) == {"multiply": 1}


def test_statistics_that_the_graph_updates_are_not_frozen():
    class Adapting(nn.BatchNorm2d):
        def forward(self, x):
            F.batch_norm(x, self.running_mean, self.running_var, training=True, momentum=0.5)
            return super().forward(x)

    fast, eager = compiled(Adapting(4).eval(), freeze=True), Adapting(4).eval()
    for x in torch.randn(3, 2, 4, 3, 3) + 1:
        torch.testing.assert_close(fast(x), eager(x))


def test_a_forward_mode_tangent_survives():
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2))
        result = compiled(lambda x: (x * 2).relu())(dual)
        assert torch.autograd.forward_ad.unpack_dual(result).tangent.tolist() == [2, 2]


def test_scalars_keep_pythons_and_torchs_meaning():
    assert "add" in ops_in(run(lambda x: x + x.shape[0] // 0.2, (5, 2), dynamic=True))
    assert "add" in left_in_torch(run(lambda x: x.int() + 2**40, (3,)))
