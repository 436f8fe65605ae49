"""Write a kernel for a blocked layout, have it checked, and watch the dispatcher feed it."""

import numpy as np

import opreg
from opreg import ops
from opreg.testing import check_kernel


@opreg.register_kernel("relu", backend="cpu", layout="nChw16c", dtypes=["float32"], priority=10)
def blocked_relu(ctx: opreg.Context, x: np.ndarray) -> np.ndarray:
    # x is [N, ceil(C / 16), H, W, 16], whatever the caller passed.
    return np.maximum(x, 0, out=ctx.output())


print(f"{check_kernel('relu', backend='cpu', kernel='blocked_relu')} calls are right\n")

image = np.random.default_rng(0).standard_normal((1, 20, 8, 8), np.float32)
print(opreg.explain("relu", image, backend="cpu"), end="\n\n")

with opreg.trace() as trace:
    y = opreg.dispatch("relu", image, backend="cpu")  # converts NCHW to nChw16c
    y = ops.add(y, y, backend="cpu")  # stays blocked
    result = y.numpy()  # plain again
print(trace)

np.testing.assert_array_equal(result, 2 * np.maximum(image, 0))
