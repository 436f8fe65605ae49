"""A filter for each channel of NHWC bytes. A task is a patch of the result, for a few channels.

The pixels under a patch are widened once, padding included, to float32 on the stack. That holds
the sums exactly, and multiplies faster than int32 does.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opreg import Context
from opreg.backends.host.kernel import threads_of
from opreg.backends.host.quantized.ending import Ended, Ending, Finisher
from opreg.backends.host.quantized.layer import DType, Images, Launches, Reader, Scratch, Term
from opreg.codegen import Code, Number, Pointer, generated, vector_bytes
from opreg.ops.int8 import Layer
from opreg.ops.windows import WindowAxis

_MOST_TAPS = 2**23 // 255**2
_MOST_TAPS_ACROSS = 11  # they are unrolled
_SUMS = 8  # the registers for a run of neighbours in a row, which share what they load
_ROOM = 384  # pixels under a patch, which stay in the nearest cache
_WIDEST = 16  # of a patch
_CHANNELS = 64  # in a task, so that two threads seldom write to one cache line


class _Run(NamedTuple):
    """What is compiled in. A run has `pixels` of the result, each `lanes` channels."""

    taps: int
    stride: int
    dilation: int
    lanes: int
    pixels: int
    rows: int  # of the filter if they are few enough to unroll, or else 0

    @classmethod
    def of(cls, down: WindowAxis, across: WindowAxis, channels: int) -> "_Run":
        lanes = vector_bytes() // 4
        vectors = 2 if channels >= 2 * lanes else 1  # two take fewer shuffles to become bytes
        window, rows = (across.kernel, across.stride, across.dilation), down.kernel
        return cls(*window, vectors * lanes, _SUMS // vectors, rows if rows <= 3 else 0)

    def reach(self, windows: int) -> int:
        return (windows - 1) * self.stride + (self.taps - 1) * self.dilation + 1


def suits(images: Images, filters: int) -> bool:
    _, down, across, channels, groups = images
    is_small = down.kernel * across.kernel <= _MOST_TAPS and across.kernel <= _MOST_TAPS_ACROSS
    if not (is_small and channels == 1 and vector_bytes() // 4 <= groups == filters):
        return False
    run = _Run.of(down, across, groups)
    return down.kernel * run.reach(run.pixels) <= _ROOM


def _patch(down: WindowAxis, across: WindowAxis, run: _Run) -> tuple[int, int, int]:
    """Its height and width, and the step from one row under it to the next."""
    width = min(-(-across.count() // run.pixels) * run.pixels, _WIDEST)
    if down.kernel * run.reach(width) > _ROOM:
        width = run.pixels
    most = (_ROOM // run.reach(width) - down.span) // down.stride + 1
    if most < down.dilation:  # its rows would have little in common, so only their taps are read
        return 1, width, down.dilation
    return -(-down.count() // -(-down.count() // most)), width, 1


def _by_tap(filter: np.ndarray) -> np.ndarray:
    """`[taps + 1, channels]`, where the last row is the sum of the others."""
    taps = filter.reshape(len(filter), -1).T
    return np.ascontiguousarray(np.vstack([taps, taps.sum(0, np.int32)]), np.float32)


class Depthwise(Launches):
    def __init__(self, ctx: Context, images: Images, ended: Ended) -> None:
        layer, (ending, numbers) = Layer.of(ctx.inputs), ended
        batch, down, across, _, channels = images
        height, width, row_step = _patch(down, across, run := _Run.of(down, across, channels))
        cuts = -(-down.count() // height), -(-across.count() // width), -(-channels // _CHANNELS)
        zero_points = Term.of(layer.x_zero), Term.of(layer.weight_zero)
        self.packs_constants = layer.weights.constant
        self._launch = _depthwise(layer.x.dtype, run, *zero_points, ending).prepare(
            threads_of(ctx),
            batch * cuts[0] * cuts[1] * cuts[2],
            ctx.outputs[0].size * down.kernel,
            *(channels, down.size, across.size, row_step),
            *(*cuts, height, width, down.count(), across.count(), down.before, across.before),
            *(down.kernel, down.stride, down.dilation // row_step, *numbers),
        )

    def launches(
        self, ctx: Context, scratch: Scratch, inputs: Sequence[Any], out: np.ndarray
    ) -> Iterator[Any]:
        layer, taps = Layer.of(inputs), ctx.derived("filter", _by_tap)
        yield self._launch, (layer.x, taps, layer.x_zero, layer.weight_zero, *layer.last, out)


class _Under:
    """Declares the sizes of the images, and holds the pixels under one patch."""

    def __init__(self, code: Code, x: Pointer, zero_point: Number) -> None:
        self._code, self._x, self._zero_point = code, x, zero_point
        self.channels, self._height, self._width, self._row_step = code.numbers(4)
        self.pixels = code.stack(np.float32, _ROOM * code.lanes)

    def widen(self, image: Number, corner: Any, size: Any, channel: Number) -> None:
        code, (top, left), (rows, columns) = self._code, corner, size
        for row in code.range(rows):
            y, target = top + row * self._row_step, self.pixels + row * columns * code.lanes
            pixels = (image * self._height + y) * self._width + left
            line = self._x + (pixels * self.channels + channel)
            stop = np.where(y.is_index_of(self._height), np.clip(self._width - left, 0, columns), 0)
            first = np.clip(-left, 0, stop)
            for at in code.range(first, stop):
                pixel = line.load(at * self.channels)
                target.store(at * code.lanes, pixel.astype(np.int32).astype(np.float32))
            for padding in ((0, first), (stop, columns)):
                for at in code.range(*padding):
                    target.store(at * code.lanes, self._zero_point)


@generated
def _depthwise(
    code: Code, dtype: DType, run: _Run, x_zero: Term, filter_zero: Term, ending: Ending
) -> None:
    code.lanes = lanes = run.lanes
    x, filter = code.array(dtype), code.array(np.float32)
    zero_point, filter_zeros = Reader(code, x_zero)(np.float32), Reader(code, filter_zero)
    under, cuts = _Under(code, x, zero_point), code.numbers(3)
    height, width, rows, columns, above, before, tap_rows, stride, dilation = code.numbers(9)
    channels, all_taps = under.channels, tap_rows * run.taps
    finish, sums = Finisher(code, ending, channels), code.stack(np.float32, _WIDEST * lanes)
    taps = code.stack(np.float32, _MOST_TAPS * lanes)
    uses: dict[int, list[tuple[int, int]]] = {}  # by column of the input, its (pixel, tap) pairs
    for pixel, tap in np.ndindex(run.pixels, run.taps):
        uses.setdefault(pixel * run.stride + tap * run.dilation, []).append((pixel, tap))

    def sum_run(first: Pointer, pitch: Number, start: Number) -> list[Number]:
        totals = [code.variable(start) for _ in range(run.pixels)]
        for tap_row in range(run.rows) if run.rows else code.range(tap_rows):
            line, own = first + tap_row * pitch, taps + tap_row * run.taps * lanes
            factors = [own.load(tap * lanes) for tap in range(run.taps)]
            for at, pairs in sorted(uses.items()):
                vector = line.load(at * lanes)
                for pixel, tap in pairs:
                    totals[pixel].value = vector.fma(factors[tap], totals[pixel].value)
        return [total.value for total in totals]

    for task in code.tasks():
        image, i, j, k = task.unravel(*cuts)
        top, left = i * height, j * width
        down, across = np.minimum(rows - top, height), np.minimum(columns - left, width)
        reach = run.reach(across + (-across & run.pixels - 1))
        corner = top * stride - above, left * run.stride - before
        size = (down - 1) * stride + (tap_rows - 1) * dilation + 1, reach
        for start in code.range(k * _CHANNELS, np.minimum((k + 1) * _CHANNELS, channels), lanes):
            channel = np.minimum(start, channels - lanes)  # the last vector may overlap
            under.widen(image, corner, size, channel)
            own, zero = filter + channel, filter_zeros(np.float32, channel)
            for tap in code.range(all_taps):
                taps.store(tap * lanes, own.load(tap * channels) - zero)
            weight = own.load(all_taps * channels) - zero * all_taps.astype(np.float32)
            offset, pitch = weight * -zero_point, dilation * reach * lanes
            for row in code.range(down):
                line = under.pixels + row * stride * reach * lanes
                for at in code.range(0, across, run.pixels):
                    totals = sum_run(line + at * (run.stride * lanes), pitch, offset)
                    for pixel, total in enumerate(totals):
                        (sums + at * lanes).store(pixel * lanes, total)
                first, store = (image * rows + top + row) * columns + left, finish.at(channel, None)
                for at in code.range(across):
                    store(sums.load(at * lanes), first + at)
