"""`bench`, `tune` and `exhaustive_search`, on a clock that the test's own kernels move."""

import numpy as np
import pytest
import yaml

import opreg
from opreg.runtime.runner import Runner
from opreg.tools.tuning import timing

SMALL, LARGE = np.zeros((1, 8, 2, 2), "f"), np.zeros((1, 8, 9, 9), "f")


@pytest.fixture
def costs(registry, monkeypatch):
    """Gives the op `twice` kernels whose seconds per call are functions of the input's size."""
    now = [0.0]
    monkeypatch.setattr(timing, "perf_counter", lambda: now.__setitem__(0, now[0] + 1e-3) or now[0])
    registry.define_op("twice", infer=lambda x: x)(lambda x: 2 * x)

    def add(name, seconds, function=lambda x: x + x, **key):
        @registry.register_kernel("twice", "cpu", name=name, **key)
        def kernel(ctx, x):
            now[0] += seconds(x.size)
            return function(x)

    add("usual", lambda size: 1, priority=1)
    add("scaling", lambda size: size / 100, layout="nChw8c")
    add("cheat", lambda size: 0, lambda x: x * 3)  # right on zeros
    add("broken", lambda size: 0, lambda x: x.nope)
    return add


def kernel_for(registry, x):
    with opreg.trace() as trace:
        registry.dispatch("twice", x)
    return [call.kernel for call in trace.calls]


def test_bench_lists_every_kernel_with_its_problem(registry, costs):
    timings = {timing.kernel.name: timing for timing in registry.bench("twice", SMALL)}
    assert list(timings) == ["reference", "scaling", "usual", "cheat", "broken"]
    assert timings["scaling"].time == pytest.approx(0.32, 0.01)
    assert "values differ" in timings["cheat"].problem
    assert "AttributeError" in timings["broken"].problem


def test_bench_spans_backends_and_layouts():
    timings = opreg.bench("conv2d", LARGE, opreg.constant(np.ones((8, 8, 3, 3), "f")), paddings=1)
    assert {"cpu", "reference", "xpu"} <= {timing.kernel.backend for timing in timings}
    assert all(t.time > 0 and not t.problem for t in timings if t.kernel.backend != "xpu")
    assert "with conversions" in str(timings)


def test_tuning_picks_per_shape_and_a_wrong_kernel_never_wins(registry, costs, tmp_path):
    path = tmp_path / "tuned.yaml"
    tuning = registry.tune(
        lambda: [registry.dispatch("twice", x) for x in (SMALL, LARGE)], save=path
    )
    assert tuning.tuned_time < tuning.untuned_time
    assert kernel_for(registry, SMALL) == ["usual"]
    registry.load_config(path)
    assert kernel_for(registry, SMALL) + kernel_for(registry, LARGE) == ["scaling", "usual"]
    assert kernel_for(registry, SMALL.astype("d")) == ["usual"]
    assert [each.name for each in tmp_path.iterdir()] == ["tuned.yaml"]


def test_a_wrong_usual_kernel_loses_even_to_a_slower_one(registry, costs):
    costs("favourite", lambda size: 0, lambda x: x * 3, priority=5)
    (winner,) = registry.tune(lambda: registry.dispatch("twice", LARGE)).winners
    assert winner.best.kernel.name == "usual"


def test_a_winner_that_slows_the_whole_model_is_given_up(registry, costs):
    def model():
        if registry.dispatch("twice", SMALL).layout == "nChw8c":
            registry.dispatch("twice", LARGE)

    tuning = registry.tune(model)
    assert [winner.best.kernel.name for winner in tuning.winners] == ["usual"]


def test_the_reference_wins_if_no_kernel_is_right_even_for_an_op_that_is_particular(registry):
    factor = registry.define_op("factor")(lambda x: np.linalg.cholesky(x))
    registry.register_kernel("factor", "cpu")(lambda ctx, x: 2 * x)
    with registry.options(exhaustive_search=True):
        np.testing.assert_array_equal(factor(np.eye(4)), np.eye(4))


