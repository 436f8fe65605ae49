"""`gelu` in Triton: `python -m examples.kernels.in_triton`. It needs torch with CUDA."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import opreg
from examples.kernels.proving import prove

OPTIONS = {"dtypes": ["float32"], "priority": 10, "capturable": True}


@triton.jit
def gelu(source, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, at < n)
    tl.store(out + at, tl.where(x < -20, 0.0, 0.5 * x * libdevice.erfc(x * -(0.5**0.5))), at < n)


@opreg.register_kernel("gelu", "cuda", params={"block": (256, 64, 1024)}, **OPTIONS)
def in_triton(ctx, x):
    out, block = ctx.output(), ctx.params["block"]
    with torch.cuda.stream(torch.cuda.get_stream_from_external(int(ctx.stream.handle))):
        gelu[(triton.cdiv(x.size, block),)](x, out, x.size, block)
    return out


if __name__ == "__main__":
    prove(in_triton, "cuda")
