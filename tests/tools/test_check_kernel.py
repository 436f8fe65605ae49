"""`check_kernel` must catch the mistakes that kernel authors make."""

import itertools
import json
import textwrap
from contextlib import nullcontext

import numpy as np
import pytest

import opreg
from benchmarks.checking import model_ops, right, wrong
from opreg.testing import check_kernel


def check(registry, op, function, tolerances=None, effort="quick", **key):
    registry.register_kernel(op, "cpu", name="mine", **{"dtypes": ["float32"]} | key)(function)
    return check_kernel(op, "cpu", "mine", registry=registry, tolerances=tolerances, effort=effort)


def forgets_the_partial_block(ctx, x):
    out, whole = ctx.output(), ctx.inputs[0].shape[1] // 8
    out[:, :whole] = np.maximum(x[:, :whole], 0)
    return out


def dirties_the_spare_lanes(ctx, x):
    out = np.maximum(x, 0)
    out[:, -1, ..., ctx.inputs[0].shape[1] % 8 or 8 :] = 1
    return out


def writes_to_its_input(ctx, x):
    out = np.maximum(x, 0)
    x[...] = 0
    return out


def wrong_in_one_dtype(ctx, x):
    return np.maximum(x, 0).astype("f").astype(x.dtype)


CALLS = itertools.count()


def wobbles(ctx, x):
    return np.maximum(x, 0) * np.float32(1 + 2**-23 * (next(CALLS) % 3))


@pytest.mark.parametrize(
    ("function", "key", "message"),
    [
        (
            forgets_the_partial_block,
            {"layout": "nChw8c"},
            r"never written(.|\n)*x=float32\[1, 1, 1, 1, 8\]",
        ),
        (dirties_the_spare_lanes, {"layout": "nChw8c"}, "spare lanes"),
        (writes_to_its_input, {}, "wrote to its input x"),
        (wrong_in_one_dtype, {"dtypes": ["float32", "float64"]}, r"Sample\(float64"),
        (wobbles, {}, "different bits"),
        (lambda ctx, x: x.nope, {}, "raised AttributeError"),
        (lambda ctx, x: x, {"supports": lambda ctx, x: "is shy"}, "declined every sample: is shy"),
    ],
)
def test_a_faulty_relu_is_caught(registry, function, key, message):
    with pytest.raises(AssertionError, match=message):
        check(registry, "relu", function, **key)


def test_a_kernel_that_is_wrong_only_with_dilation_is_caught(registry):
    def swaps_dilations(ctx, input, filter, *, dilations, **attrs):
        out = ctx.output()
        shrunk = opreg.dispatch("conv2d", input, filter, **attrs, backend="reference").numpy()
        out[:] = shrunk[:, :, : out.shape[2], : out.shape[3]]
        return out

    with pytest.raises(AssertionError, match=r"dilations=\((2|1, 2)"):
        check(registry, "conv2d", swaps_dilations)


def test_tolerances_can_be_set(registry):
    def rough(ctx, x):
        return np.tanh(x.astype("e")).astype("f")

    with pytest.raises(AssertionError, match="values differ"):
        check(registry, "tanh", rough)
    with pytest.raises(AssertionError, match="values differ"):
        check_kernel(rough, registry=registry)
    assert check(registry, "tanh", rough, tolerances={np.float32: (2e-3, 1e-3)}, effort="thorough")


def test_an_op_without_samples_gets_inputs_of_one_shape(registry):
    registry.define_op("axpy")(lambda x, y, *, alpha=2.0: alpha * x + y)
    assert check(registry, "axpy", lambda ctx, x, y, alpha: y + alpha * x, layout="ELEMENTWISE") > 5
    registry.register_kernel("axpy", "cpu", name="lazy")(lambda ctx, x, y, alpha: x + y)
    with pytest.raises(AssertionError, match="lazy"):
        check_kernel("axpy", "cpu", registry=registry, effort="quick")


