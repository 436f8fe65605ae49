"""The tools on a loaded model: they see it as it really runs, and name its layers."""

import time

import numpy as np
import pytest
from small_models import classifier
from toy_device import add_toy_backend

import opreg
from opreg.devices import Event
from opreg.tools.profiling import measuring
from opreg.tools.profiling.peaks import Peak
from opreg.tools.profiling.picture import Box, lanes

X = np.random.default_rng(0).standard_normal((2, 8, 6, 6), np.float32)


@pytest.fixture(autouse=True)
def quick_profiles(monkeypatch):
    monkeypatch.setattr(measuring, "measure_peak", lambda *_: Peak(1e9, 1e8))
    monkeypatch.setattr(measuring, "_MOST_RUNS", 3)


@pytest.fixture
def path(tmp_path):
    return classifier(tmp_path / "model.onnx")


def test_a_profile_times_the_bound_launches_by_layer(registry, path):
    calls = []

    @registry.register_kernel("linear", "cpu", dtypes=["f"], priority=9, prepares=True)
    def slow(ctx, x, weight, bias):
        def run(ctx, x, weight, bias):
            calls.append("plain")
            return np.add(x @ weight, bias, out=ctx.output())

        def for_replay(ctx, scratch, x, weight, bias):
            out = ctx.output()
            return lambda: (calls.append("bound"), np.add(x @ weight, bias, out), time.sleep(0.05))

        run.for_replay = for_replay
        return run

    model = registry.load(path, backend="cpu")
    before = model(X)[0].numpy()
    profile = registry.profile(model, X)
    assert calls[-4:] == ["bound"] * 4
    slowest, *others = [row for row in profile.rows("layer") if row.kind == "kernel"]
    assert (slowest.layer, slowest.time >= 0.05) == ("head", True)
    assert {row.layer for row in others} == {"stem, stem_relu", "branch, join", "scores"}
    assert sum(row.time for row in profile.rows("layer")) == pytest.approx(profile.time)
    assert profile.steps[-1].time >= 0
    assert np.array_equal(model(X)[0], before)


def test_a_model_that_is_called_twice_has_both_calls_in_its_profile(path):
    model = opreg.load(path)
    once = opreg.profile(model, X).steps[:-1]
    twice = opreg.profile(lambda: (model(X), model(X))).steps[:-1]
    assert [step.kernel for step in twice] == [step.kernel for step in once] * 2
    assert all(step.time > 0 for step in twice)


@pytest.mark.parametrize("has_events", [False, True])
def test_a_device_graph_is_timed_by_its_events(registry, has_events, monkeypatch):
    toy = add_toy_backend(registry)

    class Queued(Event):
        def record(self):
            toy.queue(super().record)

    if has_events:
        monkeypatch.setattr(type(toy), "event", lambda self: Queued(self), raising=False)

    @registry.capture
    def model(x):
        return registry.dispatch("tanh", registry.dispatch("tanh", x))

    with registry.use("toy"):
        profile = registry.profile(model, X)
    assert [step.op for step in profile.steps[:-1]] == ["(transfer)", "tanh", "tanh"]
    assert all(step.time > 0 for step in profile.steps)
    assert toy.counts["graphs"] == (5 if has_events else 2)  # with the runs that are not profiled


def test_the_picture_joins_each_step_to_what_it_reads(path):
    (boxes,) = opreg.profile(opreg.load(path, backend="cpu"), X)._pictures
    kernels = {box.row.layer: at for at, box in enumerate(boxes) if box.row.kind == "kernel"}
    assert boxes[kernels["branch, join"]].fused == ("branch", "join")
    assert boxes[kernels["scores"]].sources == (kernels["head"],)
    assert [box.row.kind for box in boxes if not box.sources] == ["input"]


def test_no_edge_of_a_picture_runs_through_a_box(rng):
    sources = [tuple({*rng.integers(at, size=2)}) if at else () for at in range(60)]
    chosen = lanes([Box(None, "", (), each) for each in sources])
    for at, each in enumerate(sources):
        assert all(chosen[source] not in chosen[source + 1 : at] for source in each)


def test_coverage_offers_simpler_ops_and_asks_for_no_view(registry, path):
    add_toy_backend(registry)
    found = registry.coverage(registry.load(path, backend="cpu"), X, backend="toy")
    missing = {each.op: each for each in found.missing}
    assert missing.keys() == {"fused_conv2d", "conv2d", "matmul", "softmax"}
    assert missing["fused_conv2d"].layers == ["stem, stem_relu"]
    assert [*missing["fused_conv2d"].parts] == ["conv2d", "relu"]
    assert missing["softmax"].transferred == 2 * 2 * 5 * 4
    assert "def relu(ctx, x): ..." in str(found)


def test_coverage_sees_a_decomposition_that_fell_back(registry, rng):
    add_toy_backend(registry)
    registry.define_op(
        "my::chain",
        infer=lambda x: x,
        decompose=lambda call, x: call("relu", call("exp", x)),
    )(lambda x: np.exp(x))
    model = registry.capture(lambda x: registry.dispatch("my::chain", x))
    (missing,) = registry.coverage(model, X, backend="toy").missing
    assert (missing.op, missing.calls, [*missing.parts]) == ("my::chain", 1, ["exp", "relu"])


def test_compare_and_trace_name_the_layer(registry, tmp_path):
    registry.register_kernel("softmax", "cpu", priority=9)(lambda ctx, x, *, axis: x)
    model = registry.load(classifier(tmp_path / "model.onnx", "\x1b[2J"), backend="cpu")
    report = opreg.compare(model, X, backends=("reference", "cpu"))
    assert report.first_divergence.layer == "scores"
    with opreg.trace() as trace:
        model(X)
    assert trace.calls[-1].layer == "scores"
    assert all("\x1b" not in str(each) and r"\x1b[2J" in str(each) for each in (report, trace))
    with pytest.raises(opreg.InvalidArgumentError, match="another registry"):
        opreg.Registry().profile(model, X)


def test_tuning_pins_only_what_it_changes(registry, path):
    registry.register_kernel("softmax", "cpu", priority=9)(lambda ctx, x, *, axis: x)
    model = registry.load(path, backend="cpu")
    tuning = registry.tune(model, X)
    changed = [winner.op for winner in tuning.winners if winner.best is not winner.default]
    assert "softmax" in changed
    assert [rule["op"] for rule in tuning.overlay["rules"]] == changed
    with registry.options(**tuning.overlay):
        np.testing.assert_allclose(model(X)[0].numpy().sum(1), 1, 1e-5)
        assert "view" in str(model.explain(X))
