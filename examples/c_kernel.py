"""A kernel in C: checked, tuned over its block size, and run inside a model. It needs `cc`."""

import ctypes
import functools
import subprocess
import tempfile

import numpy as np

import opreg
from opreg import ops

SOURCE = """
void linear(const float *x, const float *w, float *restrict out, long rows, long depth, long width) {
    for (long first = 0; first < rows; first += BLOCK)  /* these rows share each row of w */
        for (long k = 0; k < depth; k++)
            for (long i = first; i < first + BLOCK && i < rows; i++)
                for (long j = 0; j < width; j++) out[i * width + j] += x[i * depth + k] * w[k * width + j];
}
"""  # noqa: E501


@functools.cache
def compiled(block):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-shared", "-fPIC", f"-DBLOCK={block}", "-xc", "-"]
        subprocess.run(["cc", *flags, "-o", f"{folder}/k.so"], input=SOURCE, text=True, check=True)
        function = ctypes.CDLL(f"{folder}/k.so").linear
    function.argtypes = [np.ctypeslib.ndpointer(np.float32)] * 3 + [ctypes.c_long] * 3
    return function


@opreg.register_kernel(
    "linear", "cpu", dtypes=["float32"], priority=5, params={"block": (1, 4, 16)}
)
def in_c(ctx, x, weight, bias):
    out = ctx.output()
    out[...] = 0 if bias is None else bias
    compiled(ctx.params["block"])(x, weight, out, out.size // out.shape[-1], *weight.shape)
    return out


rng = np.random.default_rng(0)
weights = [opreg.constant(rng.standard_normal((256, 256), np.float32) / 16) for _ in range(3)]
batch = rng.standard_normal((64, 256), np.float32)


def model(x):
    return functools.reduce(lambda x, weight: ops.relu(ops.linear(x, weight)), weights, x)


print(repr(opreg.testing.check_kernel(in_c, samples=opreg.record(model, batch)["linear"])))
print(opreg.profile(model, batch))
print(opreg.bench("linear", batch, weights[0], backend="cpu"))
print(opreg.tune(model, batch))
