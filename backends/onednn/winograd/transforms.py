"""The loops between images and points.

Points lie as `[tile, point, channel]`, so each tile is a row of a grouped product.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from opreg.backends.onednn.winograd.scheme import Scheme
from opreg.codegen import Code, Number, generated, parameters_of, translate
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
    """A task is a tile. It takes the first tile and `*Tiles`; the images and the points."""
    code.lanes = lanes
    first, tiles = code.number(), Tiles(*code.numbers(len(Tiles._fields)))
    images, points, zeros = code.array("f"), code.array("f"), code.stack("f", lanes)
    zeros.store(0, 0)
    point_pitch = tiles.vectors * lanes
    for tile in code.tasks():
        pixels = _pixels(tiles, first + tile, scheme.step, scheme.side)
        for vector in code.range(tiles.vectors):
            channels = images + vector * tiles.vector_pitch
            given = [(channels + at).where(exists, zeros).load() for exists, at in pixels]
            target = points + tile * point_pitch * scheme.side**2 + vector * lanes
            for point, value in enumerate(_on_both_axes(scheme.spread, given)):
                target.store(point_pitch * point, value)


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
    offsets, channels = tiles.down * tiles.across, tiles.vectors * lanes
    point_pitch = offsets * channels
    for tile in code.tasks():
        for offset in code.range(offsets):
            down, across = offset.unravel(tiles.across)
            shifted = tiles._replace(top=tiles.top - down, left=tiles.left - across)
            pixels = _pixels(shifted, first + tile, scheme.step, scheme.step)
            start = points + tile * point_pitch * scheme.side**2 + offset * channels
            for vector in code.range(tiles.vectors):
                source, bias = start + vector * lanes, biases.load(vector * lanes)
                given = [source.load(point_pitch * point) for point in range(scheme.side**2)]
                sums = _on_both_axes(scheme.gather, given)
                for (exists, at), total in zip(pixels, sums, strict=True):
                    at += vector * tiles.vector_pitch
                    out, *others = ((x + at).where(exists, nowhere) for x in (images, *operands))
                    inputs = [total + bias, *(other.load() for other in others)]
                    out.store(0, translate(code, epilogue, inputs, parameters))
                with code.when((~np.isfinite(reduce(np.add, sums))).any(), likely=False):
                    alarm[0] = 1


def _pixels(tiles: Tiles, tile: Number, step: int, side: int) -> list[tuple[Number, Number]]:
    """For each pixel of a tile, whether it lies in an image, and its offset."""
    image, row, column = tile.unravel(tiles.rows, tiles.columns)
    ys = [(row * step + at) * tiles.down - tiles.top for at in range(side)]
    xs = [(column * step + at) * tiles.across - tiles.left for at in range(side)]
    return [
        (
            image.is_index_of(tiles.batch)
            & y.is_index_of(tiles.height)
            & x.is_index_of(tiles.width),
            image * tiles.image_pitch + (y * tiles.width + x) * tiles.pixel_pitch,
        )
        for y, x in product(ys, xs)
    ]


def _on_both_axes(matrix: np.ndarray, square: Sequence[Any]) -> list[Any]:
    """`matrix @ square @ matrix.T`, for a square of vectors that is given row by row."""
    side = matrix.shape[1]
    half = [[_combined(row, square[x::side]) for x in range(side)] for row in matrix]
    return [_combined(row, line) for line in half for row in matrix]


def _combined(factors: np.ndarray, vectors: Sequence[Number]) -> Number:
    """The sum of `factor * vector`, with no work spent on a factor of 0 or 1."""
    terms = sorted(zip(factors, vectors, strict=True), key=lambda term: term[0] != 1)
    return reduce(np.add, [x if factor == 1 else x * factor for factor, x in terms if factor])
