"""`profile` accounts for all of a model's time, and counts its work rightly."""

import sys
from base64 import b64decode
from functools import partial
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode
from toy_device import add_toy_backend

import opreg
from opreg import ops
from opreg.tools.profiling import measuring
from opreg.tools.profiling.peaks import Peak, measure_peak


@pytest.fixture(autouse=True)
def known_peaks(monkeypatch):
    monkeypatch.setattr(measuring, "measure_peak", lambda *_: Peak(1e9, 1e8))
    monkeypatch.setattr(measuring, "_MOST_RUNS", 2)


def ones(*shape):
    return np.ones(shape, "f")


def test_the_rows_add_up_with_transfers_apart():
    def model(x, *, repeats):
        for _ in range(repeats):
            x = ops.relu(x, backend="xpu")
        return ops.matmul(x.to("cpu"), ones(8, 4), backend="cpu")

    profile = opreg.profile(model, ones(2, 8), repeats=3)
    assert [step.op for step in profile.steps] == [
        *["(transfer)", "relu", "relu", "relu", "(transfer)", "matmul", "(outside kernels)"]
    ]
    assert all(step.time > 0 for step in profile.steps)
    for by in ("op", "kernel", "call"):
        assert sum(row.time for row in profile.rows(by)) == pytest.approx(profile.time)
    rows = {row.op: row for row in profile.rows("op")}
    assert (rows["relu"].calls, rows["relu"].backend, rows["relu"].bytes) == (3, "xpu", 3 * 128)
    assert (rows["(transfer)"].bytes, rows["(transfer)"].least_time) == (128, 0)
    assert rows["matmul"].least_time == pytest.approx((16 + 32 + 8) * 4 / 1e8)
    assert "cpu -> xpu" in str(profile)
    with pytest.raises(opreg.InvalidArgumentError, match="did you mean 'kernel'"):
        profile.table("kernels")


def test_time_within_a_kernel_is_counted_once(registry):
    @registry.register_kernel("tanh", "cpu", priority=9)
    def nested(ctx, x):
        return ops.matmul(x, x).numpy()

    profile = registry.profile(registry.dispatch, "tanh", ones(500, 500))
    assert [step.op for step in profile.steps[:2]] == ["matmul", "tanh"]
    assert all(step.time > 0 for step in profile.steps)


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes", "attrs"),
    [
        (ops.conv2d, functional.conv2d, [(2, 6, 9, 8), (4, 3, 3, 2)], {"groups": 2}),
        (ops.conv2d_transpose, functional.conv_transpose2d, [(2, 6, 5, 4), (6, 3, 3, 2)], {}),
        (ops.matmul, torch.matmul, [(3, 4, 5), (5, 6)], {}),
        (
            lambda x, y: ops.matmul(x, y, transpose_x=True),
            lambda x, y: x.mT @ y,
            [(5, 4), (5, 6)],
            {},
        ),
        (
            ops.attention,
            lambda q, k, v: (q @ k.mT) @ v,
            [(2, 3, 4, 8), (2, 3, 7, 8), (2, 3, 7, 5)],
            {},
        ),
    ],
)
def test_flops_are_those_that_torch_counts(ours, theirs, shapes, attrs):
    with FlopCounterMode(display=False) as counter:
        theirs(*map(torch.ones, shapes), **attrs)
    with opreg.use("reference"):
        profile = opreg.profile(ours, *(ones(*shape) for shape in shapes), **attrs)
    assert sum(step.flops for step in profile.steps) == counter.get_total_flops()


def test_a_peak_is_unknown_without_the_kernel_that_tells(registry):
    class Bare(opreg.Backend):
        def device(self, options, index=None):
            return registry.tensor([0.0], "xpu").device

    registry.register_backend(Bare, "bare")
    device = registry.dispatcher.scope().target("bare").device
    assert measure_peak(registry.dispatcher, "bare", device, "float32") == (0, 0)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [
            value for name, value in attrs if name in ("src", "href") and value[0] != "#"
        ]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_stands_alone_and_keeps_names_as_text(registry, tmp_path):
    name = r"<script>alert(1)</script> $\nope$ {{ 7 * 7 }}"
    registry.register_kernel("matmul", "cpu", name=name, priority=9)(lambda ctx, x, y, **_: x @ y)
    profile = registry.profile(registry.dispatch, "matmul", ones(4, 4), ones(4, 4))
    nothing = registry.profile(int)
    sweep = {n: registry.bench("matmul", ones(n, n), ones(n, n), kernel=name) for n in (2, 4)}
    profile.save(path := tmp_path / "report.html", nothing, sweeps={name: sweep})
    page = Page(path.read_text())
    assert "script" not in page.tags
    assert {f"{name} (cpu, PLAIN)", "Roofline", "Beside the baseline"} <= set(page.texts)
    assert len(page.sources) == 3
    for source in page.sources:
        svg = ElementTree.fromstring(b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        assert not any("script" in element.tag for element in svg.iter())
    assert "matmul" in profile.beside(nothing)
    nothing.save(path)
    assert "(outside kernels)" in Page(path.read_text()).texts


def test_a_report_names_the_library_that_it_lacks(monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "opreg.tools.profiling.report", raising=False)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(opreg.OpregError, match="needs jinja2"):
        opreg.profile(int).save(tmp_path / "report.html")


def test_runs_share_out_marks_that_would_slow_a_device_graph(registry, monkeypatch):
    """On a clock of the test's own, where `add` takes 3 ms, `tanh` 1 ms and a mark 0.5 ms."""
    toy, now = add_toy_backend(registry), [0.0]
    queue, costs = toy.queue, {np.add: 3e-3, np.tanh: 1e-3}

    def timed(function, *memories):
        function(*memories)
        now[0] += costs.get(function, 0)

    class Event(opreg.devices.Event):
        def note(self):
            self.moment, now[0] = now[0], now[0] + 5e-4

        def record(self):
            queue(self.note)

        def since(self, earlier):
            return self.moment - earlier.moment

    monkeypatch.setattr(toy, "queue", lambda function, *x: queue(partial(timed, function), *x))
    monkeypatch.setattr(type(toy), "event", lambda self: Event(self), raising=False)
    monkeypatch.setattr(measuring, "perf_counter", lambda: now[0])

    def chain(x):
        for _ in range(20):
            x = registry.dispatch("tanh", registry.dispatch("add", x, x))
        return x

    profile = registry.profile(registry.capture(chain), registry.tensor(ones(4), "toy"))
    assert profile.unprofiled_time == pytest.approx(80e-3)
    assert profile.time < 1.03 * profile.unprofiled_time
    times = [step.time for step in profile.steps[:-1]]
    assert times == pytest.approx([3e-3, 1e-3] * 20, abs=5.1e-4)
    assert sum(times) == pytest.approx(80e-3, rel=0.02)
