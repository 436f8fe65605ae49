"""Layer norm in Triton: `python -m examples.kernels.in_triton`. It needs torch with CUDA."""

import torch
import triton
import triton.language as tl

import opreg
from examples.kernels.proving import has_scale_and_bias, prove


@triton.jit
def normalise_row(x, scale, bias, out, n, epsilon, BLOCK: tl.constexpr):
    at, start = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64) * n
    inside = at < n
    row = tl.load(x + start + at, inside, 0.0)
    centred = tl.where(inside, row - tl.sum(row) / n, 0.0)
    standard = centred / tl.sqrt(tl.sum(centred * centred) / n + epsilon)
    result = standard * tl.load(scale + at, inside) + tl.load(bias + at, inside)
    tl.store(out + start + at, result, inside)


def fits_a_block(ctx, x, scale, bias, **attrs):
    if scale and scale.size > 8192:
        return "takes rows of up to 8192"
    return has_scale_and_bias(ctx, x, scale, bias)


@opreg.register_kernel(
    "layer_norm",
    "cuda",
    dtypes=["float32"],
    priority=10,
    supports=fits_a_block,
    capturable=True,
    params={"warps": (4, 1, 8)},
)
def in_triton(ctx, x, scale, bias, *, epsilon, axis):
    out, n = ctx.output(), scale.size
    block, warps = triton.next_power_of_2(n), ctx.params["warps"]
    with torch.cuda.stream(torch.cuda.get_stream_from_external(int(ctx.stream.handle))):
        normalise_row[(x.size // n,)](x, scale, bias, out, n, epsilon, block, num_warps=warps)
    return out


if __name__ == "__main__":
    prove(in_triton, "cuda")
