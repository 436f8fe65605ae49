"""Maxima and means of NHWC bytes. A task is a pixel of the result."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from opreg import Context, Declined
from opreg.backends.host.kernel import threads_of
from opreg.backends.host.quantized.ending import Ending, Finisher, ending_of
from opreg.backends.host.quantized.layer import DType, Launches, Reader, Scratch, Term
from opreg.codegen import Code, Function, Launch, Number, Pointer, generated, vector_bytes
from opreg.op import Attrs, Expr
from opreg.ops.int8 import Layer

_MOST_PIXELS = 2**23  # in a window, whose sum is an int32


class Maxima(Launches):
    def __init__(self, ctx: Context, attrs: Attrs) -> None:
        if max(attrs["dilations"]) > 1:
            raise Declined("is not for dilated windows")
        self._launch = _prepare(ctx, _maxima(ctx.inputs[0].dtype), attrs)

    def launches(
        self, ctx: Context, scratch: Scratch, inputs: Sequence[Any], out: np.ndarray
    ) -> Iterator[Any]:
        yield self._launch, (*inputs, out)


class Means(Launches):
    def __init__(self, ctx: Context, epilogue: Expr, attrs: Attrs) -> None:
        if prod(attrs["kernel_size"]) > _MOST_PIXELS:
            raise Declined(f"sums up to {_MOST_PIXELS} pixels")
        x, scale, zero_point, operands = ctx.inputs
        layer = Layer(x, None, scale, zero_point, None, None, operands)
        ending, numbers = ending_of(ctx.outputs[0], layer, epilogue, 1)
        function = _means(x.dtype, Term.of(zero_point), attrs["exclusive"], ending)
        self._launch = _prepare(ctx, function, attrs, *numbers)

    def launches(
        self, ctx: Context, scratch: Scratch, inputs: Sequence[Any], out: np.ndarray
    ) -> Iterator[Any]:
        x, scale, zero_point, operands = inputs
        yield self._launch, (x, zero_point, scale, *operands, out)


def _prepare(ctx: Context, function: Function, attrs: Attrs, *numbers: Any) -> Launch:
    x, (out,), window, pads = ctx.inputs[0], ctx.outputs, attrs["kernel_size"], attrs["paddings"]
    axes = x.shape[2:], out.shape[2:], window, attrs["strides"], pads[::2], pads[1::2]
    geometry = [size for axis in zip(*axes, strict=True) for size in axis]
    channels, work = x.shape[1], out.size * prod(window) // 8
    return function.prepare(
        threads_of(ctx), out.size // channels, work, channels, *geometry, *numbers
    )


class _Windows:
    """Declares the images and their geometry."""

    def __init__(self, code: Code, dtype: DType) -> None:
        self._code, self._x, self.channels = code, code.array(dtype), code.number()
        self._axes = [code.numbers(6) for _ in range(2)]

    def move_to(self, task: Number) -> tuple[Number, Number]:
        """Gives the pixels of that window, and those with the padding."""
        self._image, *indices = task.unravel(*(axis[1] for axis in self._axes))
        self._bounds, real, padded = [], 1, 1
        for index, (size, _, kernel, stride, before, after) in zip(
            indices, self._axes, strict=True
        ):
            start = index * stride - before
            first, stop = np.maximum(start, 0), np.minimum(start + kernel, size)
            self._bounds.append((first, stop))
            real, padded = real * (stop - first), padded * np.minimum(kernel, size + after - start)
        return real, padded

    def pixels(self) -> Iterator[Pointer]:
        (height, *_), (width, *_) = self._axes
        for row in self._code.range(*self._bounds[0]):
            for column in self._code.range(*self._bounds[1]):
                yield self._x + ((self._image * height + row) * width + column) * self.channels


@generated
def _maxima(code: Code, dtype: DType) -> None:
    code.lanes = min(vector_bytes(), 32)
    windows, out = _Windows(code, dtype), code.array(dtype)
    for task in code.tasks():
        windows.move_to(task)
        for at, mask in code.vectors(windows.channels):
            largest = code.variable(code.full(np.iinfo(dtype).min, dtype))
            for pixel in windows.pixels():
                largest.value = np.maximum(largest.value, pixel.load(at, mask))
            out.store(task * windows.channels + at, largest.value, mask)


@generated
def _means(code: Code, dtype: DType, x_zero: Term, is_exclusive: bool, ending: Ending) -> None:
    windows, zero_point = _Windows(code, dtype), Reader(code, x_zero)(np.int32)
    finish = Finisher(code, ending, windows.channels)
    for task in code.tasks():
        real, padded = windows.move_to(task)
        count = (real if is_exclusive else padded).astype(np.float32)
        for at, mask in code.vectors(windows.channels):
            total = code.variable(code.full(real * -zero_point, np.int32))
            for pixel in windows.pixels():
                total.value += pixel.load(at, mask)
            finish(total.value.astype(np.float32) / count, task, at, mask)
