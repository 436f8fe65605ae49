"""Images to patches and back. Here, four pads are (top, left, bottom, right)."""

from collections.abc import Callable, Iterator
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import COMPLEX, FLOATS
from opreg.op import Attrs, Choice
from opreg.ops import checks, windows
from opreg.ops.checks import Ints
from opreg.ops.sampling import DType, Rng, channels_last, geometries, values
from opreg.tensors import TensorLike

DTYPES = (*FLOATS, *COMPLEX)
_TO_OCF, _TO_CFO = (3, 4, 0, 1, 2), (2, 3, 4, 0, 1)


def _normalize(x: Spec, **attrs: Any) -> Attrs:
    """Pairs, and four pads."""
    pairs = ("kernel_sizes", "output_sizes", "strides", "dilations")
    normal = {name: checks.pair(name, attrs[name]) for name in pairs if name in attrs}
    pads = checks.integers("paddings", attrs["paddings"], [2, 4], least=0)
    checks.choice("col_format", attrs.get("col_format", "CFO"), ("CFO", "OCF"))
    return normal | {"paddings": pads if len(pads) == 4 else pads * 2}


def window_axes(size: windows.Pair, kernel: windows.Pair, attrs: Attrs) -> list[windows.WindowAxis]:
    """How a kernel moves over an image of `size`, given normalised attributes."""
    top, left, bottom, right = attrs["paddings"]
    pads = (top, bottom, left, right)
    return windows.window_axes(size, kernel, attrs["strides"], attrs["dilations"], pads)


def _counts(size: windows.Pair, kernel: windows.Pair, attrs: Attrs) -> windows.Pair:
    return tuple(axis.count() for axis in window_axes(size, kernel, attrs))


def _im2col_specs(im: Spec, *, kernel_sizes: windows.Pair, col_format: str, **attrs: Any) -> Spec:
    checks.image("im", im, 3)
    patch, counts = (im.shape[0], *kernel_sizes), _counts(im.shape[1:], kernel_sizes, attrs)
    return checks.output((*patch, *counts) if col_format == "CFO" else (*counts, *patch), im.dtype)


def _col2im_specs(col: Spec, *, output_sizes: windows.Pair, col_format: str, **attrs: Any) -> Spec:
    checks.rank("col", col, 5)
    checks.expect(all(col.shape), "col with no axis of size 0", col.shape)
    shape = col.shape if col_format == "CFO" else tuple(col.shape[axis] for axis in _TO_CFO)
    counts = _counts(output_sizes, shape[1:3], attrs)
    checks.expect(shape[3:] == counts, f"{counts} windows in col", shape[3:])
    return checks.output((shape[0], *output_sizes), col.dtype)


def _unfold_specs(x: Spec, *, kernel_sizes: windows.Pair, **attrs: Any) -> Spec:
    checks.image("x", x)
    rows, columns = _counts(x.shape[2:], kernel_sizes, attrs)
    patch = x.shape[1] * kernel_sizes[0] * kernel_sizes[1]
    return checks.output((x.shape[0], patch, rows * columns), x.dtype)


