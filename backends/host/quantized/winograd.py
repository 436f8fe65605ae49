"""3x3 filters by Winograd's F(3x3, 3x3), with 25 multiplications for 81, and exactly.

The filter's transform is scaled to whole numbers, so the results are 36 times the sums. These may
wrap around on the way: modulo 2**32, dividing by 9 is a multiplication, and dividing by 4 a shift.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from dataclasses import replace as with_fields
from typing import Any

import numpy as np

from opreg import Context, Spec
from opreg.backends.host.kernel import thread_count_of, threads_of
from opreg.backends.host.quantized import product
from opreg.backends.host.quantized.ending import Ended, Ending, Finisher, ending_of
from opreg.backends.host.quantized.layer import Images, Launches, Scratch
from opreg.backends.host.quantized.packing import Form, Method
from opreg.backends.host.quantized.product import Factors, Rows
from opreg.backends.host.quantized.staging import Staging
from opreg.backends.host.quantized.tiles import MOST_ROWS
from opreg.codegen import Code, Number, generated, has_byte_dots, vector_bytes
from opreg.ops.fused import SUMS
from opreg.ops.int8 import Layer

_INT16, _INT32 = np.dtype(np.int16), np.dtype(np.int32)
_TILE, _SPAN = 3, 5
_POINTS = _SPAN * _SPAN
_FILTER_TRANSFORM = np.array(
    [[3, 0, 0], [-3, -3, -3], [-1, 1, -1], [1, 2, 4], [0, 0, 6]], np.float32
)
_NINTH = pow(9, -1, 2**32)

_CHANNELS = range(32, 2**29 // (9 * 255 * 128))  # fewer do not repay the transforms
_LEAST_TILES = 8  # to repay reading weights of more than five times the size
_PART_BYTES = 2**19  # of a thread's points that are between the transforms at one time
_LEAST_OWN = 40  # tiles, to repay a thread's reading all the weights


def suits(layer: Layer, images: Images) -> bool:
    batch, down, across, channels, groups = images
    filters, lanes = layer.weights.shape[0], vector_bytes() // 4
    if any((axis.kernel, axis.stride, axis.dilation) != (3, 1, 1) for axis in (down, across)):
        return False
    tiles = batch * -(-down.count() // _TILE) * -(-across.count() // _TILE)
    return (
        layer.weights.constant
        and (layer.weights.dtype, layer.weight_zero, groups) == (np.int8, None, 1)
        and not has_byte_dots()
        and channels in _CHANNELS
        and filters >= _CHANNELS.start
        and channels % (2 * lanes) == filters % (2 * lanes) == 0
        and _LEAST_TILES <= tiles <= batch * down.count() * across.count() // 5
    )


@dataclass(frozen=True)
class _Pack:
    form: Form

    def __call__(self, filter: np.ndarray) -> list[np.ndarray]:
        both_ways = np.kron(_FILTER_TRANSFORM, _FILTER_TRANSFORM)
        points = (both_ways @ filter.reshape(-1, 9).T).astype(_INT16)
        return self.form.packed(points.reshape(_POINTS, len(filter), 1, -1))


class Winograd(Launches):
    def __init__(self, ctx: Context, images: Images, ended: Ended) -> None:
        layer, threads, (ending, numbers) = Layer.of(ctx.inputs), threads_of(ctx), ended
        (batch, filters, *size), channels = ctx.outputs[0].shape, images.channels
        down, across = (
            with_fields(axis, after=axis.after + -axis.count() % _TILE) for axis in images[1:3]
        )
        grid = [-(-pixels // _TILE) for pixels in size]
        self._staging = Staging(threads, layer, images._replace(down=down, across=across), _INT16)
        steps = self._staging.image_step, self._staging.row_step, channels
        form = Form.of(Method.in_int16(channels, filters), filters)
        self._pack = _Pack(form)

        tiles = batch * grid[0] * grid[1]
        # With tiles enough, each thread keeps its own through all three steps, and so in its cache.
        team = thread_count_of(ctx)
        own = np.clip(
            _PART_BYTES // (_POINTS * (2 * channels + 4 * filters)), _LEAST_OWN, MOST_ROWS
        )
        blocks = team if tiles >= team * _LEAST_OWN else 1
        part = -(-tiles // -(-tiles // (team * int(own) if blocks > 1 else MOST_ROWS)))
        self._sizes = part * _POINTS * channels * 2, part * _POINTS * filters * 4
        rows = Rows(1, 1, _POINTS * channels, 0, 0, channels, channels)
        as_they_are = ending_of(Spec((1,), _INT32), Layer.of([None] * 4), SUMS, 0)
        self._parts = []
        for first in range(0, tiles, part):
            count = min(tiles - first, part)
            shape, work = (count, _POINTS, filters), count * _POINTS * channels
            self._parts.append(
                (
                    _input_transform().prepare(threads, count, work, first, *grid, *steps),
                    product.prepare(
                        threads, form, Factors(_INT16, _INT16), rows, shape, as_they_are, blocks
                    ),
                    _output_transform(ending).prepare(
                        threads, count, work, first, *grid, *size, filters, *numbers
                    ),
                )
            )

    def launches(
        self, ctx: Context, scratch: Scratch, inputs: Sequence[Any], out: np.ndarray
    ) -> Iterator[Any]:
        layer, packed = Layer.of(inputs), ctx.derived("filter", self._pack)
        staged, points, sums = map(scratch, (self._staging.nbytes, *self._sizes))
        yield self._staging.launch, (layer.x, layer.x_zero, staged)
        for to_points, multiply, to_pixels in self._parts:
            yield to_points, (staged, points)
            yield multiply, (points, *packed, sums)
            yield to_pixels, (sums, *layer.last, out)


def _to_points(a: Number, b: Number, c: Number, d: Number, e: Number) -> list[Number]:
    """At 0, 1, -1, 2 and infinity."""
    odd, middle, last = d - b, b - c, d - c
    return [((a - c) << 1) + odd, last - (b << 1), last + (middle << 1), odd, e - c - (odd << 1)]


def _to_pixels(a: Number, b: Number, c: Number, d: Number, e: Number) -> list[Number]:
    even = b + c
    return [a + even + d, b - c + (d << 1), even + (d << 2) + e]


def _both_ways(transform: Any, square: list[list[Number]]) -> list[list[Number]]:
    rows = [transform(*row) for row in square]
    return list(zip(*[transform(*column) for column in zip(*rows, strict=True)], strict=True))  # type: ignore[arg-type]


@generated
def _input_transform(code: Code) -> None:
    """A task is a tile."""
    code.lanes *= 2
    x, out = code.array(_INT16), code.array(_INT16)
    first, down, across, image_step, row_step, channels = code.numbers(6)
    for task in code.tasks():
        image, i, j = (first + task).unravel(down, across)
        corner = x + (image * image_step + (i * row_step + j * channels) * _TILE)
        for channel in code.range(0, channels, code.lanes):
            rows = [corner + (row * row_step + channel) for row in range(_SPAN)]
            pixels = [[row.load(at * channels) for at in range(_SPAN)] for row in rows]
            points = (point for row in _both_ways(_to_points, pixels) for point in row)
            for at, point in enumerate(points):
                out.store((task * _POINTS + at) * channels + channel, point)


@generated
def _output_transform(code: Code, ending: Ending) -> None:
    """A task is a tile."""
    sums, (first, down, across, height, width, filters) = code.array(_INT32), code.numbers(6)
    finish, lanes = Finisher(code, ending, filters), code.lanes
    tile = code.stack(_INT32, _TILE * _TILE * 2 * lanes)
    for task in code.tasks():
        image, i, j = (first + task).unravel(down, across)
        top, left = i * _TILE, j * _TILE
        for column in code.range(0, filters, 2 * lanes):
            for half in code.range(0, 2 * lanes, lanes):
                own = sums + (task * _POINTS * filters + column + half)
                places = np.arange(_POINTS).reshape(_SPAN, _SPAN).tolist()
                points = [[own.load(at * filters) for at in row] for row in places]
                pixels = (pixel for row in _both_ways(_to_pixels, points) for pixel in row)
                for at, pixel in enumerate(pixels):
                    tile.store(at * 2 * lanes + half, pixel * _NINTH >> 2)
            code.lanes = 2 * lanes
            for y in code.range(np.minimum(height - top, _TILE)):
                for z in code.range(np.minimum(width - left, _TILE)):
                    row = (image * height + top + y) * width + left + z
                    finish(tile.load((y * _TILE + z) * 2 * lanes), row, column, None)
            code.lanes = lanes
