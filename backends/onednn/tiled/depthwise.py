"""Convolution with a filter for each channel, in NHWC. A task is a row of the result."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg import Spec
from opreg.backends.host.epilogue import Epilogue, Writer
from opreg.backends.onednn.threads import library_threads
from opreg.backends.onednn.tiled.product import Window, aligned
from opreg.codegen import Code, Launch, generated, vector_bytes

MAX_TAPS_ACROSS = 9  # they are unrolled
_PIXELS = 8  # neighbours in a row, which share what they load


def by_tap(filter: np.ndarray) -> np.ndarray:
    """Pack `[channels, 1, kh, kw]` as `[vectors, kh * kw, lanes]`."""
    lanes, taps = vector_bytes() // 4, filter.reshape(len(filter), -1)
    padded = np.pad(taps, [(0, -len(filter) % lanes), (0, 0)])
    return aligned(padded.reshape(-1, lanes, taps.shape[1]).mT)


def prepare(out: Spec, window: Window, epilogue: Epilogue, numbers: Sequence[Any]) -> Launch:
    """It takes the images, the packed filter, a vector of zeros, and the epilogue's arrays."""
    batch, channels, rows, _ = out.shape
    is_ragged = channels % (vector_bytes() // 4) > 0
    function = _depthwise(
        window.kernel[1], window.strides[1], window.dilations[1], is_ragged, epilogue
    )
    geometry = [size for pair in window for size in pair]
    work = out.size * window.kernel[0]
    return function.prepare(library_threads(), batch * rows, work, channels, *geometry, *numbers)


@generated
def _depthwise(
    code: Code, taps: int, stride: int, dilation: int, is_ragged: bool, epilogue: Epilogue
) -> None:
    x, packed, zeros = (code.array(np.float32) for _ in range(3))
    channels, window = code.number(), Window(*(code.numbers(2) for _ in Window._fields))
    (height, width), (rows, columns), lanes = window.size, window.windows, code.lanes
    writer, sums = Writer(code, epilogue, channels), code.stack(np.float32, _PIXELS * lanes)
    uses: dict[int, list[tuple[int, int]]] = {}  # by column of the input, its (pixel, tap) pairs
    for pixel, tap in np.ndindex(_PIXELS, taps):
        uses.setdefault(pixel * stride + tap * dilation, []).append((pixel, tap))
    for task in code.tasks():
        image, row = task.unravel(rows)
        top = row * window.strides[0] - window.before[0]
        for first in code.range(0, columns, _PIXELS):
            left, count = first * stride - window.before[1], np.minimum(columns - first, _PIXELS)
            is_inside = (left >= 0) & (left + max(uses) < width)
            for channel in code.range(0, channels, lanes):
                mask = code.first(channels - channel) if is_ragged else None
                bias = writer.bias(channel, mask)
                totals = [code.variable(bias) for _ in range(_PIXELS)]
                for tap_row in code.range(window.kernel[0]):
                    y = top + tap_row * window.dilations[0]
                    line = x + (((image * height + y) * width + left) * channels + channel)
                    own = packed + (channel * window.kernel[0] + tap_row * lanes) * taps
                    is_whole = is_inside & y.is_index_of(height)
                    for is_checked, condition in ((False, is_whole), (True, ~is_whole)):
                        with code.when(condition):
                            factors = [own.load(tap * lanes) for tap in range(taps)]
                            extent = np.where(y.is_index_of(height), width, 0)
                            for at, pairs in sorted(uses.items()):
                                source = line + at * channels
                                if is_checked:
                                    source = source.where((left + at).is_index_of(extent), zeros)
                                vector = source.load(0, mask)
                                for pixel, tap in pairs:
                                    total = totals[pixel]
                                    total.value = vector.fma(factors[tap], total.value)
                for pixel, total in enumerate(totals):
                    sums.store(pixel * lanes, total.value)
                for at in code.range(count):
                    writer.store(sums.load(at * lanes), task * columns + first + at, channel, mask)
