"""A graph gives what its calls would, at any size and with any pass on or off."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from toy_device import add_toy_backend

import opreg
from opreg import ops
from opreg.graph import fixed
from opreg.runtime.model import Model, Port
from opreg.runtime.runner import Runner
from opreg.testing import assert_close

PASSES = ("simplify", "patterns", "fold_constants", "fuse", "views", "layouts")


class Written:
    """A model whose graph is `function(call, *inputs)`."""

    def __init__(self, function, count=1):
        self.function, self.builds = function, 0
        self.inputs, self.outputs = [Port(f"x{at}") for at in range(count)], [Port("y")]

    def build(self, call, *inputs):
        self.builds += 1
        result = call.lower("all", self.function, *inputs)
        return result if isinstance(result, tuple) else (result,)


def model_of(function, count=1, registry=opreg._default, backend=None):
    return Model(registry.dispatcher, Written(function, count), backend)


def normal(rng, *shape):
    return rng.standard_normal(shape).astype("f")


def ops_run(model, *inputs):
    return [row.op for row in model.explain(*inputs).rows if row.kernel]


def heads(call, x):
    batch, length, width = x.sizes
    split = call("transpose", call("reshape", x, (batch, length, 2, width // 2)), (0, 2, 1, 3))
    return call("add", call("tanh", split), call.tensor(length, "float32"))


def test_a_hundred_sizes_build_one_graph(rng):
    model = model_of(heads)
    for length in range(1, 101):
        x = normal(rng, 1 + length % 3, length, 6)
        want = np.tanh(x.reshape(len(x), length, 2, 3).transpose(0, 2, 1, 3)) + length
        for _ in range(1 + 3 * (length % 10 == 0)):
            assert_close(model(x)[0], want.astype("f"))
    assert model.source.builds == 1


def test_a_decision_on_a_size_is_a_guard():
    model = model_of(lambda call, x: call("relu" if x.sizes[0] > 2 else "negative", x))
    for size in (1, 2, 3, 4, 1, 5):
        assert model(np.ones(size, "f"))[0].numpy().tolist() == [1 if size > 2 else -1] * size
    assert model.source.builds == 2


def test_a_reshape_that_changes_nothing_at_one_size_still_runs_at_another():
    model = model_of(lambda call, x: call("relu", call("reshape", x, (-1, 2))))
    assert [model(np.ones((3, size), "f"))[0].shape for size in (2, 4)] == [(3, 2), (6, 2)]


def test_data_may_decide_a_branch_or_a_size():
    def branching(call, x, flag):
        positives = call("nonzero", call("greater", x, 0))
        return call("relu" if call.decide(bool, flag) else "negative", x), call(
            "reshape", positives, (positives.sizes[0] * positives.sizes[1],)
        )

    model = model_of(branching, 2)
    for x, flag in [([1, -1], True)] * 3 + [([1, -1], False), ([1, 2], True), ([-1, 2], True)] * 2:
        x = np.float32(x)
        y, positives = model(x, np.array(flag))
        assert y.numpy().tolist() == (np.maximum(x, 0) if flag else -x).tolist()
        assert positives.numpy().tolist() == np.flatnonzero(x > 0).tolist()
    assert model.source.builds == 2


def test_an_attribute_may_be_data():
    model = model_of(lambda call, x, shape: call("reshape", x, shape), 2)
    for shape in [(2, 3)] * 3 + [(3, 2), (6, 1)]:
        assert model(np.ones(6, "f"), np.int64(shape))[0].shape == shape
    assert model.source.builds == 1


def test_results_share_memory_with_nothing():
    def aliasing(call, x):
        y = call("relu", x)
        return x, call("reshape", x, -1), y, y, call("transpose", y, (1, 0)), call.constant([1.0])

    model, x = model_of(aliasing), np.ones((2, 3), "f")
    arrays = [x] + [result._array for _ in range(4) for result in model(x)]
    assert not any(np.shares_memory(a, b) for at, a in enumerate(arrays) for b in arrays[:at])


def test_views_copy_nothing_and_show_in_a_trace(rng):
    model, x = model_of(heads), normal(rng, 2, 5, 6)
    with opreg.trace() as trace:
        model(x)
    assert [(c.op, c.kernel) for c in trace.calls[:2]] == [
        ("reshape", "view"),
        ("transpose", "view"),
    ]


def test_a_value_is_converted_once_for_all_its_readers(registry, rng):
    for name in ("first", "second"):
        registry.define_op(name, infer=lambda x: x)(lambda x: x)
        registry.register_kernel(name, "cpu", "NHWC")(lambda ctx, x: x + 1)
    model = model_of(lambda call, x: (call("first", x), call("second", x)), registry=registry)
    x = normal(rng, 2, 3, 4, 5)
    assert len(model.explain(x).transforms) == 1
    with registry.options(passes={"layouts": False}):
        assert len(model.explain(x).transforms) == 2


def test_graphs_of_one_model_share_their_folded_weights(rng):
    weight = opreg.constant(normal(rng, 80, 80))

    def scaled(call, x):
        fixed(x.sizes)
        return call("matmul", x, call("multiply", weight, 2.0))

    model = model_of(scaled)
    first, second = (model.explain(normal(rng, rows, 80)).graph for rows in (1, 2))
    assert first is not second
    assert [*map(id, first.constants.values())] == [*map(id, second.constants.values())]


def test_state_is_updated_in_place():
    def build(call, inputs):
        cache, token, at = (call.input(x, is_fixed=True) for x in inputs)
        filled = call("update_slice", cache, token, at)
        return call.graph([call("reduce_sum", filled)], {cache: filled})

    runner, cache = Runner(opreg._default.dispatcher, build), opreg.tensor(np.zeros(5, "f"))
    for at in range(5):
        (total,) = runner([cache, opreg.tensor(np.float32([at + 1])), opreg.tensor(np.int64(at))])
        assert float(total) == sum(range(at + 2))
    assert cache.numpy().tolist() == [1, 2, 3, 4, 5]


def test_a_constant_among_the_results_splits_no_device_graph(registry):
    def build(call, inputs):
        return call.graph([call("tanh", call.input(inputs[0])), call.constant(fixed)])

    add_toy_backend(registry)
    runner, x = Runner(registry.dispatcher, build, "toy"), registry.tensor(np.float32([1]), "toy")
    fixed = registry.constant(np.float32([7]), "toy")
    for _ in range(4):
        first, second = runner([x])
        assert_close(first, np.tanh(np.float32([1])))
        assert second.numpy().tolist() == [7]
        second._array.memory[:] = 0
    assert runner.replay([x])


def test_a_device_graph_follows_its_state_to_other_memory(registry):
    def build(call, inputs):
        total, step = (call.input(x, is_fixed=True) for x in inputs)
        new = call("add", total, step)
        return call.graph([call("tanh", new)], {total: new})

    toy, runner = add_toy_backend(registry), Runner(registry.dispatcher, build, "toy")
    step, *totals = (registry.tensor(np.float32([x]), "toy") for x in (0.125, 0, 1, 2))
    for start, total in enumerate(totals):
        for count in range(1, 5):
            assert_close(runner([total, step])[0], np.tanh(np.float32([start + count / 8])))
    assert [float(total.numpy()[0]) for total in totals] == [0.5, 1.5, 2.5]
    assert toy.counts["graphs"] == 10


def test_a_front_end_may_replay_a_device_graph_itself(registry):
    def build(call, inputs):
        total, step = (call.input(x, is_fixed=True) for x in inputs)
        new = call("add", total, step)
        return call.graph([call("tanh", new)], {total: new})

    add_toy_backend(registry)
    runner = Runner(registry.dispatcher, build, "toy")
    step, total, other = (registry.tensor(np.float32([x]), "toy") for x in (0.125, 0, 1))
    runner([total, step])
    assert runner.replay([total, step]) is None
    runner([total, step])
    replay = runner.replay([total, step])
    (inputs, (result,)), launch = replay.buffers(), replay.take()
    assert replay.take() is None  # as for a second thread
    inputs[1]._array.memory[:] = 0.5
    launch()
    replay.give_back()
    assert_close(result, np.tanh(np.float32([0.75])))
    runner([other, step])
    assert replay.take() is None
    assert runner.replay([total, step]) is None


def test_a_device_graphs_copy_of_an_input_is_reused_once_it_is_read(registry, rng):
    def chain(call, x, y):
        for _ in range(4):
            x = call("tanh", x)
        return call("add", x, y)

    toy, sizes = add_toy_backend(registry), []
    reserve = toy.reserve
    toy.reserve = lambda size: sizes.append(size) or reserve(size)
    model = model_of(chain, 2, registry=registry)
    with registry.use("toy"), registry.options(passes={"fuse": False}):
        for _ in range(4):
            x, y = normal(rng, 2, 256)
            (got,) = model(registry.tensor(x, "toy"), registry.tensor(y, "toy"))
            assert_close(got, np.tanh(np.tanh(np.tanh(np.tanh(x)))) + y)
    assert toy.counts["graphs"]
    assert sizes == [3 * x.nbytes]


def test_a_stream_of_new_shapes_evicts_none_that_returns(monkeypatch):
    monkeypatch.setattr("opreg.runtime.runner.MAX_SHAPES", 2)
    model = model_of(lambda call, x: call("relu", x))

    def kept_after(*sizes):
        for size in sizes:
            assert model(np.ones(size, "f"))[0].shape == (size,)
        return {spec.size for (spec,) in model._runner._state().schedules}

    assert kept_after(*range(2, 20)) == {2, 3}
    assert kept_after(19) == {3, 19}


def test_a_reduction_keeps_the_layout_of_its_input(rng):
    model = model_of(lambda call, x: call("reduce_sum", x, 2))
    images = opreg.tensor(x := normal(rng, 2, 3, 4, 5), layout="NHWC")
    with opreg.trace() as trace:
        assert_close(model(images)[0], x.sum(2))
    assert trace.calls[0].kernel == "linewise"


def test_threads_share_a_model_and_it_pickles(rng):
    model = pickle.loads(pickle.dumps(model_of(heads)))
    batches = [normal(rng, 2, 1 + at % 5, 6) for at in range(60)]
    with ThreadPoolExecutor(4) as pool:
        for (got,), x in zip(pool.map(model, batches), batches, strict=True):
            assert_close(got, model(x)[0])


def test_a_wrong_input_is_named():
    source = Written(lambda call, x: call("matmul", x, np.ones((3, 2), "f")))
    source.inputs = [Port("image", np.dtype("f"), ("batch", None))]
    model = Model(opreg._default.dispatcher, source)
    assert model(image=[[1, 2, 3]])[0].shape == (1, 2)
    with pytest.raises(ValueError, match=r"image: float32\[batch, \?\], got float64\[1, 3\]"):
        model(np.ones((1, 3)))
    with pytest.raises(TypeError, match="did you mean 'image'"):
        model(imag=np.ones((1, 3), "f"))
    with pytest.raises(ValueError, match=r"\[matmul\].*\(in all\)"):
        model(np.ones((1, 4), "f"))


def test_a_graph_prints_a_node_a_line():
    graph = model_of(lambda call, x: call("softmax", x, 0)).explain(np.ones(3, "f")).graph
    assert str(graph).splitlines() == [
        "graph(%0: float32[3]):",
        "  %1: float32[3] = softmax(%0, axis=0)  # all",
        "  return %1",
    ]


def test_a_chain_of_elementwise_ops_is_one_pass_when_optimised(rng):
    def chain(x, y):
        return ops.tanh(ops.relu(x * y + 1.5) - x)

    captured, (x, y) = opreg.capture(optimize=True)(chain), normal(rng, 2, 7, 9)
    assert [node.op.name for node in captured.explain(x, y).graph.nodes] == ["fused_elementwise"]
    assert_close(captured(x, y), chain(x, y))


def random_program(seed):
    """It draws the same ops each time, whatever the sizes and whoever `call` is."""

    def program(call, x):
        rng = np.random.default_rng(seed)
        values = [x]

        def weight(*shape):
            return opreg.constant(normal(rng, *shape) / 3)

        def pick():
            return values[max(rng.integers(len(values), size=2))]

        moves = [
            lambda x: call(rng.choice(["relu", "tanh", "gelu", "swish", "negative"]), x),
            lambda x: call(rng.choice(["add", "subtract", "multiply"]), x, pick()),
            lambda x: call(rng.choice(["add", "multiply"]), x, weight(6, 1, 1)),
            lambda x: call("multiply", x, call("tanh", weight(1))),
            lambda x: call("multiply", x, call("sigmoid", x)),
            lambda x: call("conv2d", x, weight(6, 6, 3, 3), paddings=1),
            lambda x: call("fused_conv2d", x, weight(6, 1, 3, 3), weight(6), paddings=1, groups=6),
            lambda x: call("conv2d", call("pad", x, (1, 0, 0, 1)), weight(6, 6, 2, 2)),
            lambda x: call(
                "batch_norm", x, weight(6), call("exp", weight(6)), weight(6), weight(6)
            ),
            lambda x: call("transpose", call("transpose", x, (0, 2, 3, 1)), (0, 3, 1, 2)),
            lambda x: call(
                "transpose",
                call("matmul", call("transpose", x, (0, 2, 3, 1)), weight(6, 6)),
                (0, 3, 1, 2),
            ),
            lambda x: call(
                "reshape",
                call("transpose", call("reshape", x, (2, 2, 3, -1, 4)), (0, 2, 1, 3, 4)),
                (2, 6, -1, 4),
            ),
            lambda x: call("multiply", x, call("reduce_mean", x, (2, 3), True)),
            lambda x: call("softmax", x, int(rng.integers(4))),
        ]
        for _ in range(12):
            values.append(moves[rng.integers(len(moves))](pick()))
        return values[-1], pick()

    return program


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_give_the_same_with_each_pass_on_and_off(seed, rng):
    program = random_program(seed)
    model = model_of(program)
    for off in [(), PASSES, (PASSES[seed % len(PASSES)],)]:
        with opreg.options(passes=dict.fromkeys(off, False)):
            for height in (3, 1, 3, 3):
                x = normal(rng, 2, 6, height, 4)
                with opreg.use("reference"):
                    wanted = program(opreg.dispatch, x)
                for got, want in zip(model(x), wanted, strict=True):
                    want = np.asarray(want)
                    np.testing.assert_allclose(got, want, 1e-4, 1e-4 * np.abs(want).max())


def test_sizes_that_are_picked_from_a_shape_and_joined_follow_each_call(rng):
    def regrouped(call, x):
        shape = call.tensor(x.sizes)
        last, rest = call("gather", shape, np.int64(-1)), call("slice", shape, 1, None, -1)
        doubled = call("multiply", call("reshape", last, 1), 2)
        picked = call("concat", [call("reshape", last, 1), np.array([1]), rest])
        return call("reshape", x, picked), call("concat", [picked, doubled])

    model = model_of(regrouped)
    for a, b, c in rng.integers(1, 6, (10, 3)):
        out, sizes = model(x := normal(rng, a, b, c))
        assert_close(out, x.reshape(c, 1, b, a))
        assert sizes.numpy().tolist() == [c, 1, b, a, 2 * c]
    assert model.source.builds == 1
