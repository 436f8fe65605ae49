"""A convolution in three steps: spread tiles into points, multiply in the library, and gather."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from opreg import Context, Spec
from opreg.backends.onednn.batching import cache_budget
from opreg.backends.onednn.convolving import describer
from opreg.backends.onednn.kernel import Chain, Fitted, Operand, Role, Step
from opreg.backends.onednn.library import Slot, address_of
from opreg.backends.onednn.winograd.scheme import POINTS, Scheme
from opreg.backends.onednn.winograd.transforms import ITEM, Tiles, gathering, spreading
from opreg.layouts import NHWC

Pair = tuple[int, int]

# In multiplications: the time to fetch one weight from memory, and to transform one number.
FETCH_COST, TRANSFORM_COST = 16, 24
# A batch of tiles should stay in the cache from step to step, and yet repay fetching the weights.
LEAST_TILES = 128
MODEST_FILTER_BYTES = 2**24

_POINTWISE = {"strides": (1, 1), "dilations": (1, 1), "paddings": (0, 0, 0, 0)}


@dataclass(frozen=True)
class Problem:
    """A square filter that moves over `x` pixel by pixel, from `padding` above and left of it.

    At each place it makes a block of `strides` pixels; `out` lacks the first `crop` of them.
    `arrange` takes the kernel's filter to `[*strides, outputs, inputs, taps, taps]`.
    """

    x: Spec
    out: Spec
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
        return self.taps**2 * prod(self.channels) * (pixels + FETCH_COST)

    def tilings(self) -> Iterator["Tiling"]:
        return (Tiling(self, Scheme(side, self.taps)) for side in POINTS)


class Tiling:
    def __init__(self, problem: Problem, scheme: Scheme) -> None:
        self._problem, self._scheme, self._points = problem, scheme, scheme.side**2
        self._grid = [-(-places // scheme.step) for places in problem.places]
        self._tiles = problem.x.shape[0] * prod(self._grid)
        most = max(cache_budget() // (self._points * sum(problem.channels) * ITEM), LEAST_TILES)
        self._rounds = -(-self._tiles // most)
        self._count = -(-self._tiles // self._rounds)

    @property
    def is_modest(self) -> bool:
        """A constant keeps its transformed form, which is up to nine times its size."""
        problem = self._problem
        filter_bytes = self._points * prod(problem.channels) * ITEM
        return filter_bytes <= max(MODEST_FILTER_BYTES, problem.x.nbytes + problem.out.nbytes)

    @property
    def cost(self) -> float:
        channels = self._problem.channels
        products = prod(channels) * (self._tiles + FETCH_COST * self._rounds)
        return self._points * (products + TRANSFORM_COST * sum(channels) * self._tiles)

    def prepare(self, has_residual: bool, relu: bool) -> Callable[..., bool]:
        """`run(out, ctx, x, filter, bias, residual)`, which says whether every sum was finite."""
        problem, scheme, count = self._problem, self._scheme, self._count
        lanes = lanes_of(problem.x), lanes_of(problem.out)
        inward = self._over(problem.x, problem.padding, (1, 1))
        outward = self._over(problem.out, problem.crop, problem.strides)
        multiply, sizes = self._product(), [count * self._points * c for c in problem.channels]
        no_bias = np.zeros(problem.out.shape[1], np.float32)

        def run(out: Any, ctx: Context, x: Any, filter: Any, bias: Any, residual: Any) -> bool:
            spread = spreading(scheme, lanes[0])
            gather = gathering(scheme, lanes[1], has_residual, relu)
            points, products = (ctx.empty(size, np.float32) for size in sizes)
            alarm = np.zeros(lanes[1], np.float32)
            addends = no_bias if bias is None else bias, residual if has_residual else out
            source = address_of(x), address_of(points)
            target = [address_of(each) for each in (out, *addends, alarm, products)]
            factors = multiply.buffers(ctx, (points, filter))
            for first in range(0, self._tiles, count):
                spread(*source, first, count, *inward)
                multiply.primitive(*factors, products)
                gather(*target, first, count, *outward)
            return not alarm.any()

        return run

    def _product(self) -> Fitted:
        """One matrix product for each point: a pointwise convolution with a group for each."""
        (inputs, outputs), points, dtype = self._problem.channels, self._points, np.dtype("f")
        given, made = (
            Spec((1, points * c, 1, self._count), dtype, NHWC) for c in (inputs, outputs)
        )
        weights = Spec((points, outputs, inputs, 1, 1), dtype)
        transform = Chain((self._problem.arrange, self._scheme))
        operands = [
            Operand(Slot.SRC, "", given),
            Operand(Slot.WEIGHTS, "filter", weights, Role.WEIGHTS, transform),
        ]
        return Fitted(describer("convolution", _POINTWISE), operands, made)

    def _over(self, images: Spec, corner: Pair, steps: Pair) -> Tiles:
        (batch, channels, height, width), lanes = images.shape, lanes_of(images)
        pitches = (lanes, height * width * lanes) if images.layout.blocks else (channels, lanes)
        in_bytes = [ITEM * pitch for pitch in (channels * height * width, *pitches)]
        sizes = batch, height, width, channels // lanes
        return Tiles._make([*self._grid, *corner, *steps, *sizes, *in_bytes])


def lanes_of(images: Spec) -> int:
    """How many channels the transforms take at a time."""
    return dict(images.layout.blocks).get(1, 16)
