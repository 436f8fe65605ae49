"""Whatever changes between two calls, the second gives the new result."""

import os
import signal
import types
from collections import deque
from functools import cache

import numpy as np
import pytest

import opreg
from opreg import ops


def weight(value):
    return opreg.constant(np.full(2, value, np.float32))


def in_a_module():
    module = types.ModuleType("weights")
    return lambda: module.w, lambda w: setattr(module, "w", w)


def in_a_class():
    class Weights:
        pass

    return lambda: Weights.w, lambda w: setattr(Weights, "w", w)


def behind_a_property():
    box = deque([None])

    class Base:
        @property
        def w(self):
            return self.fetch()

        def fetch(self):
            return box[0]

    layer = type("Layer", (Base,), {})()
    return lambda: layer.w, lambda w: box.__setitem__(0, w)


def shadowing_a_class_attribute():
    layer = type("Layer", (), {})()

    def store(w):
        setattr(layer if hasattr(layer, "w") else type(layer), "w", w)  # noqa: B010

    return lambda: layer.w, store


@pytest.mark.filterwarnings("error::opreg.CaptureWarning")
@pytest.mark.parametrize(
    "place", [in_a_module, in_a_class, behind_a_property, shadowing_a_class_attribute]
)
def test_capture_follows_a_constant_that_is_replaced(place, rng):
    fetch, store = place()
    captured = opreg.capture(lambda x: ops.add(x, fetch().to(dtype="f8")))
    for value in rng.integers(100, size=4):
        store(weight(value))
        assert [captured(np.zeros(2)).numpy()[0] for _ in range(3)] == [value] * 3


def test_capture_does_not_replay_a_constant_that_it_cannot_watch():
    ready = iter([weight(1), weight(2)])
    fetch = cache(ready.__next__)
    captured = opreg.capture(lambda x: ops.add(x, fetch()))
    with pytest.warns(opreg.CaptureWarning):
        captured(np.zeros(2))
    fetch.cache_clear()
    assert captured(np.zeros(2)).numpy()[0] == 2


def test_derived_forms_go_with_the_kernel_that_made_them(registry):
    x, settings = weight(1), types.SimpleNamespace()

    def relu(ctx, x):
        return ctx.derived("x", lambda x: x * settings.gain).copy()

    for settings.gain in (2, 3):
        registry.register_kernel("relu", "cpu", priority=1)(relu)
        assert registry.dispatch("relu", x).numpy()[0] == settings.gain


def test_derived_caches_whatever_a_lambda_makes_on_the_way(registry):
    @registry.register_kernel("relu", "cpu", priority=1)
    def relu(ctx, x):
        axes, part, matrix, options = [0], slice(None), np.eye(2, dtype="f"), {"copy": True}

        def shaped(x):
            return np.array(x.transpose(axes)[part], **options).reshape(ctx.inputs[0].shape)

        return ctx.derived("x", lambda x: shaped(x) @ matrix).copy()

    x = weight(1)
    with opreg.trace() as trace:
        assert [registry.dispatch("relu", x).numpy()[0] for _ in range(3)] == [1] * 3
    assert len(trace.transforms) == 1


@pytest.mark.parametrize("size", [2, 5000])
def test_derived_sees_another_input_change(registry, size):
    @registry.register_kernel("add", "cpu", priority=1)
    def add(ctx, x, y):
        return ctx.derived("x", lambda x: x + y).copy()

    x, y = opreg.constant(np.ones(size)), np.zeros(size)
    for y[:] in (1, 2):
        assert registry.dispatch("add", x, y).numpy()[0] == 1 + y[0]


def test_large_integer_attributes_get_plans_of_their_own(registry):
    last_digit = registry.define_op("last_digit")(lambda x, *, n: x + n % 10)
    assert [int(last_digit(0, n=2**53 + i)) for i in (0, 1)] == [2, 3]


def test_define_op_keeps_a_reference_given_with_the_function(registry):
    def negate(x):
        """Only a signature."""

    assert int(registry.define_op(negate, reference=np.negative)(1)) == -1


def test_ctrl_c_waits_for_a_backend_to_load(registry, configure, tmp_path, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` has it ignored
    (tmp_path / "slow_backend.py").write_text(
        f"import opreg, os\nos.kill({os.getpid()}, {int(signal.SIGINT)})\n"
        "class Slow(opreg.Backend): pass\n"
        "opreg.register_kernel('relu', 'slow')(lambda ctx, x: x + 1)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    configure("backends: {slow: {module: slow_backend}}")
    with pytest.raises(KeyboardInterrupt):
        registry.dispatch("relu", 1.0, backend="slow")
    assert float(registry.dispatch("relu", 1.0, backend="slow")) == 2
    opreg._default.dispatcher.catalog.forget("slow_backend")
