"""Layer norm in CUDA C++: `python -m examples.kernels.in_cuda_cpp`. It needs the `cuda` extra."""

import functools

import numpy as np
from cuda.core import LaunchConfig, Program, ProgramOptions, launch

import opreg
from examples.kernels.proving import has_scale_and_bias, prove

SOURCE = """
__device__ float warp_sum(float value) {
    for (int lanes = 16; lanes; lanes /= 2) value += __shfl_xor_sync(~0u, value, lanes);
    return value;
}

// A warp for each row.
extern "C" __global__ void run(const float *x, const float *scale, const float *bias, float *out,
                               long long rows, long long n, float epsilon) {
    long long row = (long long)blockIdx.x * blockDim.y + threadIdx.y, first = threadIdx.x;
    if (row >= rows) return;
    x += row * n, out += row * n;
    float sum = 0, squares = 0;
    for (auto i = first; i < n; i += 32) sum += x[i];
    float mean = warp_sum(sum) / n;
    for (auto i = first; i < n; i += 32) squares += (x[i] - mean) * (x[i] - mean);
    float gain = rsqrtf(warp_sum(squares) / n + epsilon);
    for (auto i = first; i < n; i += 32) out[i] = (x[i] - mean) * gain * scale[i] + bias[i];
}
"""


@functools.cache
def compiled(major, minor):
    return Program(SOURCE, "c++", ProgramOptions(arch=f"sm_{major}{minor}")).compile("cubin")


@functools.cache
def loaded(device):
    return compiled(*device.capability).get_kernel("run")


@opreg.register_kernel(
    "layer_norm",
    "cuda",
    dtypes=["float32"],
    priority=10,
    supports=has_scale_and_bias,
    capturable=True,
    params={"warps": (4, 1, 8)},
)
def in_cuda_cpp(ctx, x, scale, bias, *, epsilon, axis):
    out, rows, warps = ctx.output(), x.size // scale.size, ctx.params["warps"]
    pointers = [array.data_ptr() for array in (x, scale, bias, out)]
    numbers = np.int64(rows), np.int64(scale.size), np.float32(epsilon)
    config = LaunchConfig(grid=-(-rows // warps), block=(32, warps))
    launch(ctx.stream, config, loaded(ctx.device), *pointers, *numbers)
    return out


if __name__ == "__main__":
    prove(in_cuda_cpp, "cuda")
