"""Layer, RMS and group norm."""

from typing import Any

import numpy as np

from opreg import Arg, Context, Key, Spec, ops
from opreg.backends.host.kernel import (
    PLAIN,
    Run,
    Scratch,
    Stage,
    Stages,
    dtype_of,
    ends_with,
    kernel,
    threads_of,
)
from opreg.backends.host.lines import Extent, Lines, Walk, lines
from opreg.backends.host.vectors import lanes_of
from opreg.codegen import INLINE, Code, Number, Pointer, generated
from opreg.dtypes import sum_dtype
from opreg.layouts import NHWC

DType = np.dtype[Any]


def _in_rows(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    follows = name == "out" or (name == "x" and ends_with(spec, spec.ndim - attrs["axis"]))
    return None if follows else PLAIN


@kernel(ops.layer_norm, "rowwise", args=_in_rows)
def layer_norm(
    ctx: Context, x: Spec, scale: Spec | None, bias: Spec | None, *, epsilon: float, axis: int
) -> Run:
    function = _rows(x.dtype, dtype_of(scale), dtype_of(bias), is_centered=True)
    return _by_rows(ctx, function, x, epsilon, axis)


@kernel(ops.rms_norm, "rowwise", args=_in_rows)
def rms_norm(ctx: Context, x: Spec, scale: Spec | None, *, epsilon: float, axis: int) -> Run:
    return _by_rows(ctx, _rows(x.dtype, dtype_of(scale), None, is_centered=False), x, epsilon, axis)


def _by_rows(ctx: Context, function: Any, x: Spec, epsilon: float, axis: int) -> Run:
    width = Extent.along(x, range(axis, x.ndim)).length
    return Run(ctx, function, x.size // width, 2 * x.size, epsilon, width, 1)


@generated
def _rows(
    code: Code, dtype: DType, scale_dtype: DType | None, bias_dtype: DType | None, is_centered: bool
) -> None:
    x, scale, bias, out = _arrays(code, dtype, scale_dtype, bias_dtype, dtype)
    epsilon, real = code.number(np.float64), sum_dtype(dtype)
    for row in lines(code, Walk(lanes_of(dtype))):
        mean, variance = _moments(row, x, is_centered)
        gain = 1 / np.sqrt((variance + epsilon).astype(real))
        for place in row.places():
            value = (place.load(x) - mean) * gain
            if scale:
                value *= scale.load(place.position, place.mask)
            if bias:
                value += bias.load(place.position, place.mask)
            place.store(out, value)


def _arrays(code: Code, *dtypes: DType | None) -> list[Any]:
    return [None if dtype is None else code.array(dtype) for dtype in dtypes]


def _moments(line: Lines, x: Pointer, is_centered: bool = True) -> tuple[Number, Number]:
    """The mean, and in float64 the mean square around it."""
    real, share, mean = sum_dtype(x.dtype), 1 / line.length.astype(np.float64), 0
    if is_centered:
        mean = (line.sum(lambda place: place.load(x), real) * share).astype(real)
    return mean, line.sum(lambda place: (place.load(x) - mean) ** 2, real) * share


def _as_images(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    return None if spec.layout.is_plain or spec.layout == NHWC else PLAIN


@kernel(ops.group_norm, "by_channel", args=_as_images)
class GroupNorm(Stages):
    """Three launches, which share a table with three numbers for each channel of each image."""

    def __init__(
        self,
        ctx: Context,
        x: Spec,
        scale: Spec | None,
        bias: Spec | None,
        *,
        epsilon: float,
        groups: int,
    ) -> None:
        (batch, channels), threads, real = x.shape[:2], threads_of(ctx), sum_dtype(x.dtype)
        pixels, is_plain = x.size // (batch * channels), x.layout.is_plain
        extent = (
            Extent(batch * channels, pixels, 1) if is_plain else Extent(batch, pixels, channels)
        )
        (walk, tasks), pitch = extent.walk(x.dtype), batch * channels
        self._table_bytes = 3 * pitch * real.itemsize
        self._measure = _channel_moments(x.dtype, walk).prepare(
            threads, tasks, 2 * x.size, pitch, *extent[1:]
        )
        self._merge = _group_terms(real, dtype_of(scale), dtype_of(bias)).prepare(
            INLINE, batch * groups, 0, pitch, groups, channels // groups, epsilon
        )
        width = pixels if is_plain else channels
        self._apply = _scale_and_shift(x.dtype, is_plain).prepare(
            threads, x.size // width, x.size, pitch, pixels, width
        )

    def stages(self, ctx: Context, scratch: Scratch, out: np.ndarray, *inputs: Any) -> list[Stage]:
        (x, *affine), table = (
            [each for each in inputs if each is not None],
            scratch(self._table_bytes),
        )
        return [
            (self._measure, x, table),
            (self._merge, table, *affine),
            (self._apply, x, table, out),
        ]


@generated
def _channel_moments(code: Code, dtype: DType, walk: Walk) -> None:
    x, table, pitch = code.array(dtype), code.array(sum_dtype(dtype)), code.number()
    for line in lines(code, walk):
        for at, moment in enumerate(_moments(line, x)):
            line.put(table + at * pitch, moment)


@generated
def _group_terms(
    code: Code, real: DType, scale_dtype: DType | None, bias_dtype: DType | None
) -> None:
    """Turns each channel's mean and variance into its group's mean, a gain and a shift."""
    table, scale, bias = _arrays(code, real, scale_dtype, bias_dtype)
    (pitch, groups, size), epsilon = code.numbers(3), code.number(np.float64)
    for task in code.tasks():
        means, first = table + task * size, task.unravel(groups)[1] * size
        mean, variance = (code.variable(code.constant(0, np.float64)) for _ in range(2))
        for at in code.range(size):
            mean.value += means[at]
        mean.value /= size
        for at in code.range(size):
            variance.value += means[pitch + at] + (means[at] - mean.value) ** 2
        gain = 1 / np.sqrt(variance.value / size + epsilon)
        for at in code.range(size):
            means[at] = mean.value
            means[pitch + at] = gain * scale[first + at] if scale else gain
            means[2 * pitch + at] = bias[first + at] if bias else 0


@generated
def _scale_and_shift(code: Code, dtype: DType, is_plain: bool) -> None:
    """A task is a channel if `is_plain`, and else a pixel."""
    code.lanes = lanes_of(dtype)
    x, table, out = _arrays(code, dtype, sum_dtype(dtype), dtype)
    pitch, pixels, width = code.numbers(3)
    for task in code.tasks():
        own = table + (task if is_plain else task.unravel(pixels)[0] * width)
        terms = [own[row * pitch] for row in range(3)]
        for at, mask in code.vectors(width):
            if not is_plain:
                terms = [own.load(row * pitch + at, mask) for row in range(3)]
            centered = x.load(task * width + at, mask) - terms[0]
            out.store(task * width + at, centered.fma(*terms[1:]), mask)
