"""Calls that are planned under one number of OpenMP threads and run under others.

As a program, it checks them under whatever limits the environment sets.
"""

import ctypes
from contextlib import contextmanager

import numpy as np

import opreg
from opreg import ops
from opreg.backends.onednn.library import dnnl
from opreg.testing import assert_close

dnnl.load(None)
omp = ctypes.CDLL(dnnl.path)


@contextmanager
def threads(count, dynamic=None):
    before = omp.omp_get_max_threads(), omp.omp_get_dynamic()
    omp.omp_set_num_threads(count)
    omp.omp_set_dynamic(before[1] if dynamic is None else dynamic)
    try:
        yield
    finally:
        omp.omp_set_num_threads(before[0])
        omp.omp_set_dynamic(before[1])


def random_calls(rng):
    """Each is a function of one array, and the shape of that array."""

    def weights(*shape):
        array = rng.standard_normal(shape, np.float32) / 8
        return opreg.constant(array) if rng.random() < 0.7 else array

    m, k, n = rng.integers(40, 200, 3).tolist()
    c, side = 16 * int(rng.integers(1, 9)), int(rng.integers(5, 12))
    matrix, deep, bias = weights(k, n), weights(2, 2048 + k, 16), weights(n)
    square, point, shift = weights(c, c, 3, 3), weights(256, c, 1, 1), weights(c)
    images = 1, c, side, side
    yield lambda x: ops.linear(x, matrix, bias), (m, k)
    yield lambda x: ops.matmul(x, matrix), (2, m, k)
    yield lambda x: ops.matmul(x, deep, transpose_x=True), (2, 2048 + k, 16)
    yield lambda x: ops.fused_conv2d(x, square, shift, paddings=1, activation="relu"), images
    yield lambda x: ops.conv2d(x, point, strides=2), images
    yield lambda x: ops.conv2d_transpose(x, square, strides=2), images
    yield lambda x: ops.softmax(ops.pool2d(x, 2), axis=1), images

    def launch_list(x):  # shared and unshared launches, each reading all of the one before
        for _ in range(3):
            rows = ops.linear(ops.tanh(x), matrix, bias)
            x = ops.tanh(x) * ops.tanh(ops.reduce_mean(ops.reduce_max(rows, 0), 0, True))
        return x

    yield launch_list, (8 * m, k)


def check(seed, settings):
    """Each call, plain and replayed, under each of `settings`: a function that runs another."""
    rng = np.random.default_rng(seed)
    for call, shape in random_calls(rng):
        captured = opreg.capture(call)
        for run_under in settings:
            x = rng.standard_normal(shape, np.float32)
            with opreg.use("cpu" if len(shape) < 4 else "reference"):
                want = call(x)

            def results(call=call, captured=captured, x=x):
                with opreg.use("onednn"), opreg.options(fallback="error"):
                    return [each(x).to(layout="PLAIN") for each in (call, captured, captured)]

            for got in run_under(results):
                assert_close(got, want)


def under(count, dynamic=None):
    def run(function):
        with threads(count, dynamic):
            results = function()
            assert omp.omp_get_max_threads() == count
            assert dynamic is None or omp.omp_get_dynamic() == dynamic
            return results

    return run


if __name__ == "__main__":
    check(0, [under(4), under(1), under(7)])
