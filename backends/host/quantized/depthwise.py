"""A filter for each channel of NHWC bytes. A task is a row of the result.

The sums are in float32, which holds them exactly and multiplies faster than int32 does.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opreg import Context
from opreg.backends.host.kernel import threads_of
from opreg.backends.host.quantized.ending import Ended, Ending, Finisher
from opreg.backends.host.quantized.layer import DType, Images, Launches, Reader, Scratch, Term
from opreg.codegen import Code, generated, vector_bytes
from opreg.ops.int8 import Layer

_MOST_TAPS = 2**23 // 255**2
_MOST_TAPS_ACROSS = 11  # they are unrolled
_PIXELS = 8  # neighbours in a row, which share what they load


def suits(images: Images, filters: int) -> bool:
    _, down, across, channels, groups = images
    is_small = down.kernel * across.kernel <= _MOST_TAPS and across.kernel <= _MOST_TAPS_ACROSS
    return is_small and channels == 1 and vector_bytes() // 4 <= groups == filters


def _by_tap(filter: np.ndarray) -> np.ndarray:
    """`[taps + 1, channels]`, where the last row is the sum of the others."""
    taps = filter.reshape(len(filter), -1).T
    return np.ascontiguousarray(np.vstack([taps, taps.sum(0, np.int32)]), np.float32)


class Depthwise(Launches):
    def __init__(self, ctx: Context, images: Images, ended: Ended) -> None:
        layer, (batch, down, across, _, channels), (ending, numbers) = (
            Layer.of(ctx.inputs),
            images,
            ended,
        )
        unrolled = across.kernel, across.stride, across.dilation
        zero_points = Term.of(layer.x_zero), Term.of(layer.weight_zero)
        self.packs_constants = layer.weights.constant
        self._launch = _depthwise(layer.x.dtype, *unrolled, *zero_points, ending).prepare(
            threads_of(ctx),
            batch * down.count(),
            ctx.outputs[0].size * down.kernel,
            *(channels, down.size, down.count(), down.kernel, down.stride, down.dilation),
            *(down.before, across.size, across.count(), across.before, *numbers),
        )

    def launches(
        self, ctx: Context, scratch: Scratch, inputs: Sequence[Any], out: np.ndarray
    ) -> Iterator[Any]:
        layer, taps = Layer.of(inputs), ctx.derived("filter", _by_tap)
        yield self._launch, (layer.x, taps, layer.x_zero, layer.weight_zero, *layer.last, out)


@generated
def _depthwise(
    code: Code,
    dtype: DType,
    taps: int,
    stride: int,
    dilation: int,
    x_zero: Term,
    filter_zero: Term,
    ending: Ending,
) -> None:
    x, filter = code.array(dtype), code.array(np.float32)
    zero_point, filter_zeros = Reader(code, x_zero)(np.float32), Reader(code, filter_zero)
    channels, height, rows, tap_rows, row_stride, row_dilation, above = code.numbers(7)
    (width, columns, before), lanes = code.numbers(3), code.lanes
    finish, sums = Finisher(code, ending, channels), code.stack(np.float32, _PIXELS * lanes)
    padding, all_taps = code.stack(dtype, lanes), tap_rows * taps
    padding.store(0, zero_point)
    uses: dict[int, list[tuple[int, int]]] = {}  # by column of the input, its (pixel, tap) pairs
    for pixel, tap in np.ndindex(_PIXELS, taps):
        uses.setdefault(pixel * stride + tap * dilation, []).append((pixel, tap))
    for task in code.tasks():
        image, row = task.unravel(rows)
        for first in code.range(0, columns, _PIXELS):
            left, count = first * stride - before, np.minimum(columns - first, _PIXELS)
            is_inside = (left >= 0) & (left + max(uses) < width)
            for start in code.range(0, channels, lanes):
                channel = np.minimum(start, channels - lanes)  # the last vector may overlap
                own, zero = filter + channel, filter_zeros(np.float32, channel)
                weight = own.load(all_taps * channels) - zero * all_taps.astype(np.float32)
                totals = [code.variable(weight * -zero_point) for _ in range(_PIXELS)]
                for tap_row in code.range(tap_rows):
                    y = row * row_stride - above + tap_row * row_dilation
                    line = x + (((image * height + y) * width + left) * channels + channel)
                    places = [(tap_row * taps + tap) * channels for tap in range(taps)]
                    factors = [own.load(place) - zero for place in places]
                    is_whole = is_inside & y.is_index_of(height)
                    for is_checked, condition in ((False, is_whole), (True, ~is_whole)):
                        with code.when(condition):
                            extent = np.where(y.is_index_of(height), width, 0)
                            for at, pairs in sorted(uses.items()):
                                source = line + at * channels
                                if is_checked:
                                    source = source.where((left + at).is_index_of(extent), padding)
                                vector = source.load().astype(np.int32).astype(np.float32)
                                for pixel, tap in pairs:
                                    total = totals[pixel]
                                    total.value = vector.fma(factors[tap], total.value)
                for pixel, total in enumerate(totals):
                    sums.store(pixel * lanes, total.value)
                for at in code.range(count):
                    finish(sums.load(at * lanes), task * columns + first + at, channel, None)
