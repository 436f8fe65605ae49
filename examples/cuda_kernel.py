"""Plug a `@cuda.jit` kernel in. Without a GPU, run this with NUMBA_ENABLE_CUDASIM=1."""

import numpy as np
from numba import cuda

import opreg
from opreg.backends.cuda import launch

THREADS = 128


@opreg.define_op
def axpy(x, y, *, alpha=1.0):
    return alpha * x + y


@cuda.jit
def axpy_threads(x, y, alpha, out):
    at = cuda.grid(1)
    if at < out.size:
        out[at] = alpha * x[at] + y[at]


@opreg.register_kernel(axpy, "cuda", "ELEMENTWISE", ["float32"], capturable=True)
def axpy_cuda(ctx, x, y, *, alpha):
    out = ctx.empty(x.shape, x.dtype)
    blocks = (out.size + THREADS - 1) // THREADS
    # numba's `axpy_threads[blocks, THREADS, ctx.stream](...)` works too, at many times the cost.
    launch(ctx, axpy_threads, blocks, THREADS, x.ravel(), y.ravel(), np.float32(alpha), out.ravel())
    return out


if __name__ == "__main__":
    x, y = np.random.default_rng(0).standard_normal((2, 4, 50), np.float32)
    try:
        out = axpy(x, y, alpha=2.0, backend="cuda")
    except opreg.BackendUnavailableError as error:
        raise SystemExit(f"error: {error}") from None
    np.testing.assert_allclose(out, axpy(x, y, alpha=2.0, backend="reference"), atol=1e-6)
    print(f"axpy ran on {out.device} and agrees with the reference")
