"""The loops between images and points.

Points lie as `[tile, point, channel]`, so each tile is a row of a grouped product.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opreg.backends.onednn.primitive import Call
from opreg.backends.onednn.winograd.scheme import Scheme

if TYPE_CHECKING:
    from opreg.backends.onednn.winograd.machine_code import Code, Int

ITEM = 4  # bytes


class Tiles(NamedTuple):
    """How tiles cover a batch of images. The pitches are in bytes.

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


@cache
def spreading(scheme: Scheme, lanes: int) -> Callable[..., Call]:
    """It takes the images, the points, the first tile, the count of tiles and `*Tiles`."""
    code = _new_code(lanes, 4 + len(Tiles._fields))
    images, points, first, count, *rest = code.arguments
    tiles, zeros = Tiles(*rest), code.local(code.splat(0))
    point_pitch = tiles.vectors * (lanes * ITEM)
    with code.shared_loop(count) as tile:
        pixels = _pixels(tiles, first + tile, scheme.step, scheme.side)
        with code.loop(0, tiles.vectors) as vector:
            channels = images + vector * tiles.vector_pitch
            given = [code.load(exists.choose(channels + at, zeros)) for exists, at in pixels]
            target = points + tile * point_pitch * scheme.side**2 + vector * (lanes * ITEM)
            for point, value in enumerate(_on_both_axes(code, scheme.spread, given)):
                code.store(target + point_pitch * point, value)
    return code.compile()


@cache
def gathering(scheme: Scheme, lanes: int, residual: bool, relu: bool) -> Callable[..., Call]:
    """It takes the images, the bias, the residual, an alarm, and then as `spreading`.

    A point holds `down * across` pixels, one for each offset. The alarm is a vector, which is set
    to 1 if any sum is not finite.
    """
    code = _new_code(lanes, 7 + len(Tiles._fields))
    images, biases, residuals, alarm, points, first, count, *rest = code.arguments
    tiles, nowhere = Tiles(*rest), code.local(code.splat(0))
    offsets, channel_bytes = tiles.down * tiles.across, tiles.vectors * (lanes * ITEM)
    point_pitch = offsets * channel_bytes
    with code.shared_loop(count) as tile, code.loop(0, offsets) as offset:
        shifted = tiles._replace(
            top=tiles.top - offset // tiles.across, left=tiles.left - offset % tiles.across
        )
        pixels = _pixels(shifted, first + tile, scheme.step, scheme.step)
        start = points + tile * point_pitch * scheme.side**2 + offset * channel_bytes
        with code.loop(0, tiles.vectors) as vector:
            source, channels = start + vector * (lanes * ITEM), vector * tiles.vector_pitch
            given = [code.load(source + point_pitch * point) for point in range(scheme.side**2)]
            sums = _on_both_axes(code, scheme.gather, given)
            bias = code.load(biases + vector * (lanes * ITEM))
            for (exists, at), total in zip(pixels, sums, strict=True):
                total = code.add(total, bias)
                if residual:
                    added = code.load(exists.choose(residuals + channels + at, nowhere))
                    total = code.add(total, added)
                target = exists.choose(images + channels + at, nowhere)
                code.store(target, code.relu(total) if relu else total)
            with code.if_not_finite(code.add(*sums)):
                code.store(alarm, code.splat(1))
    return code.compile()


def _new_code(lanes: int, argument_count: int) -> Code:
    from opreg.backends.onednn.winograd.machine_code import Code  # LLVM takes 40 MB to import

    return Code(lanes, argument_count)


def _pixels(tiles: Tiles, tile: Int, step: int, side: int) -> list[tuple[Int, Int]]:
    """For each pixel of a tile, whether it lies in an image, and its offset in bytes."""
    column, row = tile % tiles.columns, tile // tiles.columns % tiles.rows
    image = tile // (tiles.columns * tiles.rows)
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


def _on_both_axes(code: Code, matrix: np.ndarray, square: Sequence[Any]) -> list[Any]:
    """`matrix @ square @ matrix.T`, for a square of vectors that is given row by row."""
    side = matrix.shape[1]
    half = [[code.combine(row, square[x::side]) for x in range(side)] for row in matrix]
    return [code.combine(row, line) for line in half for row in matrix]
