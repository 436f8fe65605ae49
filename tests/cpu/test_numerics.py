"""Bits, rounding, non-finite values and bad indices."""

import numpy as np
import pytest

import opreg
from opreg import bfloat16, ops
from opreg.ops.activation import ACTIVATIONS
from opreg.ops.corner_pooling import SCANS
from opreg.ops.sampling import contested

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

each_half = pytest.mark.parametrize("dtype", [np.dtype(np.float16), bfloat16], ids=str)


def assert_same_bits(got, want):
    got, want = np.asarray(got), np.asarray(want)
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), want.view(f"u{got.itemsize}"))


def with_varied_nans(rng, x):
    bits = x.view(f"u{x.itemsize}")
    payloads = rng.integers(0, 32, x.shape).astype(bits.dtype)
    return np.where(np.isnan(x), bits | payloads, bits).view(x.dtype)


@each_half
def test_every_half_survives_widening(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    wide = ops.cast(every, "float32")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(wide.numpy(), every.astype(np.float32))
    assert_same_bits(ops.cast(wide, dtype), every)


@each_half
def test_narrowing_rounds_to_nearest_even(dtype):
    upper = np.arange(1 << 20, dtype=np.uint32) << 12  # every tie of either type
    x = np.concatenate([upper - 1, upper, upper + 1]).view(np.float32)
    got, is_nan = ops.cast(x, dtype).numpy(), np.isnan(x)
    with np.errstate(all="ignore"):
        assert_same_bits(got[~is_nan], x[~is_nan].astype(dtype))
        assert np.isnan(got[is_nan]).all()


@each_half
def test_halves_are_summed_in_float32_and_rounded_once(dtype):
    count = 4099  # summed in its own type, a run of ones would stop at 2048 or 256
    line, deep = np.ones((1, 1, 1, count), dtype), np.ones((1, count, 1, 1), dtype)
    one, index = np.ones((1, 1, 1, 1), dtype), np.zeros((1, 1, 1, count), np.int32)
    window = {"kernel_size": (1, count), "paddings": (0, count - 1)}
    sums = [
        ops.conv2d(deep, deep),
        ops.conv2d(line, line),
        ops.conv2d_transpose(deep, deep.reshape(count, 1, 1, 1)),
        ops.matmul(line.ravel(), line.ravel()),
        ops.fold(np.eye(count, dtype=dtype)[None, ::-1], 1, (1, count), paddings=(0, count - 1)),
        ops.max_pool2d_v2_grad(one, line, index, line, **window),
    ]
    for total in sums:
        assert_same_bits(total.numpy().ravel(), np.array([count], dtype))
    assert ops.pool2d(line, 1, pooling_type="avg", global_pooling=True).numpy().item() == 1
    # Rounding the sum before the bias would give 0 or a whole unit in its last place.
    assert ops.fused_conv2d(deep, deep, np.float32([-4096])).numpy().item() == 3


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_of_a_long_line(axis):
    x = np.full((100_000, 2) if axis == 0 else (2, 100_000), -300, np.float32)
    np.testing.assert_allclose(ops.softmax(x, axis).numpy(), 1e-5, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1), (2, 1, 1), ((1, 4), 3, (0, 2))])
def test_max_pools_pick_the_very_pixel(dtype, layout, window):
    rng = np.random.default_rng(0)
    x = contested(rng, dtype, 2, 19, 6, 53)
    x[0, :3], x[0, 3] = np.nan, -np.inf
    x = opreg.tensor(with_varied_nans(rng, x), layout=layout)
    want = ops.max_pool2d_v2(x, *window, backend="reference")
    for got, expected in zip(ops.max_pool2d_v2(x, *window), want, strict=True):
        assert_same_bits(got, expected)
    assert_same_bits(ops.pool2d(x, *window), want[0])


@pytest.mark.parametrize("name", SCANS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_corner_pools_pick_the_very_pixel(name, dtype):
    rng = np.random.default_rng(0)
    x = with_varied_nans(rng, contested(rng, dtype, 2, 4, 35, 53))
    x[0] = np.where(x[0] > 0, -np.inf, x[0])  # so that the zeros decide
    x[1, 0] = -np.inf
    want = opreg.dispatch(name, x, backend="reference")
    for got, expected in zip(opreg.dispatch(name, x), want, strict=True):
        assert_same_bits(got, expected)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("past", [-(2**31), -1, 0, 2**30])
def test_an_index_out_of_range_is_an_error(layout, past):
    x = opreg.tensor(np.ones((4, 3, 200, 200), np.float32), layout=layout)

    def indices(limit):
        index = np.zeros(x.shape, np.int32)
        index[-1, -1, -1, -1] = past if past < 0 else limit + past
        return opreg.tensor(index, layout=layout)

    with pytest.raises(ValueError, match=r"\[max_pool2d_v2_grad\] expected saved_idx from 0 to"):
        ops.max_pool2d_v2_grad(x, x, indices(200 * 200), x, 1)
    for name in SCANS:
        with pytest.raises(ValueError, match=rf"\[{name}_grad\] expected max_map from 0 to 199"):
            opreg.dispatch(f"{name}_grad", x, indices(200), x)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "rtol", "limit"), [("float32", 4e-6, 8), ("float64", 2e-13, 30)])
def test_activations_are_accurate_in_relative_terms(name, dtype, rtol, limit):
    magnitudes = np.geomspace(1e-20, limit, 2000)
    extremes = [0, 80, 1e4, 1e30, np.inf, np.nan]
    x = np.concatenate([magnitudes, extremes]).astype(dtype)
    x = np.concatenate([x, -x])
    want = opreg.dispatch(name, x, backend="reference").numpy()
    atol = 2 * np.finfo(dtype).eps if name.startswith("hard") else 0  # x + 3 cancels
    np.testing.assert_allclose(opreg.dispatch(name, x).numpy(), want, rtol, atol)


@pytest.mark.parametrize("size", [1, 300])
def test_overflow_and_spare_lanes_raise_no_warning(size):
    x = opreg.tensor(np.full((1, 3, size, size), 3e38, np.float32), layout="nChw16c")
    with np.errstate(all="raise"):
        assert (ops.divide(x, x).numpy() == 1).all()
        for infinite in (
            ops.add(x, x),
            ops.multiply(x, 2),
            ops.divide(x, 0),
            ops.cast(x, "float16"),
        ):
            assert infinite.layout == "nChw16c"
            assert np.isposinf(infinite.numpy()).all()
        assert np.isposinf(ops.matmul(x, x).numpy()).all()


def test_padding_near_the_limit_costs_nothing():
    x, far = np.ones((1, 2, 3, 3), np.float32), 2**31 - 2
    want = np.zeros((1, 2, 3, 3), np.float32)
    want[..., 1, 1] = 1
    for layout in ("NCHW", "NHWC"):
        image = opreg.tensor(x, layout=layout)
        for groups in (1, 2):
            filter = np.full((2, 2 // groups, 1, 1), groups / 2, np.float32)
            assert_same_bits(ops.conv2d(image, filter, far, far, groups=groups), want)
    col = ops.unfold(x, 1, far, far)
    assert_same_bits(col, want.reshape(1, 2, 9))
    assert_same_bits(ops.fold(col, 3, 1, far, far), np.roll(want, (-1, -1), (2, 3)))
