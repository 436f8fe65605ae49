"""The layers of whole models on cuda in float16, beside torch. Both are timed in CUDA graphs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import opreg
from benchmarks.cuda_timing import copy_bandwidth, graph_seconds
from benchmarks.harness import Row
from opreg import ops
from opreg.op import Expr

X, Y = Expr.input(0), Expr.input(1)
OWN_KERNELS = {"cuda": {"options": {"cudnn": False}}}


class Race(NamedTuple):
    """`moved` is the bytes read and written, where memory is the limit."""

    case: str
    ours: Callable[[], Any]
    theirs: Callable[[], torch.Tensor]
    moved: int = 0
    peer: str = "torch"
    target: float | None = None


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def image(*shape: int) -> torch.Tensor:
    return random(*shape).contiguous(memory_format=torch.channels_last)


def bound(op: Callable[..., Any], *inputs: Any, **attrs: Any) -> Callable[[], Any]:
    """Every input but the first is a constant."""
    weights = (each if each is None else opreg.constant(each) for each in inputs[1:])
    return partial(op, opreg.tensor(inputs[0]), *weights, **attrs)


def rows(batch: int) -> Iterator[Race]:
    for count, length in ((3136, 96), (394, 768), (64, 4096)):
        x, (scale, bias) = random(batch * count, length), random(2, length)
        for name, ours, theirs in (
            ("layer_norm", (scale, bias), partial(functional.layer_norm, x, [length], scale, bias)),
            ("rms_norm", (scale,), partial(functional.rms_norm, x, [length], scale)),
        ):
            yield Race(
                f"{name} {[*x.shape]}", bound(getattr(ops, name), x, *ours), theirs, 2 * x.nbytes
            )
    for x in (random(batch * 512, 512), random(batch * 1182, 197), random(batch * 8, 32000)):
        yield Race(
            f"softmax {[*x.shape]}", bound(ops.softmax, x), partial(x.softmax, -1), 2 * x.nbytes
        )
    yield Race(
        f"reduce_sum {[*x.shape]}", bound(ops.reduce_sum, x, axes=1), partial(x.sum, 1), x.nbytes
    )
    yield Race(f"argmax {[*x.shape]}", bound(ops.argmax, x), partial(x.argmax, 1), x.nbytes)
    table, ids = random(200_000, 768), torch.randint(200_000, (batch * 512,), device="cuda")
    ours, theirs = bound(ops.embedding, ids, table), partial(functional.embedding, ids, table)
    yield Race(f"embedding {[*ids.shape]}", ours, theirs, 2 * len(ids) * table[0].nbytes)


def images(batch: int) -> Iterator[Race]:
    x = image(batch, 128, 56, 56)
    shape, (scale, bias), gate = [*x.shape], random(2, 128), random(batch, 128, 1, 1)
    for layout, each in (("NHWC", x), ("NCHW", x.contiguous())):
        ours = bound(ops.group_norm, each, scale, bias, groups=32)
        theirs = partial(functional.group_norm, each, 32, scale, bias)
        yield Race(f"group_norm {layout} {shape}", ours, theirs, 2 * x.nbytes)
    for side in (56, 2):
        ours = bound(ops.pool2d, x, kernel_size=side, strides=side, pooling_type="avg")
        theirs = partial(functional.avg_pool2d, x, side)
        yield Race(
            f"average of {side}x{side} {shape}", ours, theirs, x.nbytes + x.nbytes // side**2
        )
    gated = Expr.apply(ops.multiply, Expr.apply(ops.swish, X), Y)
    ours = partial(ops.fused_elementwise, [opreg.tensor(x), opreg.tensor(gate)], expression=gated)
    yield Race(f"swish, gated {shape}", ours, lambda: functional.silu(x) * gate, 2 * x.nbytes)
    ours = partial(ops.concat, [opreg.tensor(x)] * 2, 1)
    yield Race(f"concat {shape}", ours, partial(torch.cat, [x, x], 1), 3 * x.nbytes)
    ours = partial(opreg.tensor(x).to, layout="NCHW")
    yield Race(f"NHWC to NCHW {shape}", ours, x.contiguous, 2 * x.nbytes)


def grouped(batch: int) -> Iterator[Race]:
    layers = [
        *((144, 56, 3, 1, 1), (96, 112, 3, 2, 1), (240, 28, 5, 1, 1), (672, 14, 5, 2, 1)),
        *((96, 56, 7, 1, 1), (192, 28, 7, 1, 1), (384, 14, 7, 1, 1), (96, 56, 7, 2, 1)),
        *((128, 56, 3, 1, 4), (256, 28, 3, 1, 8), (512, 14, 3, 1, 16)),
    ]
    # A large batch of small images still fits the cache, so those are also taken four times over.
    more = [(4 * batch, *layer) for layer in layers if layer[1] < 56 and batch > 1]
    for count, channels, size, side, stride, width in [(batch, *each) for each in layers] + more:
        x, filter = image(count, channels, size, size), image(channels, width, side, side) / side
        bias, groups = random(channels), channels // width
        attrs = {"strides": stride, "paddings": side // 2, "groups": groups}
        convolve = partial(functional.conv2d, x, filter, bias, stride, side // 2, 1, groups)
        yield Race(
            f"{side}x{side}/{stride} in groups of {width}, relu6 {[*x.shape]}",
            bound(ops.fused_conv2d, x, filter, bias, activation="relu6", **attrs),
            lambda convolve=convolve: functional.relu6(convolve()),
            x.nbytes + x.nbytes // stride**2,
        )


def _ours_alone(call: Callable[[], Any]) -> Any:
    with opreg.options(backends=OWN_KERNELS):
        return call()


def _flash(*inputs: torch.Tensor, **attrs: Any) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return functional.scaled_dot_product_attention(*inputs, **attrs, enable_gqa=True)


def attention() -> Iterator[Race]:
    for batch, heads, groups, queries, keys, depth, causal in (
        *((1, 6, 6, 197, 197, 64, False), (64, 6, 6, 197, 197, 64, False)),
        *((1, 12, 12, 128, 128, 32, False), (64, 12, 12, 128, 128, 32, False)),
        *((8, 16, 16, 2048, 2048, 64, False), (4, 32, 8, 2048, 2048, 128, True)),
        *((1, 12, 12, 1, 256, 64, False), (1, 32, 8, 1, 4096, 128, False)),
        (32, 32, 8, 1, 2048, 128, False),
    ):
        sizes = (queries, heads), (keys, groups), (keys, groups)
        inputs = [random(batch, *size, depth).transpose(1, 2).contiguous() for size in sizes]
        ours = partial(ops.attention, *map(opreg.tensor, inputs), causal=causal)
        case = f"attention {[*inputs[0].shape]} to {keys}{', causal' * causal}"
        theirs = partial(_flash, *inputs, is_causal=causal)
        yield Race(case, ours, theirs, peer="flash")
        yield Race(f"{case}, ours", partial(_ours_alone, ours), theirs, peer="flash", target=0.6)


def products() -> Iterator[Race]:
    for count, depth, columns in ((197, 384, 1536), (12608, 384, 1536), (200704, 96, 384)):
        x, weight, bias = random(count, depth), random(depth, columns) / 16, random(columns)
        linear = partial(torch.addmm, bias, x, weight)
        yield Race(
            f"linear, gelu {[count, depth, columns]}",
            bound(ops.linear_with_epilogue, x, weight, bias, epilogue=Expr.apply(ops.gelu, X)),
            lambda linear=linear: functional.gelu(linear()),
        )
    for side in (1024, 4096):
        x, y = random(2, side, side)
        ours, theirs = bound(ops.matmul, x, y, kernel="tiled"), partial(torch.matmul, x, y)
        yield Race(f"matmul {side}, ours", ours, theirs, peer="cuBLAS", target=0.6)


def races() -> Iterator[Race]:
    for family in (rows, images, grouped):
        yield from family(128)
        yield from (race._replace(moved=0) for race in family(1))
    yield from attention()
    yield from products()


def rows_of(race: Race, bandwidth: float) -> Iterator[Row]:
    got, want = torch.from_dlpack(race.ours()), race.theirs()
    slack = 8 * torch.finfo(want.dtype).eps * want.abs().max() if want.is_floating_point() else 0
    torch.testing.assert_close(got, want, rtol=0, atol=float(slack))
    ours, theirs = graph_seconds(race.ours, race.theirs)
    yield Row(race.case, race.peer, ours, theirs, race.target)
    if race.moved:
        yield Row(race.case, "copy", ours, race.moved / bandwidth, 0.7)


def measure() -> Iterator[Row]:
    bandwidth = copy_bandwidth()
    for race in races():
        yield from rows_of(race, bandwidth)