@pytest.mark.parametrize(("factor", "is_right"), [(3, True), (2, False)])
def test_a_gradient_must_be_the_derivative(registry, factor, is_right):
    registry.define_op("cube_grad")(lambda x, out_grad: factor * x**2 * out_grad)
    registry.define_op("cube", gradient="cube_grad")(lambda x: x**3)
    with nullcontext() if is_right else pytest.raises(AssertionError, match="gradient of x"):
        assert check(registry, "cube", lambda ctx, x: x * x * x) > 5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_residual", "values differ"),
        ("keeps_its_output", "overwrote the result of an earlier one"),
        ("keeps_the_first_constant", "called again with other values"),
        ("one_pass_variance", "values differ"),
        ("the_last_of_equals", "values differ"),
        ("five_nested_loops", "values differ"),
        ("no_mode", "mode='mean'"),
    ],
)
def test_a_thorough_check_catches_what_the_samples_miss(name, message):
    assert message in wrong.KERNELS[name].failure()


@pytest.mark.parametrize(
    "name", ["eight_bit_offsets", "ranks_integers_as_floats", "pads_by_at_most_16"]
)
def test_indices_large_integers_and_large_attributes_are_tried(name):
    assert "values differ" in model_ops.WRONG[name].failure()


def test_the_offsets_of_ragged_rows_stay_valid(registry):
    def samples():
        yield np.arange(9, dtype="f") - 3, np.array([0, 2, 3, 9])

    @registry.define_op("row_sums", samples=samples)
    def row_sums(x, offsets):
        return np.array([x[a:b].sum() for a, b in itertools.pairwise(offsets)])

    def reduce_at(ctx, x, offsets):  # wrong for an empty row, or values after the last
        return np.add.reduceat(x, offsets[:-1])

    assert check(registry, "row_sums", reduce_at, effort="thorough") > 20


def test_inputs_that_no_sample_broadcasts_are_not_broadcast(registry):
    def samples(rng, dtype):
        return [(rng.random((n, 3), dtype), rng.random(n, dtype)) for n in (4, 5)]

    registry.define_op("weighted", samples=samples)(lambda x, w: (x * w[:, None]).sum(0))
    assert check(registry, "weighted", lambda ctx, x, w: w @ x, effort="thorough") > 50


def test_a_quadratic_reference_is_spared_the_longest_calls(registry, monkeypatch):
    lengths = []
    monkeypatch.setattr("time.thread_time", lambda: sum(n * n for n in lengths) * 1e-8)

    @registry.define_op("pairwise", samples=lambda: [np.arange(5, dtype="f")])
    def pairwise(x):
        lengths.append(len(x))
        return -x

    assert check(registry, "pairwise", lambda ctx, x: -x, effort="thorough")
    assert 1000 < max(lengths) < 10_000


def test_a_built_in_op_is_checked_after_a_users_op_took_its_name(registry):
    registry.define_op("topk")(lambda x: x)
    assert check_kernel("opreg::topk", "cpu", dtypes=["f"], registry=registry, effort="quick")


def test_a_thorough_check_accepts_another_order_of_summation():
    assert right.KERNELS["a_long_float32_sum"].check() > 80


def test_a_failure_is_shrunk_to_code_that_fails(registry, monkeypatch):
    def short(ctx, x):
        return np.maximum(x, 0) + (x.ndim == 2 and len(x) > 40)

    with pytest.raises(AssertionError) as failure:
        check(registry, "relu", short, effort="thorough")
    code = textwrap.dedent(str(failure.value).split("\n\n")[2])
    monkeypatch.setattr(opreg, "dispatch", registry.dispatch)
    names = {"np": np, "opreg": opreg}
    with pytest.raises(AssertionError, match="41 of 41 values differ"):
        exec(code, names)
    assert names["inputs"][0].shape == (41, 1)


def test_the_result_is_a_number_that_says_what_was_left_out(registry):
    def last_axis(ctx, x, *, axis):
        return None if x.ndim == 1 else "takes vectors"

    checked = check(registry, "softmax", lambda ctx, x, axis: x / x, supports=last_axis)
    assert (checked + 1, f"{checked}", json.dumps(checked)) == (2, "1", "1")
    assert repr(checked) == f"1 calls passed; {checked.declined} declined; never varied: axis"
    assert checked.declined >= 6
    with pytest.raises(opreg.InvalidArgumentError, match="did you mean 'quick'"):
        check_kernel("relu", effort="quik")
