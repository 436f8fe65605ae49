"""Long sums, roundings and values that are not finite, in pools, products, softmax and resizing."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import opreg
from opreg import ops

LAYOUTS = ["PLAIN", "NHWC", "nChw8c"]


@pytest.fixture(params=["cpu", "onednn"])
def backend(request):
    with opreg.use(request.param), opreg.options(fallback="error"):
        yield request.param


def level(rng, *shape):
    """Nearly equal values, whose roundings all go one way."""
    return np.float32(rng.uniform(0.1, 0.9) + 1e-6 * rng.random(shape, np.float32))


@pytest.mark.parametrize("size", [(1024, 1024), (1, 30011), (30011, 1), (4099, 67), (65, 65)])
def test_a_global_average_does_not_drift(backend, size, rng):
    x = level(rng, 1, 2, *size)
    got = ops.pool2d(x, 1, pooling_type="avg", global_pooling=True).numpy()
    np.testing.assert_allclose(got, x.mean((2, 3), "d", keepdims=True), rtol=2e-5)


@pytest.mark.parametrize("seed", range(8))
def test_large_sliding_averages_of_extreme_values(backend, seed):
    rng = np.random.default_rng(seed)
    dtype, tolerance = [("f", 1e-5), (opreg.bfloat16, 2**-8)][seed % 2]
    x = level(rng, 2, rng.choice([1, 3, 9]), 150, 301) * np.float32(10.0 ** rng.integers(-30, 30))
    x[1, 0, 140, 290] = rng.choice([np.inf, -np.inf, np.nan])
    x, window, ceil, exclusive = x.astype(dtype), (70, 140), seed > 3, seed % 4 > 1
    geometry = window, rng.integers(20, 60, 2).tolist(), rng.integers(0, 30, 2).tolist(), ceil
    images = opreg.tensor(x, layout=LAYOUTS[seed % 3])
    got = ops.pool2d(images, *geometry, exclusive, pooling_type="avg").numpy()
    want = functional.avg_pool2d(torch.tensor(x.astype("d")), *geometry, not exclusive)
    np.testing.assert_allclose(got.astype("d"), want, rtol=tolerance)


@pytest.mark.parametrize(("shape", "axis"), [((2, 2**20), 1), ((2**18, 3), 0)])
def test_a_long_softmax_sums_to_one(backend, shape, axis):
    x = np.full(shape, -300, "f")
    np.moveaxis(x, axis, 0)[0] += 2.3
    np.testing.assert_allclose(ops.softmax(x, axis).numpy().sum(axis, "d"), 1, rtol=1e-5)


@pytest.mark.parametrize(("rows", "columns"), [((), ()), ((1,), (2,)), ((2, 3), (2,)), ((3,), ())])
def test_a_long_product_does_not_drift(backend, rows, columns, rng):
    x, y = level(rng, *rows, 2**20 + 5), np.ones((2**20 + 5, *columns), "f")
    np.testing.assert_allclose(ops.matmul(x, y).numpy(), x.astype("d") @ y, rtol=3e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axis", [1, 3])
def test_bfloat16_softmax_rounds_once(backend, layout, axis, rng):
    x = (3 * rng.standard_normal((2, 37, 5, 50))).astype(opreg.bfloat16)
    got = ops.softmax(opreg.tensor(x, layout=layout), axis).numpy()
    want = torch.tensor(x.astype("d")).softmax(axis).numpy().astype(opreg.bfloat16)
    assert (got != want).mean() < 0.002


@pytest.mark.parametrize("backend", ["reference", "cpu", "auto"])
def test_resizing_spreads_nan_and_infinity_as_torch_does(backend, rng):
    for _ in range(80):
        x = rng.standard_normal((1, rng.choice([1, 17]), *rng.choice([1, 2, 4, 8], 2)), np.float32)
        x.flat[rng.integers(x.size, size=2)] = rng.choice([np.nan, np.inf, -np.inf], 2)
        size, aligned = rng.choice([2, 4, 8, 16], 2).tolist(), rng.random() < 0.3
        images = opreg.tensor(x, layout=rng.choice(LAYOUTS))
        want = functional.interpolate(torch.tensor(x), size, mode="bilinear", align_corners=aligned)
        got = ops.bilinear_interp(images, size, aligned, backend=backend).numpy()
        np.testing.assert_allclose(got, want, atol=1e-5)
        want = functional.interpolate(torch.tensor(x), size)
        np.testing.assert_equal(
            ops.nearest_interp(images, size, backend=backend).numpy(), want.numpy()
        )
