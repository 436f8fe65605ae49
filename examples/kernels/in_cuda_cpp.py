"""`gelu` in CUDA C++: `python -m examples.kernels.in_cuda_cpp`. It needs the `cuda` extra."""

import functools

import numpy as np
from cuda.core import LaunchConfig, Program, ProgramOptions, launch

import opreg
from examples.kernels.proving import prove

SOURCE = """extern "C" __global__ void gelu(const float *x, float *out, long long n) {
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = x[i] < -20 ? 0 : x[i] * normcdff(x[i]);
}"""
OPTIONS = {"dtypes": ["float32"], "priority": 10, "capturable": True}


@functools.cache
def compiled(major, minor):
    return Program(SOURCE, "c++", ProgramOptions(arch=f"sm_{major}{minor}")).compile("cubin")


@opreg.register_kernel("gelu", "cuda", params={"block": (256, 64, 1024)}, **OPTIONS)
def in_cuda_cpp(ctx, x):
    gelu, block = compiled(*ctx.device.capability).get_kernel("gelu"), ctx.params["block"]
    out, config = ctx.output(), LaunchConfig(grid=-(-x.size // block), block=block)
    launch(ctx.stream, config, gelu, x.data_ptr(), out.data_ptr(), np.int64(x.size))
    return out


if __name__ == "__main__":
    prove(in_cuda_cpp, "cuda")