def test_tuning_a_call_to_an_accelerator_sends_no_other_call_there(registry):
    overlay = registry.tune(lambda: registry.dispatch("relu", SMALL, backend="xpu")).overlay
    with registry.options(**overlay):
        assert (len(overlay["rules"]), registry.dispatch("relu", SMALL).device) == (1, "cpu")


def test_exhaustive_search(registry, costs):
    with registry.options(exhaustive_search=True):
        assert kernel_for(registry, SMALL) + kernel_for(registry, LARGE) == ["scaling", "usual"]


def test_exhaustive_search_in_a_graph(registry, costs):
    def model(x):
        return registry.dispatch("twice", registry.dispatch("exp", registry.dispatch("relu", x)))

    captured = registry.capture(model, optimize=True)
    with registry.options(exhaustive_search=True):
        assert captured.explain(SMALL).rows[-1].kernel.name == "scaling"
        assert (captured(SMALL).numpy() == 2).all()


def test_a_graph_prepares_all_its_candidates_before_it_runs_one(registry, costs):
    events = []

    @registry.register_kernel("twice", "cpu", prepares=True)
    def prepared(ctx, x):
        events.append(x.size)
        return lambda ctx, x: events.append("ran") or x + x

    def build(call, inputs):
        return call.graph([call("twice", call.input(x.spec)) for x in inputs])

    with registry.options(exhaustive_search=True):
        Runner(registry.dispatcher, build)([opreg.tensor(SMALL), opreg.tensor(LARGE)])
    assert set(events[: events.index("ran")]) == {SMALL.size, LARGE.size}


def test_tuning_from_other_hardware_warns_and_is_ignored(registry, costs, configure):
    overlay = registry.tune(lambda: registry.dispatch("twice", SMALL)).overlay
    for hardware in ({"cpu": "an abacus"}, {"npu:3": "a prototype"}):
        with pytest.warns(opreg.ConfigWarning, match="user.yaml is ignored: it was tuned where"):
            configure(yaml.safe_dump(overlay | {"hardware": hardware}))
        assert kernel_for(registry, SMALL) == ["usual"]


def test_every_saved_rule_matches_its_own_call(registry, tmp_path):
    filter = opreg.constant(np.ones((8, 8, 3, 3), "f"))

    def model(x):
        y = registry.dispatch("fused_conv2d", x, filter, padding_algorithm="SAME")
        y = registry.dispatch("fused_conv2d", y, filter, None, y, paddings=1, activation="relu")
        y = registry.dispatch("pool2d", y, 2, data_format="NHWC")
        return registry.dispatch("cast", registry.dispatch("concat", [y, y]), "bfloat16")

    tuning = registry.tune(model, LARGE, save=tmp_path / "tuned.yaml")
    rules = yaml.safe_load((tmp_path / "tuned.yaml").read_text())["rules"]
    probes = [{"op": rule["op"], "when": rule["when"], "backend": "reference"} for rule in rules]
    with registry.options(rules=probes), opreg.trace() as trace:
        model(LARGE)
    assert [call.backend for call in trace.calls] == ["reference"] * 5
    registry.load_config(tmp_path / "tuned.yaml")
    with opreg.trace() as trace:
        model(LARGE)
    assert [call.kernel for call in trace.calls] == [w.best.kernel.name for w in tuning.winners]


def test_a_failed_save_keeps_the_old_file(registry, costs, tmp_path, monkeypatch):
    tuning, path = registry.tune(lambda: registry.dispatch("twice", SMALL)), tmp_path / "tuned.yaml"
    path.write_text("old")
    monkeypatch.setattr("os.fsync", lambda _: open(tmp_path / "full/disk").close())
    with pytest.raises(OSError, match=r"tuned\.yaml"):
        tuning.save(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
