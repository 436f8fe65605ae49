"""The cpu backend against torch, through the public ops and with every output checked."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import opreg
from benchmarks.harness import Row, race
from opreg import ops
from opreg.ops.corner_pooling import SCANS
from opreg.testing import assert_close

FORMATS = ("NCHW", "NHWC")

_rng = np.random.default_rng(0)


def normal(*shape: int) -> torch.Tensor:
    return torch.from_numpy(_rng.standard_normal(shape, np.float32))


def in_format(image: torch.Tensor, data_format: str) -> tuple[torch.Tensor, np.ndarray]:
    """The same bytes, for torch and for us."""
    if data_format == "NCHW":
        return image, image.numpy()
    image = image.contiguous(memory_format=torch.channels_last)
    return image, image.permute(0, 2, 3, 1).numpy()


def check(ours: opreg.Tensor, theirs: torch.Tensor, data_format: str = "NCHW") -> None:
    expected = theirs.permute(0, 2, 3, 1) if data_format == "NHWC" else theirs
    assert_close(ours, expected.numpy().astype(ours.dtype))


def checked_race(
    case: str,
    ours: Callable[[], Any],
    theirs: Callable[[], Any],
    target: float | None = None,
    data_format: str = "NCHW",
) -> Row:
    got, want = ours(), theirs()
    for pair in zip(got, want, strict=True) if isinstance(got, tuple) else [(got, want)]:
        check(*pair, data_format)
    return race(case, ours, theirs, target=target)


def corner_pools() -> Iterator[Row]:
    """torch is timed on a bare cummax: the flips that top and left would need are not counted."""
    x = normal(2, 128, 128, 128)
    for name, (axis, backwards) in SCANS.items():
        pool = partial(getattr(ops, name), x.numpy())
        flip = [axis] if backwards else []
        out, max_map = pool()
        check(out, x.flip(flip).cummax(axis).values.flip(flip))
        index = torch.from_numpy(max_map.numpy()).long()
        check(out, x.gather(axis, index))
        yield race(f"{name} (2,128,128,128)", pool, partial(x.cummax, axis), target=4)
        if not backwards:
            yield checked_race(
                f"{name}_grad",
                partial(getattr(ops, f"{name}_grad"), x.numpy(), max_map, x.numpy()),
                partial(torch.ops.aten.cummaxmin_backward, x, x, index, axis),
            )


def patches() -> Iterator[Row]:
    x = normal(8, 64, 56, 56)
    for stride in (1, 2):
        case = f"3x3 stride {stride} (8,64,56,56)"
        col = functional.unfold(x, 3, 1, 1, stride)
        yield checked_race(
            f"unfold {case}",
            partial(ops.unfold, x.numpy(), 3, stride, 1),
            partial(functional.unfold, x, 3, 1, 1, stride),
            target=5,
        )
        yield checked_race(
            f"fold {case}",
            partial(ops.fold, col.numpy(), 56, 3, stride, 1),
            partial(functional.fold, col, 56, 3, 1, 1, stride),
            target=5,
        )


def max_pools() -> Iterator[Row]:
    for data_format, target in (("NCHW", 2), ("NHWC", 1)):
        theirs, ours = in_format(normal(8, 64, 112, 112), data_format)
        for kernel, stride, padding in ((2, 2, 0), (3, 2, 1)):
            window = (kernel, stride, padding)
            pool = partial(ops.max_pool2d_v2, ours, *window, data_format)
            peer = partial(functional.max_pool2d, theirs, *window, return_indices=True)
            case = f"{kernel}x{kernel} stride {stride} {data_format} (8,64,112,112)"
            yield checked_race(f"max_pool2d_v2 {case}", pool, peer, target, data_format)
        (out, saved_idx), (grad, index) = pool(), peer()
        backward = torch.ops.aten.max_pool2d_with_indices_backward
        yield checked_race(
            f"max_pool2d_v2_grad {case}",
            partial(ops.max_pool2d_v2_grad, ours, out, saved_idx, out, *window, data_format),
            partial(backward, grad, theirs, *window, 1, False, index),
            data_format=data_format,
        )


def convolutions() -> Iterator[Row]:
    cases = [
        ("conv2d 3x3", (8, 64, 56, 56), (64, 64, 3, 3), 1, 1, 1),
        ("conv2d 1x1", (8, 256, 56, 56), (64, 256, 1, 1), 1, 0, 1),
        ("conv2d 3x3", (1, 512, 7, 7), (512, 512, 3, 3), 1, 1, 1),
        ("conv2d depthwise", (8, 128, 56, 56), (128, 1, 3, 3), 1, 1, 128),
        ("conv2d_transpose to 3 channels", (64, 64, 32, 32), (64, 3, 4, 4), 2, 1, 1),
        ("conv2d_transpose to 128 channels", (16, 256, 8, 8), (256, 128, 4, 4), 2, 1, 1),
    ]
    for case, shape, filter_shape, stride, padding, groups in cases:
        name = case.split()[0]
        op, peer = getattr(ops, name), functional.conv2d
        peer = functional.conv_transpose2d if name == "conv2d_transpose" else peer
        for data_format in FORMATS:
            theirs, ours = in_format(normal(*shape), data_format)
            weight, _ = in_format(normal(*filter_shape), data_format)
            attrs = {"strides": stride, "paddings": padding, "data_format": data_format}
            yield checked_race(
                f"{case} {data_format} {shape}".replace(", ", ","),
                partial(op, ours, opreg.constant(weight.numpy()), groups=groups, **attrs),
                partial(peer, theirs, weight, None, stride, padding, groups=groups),
                data_format=data_format,
            )


def layout_transforms() -> Iterator[Row]:
    x = normal(8, 64, 56, 56)
    plain = ops.relu(x.numpy())  # a result of cpu, which that backend then transforms
    x = x.relu()
    last = x.contiguous(memory_format=torch.channels_last)
    peers = [
        (plain, "NHWC", partial(x.contiguous, memory_format=torch.channels_last)),
        (plain.to(layout="NHWC"), "NCHW", last.contiguous),
        (plain, "nChw16c", x.unflatten(1, (-1, 16)).permute(0, 1, 3, 4, 2).contiguous),
    ]
    for source, layout, peer in peers:
        transform = partial(source.to, layout=layout)
        check(transform(), x)
        yield race(f"{source.layout} to {layout} (8,64,56,56)", transform, peer)


def measure() -> Iterator[Row]:
    with opreg.use("cpu"), opreg.options(fallback="error"):
        for group in (corner_pools, patches, max_pools, convolutions, layout_transforms):
            yield from group()
