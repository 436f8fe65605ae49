"""conv2d_transpose on onednn against torch. Both sides take and return plain NCHW arrays."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

import opreg
from benchmarks.harness import Row, geometric_mean, race
from opreg import ops

# name: input shape, output channels, kernel size, stride, padding, groups
CASES = {
    "DCGAN 100 to 512": ((16, 100, 1, 1), 512, 4, 1, 0, 1),
    "DCGAN 512 to 256": ((16, 512, 4, 4), 256, 4, 2, 1, 1),
    "DCGAN 256 to 128": ((16, 256, 8, 8), 128, 4, 2, 1, 1),
    "DCGAN 128 to 64": ((16, 128, 16, 16), 64, 4, 2, 1, 1),
    "DCGAN 64 to 3": ((16, 64, 32, 32), 3, 4, 2, 1, 1),
    "U-Net 1024 to 512": ((1, 1024, 28, 28), 512, 2, 2, 0, 1),
    "U-Net 256 to 128": ((1, 256, 64, 64), 128, 2, 2, 0, 1),
    "U-Net 128 to 64": ((1, 128, 128, 128), 64, 2, 2, 0, 1),
    "4 groups, 3x3": ((4, 128, 28, 28), 128, 3, 2, 1, 4),
    "32 groups, 4x4": ((4, 256, 28, 28), 256, 4, 2, 1, 32),
    "depthwise 64": ((4, 64, 56, 56), 64, 4, 2, 1, 64),
    "depthwise 256": ((1, 256, 32, 32), 256, 4, 2, 1, 256),
}


def compare(name: str) -> Row:
    shape, outputs, size, stride, padding, groups = CASES[name]
    draw = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    x, filter, bias = draw(shape), draw((shape[1], outputs // groups, size, size)), draw(outputs)
    constants = opreg.constant(filter), opreg.constant(bias)
    tensors = [torch.from_numpy(array) for array in (x, filter, bias)]

    def ours() -> np.ndarray:
        attrs = {"strides": stride, "paddings": padding, "groups": groups}
        return ops.conv2d_transpose(x, *constants, **attrs, backend="onednn").numpy()

    def theirs() -> np.ndarray:
        return torch.conv_transpose2d(*tensors, stride, padding, groups=groups).numpy()

    np.testing.assert_allclose(ours(), theirs(), 0, 1e-5 * abs(theirs()).max())
    return race(name, ours, theirs, target=1)


def measure() -> Iterator[Row]:
    with opreg.options(fallback="error"):
        rows = list(map(compare, CASES))
    yield from rows
    yield geometric_mean("geometric mean", rows, target=1.3)
