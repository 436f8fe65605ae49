"""Models of several nodes: sizes, branches, loops, functions, and users' lowerings."""

import re
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from onnx_models import assert_same, check, normal, one_node, parsed

import opreg
from opreg.onnx import Backend, register_lowering, source, supported_ops, table


@pytest.fixture
def builds(monkeypatch):
    """Has an entry for each graph that is built."""
    built, build = [], source.OnnxSource.build
    monkeypatch.setattr(source.OnnxSource, "build", lambda *args: built.append(1) or build(*args))
    return built


def test_a_hundred_sizes_build_one_graph(builds):
    text = """g (float[b, n, 8] x) => (y)
    <int64[2] heads = {2, -1}, int64 zero = {0}, int64 one = {1}> {
        shape = Shape(x)
        front = Shape<end = 2>(x)
        wanted = Concat<axis = 0>(front, heads)
        parts = Reshape(x, wanted)
        length = Gather(shape, one)
        places = Range(zero, length, one)
        moved = Transpose<perm = [0, 2, 3, 1]>(parts)
        offsets = CastLike(places, x)
        y = Add(moved, offsets)
    }"""
    check(parsed(text), *({"x": normal(1 + n % 3, n, 8)} for n in range(1, 101)))
    assert len(builds) == 1


def test_a_branch_follows_the_data_of_each_call(builds, backend):
    text = """g (float[3] x) => (y) <float zero = {0}> {
        total = ReduceSum<keepdims = 0>(x)
        positive = Greater(total, zero)
        y = If(positive)<
            then_branch = t () => (a) { a = Concat<axis = 0>(x, x) },
            else_branch = e () => (b) { b = Mul(x, total) }
        >
    }"""
    calls = [{"x": np.float32([1, 2, 3]) * k} for k in (1, 2, 3, -1, 4, -2, -3)]
    check(parsed(text), *calls, backend=backend)
    assert len(builds) == 2


def test_a_loop_ends_by_its_count_or_its_data():
    text = """g (float x, int64 most) => (y, all) <float limit = {20}> {
        small = Less(x, limit)
        y, all = Loop(most, small, x)
        <body = b (int64 i, bool c, float s) => (bool d, float t, float u) {
            t = Add(s, s)
            d = Less(t, limit)
            u = Cast<to = 1>(i)
        }>
    }"""
    pairs = (1, 9), (1, 2), (7, 9), (30, 9), (1, 0), (1.1, 9)
    check(parsed(text), *({"x": np.array(x, "f"), "most": np.array(n)} for x, n in pairs))


def test_a_scan_takes_its_axes_and_directions():
    text = """g (float[2] s, float[2, n] x) => (y, all) {
        y, all = Scan(s, x)<
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[2] a, float[2] item) => (float[2] c, float[2] d)
            { c = Sub(item, a) d = Abs(c) }
        >
    }"""
    check(parsed(text), *({"s": normal(2), "x": normal(2, n)} for n in (3, 1)))


def test_functions_pass_on_attributes_and_have_their_own_names():
    text = """g (float[4] x) => (y) { a = my.Twice<slope = 0.5>(x) y = my.Leak(a) }
    <domain: "my", opset_import: ["my": 1]>
    Twice <slope> (y) => (x) { a = my.Leak<s: float = @slope>(y) x = my.Leak<s: float = @slope>(a) }
    <domain: "my", opset_import: ["": 18]>
    Leak <s: float = 3.0> (a) => (x) { x = LeakyRelu<alpha: float = @s>(a) }"""
    assert_same(
        Backend.run_model(parsed(text), [np.float32([-4, -1, 0, 2])]),
        [np.float32([-3, -0.75, 0, 2])],
    )


def test_a_users_lowering_adds_an_op_or_declines_to_its_function(monkeypatch):
    monkeypatch.setattr(table.table, "_entries", dict(table.table._entries))

    @register_lowering("Scale", domain="my")
    def scale(call, x, *, factor):
        if x.ndim > 1:
            raise opreg.Declined("only for vectors")
        return call("multiply", x, factor)

    text = """g (x) => (y) { y = my.Scale<factor = 3.0>(x) }
    <domain: "my"> Scale <factor> (a) => (b) { b = Neg(a) }"""
    model, x = Backend.prepare(parsed(text)), normal(2, 3)
    assert "my::Scale" in supported_ops()
    assert_same([*model.run(x[0]), *model.run(x)], [3 * x[0], -x])


def test_random_numbers_are_new_for_each_node_and_call_unless_seeded(backend):
    text = """g (float[n] x) => (a, b, c, d) {
        a = RandomNormalLike<mean = 1.0, scale = 2.0>(x)
        b = RandomNormalLike<mean = 1.0, scale = 2.0>(x)
        c = RandomUniform<shape = [20000], low = 2.0, high = 5.0>()
        d = RandomUniformLike<seed = 7.0>(x)
    }"""
    model = Backend.prepare(parsed(text), backend=backend)
    calls = np.array([model.run(np.zeros(20000, "f")) for _ in range(4)])
    a, _, c, _ = calls[0]
    moments = a.mean(), a.std(), np.mean(abs(a - 1) < 2), c.mean(), c.min(), c.max()
    np.testing.assert_allclose(moments, [1, 2, 0.683, 3.5, 2, 5], atol=0.1)
    np.testing.assert_allclose(np.corrcoef(calls[:, :3].reshape(12, -1)), np.eye(12), atol=0.05)
    assert (calls[:, 3] == calls[0, 3]).all()


def test_a_node_runs_alone():
    x = normal(2, 3)
    assert_same(Backend.run_node(helper.make_node("Sub", ["a", "b"], ["c"]), [x, x[0]]), [x - x[0]])


def test_zeros_that_are_padded_first_take_part_in_a_max_pool(backend):
    text = """g (float[1, 3, 4, 4] x) => (y) <int64[8] pads = {0, 0, 1, 2, 0, 0, 1, 0}> {
        padded = Pad(x, pads)
        y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(padded)
    }"""
    check(parsed(text), {"x": -1 - abs(normal(1, 3, 4, 4))}, backend=backend)


@pytest.mark.parametrize(
    ("auto_pad", "pads"), [("SAME_UPPER", [1, 3, 2, 3]), ("SAME_LOWER", [2, 3, 1, 3])]
)
def test_same_padding_allows_for_the_dilation(backend, auto_pad, pads):
    inputs = normal(1, 2, 8, 9), normal(3, 2, 2, 3)
    same, named = one_node("Conv", inputs, dilations=[3, 3], auto_pad=auto_pad)
    explicit = check(*one_node("Conv", inputs, dilations=[3, 3], pads=pads), backend=backend)
    assert_same(explicit(**named), Backend.run_model(same, named, backend=backend))


def test_a_batch_norm_is_not_folded_into_a_filter_that_others_share(backend):
    text = """g (float[2, 3, 5, 5] x) => (y, z, plain) {
        a = Conv(x, w, p) y = BatchNormalization(a, p, q, r, r)
        b = Conv(x, w, p) z = BatchNormalization(b, q, p, q, r)
        plain = Conv(x, w, p)
    }"""
    vectors = dict(zip("pqr", 1 + abs(normal(3, 4)), strict=True))
    check(parsed(text, w=normal(4, 3, 3, 3), **vectors), {"x": normal(2, 3, 5, 5)}, backend=backend)


def test_the_manual_lists_the_table():
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text()
    listed = page.partition("## Supported ops")[2].split("\n\n")[2]
    assert re.findall("`(.*?)`", listed) == opreg.onnx.supported_ops()
