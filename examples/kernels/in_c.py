"""Layer norm in C: `python -m examples.kernels.in_c`. It needs `cc`."""

import ctypes
import functools
import subprocess
import tempfile

import numpy as np

import opreg
from examples.kernels.proving import has_scale_and_bias, prove

SOURCE = """
void run(const float *x, const float *scale, const float *bias, float *restrict out,
         long rows, long n, float epsilon) {
    for (long row = 0; row < rows; row++, x += n, out += n) {
        float sum = 0, squares = 0;
        _Pragma("omp simd reduction(+: sum) simdlen(LANES)")
        for (long i = 0; i < n; i++) sum += x[i];
        float mean = sum / n;
        _Pragma("omp simd reduction(+: squares) simdlen(LANES)")
        for (long i = 0; i < n; i++) squares += (x[i] - mean) * (x[i] - mean);
        float gain = 1 / __builtin_sqrtf(squares / n + epsilon);
        for (long i = 0; i < n; i++) out[i] = (x[i] - mean) * gain * scale[i] + bias[i];
    }
}
"""
FLAGS = ["-O3", "-march=native", "-fopenmp-simd", "-fno-math-errno", "-shared", "-fPIC", "-xc", "-"]


@functools.cache
def compiled(lanes):
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", *FLAGS, f"-DLANES={lanes}", "-o", f"{folder}/kernel.so"]
        subprocess.run(command, input=SOURCE, text=True, check=True)
        run = ctypes.CDLL(f"{folder}/kernel.so").run
    run.argtypes = [np.ctypeslib.ndpointer(np.float32)] * 4 + [ctypes.c_long] * 2 + [ctypes.c_float]
    return run


@opreg.register_kernel(
    "layer_norm",
    "cpu",
    dtypes=["float32"],
    priority=10,
    supports=has_scale_and_bias,
    params={"lanes": (8, 16, 32)},
)
def in_c(ctx, x, scale, bias, *, epsilon, axis):
    out, rows = ctx.output(), x.size // scale.size
    compiled(ctx.params["lanes"])(x, scale, bias, out, rows, scale.size, epsilon)
    return out


if __name__ == "__main__":
    prove(in_c, "cpu")
