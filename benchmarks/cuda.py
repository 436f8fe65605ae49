"""The cuda backend beside torch on one GPU. The kernels' data is several times the L2 cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

import opreg
from benchmarks import cuda_layers, cuda_resnet
from benchmarks.cuda_timing import copy_bandwidth, gpu_seconds, host_timer
from benchmarks.harness import Row, geometric_mean, interleave
from opreg import ops

POOL = {"kernel_size": 3, "strides": 2, "paddings": 1}
TORCH_POOL = {"kernel_size": 3, "stride": 2, "padding": 1}


class Race(NamedTuple):
    """`moved` counts each input read once and each output written once. `share` is our aim."""

    case: str
    ours: Callable[[], object]
    theirs: Callable[[], object]
    moved: int
    share: float | None = None


def name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def max_pools() -> Iterator[Race]:
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for layout, form in (("NCHW", torch.contiguous_format), ("NHWC", torch.channels_last)):
            x = torch.randn(128, 64, 112, 112, device="cuda").to(dtype, memory_format=form)
            theirs = partial(functional.max_pool2d, x, **TORCH_POOL, return_indices=True)
            ours = partial(ops.max_pool2d_v2, opreg.tensor(x), **POOL)
            out, indices = theirs()
            moved = x.nbytes + out.nbytes + 4 * out.numel()
            share = 0.8 if (dtype, layout) == (torch.float32, "NCHW") else 0.7
            yield Race(f"max_pool2d_v2 {name(dtype)} {layout}", ours, theirs, moved, share)
            grad, backward = torch.randn_like(out), torch.ops.aten.max_pool2d_with_indices_backward
            yield Race(
                f"max_pool2d_v2_grad {name(dtype)} {layout}",
                partial(ops.max_pool2d_v2_grad, *ours.args, *ours(), opreg.tensor(grad), **POOL),
                partial(backward, grad, x, 3, 2, 1, 1, False, indices),
                moved,
            )


def running_maximum(x: torch.Tensor, axis: int, backwards: bool) -> torch.Tensor:
    return x.flip(axis).cummax(axis).values.flip(axis) if backwards else x.cummax(axis).values


def scatter(grad: torch.Tensor, axis: int, indices: torch.Tensor) -> torch.Tensor:
    """What autograd does for `cummax`."""
    return torch.zeros_like(grad).scatter_add_(axis, indices, grad)


def corner_pools() -> Iterator[Race]:
    for dtype in (torch.float32, torch.float64):
        x, grad = torch.randn(2, 16, 256, 128, 128, device="cuda", dtype=dtype)
        moved = 2 * x.nbytes + 4 * x.numel()
        for op, scan in ops.corner_pooling.SCANS.items():
            ours = partial(getattr(ops, op), opreg.tensor(x))
            theirs, share = partial(running_maximum, x, *scan), 0.8 if scan.axis == 2 else 0.7
            yield Race(f"{op} {name(dtype)}", ours, theirs, moved, share)
            _, max_map = ours()
            yield Race(
                f"{op}_grad {name(dtype)}",
                partial(getattr(ops, f"{op}_grad"), *ours.args, max_map, opreg.tensor(grad)),
                partial(scatter, grad, scan.axis, torch.from_dlpack(max_map).long()),
                moved,
            )


def batched_patches(dtype: torch.dtype) -> Iterator[Race]:
    x = torch.randn(64, 64, 56, 56, device="cuda").to(dtype)
    theirs = partial(functional.unfold, x, 3, padding=1)
    col = theirs()
    moved, share = x.nbytes + col.nbytes, 0.7 if dtype.itemsize == 2 else 0.8
    ours = partial(ops.unfold, opreg.tensor(x), 3, paddings=1)
    yield Race(f"unfold {name(dtype)}", ours, theirs, moved, share)
    ours = partial(ops.fold, opreg.tensor(col), 56, 3, paddings=1)
    yield Race(f"fold {name(dtype)}", ours, partial(functional.fold, col, 56, 3, padding=1), moved)


def single_patches(dtype: torch.dtype, col_format: str, data_format: str) -> Iterator[Race]:
    """torch has CFO from NCHW alone, so it permutes for the others."""
    channels, side = 256, 224
    is_ocf, is_last = col_format == "OCF", data_format == "NHWC"
    shape = (side, side, channels) if is_last else (channels, side, side)
    image = torch.randn(shape, device="cuda").to(dtype)

    def their_im2col() -> torch.Tensor:
        col = functional.unfold(image.permute(2, 0, 1) if is_last else image, 3, padding=1)
        if is_ocf:
            return col.T.contiguous().view(side, side, channels, 3, 3)
        return col.view(channels, 3, 3, side, side)

    def their_col2im() -> torch.Tensor:
        flat = col.view(side * side, -1).T if is_ocf else col.view(-1, side * side)
        summed = functional.fold(flat, side, 3, padding=1)
        return summed.permute(1, 2, 0).contiguous() if is_last else summed

    col = their_im2col()
    attrs = {"paddings": 1, "col_format": col_format, "data_format": data_format}
    case, moved = f"{name(dtype)} {col_format} {data_format}", image.nbytes + col.nbytes
    share = 0.7 if is_ocf or is_last or dtype.itemsize == 2 else 0.8
    ours = partial(ops.im2col, opreg.tensor(image), 3, **attrs)
    yield Race(f"im2col {case}", ours, their_im2col, moved, share)
    summed = partial(ops.col2im, opreg.tensor(col), side, **attrs)
    yield Race(f"col2im {case}", lambda: summed().to(layout="PLAIN"), their_col2im, moved)


def races() -> Iterator[Race]:
    yield from max_pools()
    yield from corner_pools()
    for dtype in (torch.float32, torch.float16, torch.complex64):
        yield from batched_patches(dtype)
    for dtype in (torch.float32, torch.float16):
        for col_format in ("CFO", "OCF"):
            for data_format in ("NCHW", "NHWC"):
                yield from single_patches(dtype, col_format, data_format)


def check(race: Race) -> None:
    got, want = (out[0] if isinstance(out, tuple) else out for out in (race.ours(), race.theirs()))
    slack = 8 * torch.finfo(want.dtype).eps * float(want.abs().max())
    torch.testing.assert_close(torch.from_dlpack(got), want, rtol=0, atol=slack)


def kernels() -> Iterator[Row]:
    bandwidth = copy_bandwidth()
    copy, rows = f"copy at {bandwidth / 1e12:.2f} TB/s", []
    for race in races():
        check(race)
        seconds = gpu_seconds(ours=race.ours, theirs=race.theirs)
        rows.append(Row(race.case, "torch", seconds["ours"], seconds["theirs"], target=1))
        yield rows[-1]
        yield Row(race.case, copy, seconds["ours"], race.moved / bandwidth, race.share)
    yield geometric_mean("geometric mean of the kernels", rows, target=2.5)


def host_times() -> Iterator[Row]:
    x = torch.ones(16, device="cuda")
    ours = opreg.tensor(x.cpu(), device="cuda")
    calls = {
        "ours": lambda: ops.add(ours, ours),
        "borrowing": lambda: ops.add(x, x),
        "theirs": lambda: torch.add(x, x),
    }
    seconds = interleave({who: host_timer(call) for who, call in calls.items()})
    yield Row("host time of a small add", "torch", seconds["ours"], seconds["theirs"], 1)
    yield Row("with torch's tensors", "torch", seconds["borrowing"], seconds["theirs"], 0.5)


def measure() -> Iterator[Row]:
    with opreg.options(fallback="error"), opreg.use("cuda"), torch.inference_mode():
        yield from kernels()
        yield from cuda_layers.measure()
        yield from host_times()
        yield from cuda_resnet.measure()
