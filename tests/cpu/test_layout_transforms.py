"""The cpu device's transforms against the ones that a layout derives for itself."""

from itertools import product

import numpy as np
import pytest

import opreg
from opreg.backends.cpu.device import CPU
from opreg.layouts import as_layout
from opreg.ops.sampling import values

LAYOUTS = [
    *map(as_layout, ["NCHW", "NHWC", "nChw8c", "nChw16c"]),
    opreg.Layout("nChw3c", (0, 1, 2, 3), ((1, 3),)),
    opreg.Layout("CWHN4n8c", (1, 3, 2, 0), ((0, 4), (1, 8))),
    opreg.Layout("nHWc2h5w", (0, 2, 3, 1), ((2, 2), (3, 5))),
]


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float32", "int64", "complex128"])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 9, 8), (5, 41, 3, 11), (1, 75, 70, 53)])
def test_any_layout_to_any_other(shape, dtype):
    plain = values(np.random.default_rng(0), dtype, *shape)
    packed = {layout: layout.pack(plain) for layout in LAYOUTS}
    for source, target in product(LAYOUTS, repeat=2):
        got = CPU.prepare_reorder(opreg.Spec(shape, plain.dtype, source), target)(packed[source])
        assert got.shape == packed[target].shape
        assert got.tobytes() == packed[target].tobytes(), f"{source} to {target}"
