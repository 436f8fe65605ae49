"""`out=`: results in the caller's own arrays."""

import numpy as np
import pytest
import torch

import opreg
from opreg import ops


@pytest.fixture
def x(rng):
    return rng.standard_normal((2, 17, 3, 5), np.float32)


def test_a_kernel_writes_straight_to_an_array_of_its_form(registry, x):
    @registry.register_kernel("relu", "cpu", priority=1)
    def relu(ctx, x):
        target = ctx.output()
        assert np.shares_memory(target, out)
        assert not np.shares_memory(ctx.output(), out)
        return np.maximum(x, 0, out=target)

    with opreg.trace() as trace:
        result = registry.dispatch("relu", x, out=(out := np.empty_like(x)))
    assert not trace.transforms
    assert np.shares_memory(result.numpy(), out)
    np.testing.assert_array_equal(out, x.clip(0))


@pytest.mark.parametrize("backend", ["reference", "cpu", "onednn", "xpu"])
@pytest.mark.parametrize("form", [{}, {"layout": "nChw8c"}, {"device": "xpu"}, {"dtype": "f8"}])
def test_out_keeps_its_form(backend, form, x):
    out = opreg.tensor(np.ones_like(x), **form)
    spec = out.spec
    assert ops.add(x, x, backend=backend, out=out) is out
    assert out.spec == spec
    np.testing.assert_array_equal(out.to("cpu")._array, out.layout.pack(2 * x))


@pytest.mark.parametrize("backend", ["cpu", "onednn"])
def test_out_may_overlap_an_input(backend, rng):
    a = rng.standard_normal((41, 40), np.float32)
    want = a[:40].astype("f8") @ a[:40]
    ops.matmul(a[:40], a[:40], out=a[1:], backend=backend)
    np.testing.assert_allclose(a[1:], want, atol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros((2, 17, 3, 10), "f")[..., ::2],
        lambda: np.zeros((2, 3, 5, 17), "f").transpose(0, 3, 1, 2),
        lambda: np.zeros((2, 17, 3, 5), ">f4"),
        lambda: torch.zeros(2, 17, 5, 3).mT,
        lambda: torch.zeros(2, 17, 3, 5),
    ],
)
def test_any_writable_array_will_do(make, x):
    ops.relu(x, out=(out := make()))
    np.testing.assert_array_equal(out, x.clip(0))
    assert getattr(out, "_version", 1) == 1


def test_several_outputs_a_decomposition_and_an_op_without_a_shape_rule(registry, x):
    want = ops.max_pool2d_v2(x, 2)
    outs = tuple(np.empty_like(each) for each in want)
    ops.max_pool2d_v2(x, 2, out=outs)
    for got, each in zip(outs, want, strict=True):
        np.testing.assert_array_equal(got, each)
    registry.register_kernel("matmul", "cpu", priority=1)(lambda ctx, x, y, **_: x @ y)
    registry.dispatch("linear", x, np.eye(5, dtype="f"), out=(out := np.empty_like(x)))
    np.testing.assert_array_equal(out, x)
    registry.define_op("twice")(lambda x: 2 * x)(x, out=out)
    np.testing.assert_array_equal(out, 2 * x)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (opreg.constant(np.ones(3)), "a constant"),
        (np.broadcast_to(np.ones(1), 3), "read-only"),
        (torch.ones(1).double().expand(3), "broadcast"),
        (np.ones(4), r"shape \(3,\)"),
        (np.ones(3, int), "to hold float64"),
        ((np.ones(3), np.ones(3)), "1 out"),
        (3.0, "an array"),
    ],
)
def test_a_wrong_out_is_refused(out, message):
    with pytest.raises(opreg.OpregError, match=message):
        ops.relu(np.ones(3), out=out)


def test_a_captured_function_keeps_writing_to_its_out():
    out = np.zeros(1)
    captured = opreg.capture(lambda x: ops.relu(x, out=out))
    with pytest.warns(opreg.CaptureWarning, match="out"):
        captured(np.ones(1))
    captured(np.full(1, 2.0))
    assert out == 2