def _fold_specs(x: Spec, *, output_sizes: Any, kernel_sizes: Any, **attrs: Any) -> Spec:
    checks.rank("x", x, 3)
    (batch, patch, count), taps = x.shape, kernel_sizes[0] * kernel_sizes[1]
    rows, columns = _counts(output_sizes, kernel_sizes, attrs)
    checks.expect(patch and patch % taps == 0, f"x.shape[1] to be a multiple of {taps}", patch)
    checks.expect(count == rows * columns, f"x.shape[2] to be {rows} * {columns} windows", count)
    return checks.output((batch, patch // taps, *output_sizes), x.dtype)


def _gather(images: np.ndarray, kernel: windows.Pair, attrs: Attrs) -> np.ndarray:
    """`[..., H, W]` to `[..., kh, kw, OH, OW]`."""
    size = images.shape[-2:]
    counts = _counts(size, kernel, attrs)
    col = np.zeros((*images.shape[:-2], *kernel, *counts), images.dtype)
    for i, j, holding, pixels in windows.taps(window_axes(size, kernel, attrs), counts):
        col[..., i, j, :, :][holding] = images[pixels]
    return col


@np.errstate(all="ignore")
def _scatter(col: np.ndarray, size: windows.Pair, attrs: Attrs) -> np.ndarray:
    """`[..., kh, kw, OH, OW]` to `[..., H, W]`."""
    precise = np.complex128 if col.dtype.kind == "c" else np.float64
    images = np.zeros((*col.shape[:-4], *size), precise)
    for i, j, holding, pixels in windows.taps(
        window_axes(size, col.shape[-4:-2], attrs), col.shape[-2:]
    ):
        images[pixels] += col[..., i, j, :, :][holding].astype(precise)
    return images.astype(col.dtype)


def _im2col_reference(im: np.ndarray, **attrs: Any) -> np.ndarray:
    col = _gather(im, attrs["kernel_sizes"], attrs)
    return col if attrs["col_format"] == "CFO" else col.transpose(_TO_OCF)


def _col2im_reference(col: np.ndarray, **attrs: Any) -> np.ndarray:
    cfo = col if attrs["col_format"] == "CFO" else col.transpose(_TO_CFO)
    return _scatter(cfo, attrs["output_sizes"], attrs)


def _unfold_reference(x: np.ndarray, **attrs: Any) -> np.ndarray:
    col = _gather(x, attrs["kernel_sizes"], attrs)
    return col.reshape(len(x), -1, col.shape[-2] * col.shape[-1])


def _fold_reference(x: np.ndarray, *, output_sizes: Any, kernel_sizes: Any, **attrs: Any) -> Any:
    col = x.reshape(len(x), -1, *kernel_sizes, *_counts(output_sizes, kernel_sizes, attrs))
    return _scatter(col, output_sizes, attrs)


def _im2col_gradient(
    call: Callable[..., Any], im: Any, col_grad: Any, kernel_sizes: Any, **attrs: Any
) -> Any:
    size = im.shape[1:] if attrs["data_format"] == "NCHW" else im.shape[:2]
    return call("col2im", col_grad, size, **attrs)


def _col2im_gradient(
    call: Callable[..., Any], col: Any, im_grad: Any, output_sizes: Any, **attrs: Any
) -> Any:
    kernel = col.shape[1:3] if attrs["col_format"] == "CFO" else col.shape[3:]
    return call("im2col", im_grad, kernel, **attrs)


def _unfold_gradient(call: Callable[..., Any], x: Any, out_grad: Any, **attrs: Any) -> Any:
    return call("fold", out_grad, x.shape[2:], **attrs)


def _fold_gradient(call: Callable[..., Any], out_grad: Any, output_sizes: Any, **attrs: Any) -> Any:
    return call("unfold", out_grad, **attrs)


def _geometries(rng: Rng) -> Iterator[tuple[int, windows.Pair, windows.Pair, Attrs]]:
    yield 1, (1, 1), (1, 1), {"strides": (1, 1), "dilations": (1, 1), "paddings": (0, 0, 0, 0)}
    yield 4, (6, 37), (3, 3), {"strides": (1, 1), "dilations": (1, 1), "paddings": (1, 1, 1, 1)}
    yield 2, (9, 8), (3, 2), {"strides": (1, 2), "dilations": (3, 1), "paddings": (0, 4, 1, 0)}
    yield from geometries(rng)


def _im2col_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    for channels, size, kernel, window in _geometries(rng):
        im = values(rng, dtype, channels, *size)
        for col_format in ("CFO", "OCF"):
            attrs = {"kernel_sizes": kernel, "col_format": col_format, **window}
            yield Sample(im, **attrs)
            yield Sample(channels_last(im), data_format="NHWC", **attrs)


def _col2im_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    for channels, size, kernel, window in _geometries(rng):
        col = values(rng, dtype, channels, *kernel, *_counts(size, kernel, window))
        for data_format in ("NCHW", "NHWC"):
            attrs = {"output_sizes": size, "data_format": data_format, **window}
            yield Sample(col, **attrs)
            yield Sample(col.transpose(_TO_OCF).copy(), col_format="OCF", **attrs)


def _unfold_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    yield Sample(values(rng, dtype, 0, 16, 8, 8), kernel_sizes=3)
    for channels, size, kernel, window in _geometries(rng):
        yield Sample(values(rng, dtype, 2, channels, *size), kernel_sizes=kernel, **window)


def _fold_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    yield Sample(values(rng, dtype, 0, 8, 9), output_sizes=4, kernel_sizes=2)
    for channels, size, kernel, window in _geometries(rng):
        shape = _unfold_specs(
            Spec((2, channels, *size), dtype), kernel_sizes=kernel, **window
        ).shape
        yield Sample(values(rng, dtype, *shape), output_sizes=size, kernel_sizes=kernel, **window)


@define_op(
    inputs=["im"],
    outputs=["col"],
    images=["im"],
    channel_axis=0,
    dtypes=DTYPES,
    normalize=_normalize,
    infer=_im2col_specs,
    reference=_im2col_reference,
    samples=_im2col_samples,
    gradient=_im2col_gradient,
)
def im2col(
    im: TensorLike,
    kernel_sizes: Ints,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    dilations: Ints = (1, 1),
    col_format: str = "CFO",
    data_format: str = "NCHW",
    **choice: Unpack[Choice],
) -> Tensor:
    """Copy every window of one image, `[C, H, W]` or with "NHWC" `[H, W, C]`; padding reads as 0.

    The result is `[C, kh, kw, OH, OW]` for `col_format` "CFO" and `[OH, OW, C, kh, kw]` for "OCF".
    `paddings` is (height, width) or (top, left, bottom, right).
    """


@define_op(
    inputs=["col"],
    outputs=["im"],
    images=["im"],
    channel_axis=0,
    dtypes=DTYPES,
    normalize=_normalize,
    infer=_col2im_specs,
    reference=_col2im_reference,
    samples=_col2im_samples,
    gradient=_col2im_gradient,
)
def col2im(
    col: TensorLike,
    output_sizes: Ints,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    dilations: Ints = (1, 1),
    col_format: str = "CFO",
    data_format: str = "NCHW",
    **choice: Unpack[Choice],
) -> Tensor:
    """The adjoint of `im2col`: add each entry to the pixel that it would be read from."""


@define_op(
    inputs=["x"],
    dtypes=DTYPES,
    normalize=_normalize,
    infer=_unfold_specs,
    reference=_unfold_reference,
    samples=_unfold_samples,
    gradient=_unfold_gradient,
)
def unfold(
    x: TensorLike,
    kernel_sizes: Ints,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    dilations: Ints = (1, 1),
    **choice: Unpack[Choice],
) -> Tensor:
    """`im2col` for a batch: `[N, C, H, W]` to `[N, C*kh*kw, OH*OW]`."""


@define_op(
    inputs=["x"],
    dtypes=DTYPES,
    normalize=_normalize,
    infer=_fold_specs,
    reference=_fold_reference,
    samples=_fold_samples,
    gradient=_fold_gradient,
)
def fold(
    x: TensorLike,
    output_sizes: Ints,
    kernel_sizes: Ints,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    dilations: Ints = (1, 1),
    **choice: Unpack[Choice],
) -> Tensor:
    """The adjoint of `unfold`: `[N, C*kh*kw, OH*OW]` to `[N, C, H, W]`, summing overlaps."""
