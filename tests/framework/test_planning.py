"""Planning: cheap, level in memory, and the same as the full search."""

import warnings

import numpy as np
import pytest

import opreg
from opreg.dispatching.dispatcher import MAX_PLANS
from opreg.testing import check_kernel


def test_a_preparing_kernel_may_decline_and_prepares_once(registry):
    prepared = []

    @registry.register_kernel("relu", "cpu", priority=1, prepares=True)
    def pairs(ctx, x):
        prepared.append(x.size)
        if x.size % 2:
            raise opreg.Declined("takes even sizes")
        return lambda ctx, x: x + 1

    assert [registry.dispatch("relu", np.ones(n)).numpy()[0] for n in (2, 3, 2, 3)] == [2, 1, 2, 1]
    assert prepared == [2, 3]
    assert registry.explain("relu", np.ones(3)).rejected[0].reason == "takes even sizes"


def test_a_stream_of_new_shapes_leaves_the_plans_in_use(registry):
    prepared = []
    same = registry.define_op("same")(lambda x: x)

    @registry.register_kernel("same", "cpu", prepares=True)
    def counted(ctx, x):
        prepared.append(x.size)
        return lambda ctx, x: x

    for size in (1, 1, *range(2, 2 * MAX_PLANS), 1):
        same(np.empty(size, bool), backend="cpu")
    assert prepared.count(1) == 1
    assert len(registry.dispatcher._new_plans) == MAX_PLANS


@pytest.mark.parametrize("seed", range(10))
def test_dispatch_runs_what_explain_chooses(registry, seed):
    rng, layouts = np.random.default_rng(seed), ["PLAIN", "NHWC", "nChw8c", "ELEMENTWISE"]
    registry.define_op("same", infer=lambda x: x)(lambda x: x)
    for at in range(8):
        registry.register_kernel(
            "same",
            "cpu",
            str(rng.choice(layouts)),
            name=f"k{at}",
            priority=int(rng.integers(2)),
            supports=lambda ctx, x, at=at: "declines" if (x.shape[1] + at) % 3 == 0 else None,
        )(lambda ctx, x: x)
    rules = [{"op": "same", "when": {"x": ["*", 2, "*", "*"]}, "kernel": f"k{rng.integers(8)}"}]
    with registry.options(rules=rules), opreg.trace() as trace:
        for channels in range(1, 5):
            x = opreg.tensor(np.ones((1, channels, 2, 2)), layout=str(rng.choice(layouts[:3])))
            registry.dispatch("same", x)
            assert trace.calls[-1].kernel == registry.explain("same", x).kernel.name


def test_the_first_rule_wins_among_thousands(registry):
    registry.define_op("same")(lambda x: x)
    for at in range(2000):
        registry.register_kernel("same", "cpu", name=f"k{at}")(lambda ctx, x: x)
    rules = [{"op": "same", "when": {"x": [at, 1]}, "kernel": f"k{at}"} for at in range(2000)]
    rules.insert(1000, {"op": "same", "when": {"x": ["*", 1]}, "kernel": "k0"})
    with registry.options(rules=rules), opreg.trace() as trace:
        for size in (7, 999, 1500):
            registry.dispatch("same", np.ones((size, 1)))
    assert [call.kernel for call in trace.calls] == ["k7", "k999", "k0"]


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        ("op: conv2", "did you mean 'conv2d'"),
        ("op: conv2d, when: {input: [1, 3, 8]}", "rank 4"),
        ("op: conv2d, when: {strides: 0}", "strides from 1"),
        ("op: conv2d, when: {strides: [1, 1, 1]}", "2 values"),
        ("op: conv2d, when: {filter: null}", "always has"),
        ("op: conv2d, when: {dtype: int8}", "is defined for"),
        ("op: conv2d, when: {data_format: NWHC}", "data_format"),
        ("op: pool2d, when: {pooling_type: average}", "one of"),
        ("op: relu, when: {device: tpu}", "unknown device"),
        ("op: relu, backend: cpu}, {op: relu, when: {x: [3]}", "takes all its calls"),
    ],
)
def test_a_rule_that_can_never_match_gets_a_warning(configure, rule, reason):
    with pytest.warns(opreg.ConfigWarning, match=f"user.yaml:1: .* never match: .*{reason}"):
        configure(f"rules: [{{{rule}, backend: cpu}}]")


@pytest.mark.parametrize(
    "rule",
    [
        "op: mylib::later",
        'op: conv2d, when: {input: ["*", 7, 9, 9], groups: 7, dilations: [40, "*"]}',
        "op: conv2d, when: {data_format: nhwc}",
        "op: softmax, when: {axis: 6, device: cpu}",
        "op: reshape, when: {shape: [7, 11, 13]}",
        "op: transpose, when: {perm: [6, 5, 4, 3, 2, 1, 0]}",
    ],
)
def test_a_rule_for_a_rare_call_gets_none(configure, registry, rule):
    with warnings.catch_warnings(action="error"):
        configure(f"rules: [{{{rule}, backend: cpu}}]")
        registry.dispatch("relu", 1.0)


def test_a_plain_call_takes_what_a_kernel_offers_for_it(registry):
    taken = []

    @registry.register_kernel("relu", "cpu", "NHWC", priority=9, prepares=True)
    def offering(ctx, x):
        taken.append((ctx.given[0].layout, ctx.inputs[0].layout))

        def run(ctx, x):
            taken.append("run")
            return np.maximum(x, 0)

        run.for_call = lambda x: taken.append("for_call") or np.maximum(x, 0)
        return run

    x = np.arange(-12.0, 12).reshape(1, 2, 3, 4)
    plain = registry.dispatch("relu", x, backend="cpu")
    with registry.trace():
        traced = registry.dispatch("relu", x, backend="cpu")
    assert taken == [("NCHW", "NHWC"), "for_call", "run"]
    for got in (plain, traced):
        np.testing.assert_array_equal(got.numpy(), np.maximum(x, 0), strict=True)


def test_the_checker_tries_what_a_kernel_offers_for_a_plain_call(registry):
    @registry.register_kernel("relu", "cpu", dtypes=["float32"], prepares=True)
    def offering(ctx, x):
        def run(ctx, x):
            return np.maximum(x, 0)

        run.for_call = lambda x: np.array(np.abs(x))
        return run

    with pytest.raises(AssertionError, match="through `for_call`"):
        check_kernel("relu", "cpu", "offering", registry=registry)
