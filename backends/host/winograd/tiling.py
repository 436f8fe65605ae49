"""Covering a convolution with tiles, and what each size of tile would cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import hypot, prod

import numpy as np

from opreg import Spec
from opreg.backends.host.kernel import Step
from opreg.backends.host.winograd.scheme import POINTS, Scheme
from opreg.backends.host.winograd.transforms import Tiles
from opreg.codegen import vector_bytes

Pair = tuple[int, int]

ITEM = 4  # bytes

# In multiplications for each lane of a vector: the time to fetch one weight from memory, and to
# transform one number.
FETCH_COST, TRANSFORM_COST = 1.5, 1.5
THREADS_THAT_FILL_MEMORY = 6  # more get no more weights from it
# A batch of tiles should stay in the cache from step to step, and yet repay fetching the weights.
CACHE_BYTES, LEAST_TILES = 2**21, 128  # the first for each thread
MODEST_FILTER_BYTES = 2**24


@dataclass(frozen=True)
class Problem:
    """A square filter that moves over `x` pixel by pixel, from `padding` above and left of it.

    At each place it makes a block of `strides` pixels; `out` lacks the first `crop` of them.
    `arrange` takes the kernel's filter to `[*strides, outputs, inputs, taps, taps]`.
    """

    x: Spec
    out: Spec
    threads: int
    taps: int
    padding: Pair
    strides: Pair = (1, 1)
    crop: Pair = (0, 0)
    arrange: Step = np.asarray

    @property
    def places(self) -> Pair:
        axes = zip(self.out.shape[2:], self.crop, self.strides, strict=True)
        rows, columns = (-(-(size + crop) // stride) for size, crop, stride in axes)
        return rows, columns

    @property
    def channels(self) -> Pair:
        return self.x.shape[1], self.out.shape[1] * prod(self.strides)

    @property
    def direct_cost(self) -> float:
        pixels = self.out.size / self.channels[1]
        return self.taps**2 * prod(self.channels) * self.cost_of_a_weight(pixels)

    def cost_of_a_weight(self, rows: float) -> float:
        """It is fetched while others are multiplied, so the longer job nearly hides the other."""
        crowding = max(self.threads / THREADS_THAT_FILL_MEMORY, 1)
        return hypot(rows, FETCH_COST * vector_bytes() / ITEM * crowding)

    def tilings(self) -> Iterator["Tiling"]:
        return (Tiling(self, Scheme(side, self.taps)) for side in POINTS)


class Tiling:
    def __init__(self, problem: Problem, scheme: Scheme) -> None:
        self.problem, self.scheme, self.points = problem, scheme, scheme.side**2
        self._grid = [-(-places // scheme.step) for places in problem.places]
        self.tiles = problem.x.shape[0] * prod(self._grid)
        most = max(
            CACHE_BYTES * problem.threads // (self.points * sum(problem.channels) * ITEM),
            LEAST_TILES,
        )
        self._rounds = -(-self.tiles // most)
        self.at_once = -(-self.tiles // self._rounds)

    @property
    def is_modest(self) -> bool:
        """A constant keeps its transformed form, which is up to nine times its size."""
        problem = self.problem
        filter_bytes = self.points * prod(problem.channels) * ITEM
        return filter_bytes <= max(MODEST_FILTER_BYTES, problem.x.nbytes + problem.out.nbytes)

    @property
    def cost(self) -> float:
        channels = self.problem.channels
        products = prod(channels) * self.problem.cost_of_a_weight(self.at_once) * self._rounds
        transforms = TRANSFORM_COST * vector_bytes() / ITEM * sum(channels) * self.tiles
        return self.points * (products + transforms)

    def over(self, images: Spec, corner: Pair, steps: Pair) -> Tiles:
        (batch, channels, height, width), lanes = images.shape, lanes_of(images)
        pitches = (lanes, height * width * lanes) if images.layout.blocks else (channels, lanes)
        sizes = batch, height, width, channels // lanes
        return Tiles._make(
            [*self._grid, *corner, *steps, *sizes, channels * height * width, *pitches]
        )


def lanes_of(images: Spec) -> int:
    """How many channels the transforms take at a time."""
    widest = 16 if vector_bytes() == 16 * ITEM and images.shape[1] % 16 == 0 else 8
    return dict(images.layout.blocks).get(1, widest)
