"""The loops between images and points.

Points lie as `[tile, point, channel]`, so each tile is a row of a grouped product.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from opreg.backends.host.winograd.scheme import Scheme
from opreg.codegen import Code, Number, Pointer, generated, parameters_of, translate
from opreg.op import Step


class Tiles(NamedTuple):
    """How tiles cover a batch of images. The pitches are in elements.

    A tile's neighbouring pixels lie `down` rows and `across` columns apart, and the first tile's
    first pixel is `top` rows above the image and `left` columns to its left.
    """

    rows: Any
    columns: Any
    top: Any
    left: Any
    down: Any
    across: Any
    batch: Any
    height: Any
    width: Any
    vectors: Any  # in a pixel
    image_pitch: Any
    pixel_pitch: Any
    vector_pitch: Any


@generated
def input_transform(code: Code, scheme: Scheme, lanes: int) -> None:
    """A task is a vector of a tile. It takes the first tile and `*Tiles`; images and points."""
    code.lanes = lanes
    first, tiles = code.number(), Tiles(*code.numbers(len(Tiles._fields)))
    images, points, zeros = code.array("f"), code.array("f"), code.stack("f", lanes)
    zeros.store(0, 0)
    side, point_pitch = scheme.side, tiles.vectors * lanes
    for tile, *vectors in code.passes(tiles.vectors):
        pixel = _pixels(code, tiles, first + tile, scheme.step, side)
        for vector in code.range(*vectors):
            channels = images + vector * tiles.vector_pitch
            target = points + tile * point_pitch * side**2 + vector * lanes
            square = partial(pixel, channels, zeros)
            for y, x, value in _on_both_axes(code, scheme.spread, square):
                _point(target, side, point_pitch, y, x).store(0, value)


@generated
def output_transform(
    code: Code, scheme: Scheme, lanes: int, epilogue: tuple[Step, ...], operand_count: int
) -> None:
    """It takes as the above, and the epilogue's parameters; the images, the bias, an alarm, the
    points, and the epilogue's operands, which lie as the images do.

    A point holds `down * across` pixels, one for each offset. The alarm is set to 1 if any sum is
    not finite.
    """
    code.lanes = lanes
    first, tiles = code.number(), Tiles(*code.numbers(len(Tiles._fields)))
    parameters, nowhere = parameters_of(code, epilogue), code.stack("f", lanes)
    images, biases, alarm, points, *operands = (code.array("f") for _ in range(4 + operand_count))
    nowhere.store(0, 0)
    doubt = code.variable(code.full(0))  # NaN after a sum that is not finite
    offsets, channels = tiles.down * tiles.across, tiles.vectors * lanes
    point_pitch = offsets * channels
    for tile, *vectors in code.passes(tiles.vectors):
        for offset in code.range(offsets):
            down, across = offset.unravel(tiles.across)
            shifted = tiles._replace(top=tiles.top - down, left=tiles.left - across)
            pixel = _pixels(code, shifted, first + tile, scheme.step, scheme.step)
            start = points + tile * point_pitch * scheme.side**2 + offset * channels
            for vector in code.range(*vectors):
                source, bias = start + vector * lanes, biases.load(vector * lanes)
                arrays = [each + vector * tiles.vector_pitch for each in (images, *operands)]
                square = partial(_point, source, scheme.side, point_pitch)
                for y, x, total in _on_both_axes(code, scheme.gather, square):
                    out, *others = (pixel(each, nowhere, y, x) for each in arrays)
                    inputs = [total + bias, *(other.load() for other in others)]
                    out.store(0, translate(code, epilogue, inputs, parameters))
                    doubt.value = total.fma(0, doubt.value)
    with code.when(np.isnan(doubt.value).any(), likely=False):
        alarm[0] = 1


def _point(start: Pointer, side: int, pitch: Number, y: Number, x: Number) -> Pointer:
    return start + (y * side + x) * pitch


def _pixels(code: Code, tiles: Tiles, tile: Number, step: int, side: int) -> Callable[..., Pointer]:
    """From a tile's row and column to its pixel in an array, or `elsewhere` if it is outside."""
    image, row, column = tile.unravel(tiles.rows, tiles.columns)
    offsets = code.stack(np.int64, side * side)
    for below in code.range(side):
        y = (row * step + below) * tiles.down - tiles.top
        has_row = image.is_index_of(tiles.batch) & y.is_index_of(tiles.height)
        for beside in range(side):
            x = (column * step + beside) * tiles.across - tiles.left
            at = image * tiles.image_pitch + (y * tiles.width + x) * tiles.pixel_pitch
            offsets[below * side + beside] = np.where(has_row & x.is_index_of(tiles.width), at, -1)

    def pixel(array: Pointer, elsewhere: Pointer, y: Number, x: Number) -> Pointer:
        at = offsets[y * side + x]
        return (array + at).where(at >= 0, elsewhere)

    return pixel


def _on_both_axes(
    code: Code, matrix: np.ndarray, square: Callable[[Number, Number], Pointer]
) -> Iterator[tuple[Number, int, Number]]:
    """Each row, column and vector of `matrix @ square @ matrix.T`."""
    (rows, side), lanes = matrix.shape, code.lanes
    half = code.stack("f", rows * side * lanes)
    for x in code.range(side):
        column = [square(y, x).load() for y in range(side)]
        for y, factors in enumerate(matrix):
            (half + x * lanes).store(y * side * lanes, _combined(factors, column))
    for y in code.range(rows):
        row = [(half + y * side * lanes).load(x * lanes) for x in range(side)]
        for x, factors in enumerate(matrix):
            yield y, x, _combined(factors, row)


def _combined(factors: np.ndarray, vectors: Sequence[Number]) -> Number:
    """The sum of `factor * vector`, with no work spent on a factor of 0 or 1."""
    terms = sorted(zip(factors, vectors, strict=True), key=lambda term: term[0] != 1)
    return reduce(np.add, [x if factor == 1 else x * factor for factor, x in terms if factor])
