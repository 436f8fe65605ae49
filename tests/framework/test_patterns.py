"""Patterns, the users' and the built-in ones, against the ops that they replace."""

import numpy as np
import pytest
from framework.test_graph import model_of, normal, ops_run

import opreg
from opreg.testing import assert_close


def masked_softmax(call, x, mask, *, axis):
    return call("softmax", call("add", x, mask), axis=axis)


@pytest.fixture
def fusing(registry):
    @registry.define_op("mylib::masked_softmax", infer=lambda x, mask: x)
    def reference(x, mask):
        powers = np.exp(x + mask)
        return powers / powers.sum(-1, keepdims=True)

    def short_rows(x, mask, *, axis):
        return None if axis == x.ndim - 1 and x.shape[-1] < 8 else "is for short last axes"

    @registry.register_pattern(masked_softmax, supports=short_rows)
    def one_pass(call, x, mask, *, axis):
        return call("mylib::masked_softmax", x, mask)

    return registry


def test_a_users_pattern_follows_its_supports_from_size_to_size(fusing, rng):
    model = model_of(lambda call, x, m: masked_softmax(call, m, x, axis=-1), 2, fusing)
    for size in (3, 9, 5, 10):
        x, mask = normal(rng, 2, 4, size)
        assert (ops_run(model, x, mask) == ["mylib::masked_softmax"]) == (size < 8)
        assert_close(model(x, mask)[0], opreg.ops.softmax(x + mask))
    assert "one_pass declined all: is for short last axes" in str(model.explain(x, mask))
    assert model.source.builds == 2


def test_explain_says_why_a_pattern_did_not_apply(fusing, rng):
    def shared(call, x):
        return call("softmax", total := call("add", x, x)), total

    x = normal(rng, 3)
    assert "is also read elsewhere" in str(model_of(shared, 1, fusing).explain(x))
    other = model_of(lambda call, x: call("softmax", call("relu", x)), 1, fusing)
    assert "one_pass found nothing: all reads relu, not add" in str(other.explain(x))


def test_a_wrong_pattern_is_refused_where_it_is_written(registry):
    with pytest.raises(opreg.RegistrationError, match="did you mean 'softmax'"):
        registry.register_pattern(lambda call, x: call("sofmax", x))(lambda call, x: x)
    with pytest.raises(opreg.RegistrationError, match="to take x, mask, axis"):
        registry.register_pattern(masked_softmax)(lambda call, x: x)


def test_a_pattern_that_writes_what_it_finds_applies_once(registry):
    registry.register_pattern(lambda call, x: call("relu", x))(
        lambda call, x: call("relu", call("add", x, 1.0))
    )
    model = model_of(lambda call, x: call("relu", x), 1, registry)
    assert model(np.zeros(1, "f"))[0].numpy().tolist() == [1]


def gelu(call, x):
    gate = call("add", call("erf", call("divide", x, np.float32(2**0.5))), np.float32(1))
    return call("multiply", call("multiply", x, gate), np.float32(0.5))


def layer_norm(call, x, axis=-1):
    centred = call("subtract", x, call("reduce_mean", x, [axis], True))
    variance = call("reduce_mean", call("pow", centred, 2), [axis], True)
    out = call("divide", centred, call("sqrt", call("add", variance, 1e-5)))
    scale = np.linspace(1, 2, 8, dtype="f")
    return call("add", call("multiply", out, scale), -scale) if axis == -1 else out


def rms_norm(call, x):
    mean = call("reduce_mean", call("multiply", x, x), -1, True)
    return call("multiply", call("pow", call("add", mean, 1e-6), -0.5), x)


def attention(call, x, fill=None):
    key = call("multiply", call("transpose", x, (*range(x.ndim - 2), -1, -2)), 0.5)
    scores = call("divide", call("matmul", call("multiply", x, 0.3), key), 3.0)
    mask = np.tri(5, dtype=bool)
    scores = call("where", mask, scores, fill) if fill else call("add", scores, np.float32(mask))
    return call("matmul", call("softmax", scores, -1), x)


