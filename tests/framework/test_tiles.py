"""Layouts of any rank, such as the tiles of a matrix."""

import numpy as np
import pytest

import opreg
from opreg.testing import check_kernel

opreg.register_layout("tiles4x8", axes="MN", block={"M": 4, "N": 8})
opreg.register_layout("batched_tiles", axes="BMN", order="BNM", block={"N": 2, "M": 3})


def test_a_kernel_gets_a_matrix_in_padded_tiles(registry):
    seen = []

    @registry.register_kernel("relu", "cpu", "tiles4x8", ["f"], priority=9)
    def tiled(ctx, x):
        seen.append(x)
        return np.maximum(x, 0)

    x = np.arange(50, dtype="f").reshape(5, 10)
    assert np.array_equal(registry.dispatch("relu", x), x)
    assert seen[0].shape == (2, 2, 4, 8)
    assert np.array_equal(seen[0][1, 1], np.pad(x[4:, 8:], [(0, 3), (0, 6)]))
    assert check_kernel(tiled, registry=registry) > 50


@pytest.mark.parametrize("backend", ["cpu", "auto", "xpu", "reference"])
@pytest.mark.parametrize(("layout", "shape"), [("tiles4x8", (9, 17)), ("batched_tiles", (2, 7, 5))])
def test_other_kernels_read_them(backend, layout, shape, rng):
    x = rng.standard_normal(shape, np.float32)
    out = opreg.ops.relu(opreg.tensor(x, layout=layout), backend=backend)
    assert np.array_equal(out, np.maximum(x, 0))
    assert np.array_equal(out.to(layout=layout), np.maximum(x, 0))


@pytest.mark.parametrize(
    "description", [{"axes": "MM"}, {"axes": ""}, {"axes": "MN", "block": {"C": 2}}]
)
def test_a_bad_description_is_refused(description):
    with pytest.raises(opreg.RegistrationError):
        opreg.register_layout("bad", **description)
