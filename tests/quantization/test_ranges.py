import numpy as np
import pytest

import opreg
from opreg.quantization import Histogram

METHODS = ["minmax", "percentile", "mse"]


def histogram(*arrays):
    counted = Histogram()
    for each in arrays:
        counted.add(each)
    return counted


def squared_error(x, low, high):
    step = (high - low) / 255
    return np.square(np.rint(x.clip(low, high) / step) * step - x).sum()


def test_minmax_is_exact_and_holds_zero(rng):
    x = rng.uniform(1, 5, 1000).astype(np.float32)
    assert histogram(x).range("minmax") == (0, x.max())
    assert histogram(-x).range("minmax") == (-x.max(), 0)
    assert histogram(x, -x / 2).range("minmax", symmetric=True) == (-x.max(), x.max())


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_percentiles_are_numpys_at_any_magnitude(rng, size):
    x = (rng.laplace(0.5, 1, 50_000) * size).astype(np.float32)
    got = histogram(x).range("percentile", percentile=99)
    np.testing.assert_allclose(got, np.percentile(x, [1, 99]), rtol=0.01)
    _, got = histogram(x).range("percentile", percentile=99, symmetric=True)
    np.testing.assert_allclose(got, np.percentile(np.abs(x), 99), rtol=0.01)


@pytest.mark.parametrize("floor", [0, -0.3, -np.inf])
def test_least_error_is_as_good_as_a_search_over_the_values(rng, floor):
    x = np.maximum(rng.laplace(0, 1, 100_000), floor).astype(np.float32)
    fractions = np.linspace(0.6, 1, 9)
    best = min(squared_error(x, x.min() * a, x.max() * b) for a in fractions for b in fractions)
    assert squared_error(x, *histogram(x).range("mse")) <= best * 1.03


@pytest.mark.parametrize("method", METHODS)
def test_neither_order_nor_batching_matters(rng, method):
    x = rng.standard_t(3, (7, 999)) * np.geomspace(1e-3, 1e3, 7)[:, None]
    assert histogram(x).range(method) == histogram(*x[::-1], x[:0]).range(method)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [0, 3, -0.125, 2.0**127])
def test_a_constant_keeps_its_value(method, value):
    assert histogram(np.full(50, value)).range(method) == (min(value, 0), max(value, 0))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_has_no_range(bad):
    with pytest.raises(opreg.InvalidArgumentError, match="NaN or infinity"):
        histogram(np.float32([1, bad]), np.float32([2])).range()