def flat_attention(call, x, softmax_is_flat):
    """As `torch.bmm` needs it, with two masks."""
    flat = call("reshape", x, (-1, 5, 8))
    scores = call("matmul", flat, call("divide", call("transpose", flat, (0, 2, 1)), 3.0))
    scores = call("where", np.tri(5, dtype=bool), call("reshape", scores, (2, 3, 5, 5)), -np.inf)
    steps = [("add", np.arange(15, dtype="f").reshape(3, 1, 5) % 4), ("reshape", (6, 5, 5))]
    steps.insert(1 + softmax_is_flat, ("softmax", -1))
    for op, argument in steps:
        scores = call(op, scores, argument)
    return call("matmul", scores, flat)


def swapped_while_flat(call, x, shape=(2, 3, 8, 5)):
    key = call("reshape", call("transpose", call("reshape", x, (-1, 5, 8)), (0, 2, 1)), shape)
    query = call("reshape", x, (*shape[:2], 5, 8))
    return call("matmul", call("softmax", call("matmul", query, key), -1), query)


def flat_dense(call, x):
    rows = call("matmul", call("reshape", x, (-1, 8)), normal(np.random.default_rng(0), 8, 8))
    return call("add", call("reshape", rows, (2, 3, 5, 8)), x)


def group_norm(call, x, shape=(2, 3, -1), scale=1):
    weights = np.full(3, scale, "f"), np.zeros(3, "f")
    return call("reshape", call("instance_norm", call("reshape", x, shape), *weights), (2, 3, 5, 8))


def grouped(call, x):
    spaced = call("reshape", x, (2, 3, 1, 5, 8))
    wide = [call("expand", call(op, spaced), (2, 3, 2, 5, 8)) for op in ("abs", "tanh")]
    key, value = (call("reshape", each, (2, 6, 5, 8)) for each in wide)
    return call("attention", call("concat", [x, x], 1), key, value)


def rotary(call, x, doubled=True, split=False, start=4):
    angles = call("slice", call("tanh", x), 0, 4, axes=-1)
    angles = call("concat", [angles, angles if doubled else call("abs", angles)], -1)
    lower, upper = call("slice", x, 0, 4, axes=-1), call("slice", x, start, start + 4, axes=-1)
    lower, upper = call("split", x, 2, -1) if split else (lower, upper)
    swapped = call("concat", [call("negative", upper), lower], -1)
    cos, sin = call("cos", angles), call("multiply", call("sin", angles), 0.5)
    return call("add", call("multiply", x, cos), call("multiply", sin, swapped))


def convolution(call, x, op="conv2d"):
    rng = np.random.default_rng(0)
    out = call(op, x, normal(rng, 3, 1, 3, 3), paddings=1, groups=3)
    out = call("add", call("multiply", out, normal(rng, 3, 1, 1)), np.float32(2))
    mean, scale, shift = normal(rng, 3, 3)
    return call("relu", call("add", call("batch_norm", out, mean, scale**2, scale, shift), x))


def dense(call, x):
    rng = np.random.default_rng(0)
    product = call("matmul", x, call("transpose", normal(rng, 8, 8), (1, 0)))
    return call("add", gelu(call, call("add", normal(rng, 8), product)), x)


def dense_on_a_matrix(call, x):
    product = call("linear", call("reshape", x, (-1, 8)), normal(np.random.default_rng(0), 8, 8))
    return call("add", call("reshape", product, (2, 3, 5, 8)), x)


