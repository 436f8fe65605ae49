"""`capture` must give what calling the function would, only sooner."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from toy_device import add_toy_backend

import opreg
from opreg import ops
from opreg.ops.sampling import values
from opreg.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error::opreg.CaptureWarning")


def block(filter, x, shift=1.0):
    y = ops.fused_conv2d(x, filter, paddings=1, activation="relu")
    z = ops.conv2d(ops.conv2d(y, filter, paddings=1), filter, paddings=1)
    return {"sum": ops.tanh(y + z) + shift, "rest": [y.to(layout="nChw8c"), "label"]}


@pytest.fixture
def model(rng):
    return partial(block, opreg.constant(values(rng, "f", 5, 5, 3, 3) / 7))


def assert_same(got, want):
    assert got["rest"][1] == "label"
    assert got["rest"][0].layout == "nChw8c"
    np.testing.assert_array_equal(got["sum"], want["sum"])
    np.testing.assert_array_equal(got["rest"][0], want["rest"][0])


@pytest.mark.parametrize("backend", ["auto", "cpu", "reference"])
def test_replays_match_and_never_overwrite_a_result(model, rng, backend):
    captured, batches = opreg.capture(model), values(rng, "f", 4, 2, 5, 6, 7)
    with opreg.use(backend):
        results = [captured(x) for x in batches]
        for got, x in zip(results, batches, strict=True):
            assert_same(got, model(x))


def test_records_once_per_signature():
    seen = []

    @opreg.capture
    def scaled(x, factor):
        seen.append((x.shape, x.dtype.name, factor))
        return x * factor

    for _ in range(3):
        assert scaled(np.ones(2, "f"), 2).numpy().tolist() == [2, 2]
        assert scaled(torch.ones(3), factor=3).numpy().tolist() == [3, 3, 3]
        assert scaled(np.ones(2, "i"), 2.5).numpy().tolist() == [2.5, 2.5]
    assert seen == [((2,), "float32", 2), ((3,), "float32", 3), ((2,), "int32", 2.5)]


def test_a_numpy_integer_is_part_of_the_signature():
    captured, x = opreg.capture(lambda x, n: ops.softmax(x, n) + n), np.ones((1, 4))
    assert [captured(x, n).numpy()[0, 0] for n in np.int64([0, 1, 0, 1])] == [1, 1.25] * 2


def test_buffers_are_reused_between_replays_and_layers(registry):
    addresses = []

    @registry.register_kernel("tanh", "cpu", priority=9)
    def noting(ctx, x):
        out, spare = ctx.output(), ctx.output()
        assert not np.shares_memory(out, spare)
        addresses.append(out.ctypes.data)
        return np.tanh(x, out=out)

    def chain(x):
        for _ in range(5):
            x = registry.dispatch("tanh", x)
        return x

    captured = registry.capture(chain)
    kept = [captured(np.ones(3, "f")) for _ in range(3)]
    assert addresses[5:9] == addresses[10:14] == addresses[5:7] * 2
    assert len({result.numpy().ctypes.data for result in kept}) == 3


def test_a_result_that_only_renames_a_buffer_is_not_overwritten():
    captured = opreg.capture(lambda x: ops.relu(x).to(layout="NHWC"))
    results = [captured(np.full((1, 3, 1, 1), value, "f")) for value in (1, 2, 3)]
    assert [result.numpy().max() for result in results] == [1, 2, 3]


def test_threads_replay_at_once(model, rng):
    captured, batches = opreg.capture(model), values(rng, "f", 32, 1, 5, 20, 20)
    with ThreadPoolExecutor(4) as pool:
        for got, x in zip(pool.map(captured, batches), batches, strict=True):
            assert_same(got, model(x))


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, opreg.tensor])
def test_an_array_that_is_closed_over_is_read_anew(wrap):
    memory = np.ones((2, 2), "f")
    weight = wrap(memory)
    captured = opreg.capture(lambda x: ops.linear(x, weight, backend="cpu"))
    for value in (1, 2, 3):
        memory[:] = value
        assert captured(np.ones(2, "f")).numpy().tolist() == [2 * value] * 2


def test_views_and_rebound_variables_are_not_stale():
    weights = {"w": np.eye(2, dtype="f")}
    bias = opreg.constant(np.zeros(2, "f"))
    captured = opreg.capture(lambda x: ops.linear(x, weights["w"].T[::-1], bias))
    x, old = np.float32([1, 2]), [weights["w"], bias]
    assert [captured(x).numpy().tolist() for _ in old] == [[2, 1]] * 2
    weights["w"][0, 1] = 10
    assert captured(x).numpy().tolist() == [12, 1]
    weights["w"] = np.zeros((2, 2), "f")
    assert captured(x).numpy().tolist() == [0, 0]
    bias = opreg.constant(np.ones(2, "f"))
    assert captured(x).numpy().tolist() == [1, 1]


def test_weights_replaced_deep_in_objects_are_not_stale():
    table = np.float32([[1], [2], [3]])
    layers = [SimpleNamespace(weights=[table[0]])]
    captured = opreg.capture(lambda x: ops.multiply(x, layers[0].weights[0]))
    assert [float(captured(np.float32(1))) for _ in range(2)] == [1, 1]
    layers[0].weights[0] = table[1]
    assert float(captured(np.float32(1))) == 2
    layers.insert(0, SimpleNamespace(weights=[table[2]]))
    assert float(captured(np.float32(1))) == 3


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: [ops.multiply(x, w[0])],
        lambda w, x: [ops.multiply(x, v := w + 0), v],
        lambda w, x: deque([ops.multiply(x, w)]),
    ],
)
def test_what_a_replay_would_get_wrong_is_not_replayed(function):
    weight = np.ones(1, "f")
    captured = opreg.capture(partial(function, weight))
    with pytest.warns(opreg.CaptureWarning):
        kept = captured(np.ones(1, "f"))
    weight[0] = 5
    assert (float(kept[0]), float(captured(np.float32([2]))[0])) == (1, 10)


def test_an_array_computed_outside_opreg_turns_replay_off():
    weight = np.ones(2, "f")
    captured = opreg.capture(lambda x: ops.add(x, weight * 2))
    with pytest.warns(opreg.CaptureWarning, match="makes an array"):
        captured(weight)
    weight[:] = 5
    assert captured(weight).numpy().tolist() == [15, 15]


def test_a_shape_that_depends_on_the_data_turns_replay_off(registry):
    positive = registry.define_op("positive")(lambda x: x[x > 0])
    captured = registry.capture(lambda x: registry.dispatch("relu", positive(x)))
    captured(np.float32([1, -1]))
    with pytest.warns(opreg.CaptureWarning, match="depends on the data"):
        assert captured(np.float32([1, 2])).numpy().tolist() == [1, 2]


@pytest.mark.parametrize("read", [bool, float, np.asarray, repr, opreg.constant, torch.from_dlpack])
def test_reading_values_is_an_error(read):
    with pytest.raises(opreg.CaptureError, match="reads the values"):
        opreg.capture(lambda x: read(ops.relu(x)))(np.ones(1, "f"))


def test_registration_and_use_take_effect(registry):
    captured, x = registry.capture(partial(registry.dispatch, "relu")), np.ones(1, "f")
    assert float(captured(x)) == float(captured(x)) == 1
    registry.register_kernel("relu", "cpu", priority=9)(lambda ctx, x: x + 1)
    assert float(captured(x)) == float(captured(x)) == 2
    with registry.use("reference"):
        assert float(captured(x)) == 1


def test_replays_are_traced_and_checked(model):
    captured, x = opreg.capture(model), np.ones((1, 5, 3, 3), "f")
    with opreg.trace() as recorded:
        captured(x)
    with opreg.trace() as replayed:
        captured(x)
    assert [c.op for c in replayed.calls] == [c.op for c in recorded.calls] != []
    with opreg.options(check_nan_inf=True):
        captured(x)
        with pytest.raises(opreg.NonFiniteError):
            captured(x * np.nan)


def test_nested_captures_decompositions_and_channels_last(registry, rng):
    registry.register_kernel("relu", "cpu", priority=9)(lambda ctx, x: np.maximum(x, 0))
    filter, bias = values(rng, "f", 3, 3, 1, 1), values(rng, "f", 3)

    def layer(x):
        attrs = {"activation": "relu", "data_format": "NHWC"}
        return registry.dispatch("fused_conv2d", x, filter, bias, x, **attrs)

    inner = registry.capture(layer)
    outer = registry.capture(lambda x: inner(inner(x)))
    for x in values(rng, "f", 3, 2, 4, 5, 3):
        filter *= 2
        assert_close(outer(x), layer(layer(x)))


def test_a_device_replays_graphs_around_what_it_cannot_record(registry, rng):
    toy, shift = add_toy_backend(registry), values(rng, "f", 7)
    call = partial(registry.dispatch, backend="toy")

    def function(x):
        y = call("tanh", call("add", x, 0.5))
        return call("add", call("add", call("relu", y), shift), y)

    captured, inputs = registry.capture(function), values(rng, "f", 4, 7)
    with registry.options(fallback="allow"):
        results = [captured(x) for x in inputs[:2]]
        toy.counts.clear()
        results += [captured(x) for x in inputs[2:]]
    assert toy.counts["launches"] == 0
    assert toy.counts["graphs"] == 2 * 2  # one on each side of the fallback
    for got, x in zip(results, inputs, strict=True):
        assert_close(got, np.maximum(np.tanh(x + 0.5), 0) + shift + np.tanh(x + 0.5))


def test_a_kernels_shortcut_serves_only_while_its_input_stays_in_place(registry):
    taken, passes_over_its_buffer = [], [False]

    @registry.register_kernel("relu", "cpu", dtypes=["float64"], priority=1)
    def producer(ctx, x):
        return np.maximum(x, 0, out=None if passes_over_its_buffer[0] else ctx.output())

    class Tanh:
        def __call__(self, ctx, x):
            return np.tanh(x, out=ctx.output())

        def for_replay(self, ctx, scratch, x):
            out, spare = ctx.output(), scratch(x.nbytes).view(x.dtype)
            return lambda: taken.append(np.copyto(out, np.tanh(x, out=spare)))

    @registry.register_kernel("tanh", "cpu", dtypes=["float64"], priority=1, prepares=True)
    def consumer(ctx, x):
        return Tanh()

    run = registry.dispatch
    captured = registry.capture(lambda x: run("relu", run("tanh", run("relu", x))))
    for turn in range(6):
        passes_over_its_buffer[0] = turn == 4
        x = np.arange(3.0) + turn
        np.testing.assert_array_equal(captured(x), np.tanh(x))
    assert len(taken) == 3
