"""The chip's one way to convolve: quantise, multiply exactly, scale back, activate, store."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opreg.backends.xpu import matrix_unit, vector_unit
from opreg.backends.xpu.device import Allocate, XpuArray, XpuDevice
from opreg.backends.xpu.vector_unit import magnitude, widened
from opreg.op import Expr
from opreg.ops.fused import SUMS
from opreg.ops.quantized_convolution import levels, require_finite

POINTWISE = {"strides": (1, 1), "dilations": (1, 1), "paddings": (0, 0, 0, 0), "groups": 1}


class Operand(NamedTuple):
    """Values on the chip, and the magnitude that the top integer stands for, if that is known.

    A filter may have one magnitude for each output channel.
    """

    values: np.ndarray
    largest: Any = None
    owner: XpuArray | None = None  # keeps the memory of `values` reserved, if nothing else does


@dataclass(frozen=True)
class Pipeline:
    """`act(conv2d(x, filter) + bias + branch)`. `op` is named in errors."""

    op: str
    device: XpuDevice
    geometry: dict[str, Any]
    activation: Expr = SUMS

    @np.errstate(all="ignore")
    def run(
        self,
        *,
        x: Operand,
        filter: Operand,
        bias: np.ndarray | None = None,
        branch: Operand | None = None,
        out: Operand,
    ) -> float | None:
        """Fill `out`. Returns its range where that was given or had to be measured."""
        with self.device.scratch() as scratch:
            images, scales = self._multiplicands(x, filter, scratch)
            if branch is not None and branch.values.dtype != out.values.dtype:
                branch = _staged(branch, scratch)
            y = _result_buffer(out, scratch)
            self._convolve(images, filter.values, scales, bias, branch, y)
            if out.values.dtype == np.int8:
                return self._quantize("the result", Operand(y, out.largest), out.values)
            if y is not out.values:
                out.values[...] = y
            return out.largest

    def _multiplicands(
        self, x: Operand, filter: Operand, scratch: Allocate
    ) -> tuple[np.ndarray, Any]:
        """`x` in the filter's dtype, and the real value of one unit in a sum of their products."""
        images, largest, dtype = x.values, x.largest, filter.values.dtype
        if dtype == np.float32:
            return widened(images), 1.0
        if images.dtype != dtype:
            images = scratch(images.shape, dtype)
            largest = self._quantize("the input", x, images)
        return images, largest * filter.largest / levels(dtype) ** 2

    def _quantize(self, name: str, real: Operand, out: np.ndarray) -> float:
        values = widened(real.values)
        measured = magnitude(values)
        require_finite(self.op, name, measured)
        largest = measured if real.largest is None else real.largest
        vector_unit.quantize(values, largest, out)
        return largest

    def _convolve(
        self,
        images: np.ndarray,
        filter: np.ndarray,
        scales: Any,
        bias: np.ndarray | None,
        branch: Operand | None,
        y: np.ndarray,
    ) -> None:
        planes = (*y.shape[:2], y.shape[2] * y.shape[3])
        scales = np.full(len(filter), scales, np.float64)
        bias = np.zeros(len(filter)) if bias is None else bias.astype(np.float64)
        added, branch_scale = None, (1.0, 1.0)
        if branch is not None:
            added = widened(branch.values).reshape(planes)
            if branch.largest is not None:
                branch_scale = (branch.largest, float(levels(np.int8)))
        for batch, pixels, sums in matrix_unit.correlate(images, filter, self.geometry):
            vector_unit.finish(
                sums,
                scales,
                bias,
                None if added is None else added[batch],
                branch_scale,
                self.activation,
                y.reshape(planes)[batch],
                pixels.start,
            )


def _staged(branch: Operand, scratch: Allocate) -> Operand:
    """A branch in another type than the output is cast first: to float32, which loses nothing."""
    cast = scratch(branch.values.shape, np.float32)
    cast[...] = branch.values
    return Operand(cast, branch.largest)


def _result_buffer(out: Operand, scratch: Allocate) -> np.ndarray:
    """Where the float32 results go before they are narrowed."""
    if out.values.dtype == np.float32:
        return out.values
    # The chip narrows results as they come, unless it must see them all to learn their range.
    must_wait = out.values.dtype == np.int8 and out.largest is None
    return (scratch if must_wait else np.empty)(out.values.shape, np.float32)