def test_a_batch_norm_of_16_bits_is_fused_and_rounded_once(registry, rng):
    statistics = rng.uniform(90, 110, (4, 3)).astype(opreg.bfloat16)

    def program(call, x):
        return call("relu", call("batch_norm", x, *statistics))

    model, x = (
        model_of(program, 1, registry),
        (normal(rng, 2, 3, 5, 8) + 100).astype(statistics.dtype),
    )
    assert ops_run(model, x) == ["fused_elementwise"]
    with opreg.use("reference"):
        want = program(opreg.dispatch, x)
    assert_close(model(x)[0], want)


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (gelu, ["gelu"]),
        (layer_norm, ["layer_norm"]),
        (lambda call, x: layer_norm(call, x, 1), ["layer_norm"]),
        (rms_norm, ["rms_norm"]),
        (attention, ["attention"]),
        (lambda call, x: attention(call, x, -np.inf), ["attention"]),
        (
            lambda call, x: attention(call, call("reshape", x, (6, 5, 8))),
            ["multiply", "multiply", "attention"],
        ),
        (lambda call, x: flat_attention(call, x, True), ["divide", "attention"]),
        (lambda call, x: flat_attention(call, x, False), ["divide", "attention"]),
        (swapped_while_flat, ["attention"]),
        (lambda call, x: swapped_while_flat(call, x, (3, 2, 8, 5)), ["attention"]),
        (flat_dense, ["linear_with_epilogue"]),
        (group_norm, ["group_norm"]),
        (lambda call, x: group_norm(call, x, shape=(4, 3, -1)), ["instance_norm"]),
        (lambda call, x: group_norm(call, x, scale=2), ["instance_norm"]),
        (grouped, ["abs", "tanh", "concat", "attention"]),
        (convolution, ["fused_conv2d"]),
        (
            lambda call, x: convolution(call, x, "conv2d_transpose"),
            ["conv2d_transpose", "fused_elementwise"],
        ),
        (dense, ["linear_with_epilogue"]),
        (dense_on_a_matrix, ["linear_with_epilogue"]),
    ],
)
def test_built_in_patterns(registry, program, expected, rng):
    model, x = model_of(program, 1, registry), normal(rng, 2, 3, 5, 8)
    names = [node.op.name for node in model.explain(x).graph.nodes if not node.op.view]
    assert names == expected
    with opreg.use("reference"):
        np.testing.assert_allclose(model(x)[0], program(opreg.dispatch, x), 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("program", "op"),
    [(gelu, "erf"), (layer_norm, "sqrt"), (attention, "softmax"), (dense, "add"), (dense, "matmul")]
    + [(convolution, op) for op in ("conv2d", "batch_norm", "relu", "multiply")],
)
def test_no_rewrite_hides_a_users_kernel(registry, program, op, rng):
    reference = getattr(opreg.ops, op).op.reference
    registry.register_kernel(op, "cpu", priority=9, name="mine")(
        lambda ctx, *inputs, **attrs: reference(*inputs, **attrs)
    )
    model, x = model_of(program, 1, registry), normal(rng, 2, 3, 5, 8)
    with opreg.trace() as trace:
        (got,) = model(x)
    assert "mine" in [call.kernel for call in trace.calls]
    np.testing.assert_allclose(got, program(opreg.dispatch, x), 1e-4, 1e-5)


def test_a_kernel_for_some_sizes_is_not_hidden_by_a_graph_built_for_others(registry, rng):
    registry.register_kernel(
        "erf", "cpu", priority=9, name="mine", supports=lambda ctx, x: x.size > 3
    )(lambda ctx, x: opreg.ops.erf.op.reference(x))
    model = model_of(gelu, 1, registry)
    for size in (2, 5, 3, 6):
        kernels = [row.kernel.name for row in model.explain(normal(rng, size)).rows]
        assert ("mine" in kernels) == (size > 3)


@pytest.mark.parametrize(
    ("spelling", "is_rotary"),
    [({}, True), ({"split": True}, True), ({"doubled": False}, False), ({"start": 3}, False)],
)
def test_rotary_embedding_is_found_only_where_the_halves_pair_up(spelling, is_rotary, rng):
    model = model_of(lambda call, x: rotary(call, x, **spelling))
    for length in (5, 3, 7):
        x = normal(rng, 2, 3, length, 8)
        assert ("rotary_embedding" in ops_run(model, x)) == is_rotary
        np.testing.assert_allclose(model(x)[0], rotary(opreg.dispatch, x, **spelling), 1e-4, 1e-5)
    assert model.source.builds == 1


@pytest.mark.parametrize(
    ("mask", "causal"),
    [
        (np.tri(5, dtype=bool), True),
        (np.where(np.tri(5), 0, -np.inf).astype("f"), True),
        (np.ones(5, bool), False),
        (np.where(np.tri(5), 0, -9).astype("f"), None),
        (np.tri(5, k=1, dtype=bool), None),
    ],
)
def test_a_known_mask_becomes_an_attribute(mask, causal, rng):
    model, x = model_of(lambda call, x: call("attention", x, x, x, mask)), normal(rng, 2, 3, 5, 8)
    (node,) = model.explain(x).graph.nodes
    assert (node.attrs["causal"] if node.inputs[3] is None else None) is causal
    assert_close(model(x)[0], opreg.ops.attention(x, x, x, mask, backend="reference"))


