"""`gelu` in C: `python -m examples.kernels.in_c`. It needs `cc`."""

import ctypes
import functools
import subprocess
import tempfile

import opreg
from examples.kernels.proving import prove

SOURCE = """#include <math.h>
void gelu(const float *x, float *out, long n) {
    for (long i = 0; i < n; i++) out[i] = x[i] < -20 ? 0 : .5f * x[i] * erfcf(x[i] * -M_SQRT1_2);
}"""


@functools.cache
def compiled(level):
    with tempfile.TemporaryDirectory() as folder:
        flags = f"-O{level}", "-shared", "-fPIC", "-o", f"{folder}/gelu.so", "-xc", "-", "-lm"
        subprocess.run(["cc", *flags], input=SOURCE, text=True, check=True)
        return ctypes.CDLL(f"{folder}/gelu.so").gelu


@opreg.register_kernel("gelu", "cpu", dtypes=["float32"], priority=10, params={"level": (2, 3)})
def in_c(ctx, x):
    compiled(ctx.params["level"])(x.ctypes, (out := ctx.output()).ctypes, ctypes.c_long(x.size))
    return out


if __name__ == "__main__":
    prove(in_c, "cpu")
