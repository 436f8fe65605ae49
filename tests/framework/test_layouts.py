"""A layout says where bytes lie, and never changes a result."""

import itertools

import numpy as np
import pytest

import opreg
from opreg import ops
from opreg.layouts import as_layout
from opreg.ops.sampling import values
from opreg.testing import assert_close

opreg.register_layout("nChw32c", block={"C": 32})
opreg.register_layout("NcHw4n2w", order="CNHW", block={"N": 4, "W": 2})
LAYOUTS = ["NCHW", "NHWC", "nChw8c", "nChw16c", "nChw32c", "NcHw4n2w"]


@pytest.mark.parametrize("block", [8, 16, 32])
@pytest.mark.parametrize("channels", [1, 8, 15, 17])
def test_blocked_bytes_match_a_naive_loop(block, channels, rng):
    x = values(rng, "f", 2, channels, 3, 4)
    want = np.zeros((2, -(-channels // block), 3, 4, block), "f")
    for c in range(channels):
        want[:, c // block, :, :, c % block] = x[:, c]
    np.testing.assert_array_equal(as_layout(f"nChw{block}c").pack(x), want)


@pytest.mark.parametrize(
    "shape", [(2, 17, 3, 5), (3, 16, 2, 1), (2, 32, 1, 1), (0, 16, 8, 8), (1,) * 4]
)
def test_any_layout_goes_to_any_other(shape, rng):
    x = values(rng, "f", *shape)
    for first, second in itertools.product(LAYOUTS, repeat=2):
        moved = opreg.tensor(x, layout=first).to(layout=second)
        assert (moved.shape, moved.layout) == (shape, second)
        np.testing.assert_array_equal(moved._array, as_layout(second).pack(x), strict=True)
        np.testing.assert_array_equal(moved, x)


@pytest.mark.parametrize("backend", ["cpu", "auto", "reference"])
@pytest.mark.parametrize("channels", [1, 8, 15, 17])
@pytest.mark.parametrize("layout", ["NHWC", "nChw8c", "nChw16c", "nChw32c"])
def test_a_layout_never_leaks(backend, channels, layout, rng):
    x, row = values(rng, "f", 2, channels, 3, 5), values(rng, "f", 5)
    blocked = opreg.tensor(x, layout=layout)
    with opreg.use(backend):
        assert_close(ops.reshape(blocked, (2, -1)), x.reshape(2, -1))
        assert_close(blocked + row, x + row)
        assert_close(blocked * x[:, :, :1, :1], x * x[:, :, :1, :1])
        for result, want in (
            (ops.sigmoid(blocked), 1 / (1 + np.exp(-x))),
            (blocked / blocked, x / x),
        ):
            assert_close(result, want)
            np.testing.assert_array_equal(result._array, result.layout.pack(result.numpy()))


def test_a_plain_image_answers_to_both_names():
    layout = opreg.tensor(np.ones((1, 2, 3, 4))).layout
    assert layout == "NCHW"
    assert layout == "PLAIN"
    assert layout != "NHWC"
    assert opreg.tensor(np.ones(3)).layout != "NCHW"


def test_channels_last_is_a_view_for_kernels_and_callers(registry, rng):
    x, seen = values(rng, "f", 2, 5, 6, 3), {}

    @registry.register_kernel("pool2d", "cpu", "NHWC", priority=9)
    def peek(ctx, x, **attrs):
        seen.update(array=x, spec=ctx.inputs[0], attrs=attrs)
        return x[:, ::2, ::2]

    with opreg.trace() as trace:
        out = registry.dispatch("pool2d", x, 1, 2, data_format="NHWC")
    assert np.shares_memory(seen["array"], x)
    assert (seen["spec"].shape, seen["spec"].layout) == ((2, 3, 5, 6), "NHWC")
    assert "data_format" not in seen["attrs"]
    assert (out.shape, out.layout, trace.transforms) == ((2, 3, 3, 3), "PLAIN", [])
    assert not np.shares_memory(out.numpy(), x)


def test_channels_last_results_stay_blocked_between_ops(registry, rng):
    registry.register_kernel("pool2d", "cpu", "nChw8c", priority=9)(lambda ctx, x, **_: x + x)
    y = x = values(rng, "f", 2, 4, 5, 11)
    with opreg.trace() as trace:
        for _ in range(3):
            y = registry.dispatch("pool2d", y, 1, data_format="NHWC")
    assert len(trace.transforms) == 1
    assert_close(y, 8 * x)


def test_mistakes():
    with pytest.raises(ValueError, match="did you mean 'nChw16c'"):
        opreg.tensor(np.ones((1, 1, 1, 1)), layout="nChw16")
    with pytest.raises(ValueError, match=r"shape \(3,\) cannot be NHWC"):
        opreg.tensor(np.ones(3), layout="NHWC")
    with pytest.raises(opreg.RegistrationError, match="exists already"):
        opreg.register_layout("nChw8c", block={"C": 4})
    with pytest.raises(opreg.RegistrationError, match="expected blocks"):
        opreg.register_layout("nChw0c", block={"C": 0})
