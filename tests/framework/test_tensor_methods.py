"""A tensor's indexing and methods give what NumPy's do."""

import random

import numpy as np
import pytest

import opreg

X = np.arange(120, dtype="f").reshape(2, 3, 4, 5) - 50


def assert_same(got, want):
    assert isinstance(got, opreg.Tensor)
    np.testing.assert_allclose(got.numpy(), want, rtol=1e-6, strict=True)


@pytest.mark.parametrize("layout", ["NCHW", "nChw8c"])
def test_random_indices(layout):
    choice, tensor = random.Random(0).choice, opreg.tensor(X, layout=layout)
    bounds = [None, -9, -2, 0, 1, 3, 9]
    for _ in range(300):
        slices = [slice(choice(bounds), choice(bounds), choice([None, 2, -1, -3])) for _ in "ab"]
        index = tuple(choice([*slices, None, ..., 0, -2, 3]) for _ in range(choice(range(6))))
        try:
            want = X[index]
        except IndexError:
            with pytest.raises(IndexError):
                tensor[index]
        else:
            assert_same(tensor[index], np.asarray(want))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: -x,
        lambda x: 2 ** (abs(x) ** 0.5),
        lambda x: x.reshape(-1, 5).T,
        lambda x: x.reshape((6, 20)).astype("int32"),
        lambda x: x.mT,
        lambda x: x[[1, 0, -1]],
        lambda x: x.sum((0, -1), keepdims=True),
        lambda x: x.mean(axis=1).max(0).min(0)[:2].prod(0, keepdims=True),
        lambda x: [*x][1],
        lambda x: x.sum()[None],
    ],
)
def test_methods(use):
    assert_same(use(opreg.tensor(X)), use(X))


def test_numpys_functions_still_give_arrays():
    tensor = opreg.tensor(X)
    for use in (np.sum, np.mean, np.max, np.transpose, lambda x: np.reshape(x, -1)):
        assert type(use(tensor)) is type(use(X))
        assert np.array_equal(use(tensor), use(X))
    assert np.array_equal(np.array([tensor, tensor]), [X, X])


@pytest.mark.parametrize("index", [1.0, True, (0, [1]), X > 0, "a"], ids=type)
def test_other_indices_are_refused(index):
    with pytest.raises(opreg.OpregError):
        opreg.tensor(X)[index]
