"""Pooling over windows."""

from collections.abc import Iterator
from itertools import product
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS
from opreg.op import Attrs, Choice
from opreg.ops import checks, windows
from opreg.ops.checks import Ints
from opreg.ops.sampling import DType, Rng, channels_last, contested, geometries, values
from opreg.tensors import TensorLike

INDEXED_DTYPES = ("float16", "bfloat16", "float32")


def normalize(x: Spec, *gradient_inputs: Spec, **attrs: Any) -> Attrs:
    """Pairs and four explicit pads. Global and evenly adaptive pooling become plain windows."""
    checks.image("x", x)
    size, kernel = x.shape[2:], checks.pair("kernel_size", attrs["kernel_size"])
    algorithm = attrs.get("padding_algorithm", "EXPLICIT")
    strides, _, pads = windows.explicit(
        size, kernel, attrs["strides"], 1, attrs["paddings"], algorithm
    )
    flags = ("ceil_mode", "exclusive", "global_pooling", "adaptive")
    normal = attrs | {name: checks.flag(name, attrs[name]) for name in flags if name in attrs}
    if "pooling_type" in attrs:
        checks.choice("pooling_type", attrs["pooling_type"], ("max", "avg"))
    else:
        checks.expect(not normal["adaptive"], "adaptive=False (pool2d can adapt)", True)
    if normal["global_pooling"] or normal["adaptive"]:
        cells = (1, 1) if normal["global_pooling"] else kernel
        uneven = bool(size[0] % cells[0] or size[1] % cells[1])
        kernel = cells if uneven else (size[0] // cells[0], size[1] // cells[1])
        strides, pads = (1, 1) if uneven or cells == (1, 1) else kernel, (0, 0, 0, 0)
        normal |= {
            "adaptive": uneven,
            "global_pooling": False,
            "ceil_mode": False,
            "exclusive": True,
        }
    normal |= {"kernel_size": kernel, "strides": strides, "paddings": pads}
    normal["padding_algorithm"] = "EXPLICIT"
    return {name: normal[name] for name in attrs}


def _window_axes(size: windows.Pair, attrs: Attrs) -> list[windows.WindowAxis]:
    return windows.window_axes(
        size, attrs["kernel_size"], attrs["strides"], (1, 1), attrs["paddings"]
    )


def window_bounds(size: windows.Pair, attrs: Attrs) -> list[np.ndarray]:
    """Per axis, a row for each window: its first pixel, its end, and its length for an average."""
    bounds = []
    for axis in _window_axes(size, attrs):
        if attrs["adaptive"]:
            cell = np.arange(axis.kernel)
            start, end = cell * axis.size // axis.kernel, -(-(cell + 1) * axis.size // axis.kernel)
        else:
            start = np.arange(axis.count(attrs.get("ceil_mode", False))) * axis.stride - axis.before
            end = np.minimum(start + axis.kernel, axis.size + axis.after)
        first, stop = np.maximum(start, 0), np.minimum(end, axis.size)
        length = stop - first if attrs.get("exclusive", True) else end - start
        bounds.append(np.stack([first, stop, length], axis=1))
    return bounds


def pool2d_specs(x: Spec, **attrs: Any) -> Spec:
    counts = list(attrs["kernel_size"])
    for at, axis in enumerate(() if attrs["adaptive"] else _window_axes(x.shape[2:], attrs)):
        counts[at] = axis.count(attrs.get("ceil_mode", False))
        if axis.before >= axis.kernel or (counts[at] - 1) * axis.stride - axis.before >= axis.size:
            checks.refuse(
                "a real pixel in every window",
                f"windows of {axis.kernel}, {axis.stride} apart, over {axis.size} pixels "
                f"padded by {axis.before} and {axis.after}",
            )
    return checks.output((*x.shape[:2], *counts), x.dtype)


def _max_pool_specs(x: Spec, **attrs: Any) -> tuple[Spec, Spec]:
    checks.expect(x.shape[2] * x.shape[3] < 2**31, "a plane that int32 can index", x.shape[2:])
    out = pool2d_specs(x, **attrs)
    return out, Spec(out.shape, np.dtype(np.int32))


def _grad_specs(x: Spec, out: Spec, saved_idx: Spec, out_grad: Spec, **attrs: Any) -> Spec:
    shape = _max_pool_specs(x, **attrs)[0].shape
    for name, spec in (("out", out), ("saved_idx", saved_idx), ("out_grad", out_grad)):
        checks.shape(name, spec, shape)
        checks.dtype(name, spec, np.int32 if name == "saved_idx" else x.dtype)
    return x


def _max_pool_reference(x: np.ndarray, **attrs: Any) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = window_bounds(x.shape[2:], attrs)
    positions = np.arange(x.shape[2] * x.shape[3]).reshape(x.shape[2:])
    saved_idx = np.empty((*x.shape[:2], len(rows), len(columns)), np.int32)
    for (y, (top, bottom, _)), (z, (left, right, _)) in product(
        enumerate(rows), enumerate(columns)
    ):
        window = x[:, :, top:bottom, left:right].reshape(*x.shape[:2], -1).astype(np.float64)
        largest = np.fmax.reduce(window, axis=-1, keepdims=True)  # NaN only if all are
        winner = (window == largest).argmax(axis=-1)
        saved_idx[:, :, y, z] = positions[top:bottom, left:right].ravel()[winner]
    out = np.take_along_axis(_planes(x), _planes(saved_idx), axis=-1)
    return out.reshape(saved_idx.shape), saved_idx


@np.errstate(all="ignore")
def _pool2d_reference(x: np.ndarray, **attrs: Any) -> np.ndarray:
    if attrs["pooling_type"] == "max":
        return _max_pool_reference(x, **attrs)[0]
    rows, columns = window_bounds(x.shape[2:], attrs)
    out = np.empty((*x.shape[:2], len(rows), len(columns)))
    for (y, row), (z, column) in product(enumerate(rows), enumerate(columns)):
        window = x[:, :, row[0] : row[1], column[0] : column[1]].astype(np.float64)
        out[:, :, y, z] = window.sum(axis=(2, 3)) / (row[2] * column[2])
    return out.astype(x.dtype)


def scatter_add(
    shape: tuple[int, ...], index: np.ndarray, grad: np.ndarray, name: str
) -> np.ndarray:
    """Zeros of `shape`, plus each element of `grad` where `index` points along the last axis."""
    low, high = index.min(), index.max()
    checks.expect(low >= 0 and high < shape[-1], f"{name} below {shape[-1]}", f"{low} to {high}")
    total = np.zeros(shape)
    np.add.at(total, (*np.indices(index.shape, sparse=True)[:-1], index), grad.astype(np.float64))
    return total.astype(grad.dtype)


def _grad_reference(
    x: np.ndarray, out: np.ndarray, saved_idx: np.ndarray, out_grad: np.ndarray, **attrs: Any
) -> np.ndarray:
    total = scatter_add(_planes(x).shape, _planes(saved_idx), _planes(out_grad), "saved_idx")
    return total.reshape(x.shape)


def _planes(images: np.ndarray) -> np.ndarray:
    return images.reshape(*images.shape[:2], images.shape[2] * images.shape[3])


def _windows(rng: Rng) -> Iterator[tuple[tuple[int, ...], Attrs]]:
    yield (1, 1, 1, 1), {"kernel_size": 1}
    yield (0, 16, 8, 8), {"kernel_size": 2}
    yield (2, 16, 8, 38), {"kernel_size": 2, "strides": 2}
    yield (2, 17, 9, 37), {"kernel_size": 3, "strides": 2, "paddings": 1}
    yield (1, 3, 5, 19), {"kernel_size": 3, "paddings": 1}
    yield (2, 19, 7, 5), {"kernel_size": 2, "global_pooling": True}
    for channels, size, kernel, window in geometries(rng):
        pads = tuple(min(p, kernel[at // 2] - 1) for at, p in enumerate(window["paddings"]))
        attrs = {"kernel_size": kernel, "strides": window["strides"], "paddings": pads}
        yield (2, channels, *size), attrs


def _max_pool_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    for shape, attrs in _windows(rng):
        yield Sample(values(rng, dtype, *shape), **attrs)
        yield Sample(contested(rng, dtype, *shape), **attrs)
        yield Sample(channels_last(contested(rng, dtype, *shape)), data_format="NHWC", **attrs)


def _grad_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    for shape, attrs in _windows(rng):
        x = values(rng, dtype, *shape)
        out, saved_idx = (t.numpy() for t in max_pool2d_v2(x, **attrs, backend="reference"))
        inputs = (x, out, saved_idx, values(rng, dtype, *out.shape))
        yield Sample(*inputs, **attrs)
        yield Sample(*map(channels_last, inputs), data_format="NHWC", **attrs)


def pool2d_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    cases: list[tuple[tuple[int, ...], Attrs]] = [
        ((1, 17, 8, 7), {"kernel_size": (3, 2), "strides": 2, "ceil_mode": True}),
        ((1, 3, 6, 8), {"kernel_size": 3, "strides": 2, "paddings": 1, "ceil_mode": True}),
        ((1, 9, 7, 6), {"kernel_size": (4, 3), "strides": 2, "padding_algorithm": "SAME"}),
        ((2, 17, 7, 10), {"kernel_size": (3, 4), "adaptive": True}),
        ((1, 3, 4, 6), {"kernel_size": (5, 2), "adaptive": True}),
        ((1, 8, 6, 8), {"kernel_size": (3, 2), "adaptive": True}),
        ((2, 6, 7, 5), {"kernel_size": 3, "paddings": (2, 0, 0, 1), "data_format": "NHWC"}),
    ]
    for shape, attrs in (*_windows(rng), *cases):
        x = values(rng, dtype, *shape)
        yield Sample(x, **attrs)
        yield Sample(x, pooling_type="avg", **attrs)
        yield Sample(x, pooling_type="avg", exclusive=False, **attrs)


@define_op(
    inputs=["x"],
    outputs=["out", "saved_idx"],
    images=["x", "out", "saved_idx"],
    dtypes=INDEXED_DTYPES,
    normalize=normalize,
    infer=_max_pool_specs,
    reference=_max_pool_reference,
    samples=_max_pool_samples,
    gradient="max_pool2d_v2_grad",
)
def max_pool2d_v2(
    x: TensorLike,
    kernel_size: Ints,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    data_format: str = "NCHW",
    global_pooling: bool = False,
    adaptive: bool = False,
    **choice: Unpack[Choice],
) -> tuple[Tensor, Tensor]:
    """The maximum of each window, and where it was: `saved_idx = h*W + w`, in int32.

    Padding never wins. Among equals the first in row-major order wins, and NaN loses to every
    number. `adaptive=True` is an error.
    """


@define_op(
    inputs=["x", "out", "saved_idx", "out_grad"],
    outputs=["x_grad"],
    images=["x", "out", "saved_idx", "out_grad", "x_grad"],
    dtypes=INDEXED_DTYPES,
    normalize=normalize,
    infer=_grad_specs,
    reference=_grad_reference,
    samples=_grad_samples,
)
def max_pool2d_v2_grad(  # type: ignore[misc]  # its `out` is an input
    x: TensorLike,
    out: TensorLike,
    saved_idx: TensorLike,
    out_grad: TensorLike,
    kernel_size: Ints,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    data_format: str = "NCHW",
    global_pooling: bool = False,
    adaptive: bool = False,
    **choice: Unpack[Choice],
) -> Tensor:
    """Sum each element of `out_grad` into the pixel that `saved_idx` names.

    `x` and `out` supply only shapes and dtype.
    """


@define_op(
    inputs=["x"],
    images=["x", "out"],
    dtypes=FLOATS,
    normalize=normalize,
    infer=pool2d_specs,
    reference=_pool2d_reference,
    samples=pool2d_samples,
)
def pool2d(
    x: TensorLike,
    kernel_size: Ints,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: str = "NCHW",
    pooling_type: str = "max",
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: str = "EXPLICIT",
    **choice: Unpack[Choice],
) -> Tensor:
    """The maximum ("max", as in `max_pool2d_v2`) or the mean ("avg") of each window.

    A mean divides by the number of real pixels if `exclusive`, else by the window's area within the
    padded image. With `adaptive`, `kernel_size` is the size of the output. `global_pooling` gives
    one cell and overrides `adaptive`. A window without a real pixel is an error.
    """
