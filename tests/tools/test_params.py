"""A kernel's parameters are checked, searched and saved, and tuning carries over to other sizes."""

import time

import numpy as np
import pytest

import opreg
from opreg.testing import check_kernel


def register(registry, **params):
    @registry.register_kernel("relu", "cpu", dtypes=["f"], priority=9, params=params)
    def tiled(ctx, x):
        time.sleep(ctx.params.get("delay", 0))
        return np.maximum(x, ctx.params.get("floor", 0))


def names(registry):
    return [k.name for k in registry.kernels("relu", "cpu") if k.name.startswith("tiled")]


def test_each_combination_is_a_kernel_and_the_first_is_the_default(registry):
    register(registry, floor=(0, 5), order=["ij", "ji"])
    assert names(registry) == [
        *["tiled", "tiled[floor=0,order=ji]", "tiled[floor=5,order=ij]", "tiled[floor=5,order=ji]"]
    ]
    x = np.ones(1, "f")
    assert float(registry.dispatch("relu", x)) == 1
    assert float(registry.dispatch("relu", x, kernel="tiled")) == 1
    assert float(registry.dispatch("relu", x, kernel="tiled[floor=5,order=ij]")) == 5
    with pytest.raises(AssertionError, match=r"tiled\[floor=5,order=ij\]"):
        check_kernel("relu", "cpu", "tiled", registry=registry, effort="quick")
    register(registry, floor=range(2))
    assert names(registry) == ["tiled", "tiled[floor=1]"]


def test_supports_may_rule_out_a_combination(registry):
    @registry.register_kernel(
        "relu", "cpu", params={"floor": (0, 1)}, supports=lambda ctx, x: ctx.params["floor"] == 0
    )
    def floored(ctx, x):
        return np.maximum(x, ctx.params["floor"])

    assert check_kernel(floored, dtypes=["f"], registry=registry, effort="quick").declined


@pytest.mark.parametrize(
    "params",
    [{"a": ()}, {"a": 4}, {"a": "xy"}, {"a": (1, 1)}, {"a": range(10**12)}, {"a": [print]}, [1]],
)
def test_bad_parameters_are_refused(registry, params):
    with pytest.raises(opreg.RegistrationError, match="params"):
        registry.register_kernel("relu", "cpu", params=params)(lambda ctx, x: x)


def test_the_fastest_right_combination_is_saved_for_nearby_sizes(registry, tmp_path):
    @registry.register_backend
    class Chip(opreg.Backend):
        name = "chip"

    @registry.register_kernel("relu", "chip", params={"tile": (8, 16, 32)})
    def tiled(ctx, x):
        time.sleep({8: 0.004, 16: 0.001, 32: 0}[ctx.params["tile"]])
        return np.maximum(x, ctx.params["tile"] == 32, dtype=x.dtype)

    def chosen(*shape):
        return registry.explain("relu", np.ones(shape, "f")).kernel.name

    with registry.use("chip"):
        tuning = registry.tune(registry.dispatch, "relu", np.zeros((10, 3), "f"))
        with registry.options(**tuning.overlay):
            assert [chosen(10, 3), chosen(11, 3)] == ["tiled[tile=16]", "tiled"]
        tuning.widened(2).save(tmp_path / "tuned.yaml")
        registry.load_config(tmp_path / "tuned.yaml")
        assert {chosen(10, 3), chosen(5, 2), chosen(20, 6)} == {"tiled[tile=16]"}
        assert {chosen(4, 3), chosen(21, 3), chosen(10)} == {"tiled"}
    assert len(tuning.widened(1.01).overlay["rules"]) == 2  # none that could never match


@pytest.mark.parametrize(
    ("sizes", "matching"), [("2..4", [2, 3, 4]), ("..2", [1, 2]), ("4..", [4, 5])]
)
def test_a_rule_takes_a_range(registry, configure, sizes, matching):
    configure(f"rules:\n- op: relu\n  when: {{x: [{sizes}, 3]}}\n  backend: reference")
    backends = {n: registry.explain("relu", np.ones((n, 3))).kernel.backend for n in range(1, 6)}
    assert [n for n in backends if backends[n] == "reference"] == matching


@pytest.mark.parametrize("sizes", ["4..2", "..", "1...3", "-1..3"])
def test_a_bad_range_is_refused(registry, sizes):
    rule = {"op": "relu", "when": {"x": [sizes]}, "backend": "cpu"}
    with pytest.raises(opreg.ConfigError, match="a shape such as"), registry.options(rules=[rule]):
        registry.dispatch("relu", np.ones(3))