def test_a_pattern_across_a_reshape_serves_every_size(rng):
    def program(call, x):
        rows = call("linear", call("reshape", x, (-1, 8)), np.tri(8, dtype="f"))
        return call("relu", call("reshape", rows, (-1, 5, 8)))

    model = model_of(program)
    for batch in (2, 3, 1):
        x = normal(rng, batch, 5, 8)
        assert "relu" not in ops_run(model, x)
        assert_close(model(x)[0], program(opreg.dispatch, x))
    assert model.source.builds == 1


def heads_of(call, x, count):
    return call("transpose", call("reshape", x, (*x.sizes[:2], count, 4)), (0, 2, 1, 3))


def of_three_products(call, x):
    rng = np.random.default_rng(0)
    parts = [
        heads_of(call, call("linear", x, normal(rng, 24, 4 * count), bias), count)
        for count, bias in ((4, normal(rng, 16)), (2, None), (2, normal(rng, 8)))
    ]
    return call("attention", *parts, causal=True)


def of_columns(call, x, order=(0, 1, 2)):
    columns = call("split", x, 3, -1)
    return call("attention", *(heads_of(call, columns[at], 2) for at in order))


def of_thirds(call, x, is_sliced=False):
    batch, positions, _ = x.sizes
    stacked = call("transpose", call("reshape", x, (batch, positions, 3, 2, 4)), (2, 0, 3, 1, 4))
    slices = (call("slice", stacked, [at], [at + 1], [1], [0]) for at in range(3))
    thirds = slices if is_sliced else call("split", stacked, 3)
    query, *others = (call("reshape", x, (batch, 2, positions, 4)) for x in thirds)
    return call("attention", call("add", call("multiply", query, 0.5), 0.0), *others, scale=1)


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (of_three_products, ["linear", "packed_attention"]),
        (of_columns, ["packed_attention"]),
        (of_thirds, ["packed_attention"]),
        (lambda call, x: of_thirds(call, x, is_sliced=True), ["packed_attention"]),
        (lambda call, x: of_columns(call, x, (1, 0, 2)), ["split", "attention"]),
    ],
)
def test_attention_reads_its_inputs_where_one_product_left_them(program, expected, rng):
    model = model_of(program)
    for shape in ((2, 5, 24), (3, 19, 24)):
        x = normal(rng, *shape)
        assert [n.op.name for n in model.explain(x).graph.nodes if not n.op.view] == expected
        with opreg.options(passes={"patterns": False}):
            (want,) = model_of(program)(x)
        np.testing.assert_allclose(model(x)[0], want, 1e-4, 1e-5)
    assert model.source.builds == 1


@pytest.mark.parametrize("program", [of_three_products, of_columns])
def test_packing_hides_no_attention_of_the_users(registry, program, rng):
    registry.register_kernel("attention", "cpu", priority=9, name="mine")(
        lambda ctx, *inputs, **attrs: opreg.ops.attention.op.reference(*inputs, **attrs)
    )
    with opreg.trace() as trace:
        model_of(program, 1, registry)(normal(rng, 2, 5, 24))
    assert "mine" in [call.kernel for call in trace.calls]


@pytest.mark.parametrize(
    ("average", "is_whole"),
    [
        (lambda call, x: call("reduce_mean", x, (-2, -1), True), True),
        (lambda call, x: call("pool2d", x, 1, pooling_type="avg", adaptive=True), True),
        (lambda call, x: call("pool2d", x, 4, 4, pooling_type="avg"), False),
    ],
)
def test_squeeze_excite_is_found_for_a_users_kernel(registry, average, is_whole, rng):
    squeeze, excite, first, second = (
        normal(rng, *s) for s in ((2, 3, 1, 1), (3, 2, 1, 1), [2], [3])
    )

    def program(call, x):
        hidden = call("swish", call("fused_conv2d", average(call, x), squeeze, first))
        return call("multiply", call("sigmoid", call("fused_conv2d", hidden, excite, second)), x)

    model, x = model_of(program, 1, registry), normal(rng, 2, 3, 5, 7)
    assert "squeeze_excite" not in ops_run(model, x)
    reference = opreg.ops.squeeze_excite.op.reference
    registry.register_kernel("squeeze_excite", "cpu", priority=9)(
        lambda ctx, *inputs, **attrs: reference(*inputs, **attrs)
    )
    assert (ops_run(model, x) == ["squeeze_excite"]) == is_whole
    np.testing.assert_allclose(model(x)[0], program(opreg.dispatch, x), 1e-4, 1e-5)
