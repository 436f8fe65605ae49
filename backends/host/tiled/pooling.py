"""Pooling of NHWC images."""

from math import isqrt, prod
from typing import Any

import numpy as np

from opreg import Context, Declined, Spec
from opreg.backends.host.kernel import Run, Scratch, Stage, Stages, threads_of
from opreg.codegen import Code, Launch, Number, Pointer, Threads, generated, vector_bytes
from opreg.op import Attrs

_VECTORS = 4  # that are folded side by side
_SHORT_RUN = 256  # pixels
_LONGEST_SUM = 2**12  # that runs on in float32 without drifting


def pool(ctx: Context, x: Spec, **attrs: Any) -> Run | Stages:
    if attrs["adaptive"] or not x.size:
        raise Declined("has no adaptive pooling with cells of unequal size")
    is_mean, window = attrs["pooling_type"] == "avg", attrs["kernel_size"]
    if is_mean and window == x.shape[2:] and not any(attrs["paddings"]):
        return _WholeMean(threads_of(ctx), x)
    if is_mean and prod(window) > _LONGEST_SUM:
        raise Declined(f"is for whole images, or windows of up to {_LONGEST_SUM} pixels")
    return _over_windows(ctx, x, attrs)


class _WholeMean(Stages):
    """Of each image. A large one is summed in runs first, which threads share and round little."""

    def __init__(self, threads: Threads, x: Spec) -> None:
        batch, channels, height, width = x.shape
        pixels = height * width
        run = max(isqrt(pixels), _SHORT_RUN // 4) if pixels > _SHORT_RUN else pixels
        runs = -(-pixels // run)
        self._first = _prepare_sums(threads, batch, channels, pixels, run, 1 / pixels)
        self._second = runs > 1 and _prepare_sums(threads, batch, channels, runs, runs, 1)
        self._bytes = batch * runs * channels * x.dtype.itemsize

    def stages(self, ctx: Context, scratch: Scratch, out: np.ndarray, *inputs: Any) -> list[Stage]:
        if not self._second:
            return [(self._first, *inputs, out)]
        return [(self._first, *inputs, parts := scratch(self._bytes)), (self._second, parts, out)]


def _prepare_sums(
    threads: Threads, batch: int, channels: int, pixels: int, run: int, factor: float
) -> Launch:
    runs, chunks = -(-pixels // run), _chunks(channels)
    numbers = channels, chunks, pixels, run, runs, factor
    work = batch * channels * pixels
    return _sums().prepare(threads, batch * runs * chunks, work, *numbers)


def _chunks(channels: int) -> int:
    return -(-channels * 4 // (_VECTORS * vector_bytes()))


def _vectors(code: Code, channels: Number, start: Number, stop: Number) -> Any:
    """The channels of some chunks: first whole chunks as wide vectors, and then the rest."""
    width = _VECTORS * code.lanes
    whole = channels & -width
    with code.with_lanes(width):
        for at in code.range(start * width, np.minimum(stop * width, whole), width):
            yield at, None
    with code.when(stop * width > whole):
        for at, mask in code.vectors(channels - whole):
            yield whole + at, mask


@generated
def _sums(code: Code) -> None:
    """A task is a chunk of channels in a run of pixels."""
    x, out = code.array(np.float32), code.array(np.float32)
    (channels, chunks, pixels, run, runs), factor = code.numbers(5), code.number(np.float32)
    for number, start, stop in code.passes(chunks):
        image, part = number.unravel(runs)
        source, count = x + (image * pixels + part * run) * channels, pixels - part * run
        for channel, mask in _vectors(code, channels, start, stop):
            total = code.variable(code.full(0))
            for pixel in code.range(np.minimum(count, run)):
                total.value += source.load(pixel * channels + channel, mask)
            out.store(number * channels + channel, total.value * factor, mask)


def _over_windows(ctx: Context, x: Spec, attrs: Attrs) -> Run:
    (batch, channels, *size), counts = x.shape, ctx.outputs[0].shape[2:]
    (kh, kw), pads, chunks = attrs["kernel_size"], attrs["paddings"], _chunks(channels)
    axes = zip(size, counts, (kh, kw), attrs["strides"], pads[::2], pads[1::2], strict=True)
    function = _pool(attrs["pooling_type"] == "max")
    numbers = channels, chunks, attrs["exclusive"], *[n for axis in axes for n in axis]
    return Run(ctx, function, batch * counts[0] * counts[1] * chunks, x.size, *numbers)


class _Axis:
    def __init__(self, code: Code, is_exclusive: Number) -> None:
        self.size, self.windows, self._kernel, self._stride, *self._pads = code.numbers(6)
        self._is_exclusive = is_exclusive

    def bounds(self, window: Number) -> tuple[Number, Number, Number]:
        """Its first pixel, the one past its last, and the length that a mean divides by."""
        start = window * self._stride - self._pads[0]
        end = np.minimum(start + self._kernel, self.size + self._pads[1])
        first, stop = np.maximum(start, 0), np.minimum(end, self.size)
        return first, stop, np.where(self._is_exclusive, stop - first, end - start)


@generated
def _pool(code: Code, is_max: bool) -> None:
    """A task is a chunk of channels in a window."""
    x, out = code.array(np.float32), code.array(np.float32)
    (channels, chunks), is_exclusive = code.numbers(2), code.number(bool)
    down, across = _Axis(code, is_exclusive), _Axis(code, is_exclusive)
    for line, first_task, last_task in code.passes(across.windows * chunks):
        image, row = line.unravel(down.windows)
        top, bottom, height = down.bounds(row)
        for column, start, stop in code.pieces(first_task, last_task, chunks):
            left, right, width = across.bounds(column)
            target = out + (line * across.windows + column) * channels
            for channel, mask in _vectors(code, channels, start, stop):
                corner = ((image * down.size + top) * across.size + left) * channels + channel
                total = code.variable(x.load(corner, mask) if is_max else code.full(0))
                for y in code.range(top, bottom):
                    pixels: Pointer = x + ((image * down.size + y) * across.size * channels)
                    for at in code.range(left, right):
                        value = pixels.load(at * channels + channel, mask)
                        total.value = (_larger if is_max else np.add)(total.value, value)
                share = 1 if is_max else 1 / (height * width).astype(np.float32)
                target.store(channel, total.value * share, mask)


def _larger(top: Number, x: Number) -> Number:
    """NaN only if both are. Of equals, the first stays."""
    return np.where(~(x <= top) & (x == x), x, top)
